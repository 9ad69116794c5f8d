"""What `ExampleMonitor` found, for `stoker show`."""

from collections.abc import Sequence

from rich.console import Console

from stoker._cli import terminal
from stoker._cli.terminal import Column, text
from stoker._reports.summary import Summary, score_text

_ROWS_SHOWN = 10
_HEADINGS = {"index": "index", "loss": "mean loss", "label": "label", "predicted": "predicted"}


def print_examples(console: Console, rows: Sequence[Summary]) -> None:
    columns = [
        Column(heading, [text(score_text(row[key])) for row in rows[:_ROWS_SHOWN]], right=True)
        for key, heading in _HEADINGS.items()
        if rows[0][key] is not None
    ]
    terminal.print_table(console, columns)
    if len(rows) > _ROWS_SHOWN:
        console.print(text("open_run(...).hardest_examples(n) gives more.", "dim"))
