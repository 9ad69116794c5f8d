"""A metric whose value is a matrix has a key for each cell. Displays show those as one `Matrix`."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

_CELL = re.compile(r"(.+/metric/.+)/(0|[1-9][0-9]{0,3})/(0|[1-9][0-9]{0,3})")
_MAX_CELLS = 1024 * 1024


def matrices(keys: Iterable[str]) -> dict[str, list[list[str]]]:
    """The cells' keys by row, for each `<set>/metric/<name>` that has every `/<row>/<column>`."""
    keys = list(keys)
    places: dict[str, list[tuple[int, int]]] = {}
    for key in keys:
        if key[-1:].isdigit() and (cell := _CELL.fullmatch(key)):
            places.setdefault(cell[1], []).append((int(cell[2]), int(cell[3])))
    found = {}
    for name, cells in places.items():
        height, width = (max(axis) + 1 for axis in zip(*cells, strict=True))
        if min(height, width) > 1 and len(cells) == height * width <= _MAX_CELLS:
            found[name] = [[f"{name}/{i}/{j}" for j in range(width)] for i in range(height)]
    return {name: found[name] for name in sorted(found.keys() - keys)} if found else {}


def without_cells(keys: Iterable[str]) -> list[str]:
    keys = list(keys)
    cells = {key for rows in matrices(keys).values() for row in rows for key in row}
    return [key for key in keys if key not in cells]


def with_matrices(row: Mapping[str, Any]) -> dict[str, Any]:
    """A row of the log, with a `Matrix` in the place of its cells."""
    joined = dict(row)
    for name, rows in matrices(row).items():
        if all(isinstance(row[key], int | float) for keys in rows for key in keys):
            from stoker._media.tables import Matrix  # It imports NumPy.

            joined[name] = Matrix([[joined.pop(key) for key in keys] for keys in rows])
    return joined
