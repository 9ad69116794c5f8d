"""Taking numbers from tensors, arrays and lists, without importing torch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker._errors import InvalidTypeError, InvalidValueError


def to_array(data: Any, what: str, most: float = np.inf, fix: str = "") -> NDArray[Any]:
    """Real numbers on the host. The result may share memory with `data`."""
    if (count := np.prod(getattr(data, "shape", ()), dtype=np.int64)) > most:
        raise _too_large(what, most, count, fix)  # It is refused before it leaves a GPU.
    try:
        array = _convert(data)
    except (TypeError, ValueError) as error:
        raise InvalidTypeError(
            f"{what} takes a tensor, an array or a list of items of one shape, but this "
            f"{type(data).__name__} is not one of those: {error}"
        ) from None
    if array.dtype.kind not in "biuf":
        raise InvalidTypeError(
            f"{what} takes real numbers, but this {type(data).__name__} holds {array.dtype.name}."
        )
    if not array.size:
        raise InvalidValueError(f"{what} was given no values: the shape is {array.shape}.")
    if array.size > most:
        raise _too_large(what, most, array.size, fix)
    return array


def finite_range(array: NDArray[Any], what: str, fix: str) -> tuple[float, float]:
    low, high = float(array.min()), float(array.max())
    if not (np.isfinite(low) and np.isfinite(high)):
        count = array.size - np.count_nonzero(np.isfinite(array))
        raise InvalidValueError(
            f"{what} cannot show NaN or infinity, and {count:,} of these {array.size:,} values "
            f"are. {fix}"
        )
    return low, high


def _too_large(what: str, most: float, count: Any, fix: str) -> InvalidValueError:
    return InvalidValueError(f"{what} holds at most {most:,} values, not {count:,}. {fix}")


def _convert(data: Any) -> NDArray[Any]:
    if hasattr(data, "detach"):
        if hasattr(data, "full_tensor"):
            raise TypeError("it is sharded. Call its full_tensor() on all ranks first.")
        data = data.detach().cpu().to_dense()
        # NumPy has no bfloat16 and no float8.
        return (data.float() if data.is_floating_point() and data.itemsize < 4 else data).numpy(
            force=True
        )
    if isinstance(data, list | tuple) and data and not np.isscalar(data[0]):
        items = [_convert(item) for item in data]
        if len({item.dtype.kind == "f" for item in items}) > 1 and items[0].ndim > 1:
            raise TypeError("it mixes integers and floats, whose ranges differ.")
        return np.stack(items)
    return np.asarray(data)
