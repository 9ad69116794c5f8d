"""The options of `stoker annotate`."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated

import typer

from stoker._run.values import Value
from stoker._text import printable

Tags = Annotated[
    list[str] | None, typer.Option("--tag", metavar="TAG", help="Add a tag. Repeat it for more.")
]
Note = Annotated[str | None, typer.Option(metavar="TEXT", help="Replace the note; '' removes it.")]
Values = Annotated[
    list[str] | None,
    typer.Option("--value", metavar="KEY=VALUE", help="Add a score, as in test/accuracy=0.93."),
]
Step = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="The values' step; by default the last.")
]
OldTags = Annotated[
    list[str] | None, typer.Option("--remove-tag", metavar="TAG", help="Take a tag off.")
]
OldValues = Annotated[
    list[str] | None, typer.Option("--remove-value", metavar="KEY", help="Drop a late value.")
]


def parse_values(pairs: Iterable[str]) -> dict[str, Value]:
    values = {}
    for pair in pairs:
        key, _, text = pair.partition("=")
        if not (key.strip() and text):
            raise typer.BadParameter(
                f"{printable(pair)} lacks a key or a value. Write: --value test/accuracy=0.93",
                param_hint="--value",
            )
        values[key.strip()] = _number_or_text(text)
    return values


def _number_or_text(text: str) -> Value:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text
