"""Finding before the first step what would otherwise lose a run, or end it at its first save."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from stoker._algorithms.base import Algorithm
from stoker._checkpoint.codec import Encoder
from stoker._errors import InvalidTypeError, ResumeError, RunFolderError, warn
from stoker._loop.extension import TrainingExtension, declared
from stoker._parallel import ranks
from stoker._run.folder import shown
from stoker._run.stored import FolderReader

WATCH_ENTRY = "watch"  # A history has this entry if `watch` wrote it.


def refuse_watched_run(folder: Path) -> None:
    """It has no checkpoint, so a resume would start again and erase it."""
    try:
        is_watched = FolderReader(folder).entry(WATCH_ENTRY) is not None
    except RunFolderError:  # There is no run, or opening it will say what is wrong.
        return
    if is_watched:
        raise ResumeError(
            f"{shown(folder)} holds a run that stoker.watch recorded, which has no checkpoint for "
            "fit to resume from. Choose another run_dir, or pass resume='new' for the next free "
            "name."
        )


def warn_of_unsavable_state(
    algorithm: Algorithm, extensions: Mapping[str, TrainingExtension]
) -> None:
    """It only warns, because the state may be another by the time of the save."""
    owners: dict[str, Any] = {"algorithm": algorithm} if ranks.is_main() else {}
    for name, extension in extensions.items():
        if ranks.is_main() or declared(extension, "per_process_state", "state_dict"):
            owners[f"extensions.{name}"] = extension
    problems = []
    for path, owner in owners.items():
        with suppress(Exception):  # A `state_dict` may need what the first step makes.
            state = owner.state_dict()
            parts = state.items() if isinstance(state, Mapping) else [("state", state)]
            problems += [_problem(part, f"{path}.{key}") for key, part in parts]
    if found := next(filter(None, problems), None):
        warn(f"This run will fail at its first checkpoint. {found}")


def _problem(state: Any, path: str) -> str | None:
    try:
        Encoder().encode(state, path)
    except InvalidTypeError as error:
        return str(error)
    except Exception:  # A lazy module has no tensors yet.
        pass
    return None
