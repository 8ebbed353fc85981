"""Resume a saved run: check that it is this sweep's, and find which of its answers to keep."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from PIL import Image

from workbench.cautions import caution
from workbench.errors import InputError
from workbench.media.digest import content_digest
from workbench.media.images.loading import decode_picture, open_picture, stated_crop
from workbench.media.sources import formats
from workbench.media.sources.files import MediaFile
from workbench.sweep.datasets.inputs import StoredInput
from workbench.sweep.storage.folder import Record, RunFolder
from workbench.sweep.tasks import Task

_REMEDY = "Give another out= folder, or delete that one to start over."
_CALLER = 5  # the stack level of whoever called llm.sweep


def resume_run(
    folder: RunFolder, header: Record, tasks: Iterable[Task]
) -> tuple[Iterable[Task], list[tuple[Task, Record]]]:
    """The tasks that are left, and the others with their saved answers. `header` gets the seed and sessions.

    A run may grow by more cells, but each answer that it holds must belong to the new sweep too.
    """
    if not folder.exists():
        return tasks, []
    saved = folder.read_header()
    answered = [record for record in folder.read_cells() if "answer" in record]
    if not answered:
        return tasks, []
    if other := _other_model(saved, header):
        raise InputError(f"{folder.path} holds a run {other}. {_REMEDY}")
    tasks = _keep_answers_of_converted_pictures(_keep_answers_of_missing_files([*tasks], answered), answered)
    planned = {task.id: task for task in tasks}
    for record in answered:
        if record["id"] not in planned:
            raise InputError(f"{folder.path} holds another sweep: {_difference(record, tasks)}. {_REMEDY}")
        # The id of a cell whose picture lies in a table holds that picture's place, and not its hash.
        for item, was in zip(planned[record["id"]].inputs, record["media"]):
            if isinstance(item, StoredInput) and item.sha256 != was.get("sha256"):
                raise InputError(
                    f"{folder.path} holds another sweep: {item.name} has changed since. {_REMEDY}"
                )
    answers = {
        record["id"]: record["answer"]
        for record in answered
        if not record["answer"].get("captured")
        or folder.activations(record["id"]).is_file()
        or not planned[record["id"]].has_inputs
    }
    _warn_of_changes(folder, saved["sessions"][-1], header["sessions"][-1])
    _warn_of_other_pixels(folder, answered, planned)
    left = [task for task in tasks if task.id not in answers]
    has_work = any("error" not in task.record for task in left)
    header["seed"] = saved["seed"]
    header["sessions"] = saved["sessions"] + (header["sessions"] if has_work else [])
    return left, [(planned[key], answer) for key, answer in answers.items()]


def _other_model(saved: Record, header: Record) -> str | None:
    was, now = saved["model"], header["model"]
    if was["fingerprint"] != now["fingerprint"]:
        if was["name"] != now["name"]:
            return f"of the model {was['name']!r}, not {now['name']!r}"
        for part in "adapter", "adapter_revision", "tokenizer", "hf_overrides":
            if was.get(part) != now.get(part):
                return f"with {part}={was.get(part)!r}, not {now.get(part)!r}"
        if was["revision"] and was["revision"] != now["revision"]:
            return (
                f"of another commit of {was['name']!r}: to resume, load it with revision={was['revision']!r}"
            )
        adapter = f" with the adapter {was['adapter']!r}" if "adapter" in was else ""
        return f"of the model {was['name']!r}{adapter}, as it was before its files changed"
    before, after = {**was, "capture": saved.get("capture", [])}, {**now, "capture": header["capture"]}
    for name in "dtype", "weights", "quantization", "mm_processor_kwargs", "capture":
        if before.get(name) != after[name]:
            return f"with {name}={before.get(name)}, not {after[name]}"
    return None


def _warn_of_changes(folder: RunFolder, last: Record, this: Record) -> None:
    before, after = {**last, **last["versions"]}, {**this, **this["versions"]}
    names = (
        "device",
        "kernels",
        "batch_invariant",
        "tensor_parallel_size",
        "max_model_len",
        *this["versions"],
    )
    changes = [f"{k} {before[k]} is now {after[k]}" for k in names if before.get(k, after[k]) != after[k]]
    if changes:
        message = f"{folder.path} was saved under other conditions: {'; '.join(changes)}."
        caution(message, stacklevel=_CALLER)


def _keep_answers_of_missing_files(tasks: list[Task], answered: Sequence[Record]) -> list[Task]:
    """A row whose file has gone since it was answered keeps its answer: one dead link must not end a run."""
    orphans = _orphans(tasks, answered)
    kept, causes = [], []
    for task in tasks:
        if not task.has_inputs and (saved := orphans.get(_place(task.record))):
            record = task.record | {"id": saved["id"], "media": saved["media"]}
            causes.append(record.pop("error"))
            task = replace(task, id=saved["id"], record=record)
        kept.append(task)
    if causes:
        message = f"Saved answers are kept for media that can no longer be read. The first: {causes[0]}"
        caution(message, stacklevel=_CALLER)
    return kept


def _place(record: Record) -> str:
    names = [item["name"] for item in record["media"]]
    return json.dumps(
        [record["row"], names, record["prompt"], record["asked"], _edits(record)], sort_keys=True
    )


def _edits(record: Record) -> str | None:
    return record.get("edits", {}).get("digest")


def _orphans(tasks: Sequence[Task], answered: Sequence[Record]) -> dict[str, Record]:
    """The saved cells that no task has the id of, by their place in the sweep."""
    planned = {task.id for task in tasks}
    return {_place(record): record for record in answered if record["id"] not in planned}


def _always_converted(record: Record) -> bool:
    """Whether it was answered by a release that converted by every colour profile and cropped no AVIF."""
    return any("colour_profile" not in item for item in record["answer"]["settings"]["media"])


def _keep_answers_of_converted_pictures(tasks: list[Task], answered: Sequence[Record]) -> list[Task]:
    """Such a release knew a PIL image by its converted pixels, and so gave its cells other ids."""

    def converted(content: Any) -> Any:
        if isinstance(content, list):
            return [converted(frame) for frame in content]
        return decode_picture(content).rgb("convert") if isinstance(content, Image.Image) else content

    orphans = _orphans(tasks, [record for record in answered if _always_converted(record)])

    def matched(task: Task) -> Task:
        if task.has_inputs and (saved := orphans.get(_place(task.record))):
            digests = [content_digest(converted(item.content)) for item in task.inputs]
            if digests == [item["sha256"] for item in saved["media"]] != [i.sha256 for i in task.inputs]:
                same = {"id": saved["id"], "media": saved["media"]}
                return replace(task, id=saved["id"], record=task.record | same)
        return task

    return [matched(task) for task in tasks]


def _warn_of_other_pixels(folder: RunFolder, answered: Sequence[Record], planned: Mapping[str, Task]) -> None:
    inputs = (
        item for record in answered if _always_converted(record) for item in planned[record["id"]].inputs
    )
    if names := [item.name for item in dict.fromkeys(inputs) if _is_read_differently(item.content)]:
        listed = ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if names[3:] else "")
        caution(
            f"The pixels of {listed} have changed since {folder.path} was saved, by a release that converted "
            "by every colour profile and cropped no AVIF. Its answers are kept, but new cells and inspection "
            "get other pixels. To answer every cell alike, give another out= folder.",
            stacklevel=_CALLER,
        )


def _is_read_differently(content: Any) -> bool:
    if isinstance(content, list):
        return any(map(_is_read_differently, content))
    if isinstance(content, MediaFile) and formats.picture_format(content.head()):
        with suppress(InputError), open_picture(content) as image:  # a video's unused frame may be damaged
            if stated_crop(content, image):
                return True
            # Most files have no profile, and need not be decoded.
            return bool(image.info.get("icc_profile")) and decode_picture(image).profile_matters
    return isinstance(content, Image.Image) and decode_picture(content).profile_matters


def _is_unread(planned: Record, saved: Record) -> bool:
    return "sha256" not in planned and planned["name"] == saved["name"]


def _difference(record: Record, tasks: Sequence[Task]) -> str:
    """Why a saved cell is not among the tasks."""
    for task in tasks:
        if task.record["row"] == record["row"] and "error" in task.record:
            return f"it has an answer for a row that now fails ({task.record['error'].rstrip('.')})"
    media = [item for task in tasks for item in task.record["media"]]
    for item in record["media"]:
        if not any(item["sha256"] == other.get("sha256") or _is_unread(other, item) for other in media):
            listed = any(item["name"] == other["name"] for other in media)
            return f"{item['name']} {'has changed since' if listed else 'is in it, but not in this one'}"
    if not any(task.prompt == record["prompt"] for task in tasks):
        return f"it has the prompt {record['prompt']!r}, and this one has not"
    for name in sorted({*record["asked"], *tasks[0].settings} - {"prompt"}):
        value = record["asked"].get(name)
        if not any(task.record["asked"].get(name) == value for task in tasks):
            return f"it has {f'no {name}' if value is None else f'{name}={value!r}'}, unlike this one"
    if (name := record["asked"].get("edits")) and not any(
        (task.record["row"], _edits(task.record)) == (record["row"], _edits(record)) for task in tasks
    ):
        return f"the edit {name!r} has changed since, in its arguments, donor, code or a value that it uses"
    return f"this one does not ask {record['prompt']!r} of the media in its row {record['row']}"
