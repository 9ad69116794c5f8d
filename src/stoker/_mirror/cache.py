"""The local folder in which a run with an address trains, and whether it is still current."""

import hashlib
import json
import os
import re
import secrets
import shutil
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from stoker._checkpoint.store import MANIFEST_FILE, CheckpointStore, folder_name
from stoker._errors import RunFolderError, warn
from stoker._media.base import is_file_name
from stoker._remote.address import Address
from stoker._remote.copies import RemoteReader, scratch_folder
from stoker._remote.storage import StorageError
from stoker._run.folder import stand_in, write_whole
from stoker._run.schema import CHECKPOINTS_FOLDER, HISTORY_FILE, LOCK_FILE
from stoker._run.stored import FolderReader

CACHE_VARIABLE = "STOKER_CACHE"
_LEDGER_FILE = ".ledger"

Stamp = list[int]


def cache_folder(address: Address) -> Path:
    """Its name is the address's last. No credentials go into its path, nor into the checksum."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "stoker")
    root = Path(os.environ.get(CACHE_VARIABLE) or usual).expanduser().absolute()
    if address.scheme == "memory":  # That store ends with the process, and so does its cache.
        root = scratch_folder()
    checksum = hashlib.sha256(os.fsencode(str(address))).hexdigest()[:16]
    name = re.sub(r"^\.|[^\w.=,+@ -]", "_", address.path.rpartition("/")[2])[:60]
    stand_in(folder := root / checksum / name, str(address))
    return folder


def is_extra(name: str) -> bool:
    """Whether a file of the run is an extension's or the user's, and is mirrored as it is."""
    first = name.partition("/")[0]
    is_own = first in (CHECKPOINTS_FOLDER, LOCK_FILE) or first.startswith(HISTORY_FILE)
    return not (is_own or "/." in f"/{name}")


class Contents(NamedTuple):
    """What the store has when a writer begins.

    Attributes:
        author: the id of the cache that uploaded last.
        steps: those of its checkpoints.
    """

    address: Address
    author: str | None
    names: Collection[str]
    steps: list[int]

    def ends_before(self, step: int) -> bool:
        """Whether it has a run, but no checkpoint as late as that."""
        return HISTORY_FILE in self.names and max(self.steps, default=-1) < step


class Cache:
    """A run folder, with a ledger of what the store has of it.

    Attributes:
        id: it changes when the folder is filled anew. The lease names the cache that uploaded last.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._ledger = folder, folder.parent / _LEDGER_FILE
        self._lock = threading.Lock()
        self.id = secrets.token_hex(8)
        self._sent: dict[str, Stamp] = {}
        with suppress(OSError, LookupError, TypeError, ValueError):
            ledger = json.loads(self._ledger.read_text())
            self.id, self._sent = ledger["id"], dict(ledger["sent"])

    def is_current(self, store: Contents) -> bool:
        """Whether the store has only what came from here, and has lost nothing that counts."""
        try:
            starts = FolderReader(self.folder).starts()
        except RunFolderError:
            return False
        if store.author != self.id:
            return False
        if HISTORY_FILE not in store.names:
            return HISTORY_FILE not in self._sent
        newest = self._newest_step()
        if newest is not None and self.is_sent(manifest_name(newest)) and store.ends_before(newest):
            return False
        # A run that was copied there by hand leaves the lease, and its author, as they were.
        stored = _starts_at(store.address)
        return starts[: len(stored)] == stored

    def clear(self, store: Contents) -> None:
        """Drop the run. A checkpoint that only this folder has is kept beside it."""
        step = self._newest_step()
        if step is not None and (not self.is_sent(manifest_name(step)) or store.ends_before(step)):
            aside = self.folder.with_name(f"{self.folder.name}-unsent-{secrets.token_hex(4)}")
            self.folder.rename(aside)
            warn(
                f"This machine's cache no longer matches {store.address}, and the run continues "
                f"from what is there now. That lacks the cache's checkpoint of step {step}, which "
                f"is kept in {aside}. You may delete it."
            )
        # The history goes first, as a folder without one is never current.
        own = [*sorted(self.folder.glob(f"{HISTORY_FILE}*")), self.folder / LOCK_FILE]
        # A kill may have kept files out of the ledger. In a new cache, the script has written them.
        stale = filter(is_extra, {*self._sent, *(store.names if self._ledger.exists() else ())})
        for file in (*own, *(self.folder / name for name in stale)):
            file.unlink(missing_ok=True)
        if (self.folder / CHECKPOINTS_FOLDER).exists():
            shutil.rmtree(self.folder / CHECKPOINTS_FOLDER)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.id, self._sent = secrets.token_hex(8), {}
        self.save()

    def extras(self) -> list[str]:
        """Links are left out, as they may lead to a whole dataset."""
        files = (Path(at, name) for at, _, names in os.walk(self.folder) for name in names)
        plain = (file for file in files if file.is_file() and not file.is_symlink())
        names = (file.relative_to(self.folder).as_posix() for file in plain)
        return sorted(name for name in names if is_extra(name) and not is_file_name(name))

    def sent_extras(self) -> set[str]:
        with self._lock:
            return {name for name in self._sent if is_extra(name) and not is_file_name(name)}

    def sent_media(self) -> set[str]:
        """These go with the history, which names them."""
        with self._lock:
            return set(filter(is_file_name, self._sent))

    def stamp(self, name: str) -> Stamp | None:
        with suppress(FileNotFoundError):
            stat = (self.folder / name).stat()
            return [stat.st_size, stat.st_mtime_ns]
        return None

    def is_sent(self, name: str) -> bool:
        return name in self._sent and self._sent[name] == self.stamp(name)

    def note_sent(self, name: str, stamp: Stamp | None) -> None:
        """`stamp` is from before the upload, as the file may change meanwhile. `None` forgets."""
        with self._lock:
            if stamp is None:
                self._sent.pop(name, None)
            else:
                self._sent[name] = stamp

    def save(self) -> None:
        with self._lock:
            write_whole(self._ledger, json.dumps({"id": self.id, "sent": self._sent}))

    def _newest_step(self) -> int | None:
        return max(CheckpointStore(self.folder).steps(), default=None)


def _starts_at(address: Address) -> list[dict[str, Any]]:
    try:
        return RemoteReader(address).starts()
    except StorageError:
        raise
    except RunFolderError:  # The cache's history will replace a damaged one.
        return []


def manifest_name(step: int) -> str:
    return f"{CHECKPOINTS_FOLDER}/{folder_name(step)}/{MANIFEST_FILE}"
