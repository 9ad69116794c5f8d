"""Reading the run that a fork or a replay starts from. Nothing here writes to it."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from stoker._checkpoint.remote import RemoteCheckpoints
from stoker._checkpoint.start import START_FILE, read_start
from stoker._checkpoint.store import (
    STATE_FILE,
    CheckpointStore,
    Snapshot,
    folder_name,
)
from stoker._errors import ResumeError, warn
from stoker._loop.early_checks import WATCH_ENTRY
from stoker._mirror.cache import is_extra
from stoker._remote.address import Address
from stoker._remote.copies import RemoteReader
from stoker._remote.storage import MissingObjectError, Storage
from stoker._run.claim import is_claimed
from stoker._run.schema import CHECKPOINTS_FOLDER
from stoker._run.stored import FolderReader, ImageReader

# Such names are `nonfinite/step-00000012...` and `traces/steps-3-7...`.
_OF_STEP = re.compile(r"/(?:step|steps-\d+)-(\d+)")


class Source(NamedTuple):
    """A saved state to start from, in a folder that all ranks can read."""

    run_dir: Path
    step: int
    is_checkpoint: bool = True

    def read(self) -> Snapshot:
        if self.is_checkpoint:
            return CheckpointStore(self.run_dir).read(self.step)
        start = read_start(self.run_dir)
        assert start
        return start


class Parent:
    """A run at one moment, though it may train on. What must be copied goes into `scratch`.

    Attributes:
        steps: those of its checkpoints. The history is read after them, and so reaches them all.
    """

    def __init__(self, place: Path | Address, scratch: Path) -> None:
        self.name, self._place, self._copies = str(place), place, scratch
        if isinstance(place, Path):
            reader, self.steps = FolderReader(place), CheckpointStore(place).steps()
        else:
            self._storage = Storage(place)
            self._remote = RemoteCheckpoints(self._storage)
            self.steps, reader = self._remote.steps(), RemoteReader(place)
        self.image, self._media = reader.image(), reader.files()
        self.history = ImageReader(self.image)
        if self.history.entry(WATCH_ENTRY) is not None:
            raise ResumeError(
                f"{self.name} holds a run that stoker.watch recorded. It has no checkpoint, and "
                "its steps were your own loop's, so Stoker cannot repeat them."
            )

    def nearest(self, step: int) -> Source | None:
        """The last whole checkpoint up to `step`, or else the state before the first step."""
        place = self._place
        is_at_rest = isinstance(place, Path) and not is_claimed(place)
        # A run that trains may drop a checkpoint while it is read.
        store = CheckpointStore(place if isinstance(place, Path) and is_at_rest else self._copies)
        for saved in reversed(self.steps):
            if saved > step:
                continue
            if store.is_whole(saved) if is_at_rest else self.copy_checkpoint(saved, store):
                return Source(store.folder.parent, saved)
        self._copy(START_FILE, self._copies)
        return Source(self._copies, 0, is_checkpoint=False) if read_start(self._copies) else None

    def newest_state(self) -> dict[str, Any]:
        """The JSON part of its newest checkpoint, unchecked. It is empty if there is none."""
        for step in reversed(self.steps):
            name = f"{CHECKPOINTS_FOLDER}/{folder_name(step)}/{STATE_FILE}"
            if self._copy(name, self._copies / "newest"):
                with suppress(ValueError):
                    return json.loads((self._copies / "newest" / name).read_bytes())
        return {}

    def copy_checkpoint(self, step: int, store: CheckpointStore) -> bool:
        """Whether `store` now has it whole."""
        with suppress(FileNotFoundError, MissingObjectError):
            if isinstance(self._place, Path):
                CheckpointStore(self._place).copy_to(step, store)
            else:
                self._remote.download(step, store)
        if not (is_whole := store.is_whole(step)):
            shutil.rmtree(store.folder / folder_name(step), ignore_errors=True)
        return is_whole

    def copy_side_files(self, step: int, folder: Path) -> None:
        """All that a fork inherits beside its history and checkpoints."""
        if lost := self._media.copy(self.history.media_files(step), folder):
            warn(f"The fork lacks {len(lost):,} media files, which {self.name} has lost.")
        self._copy(START_FILE, folder)
        for name in self._side_files():
            if (match := _OF_STEP.search(name)) and int(match[1]) <= step:
                self._copy(name, folder)

    def _side_files(self) -> Iterator[str]:
        if isinstance(place := self._place, Path):
            files = (Path(at, name) for at, _, names in os.walk(place) for name in names)
            return filter(is_extra, [file.relative_to(place).as_posix() for file in files])
        return filter(is_extra, self._storage.files())

    def _copy(self, name: str, folder: Path) -> bool:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError, MissingObjectError):
            if isinstance(self._place, Path):
                shutil.copyfile(self._place / name, folder / name)
            else:
                self._storage.download(name, folder / name)
            return True
        return False
