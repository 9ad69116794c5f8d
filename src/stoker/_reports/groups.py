"""Runs that share some settings, such as the seeds of one learning rate, and their mean scores."""

import math
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from stoker._errors import InvalidValueError, suggest
from stoker._reports.summary import Summary, all_scores, setting_text


def setting_names(asked: Iterable[str], runs: Sequence[Summary]) -> list[str]:
    """The settings that `asked` means: `lr,width` is two, and `lr` may be `optimizer.lr`."""
    known = {name for run in runs for name in run["settings"]}
    names = []
    for name in (x.strip() for one in asked for x in ([one] if one in known else one.split(","))):
        found = [name] if name in known else sorted(x for x in known if x.endswith(f".{name}"))
        if len(found) > 1:
            raise InvalidValueError(f"{name!r} may mean {' or '.join(found)}. Name one in full.")
        if not found:
            raise InvalidValueError(
                f"None of these runs has the setting {name!r}. {suggest(name, known)} "
                "fit(config=...) records more."
            )
        names += found
    return list(dict.fromkeys(names))


def group_runs(runs: Sequence[Summary], names: Sequence[str]) -> list[Summary]:
    """In the order of the settings' values. Runs that lack a setting are a group, and go last."""
    groups: dict[tuple[Any, ...], list[Summary]] = {}
    for run in runs:
        if run["state"] != "damaged":
            place = tuple(_place(run["settings"], name) for name in names)
            groups.setdefault(place, []).append(run)
    return [_group(groups[place], names) for place in sorted(groups)]


def _place(settings: Summary, name: str) -> tuple[int, float, str]:
    if name not in settings:
        return 2, 0, ""
    text = re.sub(r"^(-?\d+)\.0$", r"\1", setting_text(settings[name]))  # 0.0 is 0.
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    return (1, 0, text) if math.isnan(number) else (0, number, text)


def _group(runs: Sequence[Summary], names: Sequence[str]) -> Summary:
    scores = {}
    for key in all_scores(runs):
        each = [run["scores"][key] for run in runs if key in run["scores"]]
        scores[key] = {field: _spread(one[field] for one in each) for field in ("last", "best")}
        scores[key]["mode"] = next((one["mode"] for one in each if one["mode"]), None)
    first = runs[0]["settings"]
    return {
        "settings": {name: first[name] for name in names if name in first},
        "runs": [run["name"] for run in runs],
        "scores": scores,
    }


def _spread(values: Iterable[Any]) -> Any:
    """Of the finite numbers. `std` is the sample's standard deviation, which takes two."""
    finite = [x for x in values if isinstance(x, int | float) and math.isfinite(x)]
    return {
        "mean": float(statistics.mean(finite)) if finite else None,
        "std": statistics.stdev(finite) if len(finite) > 1 else None,
        "min": min(finite, default=None),
        "max": max(finite, default=None),
        "count": len(finite),
    }
