"""Notice coordinates that no reader took. A list of numbers counts only if something marks it as a place."""

import re
from collections.abc import Iterable

from workbench.grounding.lists import NUMBER

_N = NUMBER.pattern + r"""(?:%|px)?["']?"""
_NEXT = rf"""(?:\s*+[,，]\s*+|\s++)["']?{_N}"""
_PAIR = rf"[(\[（]\s*+{_N}{_NEXT}\s*+[)\]）]"
_CERTAIN = re.compile(
    rf"{_PAIR}(?<!\])\s*+(?:[,，-]|to|and)?\s*+{_PAIR}"  # two corners
    rf"""|\b(?:x_?(?:[01]|min)?|left)["']?\s*+[:=]\s*+["']?{_N}[\s,;]*+"""  # named axes
    rf"""["']?(?:y_?(?:[01]|min)?|x_?(?:2|max)|top)["']?\s*+[:=]\s*+["']?{_N}"""
    r"|(?:<(?:loc|bin|[xy])_?[0-9]++>\s*+){2,4}"  # location tokens
    rf"|<(?:\|(?:box|quad|point)_start\||b?box|quad|point)>[\s(\[]*+{_N}",
    re.IGNORECASE,
)
_LIST = re.compile(rf"""([(\[（][\s"']*+)?{_N}(?:{_NEXT})++""")
# These end where a list begins. Numbers with no brackets around them need the stronger words.
_STRONG = r"bbox|bounding[ _]?box|coord|polygon|坐标|边界框"
_WEAK = r"box|point(?!s\b)|corner|locat|position|region|rect(?:angle)?\b|click|\btap\b|位置|位于|区域"
_SAME_SENTENCE = r"(?:[^.!?。]|\.(?!\s))*+\Z"
_BEFORE_NUMBERS = re.compile(rf"(?:{_STRONG}){_SAME_SENTENCE}", re.IGNORECASE)
_BEFORE_BRACKETS = re.compile(rf"(?:{_STRONG}|{_WEAK}){_SAME_SENTENCE}|\bat[\s:\[]*+\Z", re.IGNORECASE)
_AFTER_LABEL = re.compile(r"(?:\A|[:：\n>]|\[)[\s*]*+\Z|\w\Z")  # as in "cup: [100, 200, 300, 600]"
_REACH = 80  # characters before a list in which those words are sought
_SHORTEST_SIDE = 10  # a labelled list with closer numbers is more likely a sequence than a box


def find_unread(text: str, read: Iterable[tuple[int, int]]) -> str | None:
    """The first such coordinates outside the spans that were `read`."""
    pieces, done = [], 0
    for start, stop in read:
        pieces += [text[done:start], "\0"]
        done = stop
    rest = "".join(pieces) + text[done:]
    if certain := _CERTAIN.search(rest):
        return certain[0]
    for match in _LIST.finditer(rest):
        before = rest[max(0, match.start() - _REACH) : match.start()]
        is_named = (_BEFORE_BRACKETS if match[1] else _BEFORE_NUMBERS).search(before)
        stands_apart = _AFTER_LABEL.search(before) if match[1] else not before.strip()
        if is_named or (stands_apart and _could_be_a_box(match[0])):
            return match[0].lstrip("([（")
    return None


def _could_be_a_box(numbers: str) -> bool:
    values = [float(number) for number in NUMBER.findall(numbers)]
    if len(values) != 4:
        return False
    shortest = min(values[2] - values[0], values[3] - values[1])
    return shortest >= _SHORTEST_SIDE or (shortest > 0 and max(values) <= 1)
