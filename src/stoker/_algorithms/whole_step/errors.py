"""Why a step is not compiled."""

from stoker._text import printable


class UncapturableError(Exception):
    """The message goes on from "fell back to eager steps, because"."""


def in_one_line(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0][:160]
    return printable(f"{type(error).__name__}: {first_line}").rstrip(".")
