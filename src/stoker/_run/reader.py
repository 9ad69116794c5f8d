"""Reading a run's history. Every query over one is here."""

import json
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from stoker._errors import MissingKeyError, suggest
from stoker._media.base import PREFIX, file_named_in
from stoker._run.annotations import Annotations
from stoker._run.findings import Finding, with_withdrawals
from stoker._run.matrices import matrices, with_matrices
from stoker._run.media_files import MediaFiles
from stoker._run.schema import HISTORY_FILE, parse_entry
from stoker._run.values import VALUE_TYPES, Value

if TYPE_CHECKING:
    from numpy.typing import NDArray

Point = tuple[int, Any]
LAST_STEP = 2**62

_OF_KEY = "FROM points WHERE key_id = (SELECT id FROM keys WHERE key = ?)"
_IN_RANGE = f"{_OF_KEY} AND step BETWEEN ? AND ?"
# Naming every key lets SQLite use the index, which starts with the key.
_ALL_IN_RANGE = "FROM keys CROSS JOIN points ON key_id = id WHERE step BETWEEN ? AND ?"
# In SQLite text sorts above every number, 9e999 is infinity, and NaN is stored as NULL.
_FINITE = "value > -9e999 AND value < 9e999"
_NOT_FINITE = "(value IS NULL OR value IN (9e999, -9e999))"
_IS_MEDIA = f"(value > '{PREFIX}' AND value < '{PREFIX}~')"
# CROSS JOIN fixes the order, so that each key and epoch costs one look-up in the index.
_LAST_IN_EACH_EPOCH = """
SELECT key, epoch, value FROM keys CROSS JOIN epochs CROSS JOIN points
WHERE key IN ({}) AND points.key_id = keys.id AND points.step = (
    SELECT max(p.step) FROM points AS p WHERE p.key_id = keys.id AND p.step <= epochs.step
    AND p.step > coalesce((SELECT e.step FROM epochs AS e WHERE e.epoch = epochs.epoch - 1), 0)
)
"""
_SPACED = """
WITH RECURSIVE grid(start) AS (SELECT ? UNION ALL SELECT start + ? FROM grid WHERE start + ? <= ?)
SELECT step, value FROM keys CROSS JOIN grid CROSS JOIN points
WHERE key = ? AND key_id = id AND step = (
    SELECT p.step FROM points AS p WHERE p.key_id = id AND p.step >= max(start, ?)
    ORDER BY p.step LIMIT 1
)
"""
_KEYS_PER_QUERY = 500
# Long series are read in pieces, so that no read holds a lock for long.
_PIECE = 20_000


class Series(NamedTuple):
    """One key's history: `values` is float64, or of objects if any of them is text."""

    steps: "NDArray[Any]"
    values: "NDArray[Any]"


class RunReader(ABC):
    """Answers questions about one run. Ranges of steps include both their ends."""

    run_dir: Path | None

    @abstractmethod
    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """The rows of one query over the tables of `schema.py`."""

    @abstractmethod
    def status(self) -> dict[str, Any]: ...

    def config(self) -> dict[str, Any]:
        return self.entry("config", {})

    def annotations(self) -> Annotations:
        """Only an `AnnotatedReader` has any."""
        return Annotations()

    def files(self) -> MediaFiles:
        """It turns the references that other methods give as text into media values."""
        return MediaFiles(self.run_dir)

    def has_lost_folder(self) -> bool:
        """For a run that trains in this process: whether `run_dir` no longer leads to it."""
        return False

    def entry(self, name: str, default: Any = None) -> Any:
        """One JSON entry of the table `run`."""
        rows = self.query("SELECT json FROM run WHERE name = ?", (name,))
        file = self.run_dir and self.run_dir / HISTORY_FILE
        return parse_entry(rows[0][0], file) if rows else default

    def findings(self) -> list[Finding]:
        return with_withdrawals(self.finding_rows())

    def finding_rows(self) -> list[Finding]:
        """As they are stored: a withdrawal is a row of its own."""
        columns = "code, severity, location, step, message, fix"
        return [Finding(*row) for row in self.query(f"SELECT {columns} FROM findings ORDER BY id")]

    def finding_counts(self) -> dict[str, int]:
        return dict(Counter(finding.severity for finding in self.findings()))

    def starts(self) -> list[dict[str, Any]]:
        rows = self.query("SELECT step, time, json FROM starts ORDER BY id")
        return [{"step": step, "time": at, **json.loads(rest)} for step, at, rest in rows]

    def epoch_ends(self) -> dict[int, int]:
        """The last step of each finished epoch; epochs count from 1."""
        return dict(self.query("SELECT epoch, step FROM epochs ORDER BY epoch"))

    def clock(self, newest: int = -1) -> list[Point]:
        """The running time at some steps, in order: at all of them, or at the `newest` few."""
        return self.query("SELECT * FROM clock ORDER BY step DESC LIMIT ?", (newest,))[::-1]

    def keys(self) -> list[str]:
        """Every key that has a value, sorted."""
        used = "EXISTS (SELECT 1 FROM points WHERE key_id = keys.id)"
        return [key for (key,) in self.query(f"SELECT key FROM keys WHERE {used} ORDER BY key")]

    def number_keys(self) -> list[str]:
        """The keys whose newest value is a number, in the order of their first use."""
        kind = "SELECT typeof(value) FROM points WHERE key_id = keys.id ORDER BY step DESC LIMIT 1"
        sql = f"SELECT key FROM keys WHERE ({kind}) != 'text' ORDER BY id"
        return [key for (key,) in self.query(sql)]

    def media_keys(self) -> list[str]:
        return list(self.newest_media())

    def newest_media(self) -> dict[str, str | None]:
        """The keys whose newest value is a reference, with that. Matrix metrics have `None`."""
        newest = f"SELECT CASE WHEN {_IS_MEDIA} THEN value END FROM points WHERE key_id = keys.id"
        sql = f"SELECT key, ({newest} ORDER BY step DESC LIMIT 1) FROM keys ORDER BY id"
        rows = self.query(sql)
        return {key: text for key, text in rows if text} | dict.fromkeys(matrices(self.keys()))

    def media_steps(self, key: str) -> list[int]:
        if rows := self.query(f"SELECT step {_OF_KEY} AND {_IS_MEDIA} ORDER BY step", (key,)):
            return [step for (step,) in rows]
        return [step for step, _ in self.points(self._cells(key)[-1])]

    def media(self, key: str, first: int = 0, last: int = LAST_STEP) -> list[Point]:
        """It reads no file."""
        if self.query(f"SELECT 1 {_OF_KEY} AND {_IS_MEDIA} LIMIT 1", (key,)):
            sql, files = (
                f"SELECT step, value {_IN_RANGE} AND {_IS_MEDIA} ORDER BY step",
                self.files(),
            )
            return [(step, files.value(text)) for step, text in self.query(sql, (key, first, last))]
        self._cells(key)
        rows: dict[int, dict[str, Any]] = {}
        sql = f"SELECT key, step, value {_ALL_IN_RANGE} AND key > ? AND key < ?"
        for cell, step, value in self.query(sql, (first, last, f"{key}/", f"{key}0")):
            rows.setdefault(step, {})[cell] = _decoded(value)
        joined = ((step, with_matrices(rows[step])) for step in sorted(rows))
        return [(step, row[key]) for step, row in joined if key in row]

    def media_files(self, last: int = LAST_STEP) -> set[str]:
        """The files that the rows up to `last` name. It reads the whole history."""
        sql = f"SELECT substr(value, -60) FROM points WHERE {_IS_MEDIA} AND step <= ?"
        return {name for (end,) in self.query(sql, (last,)) if (name := file_named_in(end))}

    def _cells(self, key: str) -> list[str]:
        if rows := matrices(self.keys()).get(key):
            return [cell for row in rows for cell in row]
        hint = "Read it with series()." if key in self.keys() else suggest(key, self.media_keys())
        raise MissingKeyError(f"The log has no media under {key!r}. {hint}")

    def last(self, key: str) -> Any:
        if rows := self.query(f"SELECT value {_OF_KEY} ORDER BY step DESC LIMIT 1", (key,)):
            return _decoded(rows[0][0])
        raise self._missing(key)

    def best(self, key: str, mode: str) -> Point | None:
        """The earliest point with the lowest or the highest finite value."""
        order = f"value {'DESC' if mode == 'max' else 'ASC'}, step"
        sql = f"SELECT step, value {_OF_KEY} AND {_FINITE} ORDER BY {order} LIMIT 1"
        return next(iter(self.query(sql, (key,))), None)

    def series(self, key: str) -> Series:
        import numpy as np  # The command line starts faster without NumPy.

        sql = f"SELECT step, value {_OF_KEY} AND step > ? ORDER BY step LIMIT {_PIECE}"
        steps: list[NDArray[Any]] = []
        values: list[NDArray[Any]] = []
        while piece := self.query(sql, (key, int(steps[-1][-1]) if steps else -1)):
            steps.append(np.fromiter(map(itemgetter(0), piece), np.int64, len(piece)))
            column = list(map(itemgetter(1), piece))
            if str in set(map(type, column)):
                values.append(np.array(list(map(_decoded, column)), object))
            else:
                values.append(np.array(column, np.float64))
            if len(piece) < _PIECE:
                break
        if not steps:
            raise self._missing(key)
        return Series(np.concatenate(steps), np.concatenate(values))

    def points(
        self, key: str, first: int = 0, last: int = LAST_STEP, limit: int = -1
    ) -> list[Point]:
        sql = f"SELECT step, value {_IN_RANGE} ORDER BY step LIMIT ?"
        return [(step, _decoded(x)) for step, x in self.query(sql, (key, first, last, limit))]

    def point_before(self, key: str, step: int) -> list[Point]:
        """The nearest one, or none."""
        sql = f"SELECT step, value {_OF_KEY} AND step < ? ORDER BY step DESC LIMIT 1"
        return [(n, _decoded(x)) for n, x in self.query(sql, (key, step))]

    def has_more_points(self, key: str, first: int, last: int, *, than: int) -> bool:
        return bool(self.query(f"SELECT 1 {_IN_RANGE} LIMIT 1 OFFSET ?", (key, first, last, than)))

    def spaced_points(self, key: str, first: int, last: int, width: int) -> list[Point]:
        """The first point from each multiple of `width` on. Each costs one look-up, and no scan."""
        span = (first - first % width, width, width, last, key, first)
        return [(n, _decoded(x)) for n, x in dict(self.query(_SPACED, span)).items() if n <= last]

    def newest_texts(self, key: str, count: int, length: int) -> list[Point]:
        sql = f"SELECT step, substr(value, 1, ?) {_OF_KEY} AND typeof(value) = 'text'"
        return self.query(f"{sql} ORDER BY step DESC LIMIT ?", (length, key, count))

    def last_in_each_epoch(self, keys: Sequence[str]) -> dict[tuple[str, int], Value]:
        """The last value of each key within each finished epoch that has one."""
        values: dict[tuple[str, int], Value] = {}
        for start in range(0, len(keys), _KEYS_PER_QUERY):
            some = keys[start : start + _KEYS_PER_QUERY]
            rows = self.query(_LAST_IN_EACH_EPOCH.format(",".join("?" * len(some))), some)
            values |= {(key, epoch): _decoded(value) for key, epoch, value in rows}
        return values

    def step_bounds(self, key: str, first: int, last: int) -> tuple[int, int] | None:
        """The first and the last step in the range at which `key` has a value."""
        bounds = f"(SELECT min(step) {_IN_RANGE}), (SELECT max(step) {_IN_RANGE})"
        span = (key, first, last)
        rows = self.query(f"SELECT {bounds} FROM keys WHERE key = ?", (*span, *span, key))
        if not rows:
            raise self._missing(key)
        low, high = rows[0]
        return None if low is None else (low, high)

    def extremes(self, key: str, first: int, last: int) -> tuple[list[Point], float | None]:
        """The lowest, the highest and the first non-finite point, and the finite values' mean."""

        def first_where(condition: str, *values: float) -> list[Point]:
            sql = f"SELECT step, value {_IN_RANGE} AND {condition} ORDER BY step LIMIT 1"
            return [(n, _decoded(x)) for n, x in self.query(sql, (key, first, last, *values))]

        totals = f"SELECT min(value), max(value), avg(value), count(*) - count(value) {_IN_RANGE}"
        [(low, high, mean, nans)] = self.query(totals, (key, first, last))
        kept = []
        if nans or isinstance(high, str) or low == -math.inf or high == math.inf:
            # Filtering every range would slow the usual case.
            kept = first_where(_NOT_FINITE)
            [(low, high, mean, _)] = self.query(f"{totals} AND {_FINITE}", (key, first, last))
        if low is not None:
            kept += first_where("value = ?", low) + first_where("value = ?", high)
        return kept, mean

    def peaks(self, key: str, first: int, last: int, width: int) -> list[Point]:
        """For each `width` steps: the last of them, and the number furthest from zero or NaN."""
        columns = f"max(step), min(value), max(value), max({_NOT_FINITE})"
        sql = f"SELECT {columns} {_IN_RANGE} AND typeof(value) != 'text' GROUP BY step / ?"
        return [
            (step, math.nan if not_finite else max(high, low, key=abs))
            for step, low, high, not_finite in self.query(sql, (key, first, last, width))
        ]

    def steps_used(self, first: int = 0) -> tuple[int, int] | None:
        """The first and the last step, from `first` on, at which any key has a value."""
        of_key = "FROM points WHERE key_id = id AND step >= ?"
        sql = f"SELECT min((SELECT min(step) {of_key})), max((SELECT max(step) {of_key})) FROM keys"
        [(low, high)] = self.query(sql, (first, first))
        return None if low is None else (low, high)

    def all_points(self, first: int, last: int) -> Iterator[tuple[str, int, Value]]:
        rows = self.query(f"SELECT key, step, value {_ALL_IN_RANGE}", (first, last))
        return ((key, step, _decoded(value)) for key, step, value in rows)

    def value_types(self, first: int, last: int) -> dict[str, type]:
        """For each key, the narrowest of int, float and str that holds its values in the range."""
        width = "max(CASE typeof(value) WHEN 'integer' THEN 0 WHEN 'text' THEN 2 ELSE 1 END)"
        rows = self.query(f"SELECT key, {width} {_ALL_IN_RANGE} GROUP BY id", (first, last))
        return {key: VALUE_TYPES[index] for key, index in rows}

    def _missing(self, key: str) -> MissingKeyError:
        return MissingKeyError(f"The log has no key {key!r}. {suggest(key, self.keys())}")


def _decoded(value: Any) -> Any:
    return math.nan if value is None else value
