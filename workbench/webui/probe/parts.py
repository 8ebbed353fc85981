"""The Probe tab as HTML."""

from collections.abc import Iterable

from markupsafe import Markup

from workbench.inspect.edits.region_probe import EDITS
from workbench.inspect.layout import has_grid
from workbench.inspect.overlay import step_names
from workbench.webui import views
from workbench.webui.exchange import Answer, WordAttention
from workbench.webui.probe.board import MAPS, Board, Card
from workbench.webui.tab import COLUMNS, Tab

_CARDS = range(3)  # the original, the edited answer and the control
# A card's picture is a part of its own, so that it is not sent again with each word.
_CARD = Markup(
    '<section><div data-part="probe-picture-{0}"></div><div data-part="probe-text-{0}"></div></section>'
)
LAYOUT = Markup(
    '<div data-part="probe-choices"></div><div data-part="probe-tools"></div><div class="cards">{}</div>'
).format(views.join(map(_CARD.format, _CARDS)))
_WAITING = {
    1: (
        "Edited",
        "Drag a region on the original, or click the picture and use the arrow keys. Then edit it.",
    ),
    2: ("Control", "The same edit at another place shows whether any edit would have changed the answer."),
}
_NO_ANSWER = "Ask about a picture in Chat or Compare. Then test here which part of it the answer needed."
_NO_PICTURE = "This answer saw no picture, so there is nothing to probe. Add one, and ask again."
_NO_GRID = (
    "This model has no known token grid for this picture. "
    "A region can be covered, but it cannot be hidden from attention, and there are no maps."
)


def region_field(board: Board) -> str:
    """A file has one region, so it can be tried on several answers."""
    return f"probe.region.{board.file.key}"


def draw(tab: Tab, answer: Answer | None, board: Board | None) -> dict[str, Markup]:
    parts = {f"probe-{part}-{index}": Markup() for part in ("picture", "text") for index in _CARDS}
    parts["probe-choices"] = _answers(tab, answer) + (_pictures(board) if board else "")
    if board is None:
        return parts | {"probe-tools": views.hint(_NO_PICTURE if answer else _NO_ANSWER)}
    parts["probe-tools"] = _tools(board)
    cards = list(board.cards)
    for index, card in enumerate(cards):
        parts[f"probe-picture-{index}"] = _picture(board, card)
        parts[f"probe-text-{index}"] = _text(board, card)
    for index in _CARDS[len(cards) :]:
        title, hint = _WAITING[index]
        parts[f"probe-picture-{index}"] = Markup("<h2>{}</h2>").format(title)
        parts[f"probe-text-{index}"] = views.hint(board.probe.no_control if board.probe else hint)
    return parts


def _button(
    action: str, label: str, pressed: bool | None = None, off: bool = False, **data: object
) -> Markup:
    state = "" if pressed is None else f' aria-pressed="{str(pressed).lower()}"'
    return Markup("<button{}{}>{}</button>").format(
        views.attributes(action=f"probe.{action}", **data), Markup(state + ' disabled=""' * off), label
    )


def _group(title: str, buttons: Iterable[Markup]) -> Markup:
    group = Markup('<div class="group" role="group" aria-label="{0}"><span>{0}</span><div>{1}</div></div>')
    return group.format(title, views.join(buttons))


def _answers(tab: Tab, chosen: Answer | None) -> Markup:
    named = [(str(turn), answer) for turn, answer in enumerate(tab.chat, 1)]
    named += [(name, draft.answer) for name, draft in zip(COLUMNS, tab.comparison.columns) if draft.answer]
    label = Markup('<i>{0}</i> <span dir="auto" title="{1}">{1}</span>')
    buttons = [
        _button("choose", label.format(name, answer.question.text), answer is chosen, key=answer.key)
        for name, answer in named
    ]
    return _group("Answer to", buttons) if buttons else Markup()


def _pictures(board: Board) -> Markup:
    key, files, groups = board.answer.key, board.answer.question.seen, []
    if len(files) > 1:
        label = Markup("{0.thumbnail}<span>{0.name}</span>")
        buttons = [
            _button("choose", label.format(file), media == board.media, key=key, media=media)
            for media, file in enumerate(files)
        ]
        groups.append(_group("Picture", buttons))
    if board.file.kind == "video":
        buttons = [
            _button("step", name, step == board.step, key=key, media=board.media, step=step)
            for step, name in enumerate(step_names(board.visual))
        ]
        groups.append(_group("Time", buttons))
    return views.join(groups)


def _tools(board: Board) -> Markup:
    key, media, no_grid = board.answer.key, board.media, not has_grid(board.visual)
    edits = [
        _button("run", label, off=no_grid and how == "hide", key=key, media=media, how=how)
        for how, label in zip(EDITS, ("Cover", "Hide from attention"))
    ]
    maps = [
        _button(
            "map",
            kind.capitalize() or "None",
            kind == board.map_kind,
            no_grid and bool(kind),
            key=key,
            media=media,
            kind=kind,
        )
        for kind in ("", *MAPS)
    ]
    notes = [_NO_GRID] * no_grid + ["A region is edited in every frame."] * (board.file.kind == "video")
    return Markup(
        '<div class="tools"><div class="group edit{}"><label><span>Region</span>'
        '<input name="{}" placeholder="x1, y1, x2, y2" autocomplete="off"></label>'
        "<div>{}</div></div>{}</div>{}"
    ).format(
        " running" * board.running,
        region_field(board),
        views.join([*edits, _button("stop", "Stop")]),
        _group("Map", maps),
        views.notes(notes),
    )


def _picture(board: Board, card: Card) -> Markup:
    (width, height), figure = board.visual.source_size, card.figure(board.map_kind, board.step)
    if card.outcome.edit is None:
        figure = Markup('<wb-region size="{},{}">{}</wb-region>').format(width, height, figure)
    frame = Markup('<h2>{}</h2><div class="frame" style="--aspect: {:.5f}">{}</div>')
    return frame.format(card.outcome.title, width / height, figure)


def _text(board: Board, card: Card) -> Markup:
    outcome, answer, lines = card.outcome, card.answer, []
    if answer is None:
        style = "answer writing" if board.running else "answer"
        text = Markup('<p class="{}" dir="auto">{}</p>').format(style, outcome.text)
    else:
        focus = WordAttention(answer, card.word, {}) if card.word and board.map_kind else None
        text = views.words(answer, focus, "probe.look")
    if board.probe:
        lines += board.probe.facts(outcome)
    elif answer and answer.ending:
        lines.append(answer.ending.capitalize())
    if (made := card.map(board.map_kind)) is not None:
        lines.append(repr(made))
    notes = board.answer.notes if outcome.edit is None else [answer.result.box_warning] if answer else []
    facts = views.join(map(Markup('<p class="fact">{}</p>').format, lines))
    return text + facts + views.notes(filter(None, notes))
