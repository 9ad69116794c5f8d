"""What `Profiler` found, for `stoker show`."""

from collections.abc import Sequence

from rich.console import Console

from stoker._cli import terminal
from stoker._cli.terminal import Column, text
from stoker._reports.summary import Summary

_ROWS_SHOWN = 10


def print_profile(console: Console, profile: Summary, folder: str) -> None:
    first, steps = profile["first_step"], profile["steps"]
    if not steps:
        console.print(text(f"None was recorded. Its steps begin at step {first:,}."))
        return
    span = f"Step {first:,}" if steps == 1 else f"Steps {first:,} to {first + steps - 1:,}"
    console.print(text(f"{span} on {profile['device']}, in milliseconds a step.", "dim"))
    parts, is_cuda = profile["parts"], profile["device"].startswith("cuda")
    total = sum(part["seconds"] for part in parts)
    shares = [text(f"{part['seconds'] / total:.0%}") for part in parts]
    times = {"host": "seconds", "GPU": "device_seconds"} if is_cuda else {"time": "seconds"}
    columns = _columns("part", parts, times)
    columns.insert(2, Column("share", shares, right=True))
    terminal.print_table(console, columns)
    if modules := profile["modules"][:_ROWS_SHOWN]:
        console.line()
        passes = {"forward": "forward_seconds", "backward": "backward_seconds"}
        terminal.print_table(console, _columns("module", modules, times | passes))
    if operators := profile["operators"][:_ROWS_SHOWN]:
        console.line()
        calls = Column("calls", [text(f"{row['calls']:g}") for row in operators], right=True)
        terminal.print_table(console, [*_columns("operator", operators, times), calls])
    if profile["trace"]:
        console.print(text(f"Trace: {folder}/{profile['trace']}", "dim"), soft_wrap=True)


def _columns(kind: str, rows: Sequence[Summary], times: dict[str, str]) -> list[Column]:
    columns = [Column(kind, [text(row["name"], limit=60) for row in rows])]
    for heading, key in times.items():
        cells = [text(f"{1000 * row[key]:,.3f}") for row in rows]
        columns.append(Column(heading, cells, right=True))
    return columns
