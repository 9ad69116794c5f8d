"""A run in brief and in full, as plain data. The command line prints these as its JSON."""

import json
import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from stoker._errors import RunFolderError
from stoker._media.base import is_reference
from stoker._reports.code import code_versions
from stoker._run.catalog import reading
from stoker._run.findings import SEVERITIES
from stoker._run.folder import shown
from stoker._run.keys import score_keys, usual_mode
from stoker._run.matrices import without_cells
from stoker._run.progress import Progress
from stoker._run.reader import RunReader
from stoker._run.values import flatten
from stoker._text import format_number

Summary = dict[str, Any]

_DERIVED_SETTINGS = ("base_lrs", "length in batches")
_BLANK: Summary = dict.fromkeys(
    ("state", "error", "step", "epoch", "progress", "seconds", "origin")
)


def summarize(reader: RunReader) -> Summary:
    """State, progress, scores, settings and the number of findings."""
    status = reader.status()
    counts, clock = reader.finding_counts(), reader.clock(newest=1)
    return {
        "state": str(status["state"]),
        "error": str(status["error"]) if status.get("error") else None,
        "step": int(status["iterations_done"]),
        "epoch": int(status["epochs_done"]),
        "progress": Progress(status).fraction_done,
        "seconds": float(clock[0][1]) if clock else None,
        "origin": _origin(reader),
        "scores": _scores(reader, status.get("best_scores") or {}),
        "settings": _settings(reader),
        "finding_counts": {severity: counts.get(severity, 0) for severity in SEVERITIES},
        **_tags_and_note(reader),
        "code": code_versions(reader.starts(), int(status["iterations_done"])),
    }


def summarize_folder(name: str, folder: Path) -> Summary:
    """As `summarize`, with name and path. A run that cannot be read has the state `damaged`."""
    try:
        with reading(folder) as run:
            summary = run.batched(summarize)
    except RunFolderError as error:
        summary = _BLANK | {"state": "damaged", "error": str(error), "scores": {}, "settings": {}}
        summary["finding_counts"] = dict.fromkeys(SEVERITIES, 0)
        summary |= {"tags": [], "note": "", "code": []}
    return {"name": name, "path": shown(folder), **summary}


def details(reader: RunReader) -> Summary:
    """What a summary leaves out, but for the table of epochs."""
    kept = reader.entry("checkpoints", {})
    findings = sorted(reader.findings(), key=lambda finding: SEVERITIES.index(finding.severity))
    return {
        "stop_reason": reader.status().get("stop_reason"),
        "origin": _origin(reader),
        "config": reader.config(),
        "findings": [asdict(finding) for finding in findings],
        "time": _time_split(reader.entry("profile", {})),
        "profiler": reader.status().get("profiler"),
        "checkpoints": {
            "steps": [int(step) for step in kept.get("steps", [])],
            "best": kept.get("best"),
            "best_key": kept.get("best_key"),
        },
        "starts": reader.starts(),
        "abandoned": reader.entry("abandoned", []),
        **_tags_and_note(reader),
    }


def epoch_table(reader: RunReader, keys: Sequence[str]) -> list[Summary]:
    """A row for each step at which an epoch ended or one of `keys` was written.

    `epoch` is `None` where no epoch ended, as in a run on an endless stream.
    """
    epochs = {step: epoch for epoch, step in reader.epoch_ends().items()}
    scores: dict[int, dict[str, Any]] = {step: {} for step in epochs}
    for key in keys:
        for step, value in reader.points(key):
            scores.setdefault(step, {})[key] = value
    clock = [(0, 0.0), *reader.clock()]
    return [
        {"epoch": epochs.get(n), "step": n, "seconds": _seconds_at(clock, n), "scores": row}
        for n, row in sorted(scores.items())
    ]


def resumes(starts: Sequence[Mapping[str, Any]], step: int) -> list[int]:
    """The steps from which a run, now at `step`, continued after a stop."""
    later = (start["step"] for start in starts[1:] if not start.get("fork"))
    return sorted({start for start in later if 0 < start < step})


def unexplained(error: str | None, findings: Iterable[Summary]) -> str | None:
    """A failed run's `error`, unless it quotes a finding, which is shown anyway."""
    unwrapped = "".join((error or "").split())
    quotes = ("".join(found["message"].split()) for found in findings)
    return None if any(quote and quote in unwrapped for quote in quotes) else error


def differing_settings(summaries: Iterable[Summary]) -> list[str]:
    """The names of the settings on which the readable runs do not all agree.

    `optimizer.lr` is left out where it only repeats the config's `lr`.
    """
    settings = [run["settings"] for run in summaries if run["state"] != "damaged"]
    # Compare by repr, under which NaN equals itself and True differs from 1.
    columns = {
        name: [repr(run.get(name, ...)) for run in settings]
        for name in dict.fromkeys(name for run in settings for name in run)
    }
    return [
        name
        for name, values in columns.items()
        if len(set(values)) > 1 and values != columns.get(name.partition(".")[2])
    ]


def shown_scores(run: Summary) -> dict[str, Summary]:
    """Without the cells of a matrix, unless the run follows one."""
    scores, whole = run["scores"], set(without_cells(run["scores"]))
    return {key: score for key, score in scores.items() if key in whole or score["mode"]}


def all_scores(summaries: Iterable[Summary]) -> list[str]:
    """The score keys of several runs: validation's first, as runs are compared by those."""
    keys = dict.fromkeys(key for run in summaries for key in shown_scores(run))
    ordered = dict.fromkeys([*score_keys(keys), *keys])
    return sorted(ordered, key=lambda key: key.startswith("train/"))


def score_text(value: float | str | None) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else format_number(value)


def setting_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def to_strict_json(data: Any, indent: int | None = None) -> str:
    """Strict JSON, in which NaN and the infinities are "NaN", "Infinity" and "-Infinity"."""
    separators = None if indent else (",", ":")
    try:
        return json.dumps(data, indent=indent, separators=separators, allow_nan=False)
    except ValueError:
        return to_strict_json(json.loads(json.dumps(data), parse_constant=str), indent)


def _origin(reader: RunReader) -> Summary | None:
    """The run and the step that a fork began at."""
    origin = reader.entry("origin")
    return origin and {"run": str(origin["run"]), "step": int(origin["step"])}


def _scores(reader: RunReader, tracked: Mapping[str, Any]) -> dict[str, Summary]:
    keys, late = reader.keys(), reader.annotations().values
    scores = {}
    for key in dict.fromkeys([*score_keys(keys), *(key for key in tracked if key in keys), *late]):
        if is_reference(last := reader.last(key)):
            continue
        mode = tracked[key]["mode"] if key in tracked else usual_mode(key)
        step, value = (mode and reader.best(key, mode)) or (None, None)
        scores[key] = {"last": last, "best": value, "best_step": step, "mode": mode}
        if key in late:
            scores[key]["late_step"] = max(late[key])
    return scores


def _tags_and_note(reader: RunReader) -> Summary:
    annotations = reader.annotations()
    return {"tags": annotations.tags, "note": annotations.note}


def _settings(reader: RunReader) -> dict[str, Any]:
    """The user's config, then what Stoker noted by itself, such as the learning rate."""
    settings, noted = flatten(reader.config()), reader.entry("settings", {})
    noted.pop("config", None)
    if (shapes := noted.pop("model", None)) and None not in shapes.values():
        settings.setdefault("model.parameters", sum(map(math.prod, shapes.values())))
    for section, values in noted.items():
        for name, value in values.items():
            # Options that are off, or follow from others, would crowd out those that matter.
            if value is not None and value is not False and name not in _DERIVED_SETTINGS:
                settings.setdefault(f"{section}.{name}", value)
    return settings


def _time_split(profile: Mapping[str, Any]) -> Summary:
    parts = ("initialization", "read_data", "training")
    extensions = {name: float(time) for name, time in profile.get("extensions", {}).items()}
    return {part: float(profile.get(part, 0)) for part in parts} | {"extensions": extensions}


def _seconds_at(clock: Sequence[tuple[int, float]], step: int) -> float | None:
    place = bisect_left(clock, (step,), lo=1)
    if place == len(clock):
        return None
    (start, early), (end, late) = clock[place - 1], clock[place]
    return late if step == end else early + (late - early) * (step - start) / (end - start)
