"""An image, from whatever holds one."""

import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker._errors import InvalidValueError, import_extra, require_choice, require_count
from stoker._media.arrays import finite_range, to_array
from stoker._media.base import Media

_MAX_PIXELS = 4096 * 4096
_LAYOUTS = ("HW", "CHW", "HWC", "NHW", "NCHW", "NHWC")
_CHANNELS = (1, 3, 4)
_GAP, _GAP_GREY = 2, 128
_ROUNDING = 1e-3  # Resizing and undoing a normalization leave values just outside the range.
_SHRINK = "Scale it down, or log fewer images."


class Image(Media):
    """An image, or a batch of images as one grid. It is copied at once, and stored as PNG.

    Its `data` is uint8, of shape `(height, width)` for a gray image, and otherwise with 3 or 4
    channels last.

    Args:
        data: A tensor, an array, a Pillow image, a list of these, or a Matplotlib figure. The
            channels are gray, RGB or RGBA.
        caption: A text to show with it.
        value_range: The values of black and white, such as `(-1, 1)`. Values outside it are
            clipped. `"auto"` uses the lowest and the highest value. By default, floats must be from
            0 to 1, and integers from 0 to 255.
        layout: The order of the dimensions, if the shape is ambiguous: `"HW"`, `"CHW"` or `"HWC"`,
            or for a batch `"NHW"`, `"NCHW"` or `"NHWC"`.
        columns: The number of images per row of the grid. By default the grid is nearly square.

    Example:
        ```python
        log.current_row["samples"] = Image(generated, "EMA weights", value_range=(-1, 1))
        ```
    """

    _suffix = ".png"

    def __init__(
        self,
        data: Any,
        caption: str = "",
        *,
        value_range: tuple[float, float] | str | None = None,
        layout: str | None = None,
        columns: int | None = None,
    ) -> None:
        require_choice("layout", layout, (None, *_LAYOUTS))
        pillow = _pillow()
        if hasattr(data, "savefig"):
            data.savefig(file := io.BytesIO(), format="png")
            data = pillow.open(file)
        is_list = isinstance(data, list | tuple)
        if isinstance(data, pillow.Image):
            data, layout = _from_pillow(data), "HWC"
        elif is_list and data and all(isinstance(each, pillow.Image) for each in data):
            data, layout = [_from_pillow(each) for each in data], "NHWC"
        elif is_list and data and getattr(data[0], "ndim", 0) == 2:
            layout = layout or "NHW"  # Three gray images are not the channels of one.
        array = to_array(data, "An Image", 4 * _MAX_PIXELS, _SHRINK)
        batch = _as_batch(array, layout or _layout_of(array.shape))
        pixels = _grid(_to_bytes(batch, value_range), columns)
        super().__init__(caption, {"shape": list(pixels.shape)}, data=pixels)

    def _encode(self) -> bytes:
        _pillow().fromarray(self._parts["data"]).save(file := io.BytesIO(), "PNG", compress_level=3)
        return file.getvalue()

    def _decode(self) -> dict[str, Any]:
        return {"data": np.array(_pillow().open(io.BytesIO(self.to_bytes()), formats=["PNG"]))}

    def _repr_png_(self) -> bytes:
        return self.to_bytes()


def _pillow() -> Any:
    return import_extra("PIL.Image", "media", "An Image")


def _from_pillow(image: Any) -> NDArray[Any]:
    if image.mode not in ("1", "L", "RGB", "RGBA", "F") and not image.mode.startswith("I"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return np.atleast_3d(np.asarray(image))


def _layout_of(shape: tuple[int, ...]) -> str:
    fitting = [
        layout
        for layout in _LAYOUTS
        if layout != "NHW" and len(layout) == len(shape)
        if "C" not in layout or shape[layout.index("C")] in _CHANNELS
    ]
    if len(fitting) > 1:
        raise InvalidValueError(
            f"An Image of shape {shape} may have its channels first or last. Say which, with "
            f"layout={fitting[0]!r} or layout={fitting[1]!r}."
        )
    if not fitting:
        hint = "For a batch of gray images, pass layout='NHW'." if len(shape) == 3 else ""
        raise InvalidValueError(
            "An Image is height by width, with 1, 3 or 4 channels before or after those, and "
            f"perhaps a batch in front. The shape {shape} is not. {hint or 'Reshape it.'}"
        )
    return fitting[0]


def _as_batch(array: NDArray[Any], layout: str) -> NDArray[Any]:
    """In the layout NHWC."""
    if array.ndim != len(layout) or (
        "C" in layout and array.shape[layout.index("C")] not in _CHANNELS
    ):
        raise InvalidValueError(
            f"The shape {array.shape} does not fit layout={layout!r}, which has {len(layout)} "
            "dimensions. An Image has 1, 3 or 4 channels."
        )
    for axis in "NC":
        if axis not in layout:
            array, layout = array[None], axis + layout
    return array.transpose([layout.index(axis) for axis in "NHWC"])


def _to_bytes(batch: NDArray[Any], value_range: Any) -> NDArray[np.uint8]:
    low, high = finite_range(batch, "An Image", "Find their cause, or replace them: nan_to_num.")
    black: float
    white: float
    if value_range is None:
        black, white = 0, (255 if batch.dtype.kind in "iu" else 1)
        if low < -_ROUNDING or high > white + _ROUNDING:
            raise InvalidValueError(
                f"An Image of {batch.dtype.name} has values from 0 to {white}, but these go from "
                f"{low:.4g} to {high:.4g}. Say what is black and white, as in value_range=(-1, 1), "
                "or pass value_range='auto'."
            )
    elif isinstance(value_range, str) and value_range == "auto":
        black, white = low, (high if high > low else math.inf)
    else:
        try:
            black, white = map(float, value_range)
        except (TypeError, ValueError):
            black = white = math.nan
        if not -math.inf < black < white < math.inf:
            raise InvalidValueError(
                "value_range must be 'auto', or the values of black and of white, such as (-1, "
                f"1); not {value_range!r}."
            )
    if batch.dtype == np.uint8 and (black, white) == (0, 255):
        return batch
    scaled = (batch.astype(np.promote_types(batch.dtype, np.float32)) - black) / (white - black)
    return np.rint(scaled.clip(0, 1) * 255).astype(np.uint8)


def _grid(batch: NDArray[np.uint8], columns: int | None) -> NDArray[np.uint8]:
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count)) if columns is None else require_count("columns", columns)
    columns = min(columns, count)
    shape = (-(-count // columns) * (height + _GAP) - _GAP, columns * (width + _GAP) - _GAP)
    if math.prod(shape) > _MAX_PIXELS:
        raise InvalidValueError(
            f"An Image has at most {_MAX_PIXELS:,} pixels, as 4096x4096 does, but this would be "
            f"{shape[0]}x{shape[1]}. {_SHRINK}"
        )
    grid = np.full((*shape, channels), _GAP_GREY, np.uint8)
    for index, image in enumerate(batch):
        top, left = index // columns * (height + _GAP), index % columns * (width + _GAP)
        grid[top : top + height, left : left + width] = image
    return grid[..., 0] if channels == 1 else grid
