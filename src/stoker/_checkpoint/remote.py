"""The checkpoints at an address. One counts once it has its manifest, which is uploaded last."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stoker._checkpoint.retention import NEEDS
from stoker._checkpoint.store import (
    MANIFEST_FILE,
    CheckpointStore,
    folder_name,
)
from stoker._errors import StokerError
from stoker._remote.address import Address
from stoker._remote.storage import ForbiddenError, MissingObjectError, Storage
from stoker._run.schema import CHECKPOINTS_FOLDER

# As in a local folder, `.old` is a checkpoint that is being replaced by one of the same step.
_NAME = re.compile(r"step-\d{8,}(\.old)?")


class RemoteCheckpoints:
    """It lists the store once, and from then on keeps track of its own changes."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        # Each folder's files, with their checksums where these are known.
        self._folders: dict[str, dict[str, str | None]] = {}
        self._manifests: dict[str, dict[str, Any]] = {}
        self._damaged: set[str] = set()
        for path in storage.files(CHECKPOINTS_FOLDER):
            folder, _, name = path.partition("/")
            if name and _NAME.fullmatch(folder):
                self._folders.setdefault(folder, {})[name] = None

    def steps(self) -> list[int]:
        """Oldest first."""
        return sorted(self._whole())

    def manifest(self, step: int) -> dict[str, Any]:
        """It is empty if there is none."""
        if (folder := self._whole().get(step)) is None:
            return {}
        if folder not in self._manifests:
            try:
                manifest = dict(json.loads(self._storage.read(_key(folder, MANIFEST_FILE))))
            except (MissingObjectError, TypeError, ValueError):
                manifest = {}
            self._manifests[folder] = manifest
        return self._manifests[folder]

    def holds(self, step: int, manifest: dict[str, Any]) -> bool:
        return self._whole().get(step) == folder_name(step) and self.manifest(step) == manifest

    def download_newest(
        self, store: CheckpointStore, *, with_best: bool, to_resume: bool = False
    ) -> None:
        """Make sure that `store` has the newest whole checkpoint that either side has."""
        local = store.steps()
        for step in sorted({*local, *self.steps()}, reverse=True):
            if (step in local and store.is_whole(step)) or self.download(step, store):
                manifest = store.manifest(step)
                wanted = {best_step(manifest)} if with_best else set()
                for other in wanted.union(manifest.get(NEEDS, ()) if to_resume else ()):
                    if other is not None and other not in store.steps():
                        self.download(other, store)
                return

    def download(self, step: int, store: CheckpointStore) -> bool:
        """Whether it is there and whole. A damaged one is kept, for its reader to report."""
        if (folder := self._whole().get(step)) is None:
            return False
        store.folder.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=".staging-", dir=store.folder))
        try:
            shutil.copymode(store.folder, staging)
            for name in self._folders[folder]:
                self._storage.download(_key(folder, name), staging / name)
            shutil.rmtree(target := store.folder / folder_name(step), ignore_errors=True)
            staging.rename(target)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        if not store.is_whole(step):
            self._damaged.add(folder)
        return folder not in self._damaged

    def upload(
        self, step: int, store: CheckpointStore, before_manifest: Callable[[], None]
    ) -> None:
        """If the address has a checkpoint of that step, it has a whole one at every moment."""
        folder, manifest = folder_name(step), store.manifest(step)
        files, source = self._folders.setdefault(folder, {}), store.folder / folder
        if self._whole().get(step) == folder:
            files.update({name: self.manifest(step).get("sha256", {}).get(name) for name in files})
            self._set_aside(folder)
        with suppress(ForbiddenError):  # Then they are overwritten, or are in nobody's way.
            for name in sorted(files.keys() - manifest["sha256"], key=MANIFEST_FILE.__ne__):
                self._delete(folder, name)
        for name, checksum in manifest["sha256"].items():
            if files.get(name) != checksum:
                files[name] = None  # A request that fails may still take effect.
                self._storage.upload(source / name, _key(folder, name))
                files[name] = checksum
        before_manifest()
        self._damaged.add(folder)  # So that a second try first deletes what this one has left.
        files[MANIFEST_FILE] = None
        self._storage.write(_key(folder, MANIFEST_FILE), (source / MANIFEST_FILE).read_bytes())
        self._damaged.discard(folder)
        self._manifests[folder] = manifest

    def prune(self, unwanted: set[int]) -> None:
        """Delete these, and what earlier uploads have left. The newest and its best always stay."""
        if not (whole := self._whole()):
            return
        newest = max(whole)
        unwanted = unwanted - {newest, best_step(self.manifest(newest))}
        for folder in list(self._folders):
            step = _step_of(folder)
            if step in unwanted or (step <= newest and whole.get(step) != folder):
                self._delete_folder(folder)

    def drop_after(self, step: int) -> None:
        """The newest goes first, so that a kill leaves a run as it once was."""
        for folder in sorted(self._folders, reverse=True):
            if _step_of(folder) > step:
                self._delete_folder(folder)

    def _whole(self) -> dict[int, str]:
        return {
            _step_of(folder): folder
            for folder, files in sorted(self._folders.items(), reverse=True)
            if MANIFEST_FILE in files and folder not in self._damaged
        }

    def _set_aside(self, folder: str) -> None:
        old = f"{folder}.old"
        with suppress(ForbiddenError):
            self._delete_folder(old)
        self._damaged.add(old)
        for name in sorted(self._folders[folder], key=MANIFEST_FILE.__eq__):
            self._folders.setdefault(old, {})[name] = None
            self._storage.copy(_key(folder, name), _key(old, name))
        self._damaged.discard(old)

    def _delete_folder(self, folder: str) -> None:
        for name in sorted(self._folders.get(folder, ()), key=MANIFEST_FILE.__ne__):
            self._delete(folder, name)
        self._folders.pop(folder, None)

    def _delete(self, folder: str, name: str) -> None:
        if name == MANIFEST_FILE:  # It no longer counts, even if the request fails.
            self._manifests.pop(folder, None)
            self._damaged.add(folder)
        self._storage.delete(_key(folder, name))
        del self._folders[folder][name]


@contextmanager
def downloaded(address: Address, which: Any) -> Iterator[Path]:
    """A temporary run folder with what `load_weights` needs. Errors name the address instead."""
    storage = Storage(address)
    with tempfile.TemporaryDirectory(prefix="stoker-", ignore_cleanup_errors=True) as scratch:
        try:
            _download(storage, which, CheckpointStore(Path(scratch)))
            yield Path(scratch)
        except StokerError as error:
            error.args = (str(error).replace(scratch, str(address)),)
            raise


def best_step(manifest: dict[str, Any]) -> int | None:
    return (manifest.get("best") or {}).get("step")


def _download(storage: Storage, which: Any, store: CheckpointStore) -> None:
    """A run that is training may drop or replace a checkpoint meanwhile; then it starts again."""
    while True:
        before, checkpoints = storage.files(CHECKPOINTS_FOLDER), RemoteCheckpoints(storage)
        listed, failure = checkpoints.steps(), None
        try:
            if isinstance(which, str):
                checkpoints.download_newest(store, with_best=which == "best")
            elif hasattr(which, "__index__"):
                checkpoints.download(int(which), store)
        except MissingObjectError as error:
            failure = error
        is_sound = not failure and checkpoints.steps() == listed
        if is_sound or storage.files(CHECKPOINTS_FOLDER) == before:
            break
        shutil.rmtree(store.folder, ignore_errors=True)
    if failure:
        raise failure
    if not isinstance(which, str):  # The error for a missing step lists those that there are.
        for step in listed:
            (store.folder / folder_name(step)).mkdir(parents=True, exist_ok=True)


def _step_of(folder: str) -> int:
    return int(folder.removeprefix("step-").removesuffix(".old"))


def _key(folder: str, name: str) -> str:
    return f"{CHECKPOINTS_FOLDER}/{folder}/{name}"
