"""The Chat tab."""

import gradio as gr
from markupsafe import Markup

from workbench.webui import python, views
from workbench.webui.attachments import Attachment
from workbench.webui.chat import forms
from workbench.webui.chat.files import Shelf
from workbench.webui.controls import Controls
from workbench.webui.exchange import Answer, Question, WordAttention
from workbench.webui.section import Press, Section, action
from workbench.webui.tab import Tab
from workbench.webui.visits import Visit

# The answer being written is a part of its own, so that the earlier pictures are not sent with each word.
_TRANSCRIPT = Markup(
    '<div class="scroll"><div class="turns"><div data-part="turns"></div><div data-part="draft"></div>'
    '<div data-part="waiting"></div>{}</div></div>'
).format(views.hint("Ask a question, then click any word of the answer to see where the model looked."))


class Conversation(Section):
    name, title = "chat", "Chat"

    def lay_out(self, controls: Controls) -> None:
        with gr.Row(elem_id="wb-chat"):
            with gr.Column(scale=5, min_width=300):
                controls.part("viewer")
            with gr.Column(scale=6, min_width=360, elem_id="wb-talk"):
                controls.html("transcript", _TRANSCRIPT)
                with gr.Row(elem_id="wb-composer"):
                    controls.text(
                        "chat.prompt",
                        "Prompt",
                        submit="chat.ask",
                        taken=True,
                        placeholder="Ask about the picture",
                        container=False,
                        max_lines=4,
                    )
                    controls.button("Ask", "chat.ask", variant="primary")
                    controls.button("Stop", "chat.stop", variant="stop")
                    controls.button("New chat", "chat.clear")
        with gr.Row(elem_id="wb-settings"):
            forms.lay_out_settings(controls, self.name)
            controls.text(
                "chat.system", "System prompt", placeholder="default", scale=2, min_width=160, max_lines=4
            )
        forms.lay_out_answer_form(controls, self.name)
        forms.lay_out_map(controls, self.name)

    def draw(self, visit: Visit) -> dict[str, Markup]:
        tab = visit.tab
        draft, answers = tab.draft, list(tab.chat)
        turns, last = [_turn(tab, answer) for answer in answers], []
        if draft is not None and draft.answer not in answers:
            turn = Markup('<div class="turn">{}<div class="reply">{}</div></div>')
            last.append(turn.format(_question(tab, draft.question), views.writing(draft)))
        unanswered = Markup(
            '<div class="turn unanswered"><div class="asked"><p dir="auto">{0}</p></div><p class="aside">'
            'Not answered. <button data-action="chat.again" data-text="{0}">Ask again</button></p></div>'
        )
        last += map(unanswered.format, tab.unanswered)
        return {"turns": views.join(turns), "draft": views.join(last), "viewer": viewer(tab)}

    def python(self, visit: Visit) -> str:
        return python.chat_script(self.llm._runtime, visit.tab)

    def refused(self, visit: Visit, name: str, press: Press) -> None:
        if name == "ask":
            _give_back(visit, visit.tab, press.fields["chat.prompt"])

    @action
    def ask(self, visit: Visit, press: Press) -> None:
        self._ask(visit, press, press.fields["chat.prompt"])

    @action
    def again(self, visit: Visit, press: Press) -> None:
        self._ask(visit, press, press.data["text"])
        visit.fill({"chat.prompt": ""}, {"chat.prompt": press.data["text"]})

    @action
    def stop(self, visit: Visit, press: Press) -> None:
        visit.tab.stop()

    @action
    def clear(self, visit: Visit, press: Press) -> None:
        tab = visit.tab
        tab.stop()
        if tab.chat or tab.draft:
            visit.state(Shelf).steps.append((tab, {}))
        visit.tab = Tab(list(tab.files), comparison=tab.comparison)

    @action
    def show(self, visit: Visit, press: Press) -> None:
        visit.tab.focus = visit.tab.answer_with(press.data["key"])

    @action
    def look(self, visit: Visit, press: Press) -> None:
        visit.tab.focus = answer = visit.tab.answer_with(press.data["key"])
        word, options = answer.word_at(int(press.data["start"])), forms.map_options(press, self.name)
        visit.tab.focus = forms.start_map(visit, WordAttention(answer, word, options))

    @action
    def redraw(self, visit: Visit, press: Press) -> None:
        options = forms.map_options(press, self.name)
        if isinstance(focus := visit.tab.focus, WordAttention):
            visit.tab.focus = forms.start_map(visit, WordAttention(focus.answer, focus.word, options))

    def _ask(self, visit: Visit, press: Press, text: str) -> None:
        tab, runtime = visit.tab, self.llm._runtime
        draft = tab.ask(runtime, text, press.fields["chat.system"], forms.setting_texts(press, self.name))

        def write() -> None:
            try:
                tab.write(runtime, draft, lambda: visit.abandoned)
            finally:
                if draft.answer is None:
                    _give_back(visit, tab, text)

        visit.start("", write, draft.stop)


def _give_back(visit: Visit, tab: Tab, text: str) -> None:
    """A question that got no answer stays in the transcript, and returns to the box if that is empty."""
    if text.strip():
        if text not in tab.unanswered:
            tab.unanswered.append(text)
        if tab is visit.tab:
            visit.fill({"chat.prompt": text}, {"chat.prompt": ""})


def viewer(tab: Tab) -> Markup:
    """One answer with its own pictures, or else what the next question will be about."""
    frame = Markup('<div class="stage">{}</div><div class="caption">{}</div>')
    focus = tab.focus
    if isinstance(focus, WordAttention) and focus.figure:
        return frame.format(focus.figure, views.map_caption(focus))
    if answer := tab.shown:
        if not answer.pictures:
            return views.hint("The model saw no picture for this answer.")
        return frame.format(views.pictures(answer), views.seen_caption(answer))
    if files := [focus] if isinstance(focus, Attachment) else tab.files:
        return frame.format(views.previews(files), views.file_caption(files))
    return views.hint("Drop pictures or a video anywhere on the page, or pick an example.")


def _question(tab: Tab, question: Question) -> Markup:
    removed = Markup('<span class="removed" title="Removed: later questions do not include it">{}</span>')
    files = (
        file.thumbnail if file in tab.files else removed.format(file.thumbnail) for file in question.files
    )
    return Markup('<div class="asked">{}<p dir="auto">{}</p></div>').format(views.join(files), question.text)


def _turn(tab: Tab, answer: Answer) -> Markup:
    """A click anywhere but on a word brings back its pictures. The line of facts does so for the keyboard."""
    return Markup(
        '<div class="turn{}" data-action="chat.show" data-key="{}">{}<div class="reply">'
        '<div class="boxes">{}</div><div>{}'
        '<button class="facts" title="Show what the model saw for this answer">{}</button>{}'
        "</div></div></div>"
    ).format(
        " shown" * (answer is tab.shown),
        answer.key,
        _question(tab, answer.question),
        answer.small_drawing,
        views.words(answer, tab.focus, "chat.look"),
        " · ".join(views.facts(answer)),
        views.notes(answer.notes),
    )
