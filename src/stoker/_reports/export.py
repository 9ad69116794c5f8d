"""A whole run as one table: a row for each step, a column for each key."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker._errors import RunFolderError, import_extra, require_choice, warn
from stoker._media.base import MEDIA_FOLDER, file_named_in, is_reference
from stoker._reports.archive import add_table
from stoker._reports.atomic_write import FilePath, file_path, replacing
from stoker._reports.spreadsheet import csv_line, write_csv
from stoker._run.reader import RunReader
from stoker._run.values import VALUE_TYPES

FORMATS = ("csv", "parquet", "hdf5")

_CELLS_PER_PIECE = 500_000


def export_run(reader: RunReader, path: FilePath, format: str) -> None:
    """Write every value of a run. If that fails, a file already at `path` stays as it was.

    "hdf5" adds the table to an archive, as `<parent folder>/<run folder>/history`. Media files
    go into `media` beside `path`, so that a cell is the path to its file from the table.
    """
    require_choice("format", format, FORMATS)
    write = {"csv": _write_csv, "parquet": _write_parquet, "hdf5": _write_hdf5}[format]
    write(table := _Table(reader), file := file_path(path))
    try:
        lost = reader.files().copy(sorted(table.files), file.parent)
    except OSError as error:
        raise RunFolderError(
            f"Wrote {file}, but cannot copy its files to {file.parent / MEDIA_FOLDER}: {error}"
        ) from error
    if lost:
        warn(f"{file} names {len(lost):,} media files that the run has lost, such as {lost[0]}.")


class _Table:
    """The steps written so far, read in pieces so that memory stays flat and locks short."""

    def __init__(self, reader: RunReader) -> None:
        self.run_dir, self._reader = reader.run_dir, reader
        self.files: set[str] = set()
        keys = reader.keys()
        spare = "step"
        while spare in keys:
            spare += "_"
        self.names = ["step", *(spare if key == "step" else key for key in keys)]
        self._column_of = {key: column for column, key in enumerate(keys, 1)}
        _, self._last_step = reader.steps_used() or (0, -1)

    def pieces(self) -> Iterator[list[list[Any]]]:
        """Lists of rows, with `None` where a key has no value."""
        blank = [None] * len(self._column_of)
        for span in self._spans():
            rows: dict[int, list[Any]] = {}
            for key, step, value in self._reader.all_points(*span):
                if column := self._column_of.get(key):
                    if step not in rows:
                        rows[step] = [step, *blank]
                    if is_reference(value) and (name := file_named_in(value)):
                        self.files.add(value := name)
                    rows[step][column] = value
            yield [rows[step] for step in sorted(rows)]

    def types(self) -> list[type]:
        """For each column, the narrowest of int, float and str that holds all its values."""
        types: list[type] = [int] * len(self.names)
        for span in self._spans():
            for key, kind in self._reader.value_types(*span).items():
                if column := self._column_of.get(key):
                    types[column] = max(types[column], kind, key=VALUE_TYPES.index)
        return types

    def _spans(self) -> Iterator[tuple[int, int]]:
        last = -1
        while (used := self._reader.steps_used(last + 1)) and used[0] <= self._last_step:
            last = min(used[0] + _CELLS_PER_PIECE // len(self.names), self._last_step)
            yield used[0], last


def _write_csv(table: _Table, file: Path) -> None:
    rows = itertools.chain([table.names], itertools.chain.from_iterable(table.pieces()))
    write_csv(map(csv_line, rows), file)


def _write_parquet(table: _Table, file: Path) -> None:
    arrow = import_extra("pyarrow", "export", "Exporting to Parquet")
    parquet = import_extra("pyarrow.parquet", "export", "Exporting to Parquet")
    types = table.types()
    stored_as = {int: arrow.int64(), float: arrow.float64(), str: arrow.string()}
    schema = arrow.schema(zip(table.names, map(stored_as.get, types), strict=True))
    with (
        replacing(file) as scratch,
        scratch.open("wb") as stream,
        parquet.ParquetWriter(stream, schema) as writer,
    ):
        for rows in table.pieces():
            writer.write_table(arrow.table(_columns(rows, types), schema=schema))


def _write_hdf5(table: _Table, file: Path) -> None:
    import numpy as np

    types: list[type] = [str if kind is str else float for kind in table.types()]  # Gaps are NaN.
    stored_as = [np.int64, *(object if kind is str else np.float64 for kind in types[1:])]
    parts = [[np.empty(0, dtype)] for dtype in stored_as]
    for rows in table.pieces():
        for part, column in zip(parts, _columns(rows, types), strict=True):
            part.append(np.array(column, part[0].dtype))
    folder = table.run_dir.resolve() if table.run_dir else Path()
    place = (folder.parent.name or "runs", folder.name or "run", "history")
    add_table(file, place, dict(zip(table.names, map(np.concatenate, parts), strict=True)))


def _columns(rows: list[list[Any]], types: list[type]) -> list[list[Any]]:
    return [
        [None if row[n] is None else kind(row[n]) for row in rows] for n, kind in enumerate(types)
    ]
