"""Adding tags, a note and late values to a run."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from stoker._errors import InvalidTypeError, InvalidValueError, require_count, suggest, warn
from stoker._media.base import Media
from stoker._remote.address import Address, locate
from stoker._remote.copies import RemoteReader
from stoker._remote.storage import Storage
from stoker._reports.atomic_write import replacing
from stoker._run.annotated import AnnotatedReader
from stoker._run.annotations import ANNOTATIONS_FOLDER, changes_in, next_name
from stoker._run.folder import shown
from stoker._run.values import Value, storable, to_json, to_plain, to_value


def annotate(
    run_dir: str | os.PathLike[str],
    *,
    tags: str | Iterable[str] = (),
    note: str | None = None,
    values: Mapping[str, Any] | None = None,
    step: int | None = None,
    remove_tags: str | Iterable[str] = (),
    remove_values: str | Iterable[str] = (),
) -> None:
    """Add tags, a note or late values, such as a test score, to a finished or running run.

    Annotations are stored beside the history, so they do not affect a resume and are not lost by
    one. This function does not import torch.

    Args:
        run_dir: The run's folder or address.
        tags: Tags to add.
        note: A text that replaces the run's note. `""` removes the note.
        values: Numbers or strings, under keys that the run has not logged itself. They are shown as
            scores.
        step: The step that `values` belong to. By default it is the run's last step.
        remove_tags: Tags to remove.
        remove_values: The keys of late values to remove, at all their steps.

    Example:
        ```python
        annotate("runs/digits", tags=["paper"], values={"test/accuracy": 0.93})
        ```
    """
    add_annotation(locate(run_dir), tags, note, values, step, remove_tags, remove_values)


def add_annotation(
    place: Path | Address,
    tags: str | Iterable[str],
    note: str | None,
    values: Mapping[str, Any] | None,
    step: int | None,
    remove_tags: str | Iterable[str],
    remove_values: str | Iterable[str],
) -> None:
    given = {
        "tags": _names("tags", tags),
        "remove_tags": _names("remove_tags", remove_tags),
        "values": _values({} if values is None else values),
        "remove_values": _names("remove_values", remove_values),
    }
    change: dict[str, Any] = {name: part for name, part in given.items() if part}
    if note is not None:
        if not isinstance(note, str):
            raise InvalidTypeError(f"note must be text, not a {type(note).__name__}.")
        change["note"] = storable(note)
    for added, removed in (("tags", "remove_tags"), ("values", "remove_values")):
        for name in set(given[added]) & set(given[removed]):
            raise InvalidValueError(f"{name!r} is both added and removed. Choose one.")
    if step is not None and not given["values"]:
        raise InvalidValueError("step= applies only to values=, and no values were given.")

    reader = AnnotatedReader(place) if isinstance(place, Path) else RemoteReader(place)
    if given["values"]:
        change["step"] = _step_of(reader, given["values"], step)
    known = reader.annotations()
    for kind, part, present in (
        ("tag", "tags", known.tags),
        ("late value", "values", known.values),
    ):
        for name in given[f"remove_{part}"]:
            if name not in present:
                warn(f"{shown(reader.run_dir)} has no {kind} {name!r}. {suggest(name, present)}")
    if not change:
        return
    name = f"{ANNOTATIONS_FOLDER}/{next_name(changes_in(reader.run_dir))}"
    data = to_json(to_plain(change)).encode()
    if isinstance(place, Path):  # `log.run_dir` may be the cache of an address.
        place = place if shown(place) == str(place) else locate(shown(place))
    if isinstance(place, Address):
        Storage(place).write(name, data)
    else:
        with replacing(place / name) as scratch:
            scratch.write_bytes(data)


def _names(argument: str, given: Any) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for name in names:
        if not isinstance(name, str):
            raise InvalidTypeError(f"{argument} takes names, such as ['paper'], not {name!r}.")
        if not name.strip():
            raise InvalidValueError(f"A name in {argument} is empty. Give one, or leave it out.")
    return list(map(storable, names))


def _values(values: Any) -> dict[str, Value]:
    if not isinstance(values, Mapping):
        raise InvalidTypeError(
            "values must be a dict such as {'test/accuracy': 0.93}, not a "
            f"{type(values).__name__}."
        )
    keys = _names("values", values)
    for key, value in values.items():
        if isinstance(value, Media | Mapping):
            raise InvalidTypeError(
                f"An annotated value must be one number or string, but {key!r} is a "
                f"{type(value).__name__}. Give each number a key of its own, and log media while "
                "the run trains."
            )
    return {key: to_value(key, value) for key, value in zip(keys, values.values(), strict=True)}


def _step_of(reader: AnnotatedReader, keys: Iterable[str], step: int | None) -> int:
    logged = set(reader.keys()) - set(reader.annotations().values)
    for key in logged.intersection(keys):
        raise InvalidValueError(
            f"The run has logged {key!r} itself, and an annotation never changes its history. "
            f"Choose another key, such as 'final/{key}'."
        )
    status = reader.status()
    if step is None:
        return int(status["iterations_done"])
    step = require_count("step", step, least=0)
    # What a live run has written may be some steps behind.
    if step > status["iterations_done"] and status["state"] != "running":
        raise InvalidValueError(
            f"The run has no step {step}: it ends at step {status['iterations_done']}."
        )
    return step
