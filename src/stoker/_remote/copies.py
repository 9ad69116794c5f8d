"""Reading runs at an address, through temporary copies of their histories."""

import atexit
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from stoker._errors import MissingRunError, RunFolderError, warn
from stoker._remote.address import Address
from stoker._remote.lease import LEASE_FOLDER, is_held
from stoker._remote.storage import Details, MissingObjectError, Storage
from stoker._run.annotated import AnnotatedReader
from stoker._run.annotations import ANNOTATIONS_FOLDER, change_names, changes_in
from stoker._run.catalog import may_hold_runs
from stoker._run.claim import mark_as_held
from stoker._run.folder import stand_in
from stoker._run.media_files import fetch_with
from stoker._run.schema import HISTORY_FILE

_THREADS = 16
_REFRESH_SECONDS = 5.0
_scratch: dict[int, Path] = {}
_versions: dict[Path, Details] = {}  # What the store said of each history when it was copied.


class RemoteReader(AnnotatedReader):
    """Follows the store, but spends at most a tenth of its time on asking for a newer history."""

    def __init__(self, address: Address) -> None:
        self._address, self._due = address, 0.0
        self._refresh()
        super().__init__(_copy_of(address))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._address,)

    def _refresh(self) -> None:
        if (started := time.monotonic()) < self._due and self.run_dir == _copy_of(self._address):
            return
        storage = Storage(self._address)
        if not _copy_run(storage, storage.children()):
            _require_reachable(storage)
            raise MissingRunError(
                f"{self._address} is not a run folder: it has no {HISTORY_FILE}. Name the address "
                "that was given to fit() as run_dir."
            )
        self.run_dir, now = _copy_of(self._address), time.monotonic()
        self._file = self.run_dir / HISTORY_FILE  # A forked process has a copy of its own.
        self._due = now + min(10 * (now - started), _REFRESH_SECONDS)


def copy_runs(address: Address) -> Path:
    """A local folder with the histories of the runs at or under `address`, as they are now."""

    def visit(place: Address) -> list[Address]:
        storage = Storage(place)
        if _copy_run(storage, children := storage.children()):
            found.add(_copy_of(place) / HISTORY_FILE)
            return []
        if place == address and not children:
            _require_reachable(storage)
            raise MissingRunError(
                f"{address} does not exist. Name a run_dir, or a folder that holds some."
            )
        folders = (name for name, details in children.items() if details["type"] == "directory")
        return [place / name for name in folders if may_hold_runs(name)]

    root, found = _copy_of(address), set[Path]()
    level = visit(address)
    with ThreadPoolExecutor(_THREADS) as pool:
        while level:
            level = [place for below in pool.map(visit, level) for place in below]
    root.mkdir(parents=True, exist_ok=True)
    for deleted in set(root.rglob(HISTORY_FILE)) - found:
        deleted.unlink()
    return root


@contextmanager
def following(place: Path | Address) -> Iterator[Path]:
    """A local folder of runs. For an address, a thread keeps it up to date."""
    if isinstance(place, Path):
        yield place
        return

    def follow() -> None:
        pause, is_failing = _REFRESH_SECONDS, False
        while not ended.wait(pause):
            started = time.monotonic()
            try:
                copy_runs(place)
                is_failing = False
            except RunFolderError as error:
                if not is_failing:
                    warn(f"{error} The runs are shown as they were before.")
                is_failing = True
            pause = max(_REFRESH_SECONDS, min(time.monotonic() - started, 2 * _REFRESH_SECONDS))

    root, ended = copy_runs(place), threading.Event()
    threading.Thread(target=follow, name="stoker-follow", daemon=True).start()
    try:
        yield root
    finally:
        ended.set()


def scratch_folder() -> Path:
    """This process's own. It is deleted when the process ends."""
    if (pid := os.getpid()) not in _scratch:
        _scratch[pid] = Path(tempfile.mkdtemp(prefix="stoker-"))
        atexit.register(_delete_scratch)
    return _scratch[pid]


def _delete_scratch() -> None:
    if folder := _scratch.pop(os.getpid(), None):  # A forked child leaves its parent's alone.
        shutil.rmtree(folder, ignore_errors=True)


def _copy_of(address: Address) -> Path:
    bucket, *names = address.path.split("/")
    root = scratch_folder() / address.scheme / (quote(bucket, safe="") or "_")
    stand_in(root, f"{address.scheme}://{bucket}")
    return root.joinpath(*names)


def _copy_run(storage: Storage, children: dict[str, Details]) -> bool:
    """False if there is no run."""
    if (version := children.get(HISTORY_FILE)) is None:
        return False
    file = _copy_of(storage.address) / HISTORY_FILE
    # The lease is read first, so that a run that has just ended does not seem dead.
    is_live = LEASE_FOLDER in children and is_held(storage)
    try:
        if not is_live and LEASE_FOLDER in children:
            version = storage.children().get(HISTORY_FILE, version)
        if _versions.get(file) != version or not file.exists():
            storage.download(HISTORY_FILE, file)
            _versions[file] = version
    except MissingObjectError:
        return False
    mark_as_held(file.parent, is_live)
    _copy_annotations(storage, file.parent, children)

    def download(name: str, target: Path) -> None:
        with suppress(MissingObjectError):  # The reader says which file is missing.
            storage.download(name, target)

    fetch_with(file.parent, download)
    return True


def _copy_annotations(storage: Storage, folder: Path, children: dict[str, Details]) -> None:
    listed = storage.children(ANNOTATIONS_FOLDER) if ANNOTATIONS_FOLDER in children else ()
    there, here = set(change_names(listed)), set(changes_in(folder))
    for name in sorted(there - here):  # Such a file never changes.
        storage.download(f"{ANNOTATIONS_FOLDER}/{name}", folder / ANNOTATIONS_FOLDER / name)
    for name in here - there:
        (folder / ANNOTATIONS_FOLDER / name).unlink(missing_ok=True)


def _require_reachable(storage: Storage) -> None:
    """Only a deep listing tells a missing bucket from an empty folder."""
    try:
        storage.files(LEASE_FOLDER)
    except MissingObjectError as error:
        raise MissingRunError(str(error)) from None
