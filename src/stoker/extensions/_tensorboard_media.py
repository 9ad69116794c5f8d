"""Media values as the values of TensorBoard's summaries."""

import html
import re
from typing import Any

import numpy as np

from stoker._errors import import_extra
from stoker._media.base import Media
from stoker._run.values import storable
from stoker._text import format_cell
from stoker.media import Audio, Histogram, Image, Matrix, Table

_CELL, _MOST_LABELLED, _SIDE = 36, 32, 512
_LOW, _HIGH, _NOT_FINITE = np.array([247, 251, 255]), np.array([8, 69, 148]), (214, 51, 132)


def to_summary(key: str, value: Media) -> dict[str, Any]:
    summary = {"tag": key, "metadata": {"summary_description": _escaped(value.caption)}}
    if isinstance(value, Table):
        cells = [*value.columns, *map(format_cell, value.data.flat)]
        shape = {"dim": [{"size": len(value.data) + 1}, {"size": len(value.columns)}]}
        texts = [_escaped(cell).encode() for cell in cells]
        summary["metadata"]["plugin_data"] = {"plugin_name": "text"}  # type: ignore[index]
        tensor = {"dtype": "DT_STRING", "string_val": texts, "tensor_shape": shape}
        return summary | {"tensor": tensor}
    if isinstance(value, Histogram):
        counts, edges = value.data, value.edges
        middles = edges[:-1] / 2 + edges[1:] / 2
        totals = {"num": counts.sum(), "sum": counts @ middles, "sum_squares": counts @ middles**2}
        bins = {"bucket_limit": edges[1:].tolist(), "bucket": counts.tolist()}
        return {"tag": key, "histo": {"min": edges[0], "max": edges[-1], **totals, **bins}}
    if isinstance(value, Audio):
        sound = {"sample_rate": value.sample_rate, "num_channels": value.data.ndim}
        file = {"encoded_audio_string": value.to_bytes(), "content_type": "audio/wav"}
        return summary | {"audio": sound | file | {"length_frames": len(value.data)}}
    image = heat_map(value) if isinstance(value, Matrix) else value
    height, width, channels = np.atleast_3d(image.data).shape
    size = {"height": height, "width": width, "colorspace": channels}
    return summary | {"image": size | {"encoded_image_string": image.to_bytes()}}


def heat_map(matrix: Matrix) -> Image:
    """A small matrix gets its labels and its numbers."""
    pillow = import_extra("PIL.Image", "media", "Drawing a Matrix")
    from PIL import ImageDraw

    data, is_finite = matrix.data, np.isfinite(matrix.data)
    low, high = (data[is_finite].min(), data[is_finite].max()) if is_finite.any() else (0, 0)
    shares = (np.where(is_finite, data, low) - low) / (high - low or 1)
    colours = np.where(is_finite[..., None], _LOW + shares[..., None] * (_HIGH - _LOW), _NOT_FINITE)
    is_small = max(data.shape) <= _MOST_LABELLED
    cell = _CELL if is_small else max(1, _SIDE // max(data.shape))
    pixels = colours.astype(np.uint8).repeat(cell, 0).repeat(cell, 1)
    if not is_small:
        return Image(pixels, layout="HWC")
    labels = [[storable(x)[:16] for x in axis] for axis in (matrix.labels, matrix.column_labels)]
    left, top = (10 + 6 * max(map(len, axis)) for axis in labels)
    picture = pillow.new("RGB", (top + pixels.shape[0], left + pixels.shape[1]), "white")

    def write(x: int, y: int, text: str, colour: str, anchor: str) -> None:
        ImageDraw.Draw(picture).text((x, y), " ".join(text.split()), colour, anchor=anchor)

    for j, label in enumerate(labels[1]):  # These are written while the picture lies on its side.
        write(pixels.shape[0] + 4, left + j * cell + cell // 2, label, "black", "lm")
    picture = picture.rotate(90, expand=True)
    picture.paste(pillow.fromarray(pixels), (left, top))
    for i, label in enumerate(labels[0]):
        write(left - 4, y := top + i * cell + cell // 2, label, "black", "rm")
        for j, number in enumerate(data[i]):
            text = f"{number:.0f}" if number.is_integer() and abs(number) < 1e5 else f"{number:.2g}"
            colour = "white" if shares[i, j] > 0.5 else "black"
            write(left + j * cell + cell // 2, y, text, colour, "mm")
    return Image(picture)


def _escaped(text: str) -> str:
    """TensorBoard reads text as Markdown."""
    plain = html.escape(storable(text), quote=False)
    return re.sub(r"[\\`*_{}\[\]()#+\-.!|\n]", lambda mark: f"&#{ord(mark[0])};", plain)
