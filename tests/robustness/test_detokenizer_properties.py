"""Streamed text against decoding everything at once."""

from itertools import accumulate, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.engine.detokenizer import Detokenizer

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=300)
# Few letters, of one to four bytes, so that stop strings overlap and characters are split often.
LETTERS = "abé图😀"
STOPS = st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3)


@st.composite
def tokens(draw, data):
    whole = draw(data)
    cuts = sorted(draw(st.lists(st.integers(0, len(whole)), max_size=len(whole))))
    return [whole[start:stop] for start, stop in pairwise([0, *cuts, len(whole)])]


def stream(parts, stops, unstoppable=0):
    detokenizer, pieces = Detokenizer(stops), []
    for index, part in enumerate(parts):
        pieces.append(detokenizer.add(part, may_stop=index >= unstoppable))
        if detokenizer.stopped_by is not None:
            break
    return detokenizer, pieces


def whole_characters(parts):
    """The text after each token."""
    return [data.decode(errors="ignore") for data in accumulate(parts)]


@SEEDED
@given(tokens(st.binary(max_size=24) | st.text(max_size=8).map(str.encode)))
def test_any_bytes_join_to_what_decoding_at_once_gives(parts):
    detokenizer, pieces = stream(parts, [])
    assert "".join(pieces) + detokenizer.flush() == b"".join(parts).decode(errors="replace")


@SEEDED
@given(tokens(st.text(LETTERS, max_size=12).map(str.encode)), STOPS, st.integers(0, 3))
def test_the_text_ends_before_the_first_stop_that_may_count(parts, stops, unstoppable):
    texts = whole_characters(parts)
    expected, steps = texts[-1], len(parts)
    for step in range(unstoppable, len(parts)):
        old, text = len(texts[step - 1]) if step else 0, texts[step]
        starts = [i for i in range(len(text)) for s in stops if text.startswith(s, i) and i + len(s) > old]
        if starts:
            expected, steps = text[: min(starts)], step + 1
            break
    detokenizer, pieces = stream(parts, stops, unstoppable)
    assert len(pieces) == steps
    assert "".join(pieces) + detokenizer.flush() == detokenizer.text == expected


@SEEDED
@given(tokens(st.text(LETTERS, max_size=12).map(str.encode)), STOPS)
def test_only_what_may_become_a_stop_is_held_back(parts, stops):
    _, pieces = stream(parts, stops)
    for text, released in zip(whole_characters(parts), accumulate(pieces[:-1])):
        held = text.removeprefix(released)
        assert not held or any(stop.startswith(held) for stop in stops)


def test_a_very_long_stop_string_does_not_stall_the_engine():
    class Counted(str):
        slices = 0

        def __getitem__(self, key):
            Counted.slices += 1
            return super().__getitem__(key)

    _, pieces = stream([b"b"] * 10, [Counted("a" * 10_000)])
    assert pieces == ["b"] * 10 and Counted.slices <= 10


@SEEDED
@given(text=st.text(LETTERS + " \n<|>", max_size=12))
def test_a_tokenizers_bytes_stream_back_to_the_text(qwen, text):
    tokenizer = qwen._runtime.tokenizer
    _, pieces = stream(map(tokenizer.token_bytes, tokenizer.encode_text(text)), [])
    assert "".join(pieces) == text
