"""The files, the conversation and the comparison of one browser tab. Nothing here knows Gradio."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from workbench.cautions import collecting
from workbench.errors import EngineError, InputError
from workbench.result import Stream
from workbench.runtime.core import Runtime
from workbench.runtime.query import Query, share_sources
from workbench.runtime.run import Run
from workbench.webui.attachments import Attachment, with_names
from workbench.webui.exchange import Answer, Question, WordAttention
from workbench.webui.settings import read_settings

COLUMNS = "ABCD"
Abandoned = Callable[[], bool]  # whether no page is left to read an answer


class Draft:
    """An answer that is being written."""

    def __init__(self, question: Question) -> None:
        self.question, self.query = question, question.query()
        self.text = ""
        self.answer: Answer | None = None  # stays None if it ends before its first token
        self._stream: Stream | None = None
        self._stopped = False
        self._warnings: list[str] = []

    def prepare(self, runtime: Runtime, query: Query) -> Run:
        try:
            with collecting(self._warnings):
                run = Run.prepare(runtime, query)
        except InputError as error:
            raise InputError(with_names(str(error), self.question.seen)) from error
        self.text = run.given_start
        return run

    def submit(self, run: Run) -> None:
        if not self._stopped:
            self._stream = Stream(run)

    def write(self, abandoned: Abandoned) -> None:
        if (stream := self._stream) is None:
            return
        if self._stopped:  # between the two lines of `submit`
            stream.close()
        for piece in stream:
            self.text += piece
            if abandoned():
                stream.close()
        if stream.result.outputs[0].token_ids:
            self.answer = Answer(self.question, stream.result, tuple(self._warnings))

    def stop(self) -> None:
        self._stopped = True
        if self._stream is not None:
            self._stream.close()


class Comparison:
    def __init__(self) -> None:
        self.columns: list[Draft] = []
        self.running = False
        self.map: WordAttention | None = None
        self._earlier: list[Draft] = []  # comes back if the new columns get no answer

    @property
    def answers(self) -> list[Answer]:
        return [draft.answer for draft in self.columns if draft.answer]

    def ask(self, runtime: Runtime, files: Sequence[Attachment], columns: Sequence[Sequence[str]]) -> None:
        """Each column is a prompt and then its settings' boxes. An empty prompt means the first column's."""
        if self.running:
            raise InputError("The columns are still being written: wait for them, or stop them.")
        drafts = []
        for name, (text, *boxes) in zip(COLUMNS, columns):
            with _naming_column(name):
                prompt = text if text.strip() else columns[0][0]
                drafts.append(Draft(Question.of(runtime.family, prompt, files, read_settings(boxes))))
        self._earlier, self.columns, self.running, self.map = self.columns, drafts, True, None

    def write(self, runtime: Runtime, abandoned: Abandoned = lambda: False) -> None:
        """Every column is prepared before any starts, so bad input costs no compute and they run together."""

        def write(name: str, draft: Draft) -> None:
            with _naming_column(name):
                draft.write(abandoned)

        try:
            runs = []
            for name, draft, query in zip(
                COLUMNS, self.columns, share_sources([d.query for d in self.columns])
            ):
                with _naming_column(name):
                    runs.append(draft.prepare(runtime, query))
            for draft, run in zip(self.columns, runs):
                draft.submit(run)
            with ThreadPoolExecutor(len(runs)) as pool:
                list(pool.map(write, COLUMNS, self.columns))
        finally:
            self.stop()
            if not self.answers:
                self.columns = self._earlier
            self._earlier, self.running = [], False

    def stop(self) -> None:
        for draft in self.columns:
            draft.stop()


@dataclass(eq=False)
class Tab:
    files: list[Attachment] = field(default_factory=list)  # all that the next question will show the model
    chat: list[Answer] = field(default_factory=list)
    draft: Draft | None = None
    unanswered: list[str] = field(default_factory=list)  # questions that were refused, or stopped too soon
    comparison: Comparison = field(default_factory=Comparison)
    # What the chat's viewer and its Python are about. With None, they are about the tray.
    focus: Attachment | Answer | WordAttention | None = None

    @property
    def shown(self) -> Answer | None:
        """The answer whose pictures are in the viewer."""
        focus = self.focus
        return (
            focus.answer if isinstance(focus, WordAttention) else focus if isinstance(focus, Answer) else None
        )

    @property
    def answer(self) -> Answer | None:
        """The one that is shown, or else the last."""
        return self.shown or next(reversed(self.chat), None)

    @property
    def compared(self) -> list[Answer]:
        return self.comparison.answers

    @property
    def nbytes(self) -> int:
        """Of the pictures and frames, beside which the rest is small."""
        visuals = {id(visual): visual for one in (*self.chat, *self.compared) for visual in one.visuals}
        return sum(v.nbytes for v in visuals.values()) + sum(len(file.preview) for file in self.files)

    def file(self, key: str) -> Attachment | None:
        return next((file for file in self.files if file.key == key), None)

    def answer_with(self, key: str) -> Answer:
        for answer in (*self.chat, *self.compared):
            if answer.key == key:
                return answer
        raise InputError("That answer is no longer kept: ask again.")

    def attach(self, uploads: Sequence[tuple[Path, str]]) -> None:
        """Add files by path and name. A bad one does not keep the others out."""
        problems = []
        for path, name in uploads:
            try:
                self.focus = file = Attachment.load(path, name)
                self.files.append(file)
            except InputError as error:
                problems.append(str(error))
        if problems:
            raise InputError(" ".join(problems))

    def remove(self, file: Attachment) -> None:
        self.files.remove(file)
        self.focus = None

    def ask(self, runtime: Runtime, text: str, system: str, boxes: Sequence[str]) -> Draft:
        """Take the question, or refuse it. `write` then answers it."""
        if self.draft is not None:
            raise InputError("An answer is still being written: wait for it, or stop it.")
        self.draft = Draft(
            Question.of(runtime.family, text, self.files, read_settings(boxes), self.chat, system)
        )
        self.focus, self.unanswered = None, []
        return self.draft

    def write(self, runtime: Runtime, draft: Draft, abandoned: Abandoned = lambda: False) -> None:
        try:
            draft.submit(draft.prepare(runtime, draft.query))
            draft.write(abandoned)
            if draft.answer:
                self.focus = self.focus or draft.answer  # unless the user has turned to something else
                self.chat.append(draft.answer)
        finally:
            draft.stop()
            self.draft = None

    def stop(self) -> None:
        if draft := self.draft:
            draft.stop()

    def stop_all(self) -> None:
        self.stop()
        self.comparison.stop()


@contextmanager
def _naming_column(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Column {name}: {error}") from error
    except EngineError as error:
        raise EngineError(f"Column {name}: {error}") from error
