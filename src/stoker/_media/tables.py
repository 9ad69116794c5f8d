"""Rows and columns: of numbers alone, or of any cells."""

import json
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from stoker._errors import InvalidTypeError, InvalidValueError
from stoker._media.arrays import to_array
from stoker._media.base import Media

MAX_MATRIX_CELLS = 1024 * 1024
_MAX_TABLE_CELLS, _MAX_CHARACTERS = 100_000, 5_000_000


class Matrix(Media):
    """A matrix of numbers, such as a confusion matrix. It is drawn as a heat map.

    Its `data` is float64, and may contain NaN.

    Args:
        data: A tensor, an array, a list of lists, or a pandas `DataFrame`, whose labels are used.
        caption: A text to show with it.
        labels: The names of the rows. In a square matrix, they also name the columns.
        column_labels: The names of the columns, if they differ from those of the rows.
    """

    _suffix = ".json"

    def __init__(
        self,
        data: Any,
        caption: str = "",
        *,
        labels: Iterable[Any] | None = None,
        column_labels: Iterable[Any] | None = None,
    ) -> None:
        array = to_array(data, "A Matrix", MAX_MATRIX_CELLS, "Log it as an Image.")
        if array.ndim != 2:
            raise InvalidValueError(
                f"A Matrix has two dimensions, but the shape is {array.shape}. Reshape it, or log "
                "each matrix under a key of its own."
            )
        height, width = array.shape
        if hasattr(data, "itertuples") and labels is None:
            labels = data.index
            column_labels = data.columns if column_labels is None else column_labels
        rows = _names("labels", labels, height, "rows")
        if column_labels is None and height == width:
            column_labels = rows
        columns = _names("column_labels", column_labels, width, "columns")
        parts = {"data": array.astype(np.float64), "labels": rows, "column_labels": columns}
        super().__init__(caption, {"shape": [height, width]}, **parts)

    @property
    def labels(self) -> list[str]:
        """The names of the rows, by default their numbers."""
        return list(self._parts["labels"])

    @property
    def column_labels(self) -> list[str]:
        """The names of the columns."""
        return list(self._parts["column_labels"])

    def _encode(self) -> bytes:
        return _to_json(self._parts)

    def _decode(self) -> dict[str, Any]:
        parts = json.loads(self.to_bytes())
        return parts | {"data": np.array(parts["data"], np.float64)}


class Table(Media):
    """A table of numbers, text and `None`, such as prompts beside their completions.

    Its `data` is an array of objects, of shape `(rows, columns)`.

    Args:
        data: A list of rows (each a list or a dict), a dict of columns, an array, a tensor, or a
            pandas `DataFrame`, whose index is left out.
        caption: A text to show with it.
        columns: The column headings, if the data has none.
    """

    _suffix = ".json"

    def __init__(
        self, data: Any, caption: str = "", *, columns: Iterable[Any] | None = None
    ) -> None:
        own, rows = _rows_of(data)
        if own is not None and columns is not None:
            raise InvalidValueError("This Table's data names its columns, so leave columns= out.")
        names = own if columns is None else _listed("columns", columns)
        width = len(rows[0] if rows else names or ())
        headings = _names("columns", names, width, "columns")
        if len(rows) * width > _MAX_TABLE_CELLS:
            raise InvalidValueError(
                f"A Table has at most {_MAX_TABLE_CELLS:,} cells, not {len(rows) * width:,}. Log "
                "some of its rows."
            )
        for index, row in enumerate(rows):
            if len(row) != width:
                raise InvalidValueError(
                    f"This Table's row {index} has {len(row)} cells, but its first has {width}."
                )
        cells = [[_cell(x, name) for x, name in zip(row, headings, strict=True)] for row in rows]
        _require_short(x for row in cells for x in row)
        array = np.array(cells, object).reshape(len(rows), width)
        super().__init__(caption, {"shape": list(array.shape)}, data=array, columns=headings)

    @property
    def columns(self) -> list[str]:
        """The column headings, by default their numbers."""
        return list(self._parts["columns"])

    def _encode(self) -> bytes:
        return _to_json(self._parts)

    def _decode(self) -> dict[str, Any]:
        parts = json.loads(self.to_bytes())
        return parts | {"data": np.array(parts["data"], object).reshape(self._facts["shape"])}


def _to_json(parts: dict[str, Any]) -> bytes:
    return json.dumps(parts | {"data": parts["data"].tolist()}, separators=(",", ":")).encode()


def _listed(argument: str, names: Any) -> list[Any]:
    # A set has no order, and a dict may go from number to name or back: any guess could mislabel.
    if isinstance(names, str | set | frozenset | Mapping) or not isinstance(names, Iterable):
        raise InvalidTypeError(f"{argument} must be a list of names, in order, not {names!r:.60}.")
    return list(_plain(names))


def _names(argument: str, names: Any, count: int, of: str) -> list[str]:
    listed = list(map(str, range(count) if names is None else _listed(argument, names)))
    if len(listed) != count:
        raise InvalidValueError(f"{argument} has {len(listed)} names, but there are {count} {of}.")
    _require_short(listed)
    return listed


def _require_short(cells: Iterable[Any]) -> None:
    if (length := sum(len(x) for x in cells if isinstance(x, str))) > _MAX_CHARACTERS:
        raise InvalidValueError(
            f"A Table or a Matrix has at most {_MAX_CHARACTERS:,} characters of text, not "
            f"{length:,}. Shorten the texts, or log fewer rows."
        )


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _rows_of(data: Any) -> tuple[list[Any] | None, list[Any]]:
    """The headings, if the data has them, and the rows."""
    if hasattr(data, "itertuples"):
        return list(data.columns), list(data.itertuples(index=False, name=None))
    if isinstance(data, Mapping):
        columns = [_items(column, f"column {name!r}") for name, column in data.items()]
        if len(lengths := sorted(set(map(len, columns)))) > 1:
            raise InvalidValueError(f"This Table's columns differ in length: {lengths}.")
        return list(data), list(zip(*columns, strict=True))
    rows = _items(data, "data")
    if rows and all(isinstance(row, Mapping) for row in rows):
        names = list(dict.fromkeys(name for row in rows for name in row))
        return names, [[row.get(name) for name in names] for row in rows]
    return None, [_items(row, f"row {index}") for index, row in enumerate(rows)]


def _items(value: Any, what: str) -> list[Any]:
    value = _plain(value)
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise InvalidTypeError(
            f"A Table is a list of rows or a dict of columns, but its {what} is a "
            f"{type(value).__name__}, not a list."
        )
    return list(value)


def _cell(value: Any, column: str) -> Any:
    value = _plain(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise InvalidTypeError(
        f"A Table's cell must be a number, a string or None, but the column {column!r} has a "
        f"{type(value).__name__}. Turn it into text, or log it under a key of its own."
    )
