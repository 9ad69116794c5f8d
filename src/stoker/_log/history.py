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
        """A dict with `state`, `iterations_done`, `epochs_done`, and what extensions added."""
        return self._reader.status()

    @property
    def config(self) -> dict[str, Any]:
        """The run's `config`, as JSON data."""
        return self._reader.config()

    @property
    def findings(self) -> list[Finding]:
        """The run's `Finding`s, in the order in which they were recorded."""
        return self._reader.findings()

    def keys(self) -> list[str]:
        """Return every key that has a value, sorted."""
        return self._reader.keys()

    def last(self, key: str) -> Any:
        """Return the newest value of `key`."""
        return self._reader.files().value(self._reader.last(key))

    def series(self, key: str) -> Series:
        """Return all values of `key`, as a named tuple of two arrays: `steps` and `values`."""
        series = self._reader.series(key)
        if series.values.dtype == object and any(map(is_reference, series.values)):
            series.values[:] = list(map(self._reader.files().value, series.values))
        return series

    def media(self, key: str) -> list[tuple[int, Any]]:
        """Return a `(step, value)` pair for each `stoker.media` value under `key`.

        A metric whose value is a matrix can be read this way too. A value reads its file when you
        first use its `data`.
        """
        return self._reader.media(key)

    def hardest_examples(self, n: int) -> HardestExamples:
        """Return the `n` training examples with the highest mean loss, worst first.

        The run needs an `ExampleMonitor`. Examples that it has never seen are left out.

        Returns:
            A named tuple of two arrays: `indices` into the dataset, and mean `losses`.
        """
        return hardest_examples(self._reader, require_count("n", n, least=0))

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a `DataFrame` with one row per step and one column per key."""
        pandas = import_extra("pandas", "export", "to_pandas()")
        series = {key: self.series(key) for key in self.keys()}
        columns = {key: pandas.Series(values, steps) for key, (steps, values) in series.items()}
        return pandas.DataFrame(columns).sort_index().rename_axis("step")

    def to_csv(self, path: FilePath) -> None:
        """Write a CSV file to `path`, with one row per step and one column per key."""
        export_run(self._reader, path, "csv")

    def to_parquet(self, path: FilePath) -> None:
        """Write the table of `to_csv` to `path` as Parquet. Needs pyarrow."""
        export_run(self._reader, path, "parquet")

    def plot(self, *keys: str) -> Any:
        """Return a Plotly figure of the run's curves. Needs the `view` extra.

        Long curves are downsampled, but keep their spikes.

        Args:
            *keys: The keys to plot, by default the loss and the metrics. A name without its prefix,
                such as `"loss"`, draws the batch, train and valid curves together.
        """
        return curves_figure(self._reader, keys)

    def _repr_html_(self) -> str:
        return summary_html(self._reader)


class StoredRun(History):
    """A read-only view of a run folder, as `open_run` returns it.

    Every call reads from the disk again, so it follows a run that is still training.
    """

    run_dir: Path

    @property
    def tags(self) -> list[str]:
        """The tags that `annotate` has added, in order."""
        return self._reader.annotations().tags

    @property
    def note(self) -> str:
        """The newest note from `annotate`, or `""`."""
        return self._reader.annotations().note

    def __repr__(self) -> str:
        return f"open_run({shown(self.run_dir)!r})"


def open_run(path: str | os.PathLike[str]) -> StoredRun:
    """Open a run for reading, even while it is training. This does not import torch.

    Args:
        path: The run's folder, or its address such as `s3://bucket/run`.

    Example:
        ```python
        run = open_run("runs/digits")
        steps, losses = run.series("valid/loss")
        ```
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
