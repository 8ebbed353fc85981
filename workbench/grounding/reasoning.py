"""Tell an answer's final part from the reasoning before it."""


def final_part(answer: str, start: str = "") -> str | None:
    """What follows the last `</think>`, or the whole answer if it has no reasoning.

    `start` is the beginning of the answer that the prompt gave. None if `<think>` is never closed.
    """
    final = (start + answer).rpartition("</think>")[2]
    return None if "<think>" in final else final[max(0, len(final) - len(answer)) :]
