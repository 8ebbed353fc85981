"""A count in British English, as the prompts that SmolVLM2 was trained on have it."""

_SMALL = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"),
    *("twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


def in_words(count: int) -> str:
    """For counts below a million."""
    if count < 20:
        return _SMALL[count]
    if count < 100:
        return _TENS[count // 10 - 2] + (f"-{_SMALL[count % 10]}" if count % 10 else "")
    unit, name = (100, "hundred") if count < 1000 else (1000, "thousand")
    head, rest = f"{in_words(count // unit)} {name}", count % unit
    return head if not rest else f"{head}{' and' if rest < 100 else ','} {in_words(rest)}"
