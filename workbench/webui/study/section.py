"""The tab's actions, and what it keeps for each visitor. Whatever may take long runs as a job."""

import secrets
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import gradio as gr
from markupsafe import Markup

from workbench.errors import InputError
from workbench.sweep.storage.folder import Scratch
from workbench.webui.controls import Controls
from workbench.webui.section import Download, Press, Section, action
from workbench.webui.study import forms
from workbench.webui.study.analysis import CASES, Analysis, Choice
from workbench.webui.study.axes import read_axes
from workbench.webui.study.dataset import Reading, Source
from workbench.webui.study.results import Results, results
from workbench.webui.study.runs import Run, is_saved_run, saved_runs
from workbench.webui.study.uploads import TOP, Uploads, checked_name, tables_among
from workbench.webui.visits import Visit

_AXES = forms.axes()
_STALE = Markup('<p class="warning stale">The dataset above has changed since this run began.</p>')


class Shown(NamedTuple):
    run: Run
    choice: Choice


class Studies:
    """One visitor's dataset and runs. Only the run that is shown has its cells in memory."""

    def __init__(self) -> None:
        self.source: Source | None = None
        self.reading: Reading | None = None
        self.runs: list[Run] = []
        self.choices: dict[Run, Choice] = {}
        self.wanted: Shown | None = None
        self.drawn: Shown | None = None  # what `results` shows
        self.analysis: Analysis | None = None
        self.results = Results()
        # A job that waits here finds out whether a later one has made its work needless.
        self.one_reading, self.one_analysis = threading.Lock(), threading.Lock()
        self.form: tuple[object, object, Markup] = None, None, forms.dataset(None, None)

    @property
    def running(self) -> Run | None:
        return next((run for run in self.runs if run.running), None)

    @property
    def is_stale(self) -> bool:
        began_with = self.drawn.run.source if self.drawn else None
        return began_with is not None and self.source is not None and began_with != self.source

    def find(self, press: Press) -> Run:
        for run in self.runs:
            if run.key == press.data.get("run"):
                return run
        raise InputError("That run is no longer here: open its folder again.")


class Study(Section):
    name, title = "study", "Study"
    assets = (Path(__file__).with_name("study.css"), Path(__file__).with_name("study.js"))

    def lay_out(self, controls: Controls) -> None:
        with gr.Row(elem_id="wb-study"):
            controls.part("study-dataset")
            controls.part("study-axes")
        for part in "progress", "runs", "results":
            controls.part(f"study-{part}")

    def draw(self, visit: Visit) -> dict[str, Markup]:
        state = visit.state(Studies)
        source, reading = state.source, state.reading
        if state.form[0] is not source or state.form[1] is not reading:
            state.form = source, reading, forms.dataset(source, reading)
        is_busy = "false" if state.drawn is state.wanted else "true"
        return {
            "study-dataset": state.form[2],
            "study-axes": _AXES,
            "study-progress": forms.progress(state.running),
            "study-runs": Markup('<nav aria-label="Runs" aria-busy="{}">{}</nav>').format(
                is_busy, forms.run_list(state.runs, state.wanted.run if state.wanted else None)
            ),
            "study-results": (_STALE if state.is_stale else Markup()) + state.results.html,
        }

    def python(self, visit: Visit) -> str:
        return visit.state(Studies).results.script

    @action
    def add(self, visit: Visit, press: Press) -> None:
        if is_saved_run(press.uploads):
            return self.open(visit, press)
        old = visit.state(Studies).source
        uploads = (old.uploads if old else Uploads.empty(self.folder)).with_files(press.uploads)
        names = [checked_name(upload.name) for upload in press.uploads]
        if archives := [name for name in names if name.lower().endswith((".zip", ".tar", ".gz", ".tgz"))]:
            visit.warn(f"{archives[0]} is an archive, which is not opened: unpack it, and add its folder.")
        # A new table becomes the dataset. Pictures alone do, unless a table is waiting for them.
        tables = tables_among(names)
        if old and (old.dataset in tables or (not tables and old.dataset in uploads.files)):
            source = replace(old, uploads=uploads)
        else:
            tops = {PurePosixPath(name).parts[0] if "/" in name else TOP for name in names}
            source = Source(uploads, tables[0] if tables else tops.pop() if len(tops) == 1 else TOP)
            if not tables and (texts := tables_among(names, (".txt",))):  # which is as often a README
                visit.warn(f"{texts[0]} was not read. If it is your table, choose it under Table or folder.")
        self._read(visit, source)

    @action
    def choose(self, visit: Visit, press: Press) -> None:
        """Take the one field that has changed. The others may date from before an upload."""
        source, what, name = visit.state(Studies).source, press.data["what"], press.data["field"]
        if source is None or not name.endswith(source.key):
            raise InputError("The dataset has changed since you chose that: choose again.")
        if what == "dataset":
            self._read(visit, Source(source.uploads, press.fields[name]))
        else:
            self._read(visit, replace(source, chosen={**source.chosen, what: press.fields[name]}))

    @action
    def clear(self, visit: Visit, press: Press) -> None:
        """The runs keep their own files."""
        state = visit.state(Studies)
        state.source = state.reading = None

    @action
    def open(self, visit: Visit, press: Press) -> None:
        runs = saved_runs(press.uploads, self.folder)
        visit.state(Studies).runs += runs
        self._show(visit, runs[0])

    @action
    def run(self, visit: Visit, press: Press) -> None:
        if (source := visit.state(Studies).source) is None:
            raise InputError("There is no dataset yet: add a table with its pictures, or a folder.")
        title = "pictures" if source.dataset == TOP else PurePosixPath(source.dataset).name
        folder = self.folder / f"run-{secrets.token_hex(4)}"
        self._start(visit, Run(title, folder, source.uploads, source, read_axes(press.fields)))

    @action
    def resume(self, visit: Visit, press: Press) -> None:
        """With the settings that it began with, whatever the boxes hold now."""
        if (run := visit.state(Studies).find(press)).source is None:
            raise InputError("A saved run comes without its dataset: resume it with the call that began it.")
        self._start(visit, run)

    @action
    def stop(self, visit: Visit, press: Press) -> None:
        if run := visit.state(Studies).running:
            run.stop()

    @action
    def show(self, visit: Visit, press: Press) -> None:
        self._show(visit, visit.state(Studies).find(press))

    @action
    def view(self, visit: Visit, press: Press) -> None:
        text = press.fields[press.data["field"]]
        self._change(visit, press, **{"x" if press.data["what"] == "x" else "score": text})

    @action
    def cases(self, visit: Visit, press: Press) -> None:
        setting = int(press.data["setting"]) if "setting" in press.data else None
        self._change(visit, press, setting=setting, failed="failed" in press.data, cases=CASES)

    @action
    def more(self, visit: Visit, press: Press) -> None:
        state = visit.state(Studies)
        self._change(visit, press, cases=state.choices.get(state.find(press), Choice()).cases + CASES)

    @action
    def download(self, visit: Visit, press: Press) -> Download:
        state = visit.state(Studies)
        run, analysis, scratch = state.find(press), state.analysis, Scratch()
        if analysis is None or analysis.run is not run:
            raise InputError("That run is no longer shown: choose it, and download its table again.")
        table = analysis.sweep.to_csv(scratch.path / "table.csv").read_bytes()
        return Download(f"{PurePosixPath(run.title).stem}-results.csv", table)

    def _read(self, visit: Visit, source: Source) -> None:
        def read() -> None:
            with state.one_reading:
                if state.source is source:
                    state.reading = Reading.of(source)

        state = visit.state(Studies)
        state.source = source
        visit.start("Reading the dataset", read)

    def _start(self, visit: Visit, run: Run) -> None:
        def sweep() -> None:
            try:
                run.sweep(self.llm)
            finally:
                with visit.lock:
                    if run.is_saved:
                        self._show(visit, run, has_changed=True)
                    else:  # it was refused
                        state.runs.remove(run)

        state = visit.state(Studies)
        if state.running:
            raise InputError("A study is running: wait for it, or stop it.")
        state.runs += [run] * (run not in state.runs)
        run.prepare()
        visit.start("", sweep, run.stop)

    def _change(self, visit: Visit, press: Press, **changes: object) -> None:
        state = visit.state(Studies)
        run = state.find(press)
        state.choices[run] = state.choices.get(run, Choice())._replace(**changes)  # type: ignore[arg-type]
        self._show(visit, run)

    def _show(self, visit: Visit, run: Run, has_changed: bool = False) -> None:
        state = visit.state(Studies)
        state.wanted = Shown(run, state.choices.get(run, Choice()))
        visit.start("Reading the results", partial(self._analyse, state, state.wanted, has_changed))

    def _analyse(self, state: Studies, wanted: Shown, has_changed: bool) -> None:
        run, choice = wanted
        with state.one_analysis:
            if has_changed or (state.analysis and state.analysis.run is not run):
                state.analysis = None
            if state.wanted is not wanted:
                return
            found = Results()
            try:
                analysis, refusal = state.analysis or Analysis.load(run), ""
                try:
                    analysis = analysis.scored_by(choice.score)
                except InputError as error:
                    refusal = str(error)
                state.analysis, found = analysis, results(self.llm._runtime, analysis, choice, refusal)
            except InputError as error:
                found = Results(forms.problem(run.uploads.shortened(str(error))))
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                if run.source is not None:
                    raise
                # Anyone may have written an uploaded run, and only its outline is checked as it is read.
                found = Results(forms.problem(f"{run.title} is damaged ({error!r}): restore it from a copy."))
            finally:
                state.results, state.drawn = found, wanted
