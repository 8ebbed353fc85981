"""Scores of an answer's text against the accepted answers. The benchmarks' rules are kept, even odd ones."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from string import ascii_uppercase

# With a leading zero, digits are a code and not a number: "007" is not "7".
_NUMBER = re.compile(r"[+-]?(?:(?:0|[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d*)(?:\.\d+)?|\.\d+)")
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u9fff]|(?<!\w)-?\.?\d+(?:[.,]\d+)*(?![a-z])|[^\W\u3040-\u9fff]+")

_VQA_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_VQA_NUMBERS = "zero one two three four five six seven eight nine ten"
_VQA_CONTRACTIONS = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't he'd
    he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't
    must've needn't not've o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've
    somebody'd've somebody'll somebody's someone'd someone'd've someone'll someone's something'd
    something'd've something'll that's there'd there'd've there're there's they'd they'd've they'll they're
    they've 'twas wasn't we'd've we've weren't what'll what're what's what've when's where'd where's where've
    who'd who'd've who'll who's who've why'll why're why's won't would've wouldn't wouldn't've y'all y'all'll
    y'all'd've you'd you'd've you'll you're you've somebody'd
"""
# VQA writes numbers as digits, and puts back one missing apostrophe.
_VQA_SPELLINGS = {
    "none": "0",
    **{word: str(number) for number, word in enumerate(_VQA_NUMBERS.split())},
    **{
        word[:at] + word[at + 1 :]: word
        for word in _VQA_CONTRACTIONS.split()
        for at, letter in enumerate(word)
        if letter == "'"
    },
}


def exact_match(answer: str, accepted: Sequence[str]) -> bool:
    """Apart from letter case, spacing and a final full stop. Numbers are compared by their value."""
    return _value(_normal(answer)) in [_value(_normal(text)) for text in accepted]


def contains(answer: str, accepted: Sequence[str]) -> bool:
    """Whether the words of an accepted answer stand together in the answer."""
    said = _words(answer)
    return exact_match(answer, accepted) or any(
        words == said[start : start + len(words)]
        for words in filter(None, map(_words, accepted))
        for start in range(len(said))
    )


def expects_yes(accepted: Sequence[str]) -> bool | None:
    """None if the expected answer is neither yes nor no."""
    meanings = {{"yes": True, "true": True, "no": False, "false": False}.get(_normal(t)) for t in accepted}
    return meanings.pop() if len(meanings) == 1 else None


def says_yes(answer: str) -> bool:
    """POPE's rule: anything is a yes unless its first sentence has one of three words."""
    return {"No", "no", "not"}.isdisjoint(answer.partition(".")[0].replace(",", "").split(" "))


def yes_no(answer: str, accepted: Sequence[str]) -> bool:
    if (truth := expects_yes(accepted)) is None:
        raise ValueError(f"the expected answer {' | '.join(accepted)!r} is neither yes nor no")
    return says_yes(answer) == truth


def choice(answer: str, accepted: Sequence[str], options: Sequence[str]) -> bool:
    """An accepted answer is a letter, or an option's text. With no options, the letters are A to H."""
    texts = dict(zip(ascii_uppercase, options))
    letters = list(texts or ascii_uppercase[:8])
    right = [_named_option(text, letters, texts) for text in accepted]
    if None in right:
        raise ValueError(f"the expected answer {' | '.join(accepted)!r} is none of {', '.join(letters)}")
    return (_mmmu_option(answer, letters, texts) or _named_option(answer, letters, texts)) in right


def vqa(answer: str, accepted: Sequence[str]) -> float:
    """Three agreeing people make an answer right. It is averaged over leaving out each person in turn."""
    said = _vqa_normal(answer)
    agree = [_vqa_normal(text) == said for text in accepted]
    return sum(min(1, (sum(agree) - own) / 3) for own in agree) / len(agree)


def anls(answer: str, accepted: Sequence[str]) -> float:
    """One less the edit distance per character to the nearest accepted answer, or 0 if that is under 0.5."""
    from rapidfuzz.distance import Levenshtein

    def similarity(text: str) -> float:
        edits = Levenshtein.distance(*(" ".join(side.lower().split()) for side in (answer, text)))
        return 1 - edits / max(len(answer.upper()), len(text.upper()), 1)

    best = max(map(similarity, accepted))
    return best if best >= 0.5 else 0.0


def relaxed(answer: str, accepted: Sequence[str]) -> bool:
    """ChartQA's rule: within 5% of a number other than 0, or else the same text in any letter case."""

    def matches(text: str) -> bool:
        said, truth = _chart_number(answer), _chart_number(text)
        if said is None or not truth:
            return answer.lower() == text.lower()
        return abs(said - truth) / abs(truth) <= 0.05

    return any(map(matches, accepted))


def _normal(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".。")


def _value(text: str) -> Decimal | str:
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else text


def _words(text: str) -> list[Decimal | str]:
    return [_value(word) for word in _WORD.findall(_normal(text))]


def _mmmu_option(answer: str, letters: Sequence[str], texts: dict[str, str]) -> str | None:
    """The option that MMMU's rules read, or None where they would guess. Of several, the last counts."""
    for mark in ",.!?;:'":
        answer = answer.strip(mark)
    padded = f" {answer} "
    # The rules find a letter in one form, and then rank several by another.
    for form, ranked in ("({})", "({})"), ("{} ", " {} "), ("{}.", " {} "):
        if places := {x: padded.rfind(ranked.format(x)) for x in letters if form.format(x) in padded}:
            return max(places, key=places.__getitem__)
    places = {letter: padded.lower().rfind(text.lower()) for letter, text in texts.items()}
    if len(answer.split()) > 5 and max(places.values(), default=-1) >= 0:
        return max(places, key=places.__getitem__)
    return None


def _named_option(text: str, letters: Sequence[str], texts: dict[str, str]) -> str | None:
    """The option whose letter or text is all that `text` says. "B) a cat" and "B: a cat" count too."""
    if text in letters:
        return text
    if same := [letter for letter, option in texts.items() if exact_match(text, [option])]:
        return same[0]
    found = re.fullmatch(r"(?s)\W*([A-Za-z])(?:\W*|[*:)\n].*)", text)
    return found[1].upper() if found and found[1].upper() in letters else None


def _vqa_normal(text: str) -> str:
    text = re.sub(r"[\n\t]", " ", text).strip()
    has_thousands = re.search(r"\d,+\d", text)
    gaps = {m: "" if has_thousands or f"{m} " in text or f" {m}" in text else " " for m in _VQA_MARKS}
    # The benchmark's code removes no more than 32 full stops.
    words = re.sub(r"\.(?!\d)", "", text.translate(str.maketrans(gaps)), count=32).lower().split()
    return " ".join(_VQA_SPELLINGS.get(word, word) for word in words if word not in ("a", "an", "the"))


def _chart_number(text: str) -> float | None:
    try:
        return float(text.rstrip("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
