"""Typed, immutable views of a log, one for each epoch."""

import inspect
import math
from collections.abc import Iterable
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, Self

from stoker._errors import InvalidTypeError, MissingKeyError, suggest
from stoker._log.history import History, reader_of
from stoker._reports.archive import add_table
from stoker._reports.atomic_write import FilePath, file_path
from stoker._reports.spreadsheet import csv_line, write_csv
from stoker._run.values import Value, to_value
from stoker._text import format_number, printable

_EMPTY = {"float": math.nan, "int": 0, "str": "", "bool": False}


@dataclass(frozen=True)
class Record:
    """The base class of records. Subclass it as a frozen dataclass whose fields name log keys.

    A field's metadata can hold `key` (by default the field's name), `convert` (a function of the
    logged value) and `optional` (if true, the log need not have the key).

    Example:
        ```python
        @dataclass(frozen=True)
        class VaeRecord(Record):
            kl: float = field(metadata={"key": "valid/loss/kl"})
        ```
    """

    epoch: int

    @classmethod
    def from_log(cls, log: History, *, valid: str = "valid") -> list[Self]:
        """Return one record per finished epoch, with each key's last value in that epoch.

        If the epoch has no value for a key, the field is as in `empty()`.

        Args:
            log: What `fit` or `open_run` returns.
            valid: The name of the `Validation` that keys starting with `valid/` are read from.
        """
        epochs, known = reader_of(log).epoch_ends(), log.keys()
        sources = {spec: _key_of(spec, valid) for spec in _fields_of(cls) if spec.name != "epoch"}
        if not epochs:
            return []
        if valid != "valid" and not any(key.startswith(f"{valid}/") for key in known):
            names = {key.removesuffix("/loss") for key in known if key.endswith("/loss")}
            raise MissingKeyError(f"The log has no validation {valid!r}. {suggest(valid, names)}")
        for spec, key in sources.items():
            optional = spec.metadata.get("optional", spec.default is not MISSING)
            if key not in known and not optional:
                raise MissingKeyError(
                    f"{cls.__name__}.{spec.name} reads {key!r}, which the log does not have. "
                    + suggest(key, known)
                )
        logged = reader_of(log).last_in_each_epoch(list(sources.values()))

        def read(spec: Field[Any], epoch: int) -> Any:
            if (value := logged.get((sources[spec], epoch))) is None:
                return _empty_value(spec)
            return spec.metadata["convert"](value) if "convert" in spec.metadata else value

        return [cls(n, **{spec.name: read(spec, n) for spec in sources}) for n in epochs]

    @classmethod
    def empty(cls) -> Self:
        """Return a placeholder. Each field has its default, or else NaN, 0, `""` or `None`."""
        return cls(**{spec.name: _empty_value(spec) for spec in _fields_of(cls)})

    @property
    def report(self) -> str:
        """The record as one readable line."""
        return "  ".join(
            f"{name.replace('_', ' ')} "
            f"{printable(value) if isinstance(value, str) else format_number(value)}"
            for name, value in _values_of(self).items()
            if value is not None
        )

    @property
    def csv(self) -> str:
        """The record as one CSV line, without a line ending. Line breaks in text are escaped."""
        values = _values_of(self).values()
        return csv_line(printable(value) if isinstance(value, str) else value for value in values)

    @classmethod
    def write_csv(cls, records: Iterable[Self], path: FilePath) -> None:
        """Write a header and one line for each of `records`, replacing any file at `path`."""
        lines = [record.csv for record in cls._checked(records)]
        write_csv([csv_line(spec.name for spec in _fields_of(cls)), *lines], file_path(path))

    @classmethod
    def write_hdf(cls, records: Iterable[Self], path: FilePath, dataset: str, run: str) -> str:
        """Add records to a shared HDF5 archive, under the key `<dataset>/<run>/<record type>`.

        Args:
            records: The records. They replace what that key held.
            path: The archive's file.
            dataset: The first part of the key.
            run: The second part of the key.

        Returns:
            The key, for `pandas.read_hdf(path, key)`.
        """
        rows = [_values_of(record) for record in cls._checked(records)]
        columns = {
            spec.name: [math.nan if row[spec.name] is None else row[spec.name] for row in rows]
            for spec in _fields_of(cls)
        }
        return add_table(file_path(path), (dataset, run, cls.__name__), columns)

    @classmethod
    def _checked(cls, records: Iterable[Self]) -> list[Self]:
        if not isinstance(records, Iterable) or isinstance(records, str):
            raise InvalidTypeError(f"Give a list of records, not a {type(records).__name__}.")
        records = list(records)
        if others := [type(record).__name__ for record in records if type(record) is not cls]:
            raise InvalidTypeError(
                f"A table of {cls.__name__} cannot hold a {others[0]}. "
                "Write each type of record through its own class."
            )
        return records


@dataclass(frozen=True)
class CostRecord(Record):
    """An epoch's last learning rate and its mean losses, for any kind of model."""

    learning_rate: float = field(metadata={"key": "batch/lr", "optional": True})
    train_cost: float = field(metadata={"key": "train/loss"})
    valid_cost: float = field(metadata={"key": "valid/loss", "optional": True})


def _complement(accuracy: float) -> float:
    return 1 - accuracy


@dataclass(frozen=True)
class ClassificationRecord(CostRecord):
    """A `CostRecord` with each set's plain cross-entropy and misclassification rate (0 to 1)."""

    train_cross_entropy: float = field(metadata={"key": "train/loss/nll"})
    valid_cross_entropy: float = field(metadata={"key": "valid/loss/nll", "optional": True})
    train_misclassification: float = field(
        metadata={"key": "train/metric/accuracy", "convert": _complement}
    )
    valid_misclassification: float = field(
        metadata={"key": "valid/metric/accuracy", "convert": _complement, "optional": True}
    )


def _key_of(spec: Field[Any], valid: str) -> str:
    key = spec.metadata.get("key", spec.name)
    return valid + key.removeprefix("valid") if key.startswith("valid/") else key


def _empty_value(spec: Field[Any]) -> Any:
    if spec.default is not MISSING:
        return spec.default
    return _EMPTY.get(getattr(spec.type, "__name__", str(spec.type)))  # Annotations may be text.


def _values_of(record: Record) -> dict[str, Value | None]:
    values = {spec.name: getattr(record, spec.name) for spec in _fields_of(type(record))}
    return {name: None if x is None else to_value(name, x) for name, x in values.items()}


def _fields_of(cls: type[Record]) -> tuple[Field[Any], ...]:
    if inspect.get_annotations(cls) and "__dataclass_fields__" not in vars(cls):
        raise InvalidTypeError(f"Put @dataclass(frozen=True) above the class {cls.__name__}.")
    return fields(cls)
