"""The media that the page asks for. It asks by key and step, and so can name no file."""

import base64
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

from stoker._errors import MissingKeyError, RunFolderError
from stoker._media.base import facts_of, is_reference
from stoker._reports.examples import examples_title, hardest_rows
from stoker._reports.summary import to_strict_json
from stoker._run.keys import layer_of, visible
from stoker._run.reader import LAST_STEP, RunReader
from stoker._text import format_cell

T = TypeVar("T")

_HISTOGRAMS_DRAWN, _HISTOGRAMS_SAVED = 256, 64
_CELLS_SHOWN, _CELL_LENGTH = 5000, 5000
_STEPS_SAVED, _BYTES_SAVED = 100, 8_000_000
_FILE_TYPES = {"image": "image/png", "audio": "audio/wav"}


def media_listing(reader: RunReader) -> dict[str, Any]:
    """It reads one value of each key, so that a run opens as quickly with many as with none."""
    stepped, histograms = [], []
    for key, newest in reader.newest_media().items():
        if not visible([key]):
            continue
        if newest and newest.startswith('{"$media":"histogram"'):
            layer = (layer_of(key) or ("", None))[1] if key.endswith("/histogram") else None
            title = key if layer is None else key.partition("/")[0]
            histograms.append({"key": key, "title": title, "layer": layer})
        else:
            stepped.append(key)
    hardest = hardest_rows(reader)
    examples = {"hardest": hardest, "hardest_title": examples_title(reader) if hardest else None}
    return {"media": stepped, "histograms": histograms, **examples}


def steps_answer(reader: RunReader, key: str, *_: int) -> dict[str, Any]:
    """Each step has a checksum, by which the page knows what it has already."""
    points = [(step, text) for step, text in reader.points(key) if is_reference(text)]
    if not points:
        return {"steps": reader.media_steps(key), "ids": []}
    return {"steps": [n for n, _ in points], "ids": [zlib.crc32(x.encode()) for _, x in points]}


def item_answer(reader: RunReader, key: str, step: int, *_: int) -> dict[str, Any]:
    if not (found := reader.media(key, step, step)):
        raise MissingKeyError(f"{key!r} has no value at step {step}.")
    value = found[0][1]
    facts = facts_of(value)
    kind = facts["$media"]
    if "file" in facts and reader.run_dir:
        # Reading checks the content against the name too.
        own = reader.run_dir.resolve() / facts["file"]
        if own.exists() and own.resolve() != own:  # A matrix metric has no file.
            raise RunFolderError(
                f"{facts['file']} is behind a link, which the viewer never follows."
            )
    item = {"step": step, "kind": kind, "caption": value.caption, "shape": facts.get("shape")}
    if kind in _FILE_TYPES:
        content = base64.b64encode(value.to_bytes()).decode()
        return item | {"source": f"data:{_FILE_TYPES[kind]};base64,{content}"}
    if kind == "matrix":
        return item | {"rows": value.data.tolist(), "labels": [value.labels, value.column_labels]}
    if kind == "table":
        rows = value.data[: max(1, _CELLS_SHOWN // max(1, len(value.columns)))]
        numeric = [not any(isinstance(x, str) for x in column) for column in rows.T]
        texts = [[_cut(format_cell(x)) for x in row] for row in rows]
        return item | {"rows": texts, "columns": value.columns, "numeric": numeric}
    return {"error": "This is a histogram. Give it a key of its own to see it."}


def histograms_answer(
    reader: RunReader,
    key: str,
    first: int = 0,
    last: int = LAST_STEP,
    most: int = _HISTOGRAMS_DRAWN,
) -> dict[str, Any]:
    steps = [step for step in reader.media_steps(key) if first <= step <= last]
    samples = []
    for step in _spread(steps, most):
        for _, value in reader.media(key, step, step):
            if (facts := facts_of(value))["$media"] == "histogram":
                shown = {name: facts[name] for name in ("range", "counts", "caption")}
                samples.append({"step": step, **shown})
    return {"samples": samples}


def saved_media(reader: RunReader, run: dict[str, Any]) -> dict[str, Any]:
    """For a report: the answers about each key that `media_listing` has named."""
    keys = [each["key"] for each in run["histograms"]]
    return {
        "steps": [[key, _saved_items(reader, key)] for key in run["media"]],
        "histograms": [[x, histograms_answer(reader, x, most=_HISTOGRAMS_SAVED)] for x in keys],
    }


def _saved_items(reader: RunReader, key: str) -> dict[str, Any]:
    def item(step: int) -> dict[str, Any]:
        try:
            return item_answer(reader, key, step)
        except RunFolderError as error:
            return {"error": str(error)}

    steps, most = reader.media_steps(key), _STEPS_SAVED
    while True:
        items, size = [], 0
        for step in (kept := _spread(steps, most)):
            items.append(item(step))
            if (size := size + len(to_strict_json(items[-1]))) > _BYTES_SAVED and most > 1:
                most = max(1, len(items) - 1)
                break
        else:
            return {"steps": kept, "ids": kept, "items": items, "total": len(steps)}


def _spread(items: Sequence[T], most: int) -> list[T]:
    """Evenly, with the last and, if there is room, the first."""
    if len(items) <= most or most == 1:
        return list(items[-most:])
    return [items[round(n * (len(items) - 1) / (most - 1))] for n in range(most)]


def _cut(text: str) -> str:
    return text if len(text) <= _CELL_LENGTH else f"{text[:_CELL_LENGTH]}…"
