"""The upper half of the tab, as HTML: the dataset, the axes and the runs."""

from collections.abc import Mapping, Sequence

from markupsafe import Markup

from workbench.sweep.datasets.values import BOX_FORMATS
from workbench.sweep.scores.scorer import BUILT_IN
from workbench.sweep.views.labels import TITLES
from workbench.webui.settings import Field
from workbench.webui.study.axes import LISTED, SINGLE
from workbench.webui.study.dataset import NO_COLUMN, ROLES, Reading, Source
from workbench.webui.study.runs import Run
from workbench.webui.study.uploads import TOP
from workbench.webui.views import attributes, count, hint, join

_MOST_OPTIONS = 300
_OPEN_WARNINGS = 4
_PICKERS = Markup(
    '<div class="pickers" data-drop="study.add">'
    '<label><input type="file" multiple data-upload="study.add">Add files</label>'
    '<label><input type="file" webkitdirectory data-upload="study.add">Add a folder</label>'
    '<label><input type="file" webkitdirectory data-upload="study.open">Open a saved run</label></div>'
)


def dataset(source: Source | None, reading: Reading | None) -> Markup:
    """`reading` is the latest, which may be of an earlier source while this one is being read."""
    head = Markup("<h2>Dataset</h2>") + _PICKERS
    if source is None:
        return head + hint("Add a table with the pictures that it names, or a folder of pictures.")
    is_current = reading is not None and reading.source is source
    reading = reading if reading and reading.source.key == source.key else Reading(source)
    return Markup(
        '{}<p class="small">{} uploaded. <button data-action="study.clear">Remove all</button></p>'
        '<div class="boxes wide">{}</div><div class="boxes">{}</div>'
        '<div class="reading" aria-busy="{}">{}</div>'
    ).format(
        head,
        count(len(source.uploads.files), "file"),
        _places(source),
        _columns(source, reading),
        "false" if is_current else "true",
        _outcome(reading),
    )


def axes() -> Markup:
    lines = Markup(
        '<label>{}<textarea name="study.{}" rows="{}" dir="auto" placeholder="{}"></textarea></label>'
    )
    scores = {"": "As suits the dataset", **{name: TITLES[name] for name in BUILT_IN}}
    common = [field for field in LISTED if field.name != "thinking"]
    return Markup(
        '<h2>Axes</h2><p class="small">Give several values, separated by commas, to compare them.</p>'
        '{}<div class="boxes wide">{}</div><div class="boxes">{}</div>'
        "<details><summary>System prompts and the form of the answer</summary>"
        '{}<div class="boxes">{}</div></details>'
    ).format(
        lines.format("Prompts, one to a line", "prompt", 3, "The dataset's own. {name} quotes a column."),
        _box(common[0]) + select("Score", "study.score", scores),
        join(map(_box, common[1:])),
        lines.format("System prompts, one to a line", "system", 2, "default"),
        join(_box(field) for field in (*SINGLE, *LISTED) if field not in common),
    )


def progress(run: Run | None) -> Markup:
    """Run and Stop each keep their place, so that a click cannot land on the other."""
    buttons = Markup(
        '<button class="primary" data-action="study.run"{}>Run the study</button>'
        '<button data-action="study.stop"{}>Stop</button>'
    ).format(Markup(" disabled" if run else ""), Markup("" if run else " disabled"))
    if run is None:
        return buttons
    monitor = run.monitor
    text = f"{monitor.done:,} of {count(monitor.total, 'cell')}" if monitor.total else "Checking the files"
    text += f", {monitor.failed:,} failed" * bool(monitor.failed) + ". Stopping" * monitor.stop.done()
    share = Markup(' value="{}" max="{}"').format(monitor.done, monitor.total) if monitor.total else ""
    return buttons + Markup('<progress aria-label="Cells done"{}></progress><span>{}</span>{}').format(
        share, text, warnings([run.uploads.shortened(message) for message in list(run.warnings)])
    )


def run_list(runs: Sequence[Run], shown: Run | None) -> Markup:
    button = Markup('<button data-action="study.show" data-run="{}" aria-pressed="{}"><i>{}</i> {}</button>')
    return join(
        button.format(run.key, "true" if run is shown else "false", number, run.title)
        for number, run in enumerate(runs, 1)
        if not run.running
    )


def select(label: str, name: str, options: Mapping[str, str], chosen: str = "", **data: str) -> Markup:
    option = Markup('<option value="{}"{}>{}</option>')
    listed = (
        option.format(value, Markup(" selected" * (value == chosen)), text) for value, text in options.items()
    )
    return Markup('<label>{0}<select name="{1}" aria-label="{0}"{2}>{3}</select></label>').format(
        label, name, attributes(**data), join(listed)
    )


def warnings(messages: Sequence[str]) -> Markup:
    lines = [Markup('<p class="warning">{}</p>').format(message) for message in messages]
    if rest := lines[_OPEN_WARNINGS:]:
        more = Markup("<details><summary>{} more</summary>{}</details>").format(f"{len(rest):,}", join(rest))
        lines[_OPEN_WARNINGS:] = [more]
    return Markup('<div class="warnings">{}</div>').format(join(lines))


def problem(message: str) -> Markup:
    return Markup('<p class="warning problem">{}</p>').format(message)


def _places(source: Source) -> Markup:
    def choose(label: str, what: str, options: Mapping[str, str], chosen: str) -> Markup:
        name = f"study.{what}.{source.key}"
        return select(label, name, options, chosen, change="study.choose", what=what, field=name)

    uploads = source.uploads
    folders = {
        name: "All uploaded files" if name == TOP else f"{name}/" for name in uploads.folders[:_MOST_OPTIONS]
    }
    datasets = {name: name for name in (*uploads.tables[:_MOST_OPTIONS], source.dataset)} | folders
    roots = {"": "The table's folder", **folders, TOP: "The top folder"}
    formats = {"": "Not stated", **{name: name for name in BOX_FORMATS}}
    return (
        choose("Table or folder", "dataset", datasets, source.dataset)
        + choose("Paths start from", "media_root", roots, source.chosen.get("media_root", ""))
        + choose("Box format", "box_format", formats, source.chosen.get("box_format", ""))
    )


def _columns(source: Source, reading: Reading) -> Markup:
    """Text boxes, because a table that could not be read has no list of columns to choose from."""
    box = Markup(
        '<label>{0} column<input type="text" name="{1}" list="wb-study-columns" placeholder="{2}" '
        'autocomplete="off"{3}></label>'
    )
    boxes = []
    for role, label in ROLES.items():
        name = f"study.{role}.{source.key}"
        taken = "+".join(reading.taken.get(role, ())) or NO_COLUMN * bool(reading.summary)
        boxes.append(box.format(label, name, taken, attributes(change="study.choose", what=role, field=name)))
    names = join(Markup('<option value="{}">').format(name) for name in (*reading.columns, NO_COLUMN))
    return join(boxes) + Markup('<datalist id="wb-study-columns">{}</datalist>').format(names)


def _outcome(reading: Reading) -> Markup:
    if reading.problem:
        return problem(reading.problem)
    sample = Markup(
        '<li><div>{0.picture}</div><p dir="auto">{0.prompt}</p><b dir="auto">{0.expected}</b></li>'
    )
    return Markup('<p class="summary">{}</p>{}<ul class="samples">{}</ul>').format(
        reading.summary, warnings(reading.warnings), join(map(sample.format, reading.samples))
    )


def _box(field: Field) -> Markup:
    return Markup('<label>{}<input type="text" name="study.{}" value="{}" placeholder="{}"></label>').format(
        field.label, field.name, field.initial, field.when_empty
    )
