"""Resume a saved run: check that it is this sweep's, and find which of its answers to keep."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import replace

from workbench.errors import InputError
from workbench.sweep.plan import Task
from workbench.sweep.storage.folder import Record, RunFolder

_REMEDY = "Give another out= folder, or delete that one to start over."
_CALLER = 5  # the stack level of whoever called llm.sweep


def resume_run(folder: RunFolder, header: Record, tasks: list[Task]) -> tuple[list[Task], dict[str, Record]]:
    """The tasks, and the answers that the folder holds for them. `header` takes over its seed and sessions.

    A run may grow by more cells, but each answer that it holds must belong to the new sweep too.
    """
    if not folder.exists():
        return tasks, {}
    saved = folder.read_header()
    answered = [record for record in folder.read_cells() if "answer" in record]
    if not answered:
        return tasks, {}
    if other := _other_model(saved, header):
        raise InputError(f"{folder.path} holds a run {other}. {_REMEDY}")
    tasks = _keep_answers_of_missing_files(tasks, answered)
    planned = {task.id: task for task in tasks}
    for record in answered:
        if record["id"] not in planned:
            raise InputError(f"{folder.path} holds another sweep: {_difference(record, tasks)}. {_REMEDY}")
    answers = {
        record["id"]: record["answer"]
        for record in answered
        if not record["answer"].get("captured")
        or folder.activations(record["id"]).is_file()
        or not planned[record["id"]].has_inputs
    }
    _warn_of_changes(folder, saved["sessions"][-1], header["sessions"][-1])
    has_work = any(task.id not in answers and "error" not in task.record for task in tasks)
    header["seed"] = saved["seed"]
    header["sessions"] = saved["sessions"] + (header["sessions"] if has_work else [])
    return tasks, answers


def _other_model(saved: Record, header: Record) -> str | None:
    was, now = saved["model"], header["model"]
    if was["fingerprint"] != now["fingerprint"]:
        if was["name"] != now["name"]:
            return f"of the model {was['name']!r}, not {now['name']!r}"
        if was["revision"]:
            return (
                f"of another commit of {was['name']!r}: to resume, load it with revision={was['revision']!r}"
            )
        return f"of the model {was['name']!r}, as it was before its files changed"
    before, after = {**was, "capture": saved.get("capture", [])}, {**now, "capture": header["capture"]}
    for name in "dtype", "weights", "mm_processor_kwargs", "capture":
        if before[name] != after[name]:
            return f"with {name}={before[name]}, not {after[name]}"
    return None


def _warn_of_changes(folder: RunFolder, last: Record, this: Record) -> None:
    before, after = {**last, **last["versions"]}, {**this, **this["versions"]}
    names = ("device", "kernels", "tensor_parallel_size", "max_model_len", *this["versions"])
    changes = [f"{k} {before[k]} is now {after[k]}" for k in names if before.get(k, after[k]) != after[k]]
    if changes:
        message = f"{folder.path} was saved under other conditions: {'; '.join(changes)}."
        warnings.warn(message, stacklevel=_CALLER)


def _keep_answers_of_missing_files(tasks: list[Task], answered: Sequence[Record]) -> list[Task]:
    """A row whose file has gone since it was answered keeps its answer: one dead link must not end a run."""

    def place(record: Record) -> str:
        names = [item["name"] for item in record["media"]]
        return json.dumps([record["row"], names, record["prompt"], record["asked"]], sort_keys=True)

    planned = {task.id for task in tasks}
    orphans = {place(record): record for record in answered if record["id"] not in planned}
    kept, causes = [], []
    for task in tasks:
        if not task.has_inputs and (saved := orphans.get(place(task.record))):
            record = task.record | {"id": saved["id"], "media": saved["media"]}
            causes.append(record.pop("error"))
            task = replace(task, id=saved["id"], record=record)
        kept.append(task)
    if causes:
        message = f"Saved answers are kept for media that can no longer be read. The first: {causes[0]}"
        warnings.warn(message, stacklevel=_CALLER)
    return kept


def _difference(record: Record, tasks: Sequence[Task]) -> str:
    """Why a saved cell is not among the tasks."""
    for task in tasks:
        if task.record["row"] == record["row"] and "error" in task.record:
            return f"it has an answer for a row that now fails ({task.record['error'].rstrip('.')})"
    media = [item for task in tasks for item in task.record["media"]]
    for item in record["media"]:
        if not any(item["sha256"] == other.get("sha256") for other in media):
            listed = any(item["name"] == other["name"] for other in media)
            return f"{item['name']} {'has changed since' if listed else 'is in it, but not in this one'}"
    if not any(task.prompt == record["prompt"] for task in tasks):
        return f"it has the prompt {record['prompt']!r}, and this one has not"
    for name in sorted({*record["asked"], *tasks[0].settings} - {"prompt"}):
        value = record["asked"].get(name)
        if not any(task.record["asked"].get(name) == value for task in tasks):
            return f"it has {f'no {name}' if value is None else f'{name}={value!r}'}, unlike this one"
    return f"this one does not ask {record['prompt']!r} of the media in its row {record['row']}"
