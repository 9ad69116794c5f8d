"""The data that the page asks for, as JSON data. Its shapes are private to the page."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stoker._media.base import is_reference
from stoker._reports import summary
from stoker._reports.downsample import downsample, downsample_together, sample
from stoker._run.annotations import ANNOTATIONS_FOLDER
from stoker._run.catalog import HOW_TO_MAKE_A_RUN
from stoker._run.folder import shown
from stoker._run.keys import chart_rank, charts, layer_of, visible
from stoker._run.matrices import without_cells
from stoker._run.reader import LAST_STEP, RunReader
from stoker._run.schema import HISTORY_FILE
from stoker._viewer.layer_rows import describe_rows
from stoker._viewer.media import media_listing

_CURVE_BUCKETS = 1500
_BAND_BUCKETS = 300
_LAYER_BUCKETS = 256
_AXIS_POINTS = 250
_TEXTS_SHOWN, _TEXT_LENGTH = 20, 5000


class RunTable:
    """The table of runs. A run is read again only if it trains or its files have changed."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._rows: dict[str, summary.Summary] = {}
        self._lock = threading.Lock()

    def answer(self, runs: Mapping[str, Path]) -> dict[str, Any]:
        with self._lock:  # A second reader waits for the first one's rows.
            rows = self._rows = {name: self._row(name, folder) for name, folder in runs.items()}
        names = {shown(folder): name for name, folder in runs.items()}
        for row in rows.values():
            if origin := row.get("origin"):
                origin["parent"] = names.get(origin["run"])
        return {
            "title": self._title,
            "runs": list(rows.values()),
            "differing": summary.differing_settings(rows.values()),
            "scores": summary.all_scores(rows.values()),
            "how_to": HOW_TO_MAKE_A_RUN,
        }

    def _row(self, name: str, folder: Path) -> summary.Summary:
        stamps = _stamps(folder)
        known = self._rows.get(name)
        if known and known["stamp"] == str(stamps) and known["state"] not in ("running", "damaged"):
            return known
        row = summary.summarize_folder(name, folder)
        del row["path"]
        row["scores"] = summary.shown_scores(row)
        # Send them as text, because JavaScript would round a 64-bit seed.
        row["settings"] = {key: summary.setting_text(x) for key, x in row["settings"].items()}
        return row | {"stamp": str(stamps), "changed": max(stamps, default=(0, 0))[0] / 1e9}


def run_answer(reader: RunReader) -> dict[str, Any]:
    """All about one run but its curves and heat maps, which this names."""
    run, status = summary.details(reader), reader.status()
    numbers = reader.number_keys()
    drawn = charts(without_cells(numbers))
    texts = sorted(set(visible(reader.keys())) - {*numbers, *reader.media_keys()})
    clock = [(step, seconds) for step, seconds in reader.clock() if step]
    epochs = [(step, epoch) for epoch, step in reader.epoch_ends().items()]
    if not epochs and (length := status.get("batches_per_epoch")):
        epochs = [(length, 1)]
    del run["config"]  # The table's settings already hold it.

    def chart(title: str) -> dict[str, Any]:
        lines = [line._asdict() for line in drawn[title]]
        return {"title": title, "rank": chart_rank(title, drawn), "lines": lines}

    return run | {
        "crash": summary.unexplained(status.get("error"), run["findings"]),
        "resumes": summary.resumes(run["starts"], status["iterations_done"]),
        "axes": {"epoch": _subsample(epochs), "time": _subsample(clock)},
        "charts": [chart(title) for title in drawn],
        "maps": list(dict.fromkeys(found[0] for key in numbers if (found := layer_of(key)))),
        **media_listing(reader),
        "texts": [{"key": key, "values": _newest_texts(reader, key)} for key in texts],
    }


def curve_answer(
    reader: RunReader, key: str, first: int = 0, last: int = LAST_STEP
) -> dict[str, Any]:
    return downsample(reader, key, _CURVE_BUCKETS, first, last)._asdict()


def sample_answer(
    reader: RunReader, key: str, first: int = 0, last: int = LAST_STEP
) -> dict[str, Any]:
    """What a run gives to its group's band."""
    return sample(reader, key, _BAND_BUCKETS, first, last)._asdict()


def layers_answer(
    reader: RunReader, key: str, first: int = 0, last: int = LAST_STEP
) -> dict[str, Any]:
    """One statistic, such as `grads/norm`, by layer and step."""
    places = {name: layer_of(name) for name in reader.number_keys()}
    layers = {name: place[1] for name, place in places.items() if place and place[0] == key}
    steps, cells = downsample_together(reader, list(layers), _LAYER_BUCKETS, first, last)
    names = list(layers.values())
    types, cells = describe_rows(reader, key, names, cells)
    return {"layers": names, "types": types, "steps": steps, "cells": cells}


def _newest_texts(reader: RunReader, key: str) -> list[tuple[int, str]]:
    found = reader.newest_texts(key, _TEXTS_SHOWN, _TEXT_LENGTH)
    instead = "(media, which shows here only under a key of its own)"
    return [(step, instead if is_reference(text) else text) for step, text in found]


def _stamps(folder: Path) -> list[tuple[int, int]]:
    stamps = []
    for name in (HISTORY_FILE, f"{HISTORY_FILE}-wal", ANNOTATIONS_FOLDER):
        with suppress(OSError):
            stat = (folder / name).stat()
            stamps.append((stat.st_mtime_ns, stat.st_size))
    return stamps


def _subsample(pairs: Sequence[Any]) -> list[Any]:
    """Enough of a table to interpolate in, from step 0 to its last row."""
    every = len(pairs) // _AXIS_POINTS + 1
    return [(0, 0), *pairs[::-every][::-1]]
