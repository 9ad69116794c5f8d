"""How values are spread."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker._errors import InvalidValueError, require_count
from stoker._media.arrays import finite_range, to_array
from stoker._media.base import Media

_MAX_BINS = 512
_PIECE = 1 << 20


class Histogram(Media):
    """A histogram with equal bins, from the lowest value to the highest.

    Its `data` holds the counts. They are stored in the history itself, not in a file.

    Args:
        data: The values, as a tensor, an array or a list of any shape.
        caption: A text to show with it.
        bins: The number of bins, at most 512. If all values are equal, there is one bin.
    """

    def __init__(self, data: Any, caption: str = "", *, bins: int = 64) -> None:
        if (bins := require_count("bins", bins)) > _MAX_BINS:
            raise InvalidValueError(f"A Histogram has at most {_MAX_BINS} bins, not {bins:,}.")
        values = to_array(data, "A Histogram").ravel("K")
        low, high = finite_range(values, "A Histogram", "Leave them out: x[x.isfinite()].")
        counts = np.array([values.size])
        with np.errstate(all="ignore"):
            has_room = (np.diff(np.linspace(low, high, bins + 1)) > 0).all()
        if has_room:
            # Float32 could not tell close edges apart, and a float64 copy of all takes memory.
            pieces = (values[n : n + _PIECE].astype(float) for n in range(0, values.size, _PIECE))
            counts = np.sum([np.histogram(x, bins, (low, high))[0] for x in pieces], axis=0)
        super().__init__(caption, {"range": [low, high], "counts": counts.tolist()}, data=counts)

    @property
    def edges(self) -> NDArray[Any]:
        """The edges of the bins. There is one more edge than there are bins."""
        low, high = self._facts["range"]
        bins = len(self._facts["counts"])
        return np.linspace(low, high, bins + 1) if bins > 1 else np.array([low, high])

    def _encode(self) -> bytes:
        return json.dumps({"edges": self.edges.tolist(), "counts": self.data.tolist()}).encode()

    def _decode(self) -> dict[str, Any]:
        return {"data": np.array(self._facts["counts"], np.int64)}
