"""The questions that a live log and a stored run both answer."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker._errors import InvalidTypeError, import_extra, require_count
from stoker._media.base import is_reference
from stoker._remote.address import locate
from stoker._remote.copies import RemoteReader
from stoker._reports.atomic_write import FilePath
from stoker._reports.export import export_run
from stoker._reports.notebook import curves_figure, summary_html
from stoker._run.annotated import AnnotatedReader
from stoker._run.examples import HardestExamples, hardest_examples
from stoker._run.findings import Finding
from stoker._run.folder import shown
from stoker._run.reader import RunReader, Series

if TYPE_CHECKING:
    import pandas


class History:
    """A run's record. Row *n* describes the run after *n* batches.

    Attributes:
        run_dir: the run's folder, or `None` for a log in memory. For an address such as
            `s3://bucket/run`, it is the local cache.
    """

    def __init__(self, reader: RunReader) -> None:
        self.run_dir = reader.run_dir
        self._reader = reader

    @property
    def status(self) -> dict[str, Any]:
        """`state`, `iterations_done`, `epochs_done`, and whatever extensions have added."""
        return self._reader.status()

    @property
    def config(self) -> dict[str, Any]:
        """The run's `config`, as JSON data."""
        return self._reader.config()

    @property
    def findings(self) -> list[Finding]:
        """What the doctor has found, in order."""
        return self._reader.findings()

    def keys(self) -> list[str]:
        """Every key that has a value, sorted."""
        return self._reader.keys()

    def last(self, key: str) -> Any:
        """The newest value of `key`."""
        return self._reader.files().value(self._reader.last(key))

    def series(self, key: str) -> Series:
        """Every value of `key`, with its step."""
        series = self._reader.series(key)
        if series.values.dtype == object and any(map(is_reference, series.values)):
            series.values[:] = list(map(self._reader.files().value, series.values))
        return series

    def media(self, key: str) -> list[tuple[int, Any]]:
        """Each `(step, value)` of an image or other `stoker.media` value, or of a matrix metric.

        A value reads its file when its `data` is first used.
        """
        return self._reader.media(key)

    def hardest_examples(self, n: int) -> HardestExamples:
        """The `indices` and mean `losses` of the `n` worst training examples, worst first.

        The run needs an `ExampleMonitor`. Examples that it has never seen are left out.
        """
        return hardest_examples(self._reader, require_count("n", n, least=0))

    def to_pandas(self) -> "pandas.DataFrame":
        """A table with a row for each step and a column for each key."""
        pandas = import_extra("pandas", "export", "to_pandas()")
        series = {key: self.series(key) for key in self.keys()}
        columns = {key: pandas.Series(values, steps) for key, (steps, values) in series.items()}
        return pandas.DataFrame(columns).sort_index().rename_axis("step")

    def to_csv(self, path: FilePath) -> None:
        """Write a table with a row for each step and a column for each key."""
        export_run(self._reader, path, "csv")

    def to_parquet(self, path: FilePath) -> None:
        """Write the table of `to_csv` as Parquet. This needs pyarrow."""
        export_run(self._reader, path, "parquet")

    def plot(self, *keys: str) -> Any:
        """A Plotly figure of `keys`, by default of the loss and the metrics.

        A name without its source, such as `"loss"`, draws batch, train and valid together.
        Long curves are thinned, but keep their spikes. Needs the `view` extra.
        """
        return curves_figure(self._reader, keys)

    def _repr_html_(self) -> str:
        return summary_html(self._reader)


class StoredRun(History):
    """A read-only view of a run folder. Each question is answered from the disk afresh."""

    run_dir: Path

    @property
    def tags(self) -> list[str]:
        """What `annotate` has added, in order."""
        return self._reader.annotations().tags

    @property
    def note(self) -> str:
        """The newest note that `annotate` has given, or `""`."""
        return self._reader.annotations().note

    def __repr__(self) -> str:
        return f"open_run({shown(self.run_dir)!r})"


def open_run(path: str | os.PathLike[str]) -> StoredRun:
    """Open a run's folder or address for reading, also while it trains. This does not import torch.

    Example:
        run = open_run("runs/digits")
        steps, losses = run.series("valid/loss")
    """
    place = locate(path)
    return StoredRun(AnnotatedReader(place) if isinstance(place, Path) else RemoteReader(place))


def reader_of(log: History) -> RunReader:
    """The reader stays out of the public classes, because its many methods are not public."""
    if not isinstance(log, History):
        raise InvalidTypeError(
            f"from_log needs what fit() or open_run(path) returns, not a {type(log).__name__}."
        )
    return log._reader  # noqa: SLF001
