"""Showing users' text and numbers in a terminal."""

import re

_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LONG_PASSWORD = 12  # A shorter one may be an ordinary word, which must stay in other text.
_secrets: dict[str, str] = {}


def note_login(user: str, password: str) -> None:
    """From now on, `without_credentials` removes this login of a run's address."""
    for spelling in (password, re.sub("/+", "/", password)):  # A `Path` drops doubled slashes.
        _secrets[f"/{user}:{spelling}@"] = "/"
    if len(password) >= _LONG_PASSWORD:
        _secrets[password] = "***"


def without_credentials(text: str) -> str:
    """Other URLs stay as they are: a script may read one back from its config, and use it."""
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, _secrets[secret])
    return text


def printable(text: object, *, lines: bool = False) -> str:
    """`text` without credentials, and with control characters spelled out for a terminal."""

    def spell(match: re.Match[str]) -> str:
        return "\n" if lines and match[0] == "\n" else ascii(match[0])[1:-1]

    return _UNSAFE.sub(spell, without_credentials(str(text)))


def format_number(value: float) -> str:
    if isinstance(value, int):
        return str(value)
    if value == 0 or 1e-3 <= abs(value) < 1e3:
        return f"{value:.4f}"
    return f"{value:.1f}" if 1e3 <= abs(value) < 1e6 else f"{value:.2e}"


def format_cell(value: object) -> str:
    """A cell of a logged table or matrix. Counts are floats there, and get no decimals."""
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.4g}"
    return "" if value is None else str(value)


def format_duration(seconds: float) -> str:
    """`0.42s` for short spans, `3:07` or `1:02:03` for long ones."""
    if seconds < 59.95:
        return f"{seconds:.2f}s" if seconds < 9.995 else f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def format_count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def in_one_line(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0][:160]
    return printable(f"{type(error).__name__}: {first_line}").rstrip(".")


def failed(error: Exception) -> str:
    """An error as the reason in one of tuning's verdicts."""
    return f"it failed ({in_one_line(error)})"
