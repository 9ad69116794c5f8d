"""Deciding whether a folder's run may continue, and from which checkpoint."""

import functools
import itertools
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch.optim import Optimizer

from stoker._checkpoint.store import CheckpointStore, DamagedCheckpointError, folder_name
from stoker._errors import ResumeError, RunFolderError, warn
from stoker._mirror.cache import cache_folder
from stoker._parallel import ranks
from stoker._remote.address import Address, locate
from stoker._remote.lease import reserve_free_name
from stoker._remote.storage import require_driver
from stoker._resume.settings import Settings, differences
from stoker._run.catalog import is_run
from stoker._run.folder import shown
from stoker._run.schema import LOCK_FILE
from stoker._run.writer import RunWriter

RESUME_CHOICES = ("auto", "override", "never", "new")
ORIGIN = "origin"  # A fork's history has this entry.
# A manifest has this mark if a fork has made it under the parent's settings, and has not trained.
INHERITED = "inherited"
_MOST_LISTED = 30


class _NoWholeCheckpointError(ResumeError, RunFolderError):
    pass


class Resume(NamedTuple):
    """Where a run continues from.

    Attributes:
        step: that of the checkpoint to load, if any.
        changed: the section and name of each setting that differs from that checkpoint's.
        in_memory: the objects in memory are where the folder's run is, so nothing is loaded.
    """

    step: int | None = None
    changed: frozenset[tuple[str, str]] = frozenset()
    in_memory: bool = False


def choose_folder(
    run_dir: str | os.PathLike[str] | Address, mode: str
) -> tuple[Path, Address | None]:
    """The folder to train in, and the address whose cache it is, if there is one."""
    place = run_dir if isinstance(run_dir, Address) else locate(run_dir)
    if isinstance(place, Path):
        return _choose_local(place, mode), None
    require_driver(place)
    if mode == "new":
        ranks.join()
        place = ranks.run_on_main(functools.partial(reserve_free_name, place))
    return cache_folder(place), place


def _choose_local(folder: Path, mode: str) -> Path:
    """For `"new"`, the first free name. It is taken at once, as other jobs may be asking too."""

    def take() -> Path:
        try:
            if not is_run(folder):
                folder.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    (folder / LOCK_FILE).touch(exist_ok=False)
                    return folder
            for number in itertools.count(2):
                with suppress(FileExistsError):
                    (free := folder.with_name(f"{folder.name}-{number}")).mkdir()
                    break
        except OSError as error:
            raise RunFolderError(
                f"Cannot make a run folder at {folder}: {error.strerror}. Choose another run_dir."
            ) from error
        return free

    if mode != "new":
        return folder
    ranks.join()
    return ranks.run_on_main(take)


class ResumePolicy:
    """It reads an open folder, and changes nothing in it."""

    def __init__(self, mode: str, folder: Path, writer: RunWriter, store: CheckpointStore) -> None:
        self.mode, self._folder, self._writer, self._store = mode, shown(folder), writer, store

    def decide(self, current: Settings, parts: Mapping[str, Any], *, in_memory: bool) -> Resume:
        """`in_memory` says that the last run of the objects in memory ended in order."""
        before = self._writer.stored_entry("status")
        if before is None and not self._store.steps():
            return Resume()
        if in_memory and before and before["iterations_done"] == self._writer.progress.step:
            return Resume(in_memory=True)
        origin, steps = self._writer.stored_entry(ORIGIN), self._store.steps()
        if origin and is_unfinished_fork(origin, steps, self._writer.stored_entry("checkpoints")):
            raise ResumeError(
                f"{self._folder} holds a fork that was cut short before its first checkpoint. Pass "
                f"fork=({origin['run']!r}, {origin['step']}) again, or choose another run_dir."
            )
        if self.mode == "never" and not (origin and steps and self._is_inherited(steps[-1])):
            raise ResumeError(
                f"{self._folder} already holds a run, and resume='never'. Choose another run_dir, "
                "pass resume='new' for the next free name, or resume='auto' to continue it."
            )
        try:
            step = self._store.newest_whole()
        except DamagedCheckpointError as error:
            raise _NoWholeCheckpointError(str(error)) from None
        if step is None:
            self._require_nothing_to_lose(before)
            changes = differences(self._writer.stored_entry("settings") or current, current)
            if before["iterations_done"]:  # A script that failed at once may be fixed freely.
                self._require_allowed(changes, hard=False)
            warn(
                f"The run in {self._folder} ended before its first checkpoint. "
                "It starts again from step 0."
            )
        else:
            changes = differences(self._store.manifest(step)["settings"] or current, current)
            hard = cannot_carry_over(changes, parts)
            if hard or not self._is_inherited(step):
                self._require_allowed(changes, hard=hard)
            if not before or before["iterations_done"] < step:
                warn(
                    f"The history in {self._folder} ends before {folder_name(step)}, so it will "
                    "have a gap."
                )
        return Resume(step, frozenset(changes))

    def _is_inherited(self, step: int) -> bool:
        with suppress(DamagedCheckpointError):
            return INHERITED in self._store.manifest(step)
        return False

    def _require_nothing_to_lose(self, before: dict[str, Any]) -> None:
        if self._writer.stored_entry("checkpoints") is not None:
            raise _NoWholeCheckpointError(
                f"The run in {self._folder} had checkpoints, but they are gone. Restore them, or "
                "start again in a new folder."
            )
        if before["state"] == "finished" and before["iterations_done"]:
            raise ResumeError(
                f"{self._folder} holds a finished run that saved no checkpoint, so it cannot be "
                "resumed, and starting again would erase its history. Choose another run_dir."
            )
        if self._writer.progress.step:
            raise ResumeError(
                "This loop failed before its first checkpoint, with its model partly trained. "
                "Build the model and the loop again."
            )

    def _require_allowed(self, changes: dict[tuple[str, str], str], *, hard: bool) -> None:
        if not changes or (self.mode == "override" and not hard):
            return
        lines = list(changes.values())[:_MOST_LISTED]
        if len(changes) > _MOST_LISTED:
            lines.append(f"and {len(changes) - _MOST_LISTED} more")
        fix = "Use a new run_dir, or pass resume='override' to continue with the new settings."
        if hard:
            fix = (
                "Its state cannot be loaded into a different model or optimizer. Use a new "
                "run_dir, and load_weights() to start from its weights."
            )
        listed = "\n  ".join(lines)
        raise ResumeError(f"The run in {self._folder} has other settings:\n  {listed}\n{fix}")


def is_unfinished_fork(origin: Mapping[str, Any], steps: list[int], listed: Any) -> bool:
    """Whether it has never had a checkpoint of its own. `listed` is the history's entry of them."""
    return max([*steps, *(listed or {}).get("steps", ())], default=-1) < origin["step"]


def cannot_carry_over(changes: Iterable[tuple[str, str]], parts: Mapping[str, Any]) -> bool:
    """Whether the saved state belongs to other shapes, or to another optimizer."""
    return any(
        section == "model"
        or (name in ("class", "groups") and isinstance(parts.get(section), Optimizer))
        for section, name in changes
    )
