"""What goes between the cache and the store, and in which order."""

import hashlib
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from stoker._checkpoint.remote import RemoteCheckpoints, best_step
from stoker._checkpoint.retention import NEEDS, Retention
from stoker._checkpoint.store import (
    MANIFEST_FILE,
    CheckpointStore,
    DamagedCheckpointError,
    folder_name,
)
from stoker._media.base import is_file_name
from stoker._mirror.cache import Cache, Contents, is_extra, manifest_name
from stoker._remote.storage import ForbiddenError, Storage, StorageError
from stoker._run.media_files import LostMediaError
from stoker._run.schema import HISTORY_FILE, NEWER_FILE
from stoker._run.writer import RunWriter

_PINNED = ".uploading-"
_JOURNALS = (NEWER_FILE, *(f"{HISTORY_FILE}-{kind}" for kind in ("wal", "shm", "journal")))


class Transfers:
    """It holds no queue: each pass compares the cache with the store.

    So during an outage the cache drops old checkpoints as any folder does, and nothing piles up.

    Attributes:
        retention: the step of the last save that drops old checkpoints, and which it keeps.
        cut: the run has gone back to this step, and the store may still have later checkpoints.
        undeleted: the error, if the store has refused to delete something.
    """

    def __init__(self, storage: Storage, cache: Cache, writer: RunWriter) -> None:
        self._storage, self._cache, self._writer = storage, cache, writer
        self._local, self._remote = CheckpointStore(cache.folder), RemoteCheckpoints(storage)
        self.retention: tuple[int, Retention] | None = None
        self.cut: int | None = None
        self.undeleted: StorageError | None = None
        self._history_lock, self._history_checksum = threading.Lock(), b""
        self._journals: list[str] = []
        self._failed_at: dict[str, float] = {}

    def download(self, author: str | None) -> None:
        """Bring the cache up to date. `author` is the cache from which the store's files came."""
        cache, names = self._cache, self._storage.files()
        # A folder that was copied there by hand may have them. They fit only its own history.
        self._journals = [name for name in names if name in _JOURNALS]
        for left_by_a_kill in cache.folder.parent.glob(f"{_PINNED}*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        store = Contents(self._storage.address, author, names, self._remote.steps())
        wanted = list(filter(is_extra, names))
        if not cache.is_current(store):
            cache.clear(store)
            wanted += [*(self._journals if author is None else ()), HISTORY_FILE]
        for name in cache.sent_media().symmetric_difference(filter(is_file_name, names)):
            cache.note_sent(name, [] if name in names else None)  # A kill leaves the ledger behind.
        if HISTORY_FILE not in names:
            return
        before = self._local.steps()
        try:
            for name in wanted:
                if not (cache.folder / name).exists():
                    self._storage.download(name, cache.folder / name)
                    cache.note_sent(name, cache.stamp(name))
            self._remote.download_newest(self._local, with_best=True, to_resume=True)
        finally:
            for name in map(manifest_name, set(self._local.steps()) - set(before)):
                cache.note_sent(name, cache.stamp(name))
            cache.save()

    def upload_history(self) -> None:
        with self._history_lock:  # An older image must not overtake a newer one.
            files = self._writer.files
            unused = self._cache.sent_media() - files.names()
            image = self._writer.image()
            if lost := self._writer.lost_folder():  # Then the image may lack rows.
                raise lost
            for name in sorted((used := files.names()) - self._cache.sent_media()):
                with suppress(LostMediaError):  # A rollback may have deleted it meanwhile.
                    self._storage.write(name, files.read(name))
                    self._cache.note_sent(name, [])
            if (checksum := hashlib.sha256(image).digest()) != self._history_checksum:
                self._storage.write(HISTORY_FILE, image)
                self._history_checksum = checksum
                self._cache.note_sent(HISTORY_FILE, [])
                self._save_ledger()
            self._delete(unused - used)
            with suppress(ForbiddenError):
                while self._journals:
                    self._storage.delete(self._journals[-1])
                    self._journals.pop()

    def upload_files(self) -> None:
        """The checkpoints that the store lacks, and the files of extensions."""
        if (cut := self.cut) is not None:
            later = [step for step in self._remote.steps() if step > cut]
            for step in later:
                self._cache.note_sent(manifest_name(step), None)
            self._remote.drop_after(cut)
            if not self._remote.steps():
                self._writer.delete_entry("checkpoints")
            self.cut = None
        while self._upload_next_checkpoints():
            self._prune()
        self._prune()
        self._upload_extras()

    def _upload_next_checkpoints(self) -> bool:
        """The newest first, but after its best and its ways back, which a resume counts on."""
        before, manifests = self._local.identities(), self._local_manifests()
        unwanted = self._unwanted({*manifests, *self._remote.steps()})
        newest = manifests[max(manifests)] if manifests else {}
        needed = {best_step(newest), *newest.get(NEEDS, ())}
        unsent = [n for n in manifests if n in needed or n not in unwanted]
        unsent = [n for n in unsent if not self._remote.holds(n, manifests[n])]
        if not unsent:
            return self._local.identities() != before
        steps = [n for n in unsent if n in needed or n == unsent[-1]]
        stamps = {step: self._cache.stamp(manifest_name(step)) for step in unsent}
        with tempfile.TemporaryDirectory(prefix=_PINNED, dir=self._cache.folder.parent) as scratch:
            pinned = CheckpointStore(Path(scratch))
            try:
                for step in steps:
                    self._pin(manifests[step], pinned)
            except FileNotFoundError:
                if self._local.identities() == before:
                    raise
                return True
            for step in steps:
                self._remote.upload(step, pinned, self._before_manifest)
                self._cache.note_sent(manifest_name(step), stamps[step])
                self._save_ledger()
        return True

    def _local_manifests(self) -> dict[int, dict[str, Any]]:
        """An older checkpoint that lacks a file is left out, or it would hold back the rest."""
        manifests, steps = {}, self._local.steps()
        for step in steps:
            with suppress(DamagedCheckpointError):  # It may have been dropped just now.
                manifest, folder = self._local.manifest(step), folder_name(step)
                files = (self._local.folder / folder / name for name in manifest["sha256"])
                if step == steps[-1] or all(map(os.path.exists, files)):
                    manifests[step] = manifest
        return manifests

    def _pin(self, manifest: dict[str, Any], pinned: CheckpointStore) -> None:
        """Links keep the files while training drops or replaces their checkpoint."""
        name = folder_name(manifest["step"])
        (target := pinned.folder / name).mkdir(parents=True)
        for file in (*manifest["sha256"], MANIFEST_FILE):
            try:
                os.link(self._local.folder / name / file, target / file)
            except OSError:  # Some file systems have no hard links.
                shutil.copyfile(self._local.folder / name / file, target / file)
        if pinned.manifest(manifest["step"]) != manifest:
            raise FileNotFoundError(f"The checkpoint {name} was replaced while it was read.")

    def _before_manifest(self) -> None:
        """A checkpoint counts on the rows before it, and may count on an extension's files."""
        with suppress(StorageError):  # One bad file must not hold it back. The pass meets it again.
            self._upload_extras()
        self.upload_history()

    def _upload_extras(self) -> None:
        cache, names = self._cache, self._cache.extras()
        changes = [name for name in names if not cache.is_sent(name)]
        for name in sorted(changes, key=lambda name: self._failed_at.get(name, 0)):
            stamp = cache.stamp(name)
            try:
                self._storage.upload(cache.folder / name, name)
            except StorageError:
                if cache.stamp(name) is not None:
                    self._failed_at[name] = time.monotonic()  # The others go first next time.
                    raise
            else:
                cache.note_sent(name, stamp)
        if lost := self._writer.lost_folder():  # A deleted cache must not empty the store.
            raise lost
        self._delete(cache.sent_extras() - set(names))
        if changes:
            self._save_ledger()

    def _delete(self, names: Collection[str]) -> None:
        for name in names:
            try:
                self._storage.delete(name)
                self._cache.note_sent(name, None)
            except StorageError as error:
                self.undeleted = error
        if names:
            self._save_ledger()

    def _prune(self) -> None:
        before = self._remote.steps()
        try:
            self._remote.prune(self._unwanted(before))
        except StorageError as error:
            self.undeleted = error
        steps = self._remote.steps()
        for step in set(before) - set(steps):
            self._cache.note_sent(manifest_name(step), None)
        if steps:  # The history lists only those that a new machine would find.
            best = self._remote.manifest(steps[-1]).get("best") or {}
            entry = {"steps": steps, "best": best.get("step"), "best_key": best.get("key")}
            self._writer.set_entry("checkpoints", entry)

    def _unwanted(self, steps: Collection[int]) -> set[int]:
        if not self.retention:
            return set()
        last, retention = self.retention
        return retention.unwanted(step for step in steps if step <= last)

    def _save_ledger(self) -> None:
        with suppress(OSError):  # A full disk must not hold up the uploads.
            self._cache.save()
