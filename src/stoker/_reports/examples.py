"""A run's hardest training examples, as plain data."""

from typing import Any

from stoker._run.examples import summary_of
from stoker._run.reader import RunReader

_COLUMNS = ("index", "loss", "label", "predicted")


def hardest_rows(reader: RunReader) -> list[dict[str, Any]]:
    """Up to 100 rows, worst first, or none for a run without an `ExampleMonitor`.

    Each has `index`, `loss`, `label` and `predicted`. The last two are `None` unless an example
    has one class.
    """
    summary = summary_of(reader) or {"worst": []}
    return [dict(zip(_COLUMNS, row, strict=False)) for row in summary["worst"]]
