"""The media section of `stoker show`."""

from rich.console import Console

from stoker._cli import terminal
from stoker._cli.terminal import Column, text
from stoker._errors import RunFolderError
from stoker._media.base import describe, facts_of
from stoker._run.keys import layer_of
from stoker._run.reader import RunReader
from stoker._text import format_cell

_WIDEST_MATRIX = 20


def print_media(console: Console, reader: RunReader, keys: list[str]) -> None:
    """Each key's newest value in a line, and a small matrix in full."""
    own = [key for key in keys if not layer_of(key)]
    for key in own:
        steps = reader.media_steps(key)
        try:
            [(step, value)] = reader.media(key, steps[-1], steps[-1])
            facts = facts_of(value)
            line = f"  {describe(facts)} at step {step:,}, the last of {len(steps):,}  "
            console.print(text(key, "bold") + text(line) + text(value.caption, "dim", limit=80))
            if facts["$media"] == "matrix" and max(facts["shape"]) <= _WIDEST_MATRIX:
                columns = [Column("", [text(label, "bold", limit=20) for label in value.labels])]
                for label, numbers in zip(value.column_labels, value.data.T.tolist(), strict=True):
                    cells = [text(format_cell(x), "" if x else "dim") for x in numbers]
                    columns.append(Column(text(label, limit=8).plain, cells, right=True))
                terminal.print_table(console, columns)
                console.line(int(key != keys[-1]))
        except RunFolderError as error:  # A lost file must not hide the rest of the run.
            console.print(text(f"{key}: {error}", "red"))
    if count := len(keys) - len(own):
        console.print(text(f"{count:,} histograms of layers, which `stoker view` draws.", "dim"))
