"""Tags, a note and late values, which lie beside a run's history and never in it.

Each change is a small file of its own that is never rewritten. So writers need no lock, on any
file system or object store, and the process that trains neither reads nor overwrites them.
"""

import json
import math
import os
import re
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stoker._errors import warn
from stoker._run.folder import shown
from stoker._run.values import Value, storable, to_value

ANNOTATIONS_FOLDER = "annotations"
_NAME = re.compile(r"[0-9]{20}-[0-9a-f]{8}\.json")  # The folder may hold the user's files too.


@dataclass
class Annotations:
    """What all changes add up to. `values` has each late key's values by step."""

    tags: list[str] = field(default_factory=list)
    note: str = ""
    values: dict[str, dict[int, Value]] = field(default_factory=dict)


def change_names(names: Iterable[str]) -> list[str]:
    """Those that name changes, oldest first."""
    return sorted(filter(_NAME.fullmatch, names))


def changes_in(run_dir: Path) -> list[str]:
    try:
        return change_names(os.listdir(run_dir / ANNOTATIONS_FOLDER))
    except (FileNotFoundError, NotADirectoryError):
        return []


def next_name(names: list[str]) -> str:
    """It sorts after `names`, even if the clock of their machine was ahead."""
    order = max(time.time_ns(), int(names[-1][:20]) + 1 if names else 0)
    return f"{order:020}-{secrets.token_hex(4)}.json"


def read_annotations(run_dir: Path, names: Iterable[str]) -> Annotations:
    found = Annotations()
    for name in names:
        try:
            _apply(json.loads((run_dir / ANNOTATIONS_FOLDER / name).read_bytes()), found)
        except (OSError, AttributeError, LookupError, TypeError, ValueError) as error:
            warn(
                f"{shown(run_dir)}/{ANNOTATIONS_FOLDER}/{name} cannot be read ({error!r}), so "
                "that annotation is left out. Restore the file, or delete it."
            )
    return found


def _apply(change: dict[str, Any], found: Annotations) -> None:
    tags = dict.fromkeys(map(storable, [*found.tags, *change.get("tags", ())]))
    found.tags = [tag for tag in tags if tag not in change.get("remove_tags", ())]
    found.note = storable(change.get("note", found.note))
    for key in change.get("remove_values", ()):
        found.values.pop(key, None)
    for key, value in change.get("values", {}).items():
        point = {int(change["step"]): math.nan if value is None else to_value(key, value)}
        found.values.setdefault(storable(key), {}).update(point)
