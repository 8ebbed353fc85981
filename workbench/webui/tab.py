"""What one browser tab holds, and what can be done there. Nothing here knows Gradio."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.errors import InputError
from workbench.llm import LLM
from workbench.params import SamplingParams
from workbench.result import Stream
from workbench.runtime.run import Run
from workbench.webui.attachments import Attachment
from workbench.webui.exchange import Answer, Question, WordAttention
from workbench.webui.settings import read_settings

COLUMNS = "ABCD"


@dataclass
class Draft:
    """An answer that is being written."""

    question: Question
    text: str = ""
    stream: Stream | None = None  # None while the files are being read
    stopped: bool = False


@dataclass
class Tab:
    files: list[Attachment] = field(default_factory=list)
    chat: list[Answer] = field(default_factory=list)
    draft: Draft | None = None
    compared: list[Answer] = field(default_factory=list)
    # What the last action was about. The viewer and the Python follow it.
    focus: Attachment | Answer | WordAttention | None = None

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
        if self.focus is file:
            self.focus = None

    def new_chat(self) -> None:
        self.stop()
        self.chat, self.draft, self.focus = [], None, None

    def ask(self, llm: LLM, text: str, system: str, boxes: Sequence[str]) -> Iterator[Draft]:
        """Yields once before the files are read, once when the model has taken the request, and per piece."""
        if self.draft is not None:
            raise InputError("An answer is still being written: wait for it, or stop it.")
        sent = [file for answer in self.chat for file in answer.question.files]
        new = [file for file in self.files if file not in sent]
        question = Question.of(llm._runtime.family, text, new, read_settings(boxes), self.chat, system)
        SamplingParams(**question.sampling)  # a bad setting is refused before anything is drawn
        self.draft = draft = Draft(question)
        try:
            yield draft
            draft.stream = Stream(Run.prepare(llm._runtime, question.query()))
            if draft.stopped:
                draft.stream.close()
            yield draft
            for piece in draft.stream:
                draft.text += piece
                if not draft.stopped:
                    yield draft
            result = draft.stream.result
            if self.draft is draft and result.tokens:
                self.focus = answer = Answer(question, result)
                self.chat.append(answer)
        finally:
            if draft.stream is not None:
                draft.stream.close()
            if self.draft is draft:
                self.draft = None

    def stop(self) -> None:
        if (draft := self.draft) is not None:
            draft.stopped = True
            if draft.stream is not None:
                draft.stream.close()

    def compare(self, llm: LLM, columns: Sequence[Sequence[str]]) -> None:
        """Each column is a prompt and then its settings' boxes. An empty prompt means the first column's."""
        questions, queries = [], []
        for name, (text, *boxes) in zip(COLUMNS, columns):
            try:
                prompt = text if text and text.strip() else columns[0][0]
                questions.append(Question.of(llm._runtime.family, prompt, self.files, read_settings(boxes)))
                queries.append(questions[-1].query())
            except InputError as error:
                raise InputError(f"Column {name}: {error}") from error
        results = llm._answer(queries)
        self.compared = [Answer(question, result) for question, result in zip(questions, results)]
        self.focus = self.compared[0]

    def show_attention(self, key: str, start: int, options: dict[str, Any]) -> None:
        """Show the map of the word that starts at that token of an answer."""
        for answer in (*self.chat, *self.compared):
            for word in answer.words if answer.key == key else ():
                if word.start == start:
                    self.focus = WordAttention.at(answer, word, options)
                    return
        raise InputError("That answer is no longer kept: ask again.")
