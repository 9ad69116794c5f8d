"""A run's hardest training examples, as plain data."""

from typing import Any

from stoker._run.examples import SUMMARY_ENTRY
from stoker._run.reader import RunReader

_COLUMNS = ("index", "loss", "label", "predicted")


def hardest_rows(reader: RunReader) -> list[dict[str, Any]]:
    """Up to 100 rows, worst first, or none for a run without an `ExampleMonitor`.

    Each has `index`, `loss`, `label` and `predicted`. The last two are `None` unless an example
    has one class.
    """
    summary = reader.entry(SUMMARY_ENTRY) or {"worst": []}
    return [dict(zip(_COLUMNS, row, strict=False)) for row in summary["worst"]]


def examples_title(reader: RunReader) -> str:
    """The losses may be older than the run, as in a fork that has no monitor."""
    step = (reader.entry(SUMMARY_ENTRY) or {}).get("step", 0)
    is_older = step < reader.status()["iterations_done"]
    return f"Hardest examples, up to step {step:,}" if is_older else "Hardest examples"
