"""Claiming a run folder for one process, and seeing whether one holds it.

A lock settles that at once, but some cluster file systems show it on one node only. So the holder
also keeps a heartbeat file, whose modification time it renews.
"""

import errno
import json
import os
import secrets
import socket
import sqlite3
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from stoker._errors import RunFolderError
from stoker._run.folder import sqlite_uri, try_lock, write_whole
from stoker._run.schema import (
    CHECKPOINTS_FOLDER,
    HEARTBEAT_FILE,
    HISTORY_FILE,
    LOCK_FILE,
    explain,
    is_busy,
)

_BEAT_SECONDS = 2.0
_SILENT_SECONDS = 30.0  # A holder that has been silent for so long is dead.
_left_behind: set[str] = set()  # The tokens of heartbeats that moved away with their folders.


class LostFolderError(RunFolderError):
    """The path no longer leads to this process's run, so nothing may be written there."""


class Claim:
    """Creates the folder if need be, and holds it until `close`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._token = folder, secrets.token_hex(8)
        self._history: os.stat_result | None = None
        self._lost: LostFolderError | None = None
        self._closing = threading.Event()
        self._lock = _lock(folder)
        try:
            _outwait_heartbeat(folder)
            self._write_heartbeat()
        except BaseException as error:
            self._lock.close()
            if isinstance(error, OSError) and not isinstance(error, RunFolderError):
                raise _unwritable(folder, error) from error
            raise
        self._thread = threading.Thread(target=self._beat, name="stoker-heartbeat", daemon=True)
        self._thread.start()

    def note_history(self) -> None:
        """Call it once the history is open, as no other file can then get its inode."""
        self._history = (self._folder / HISTORY_FILE).stat()

    def give_up(self, error: LostFolderError) -> None:
        """For a loss that does not show in the folder. Any thread may call it."""
        self._lost = self._lost or error

    def lost_folder(self) -> LostFolderError | None:
        """The error that says how the folder was lost, if it was. That is final."""
        if self._lost is None and (cause := self._why_lost()):
            self._lost = LostFolderError(
                f"The run folder {self._folder} is no longer this run's: {cause}. Nothing more "
                "was written there. Stop a run before you move or delete its files."
            )
        return self._lost

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        if _read_heartbeat(self._folder).get("token") == self._token:
            with suppress(OSError):  # It will then fall silent.
                (self._folder / HEARTBEAT_FILE).unlink()
        else:
            _left_behind.add(self._token)
        self._lock.close()

    def _why_lost(self) -> str | None:
        try:
            now = (self._folder / HISTORY_FILE).stat()
            if self._history and not os.path.samestat(self._history, now):
                return f"its {HISTORY_FILE} has been replaced by another"
        except OSError as error:  # Other errors may pass, and are met again by the next write.
            if self._history and error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
                return f"the folder or its {HISTORY_FILE} was deleted or moved during training"
        holder = _read_heartbeat(self._folder)
        if holder.get("token", self._token) != self._token:
            return f"a process on {holder.get('host')} has taken it over"
        return None

    def _write_heartbeat(self) -> None:
        holder = {"token": self._token, **describe_process(), "inode": self._folder.stat().st_ino}
        (self._folder / HEARTBEAT_FILE).write_text(json.dumps(holder))

    def _beat(self) -> None:
        while not self._closing.wait(_BEAT_SECONDS) and not self.lost_folder():
            with suppress(OSError):  # The history reports a disk that refuses writes.
                if _read_heartbeat(self._folder):
                    os.utime(self._folder / HEARTBEAT_FILE)
                else:
                    self._write_heartbeat()


def is_locked(folder: Path) -> bool:
    """Whether this node sees a holder's lock. If not, there may still be a holder."""
    try:
        address = sqlite_uri(folder / LOCK_FILE, "mode=ro")
        with closing(sqlite3.connect(address, uri=True, timeout=0)) as probe:
            probe.execute("PRAGMA user_version")
    except sqlite3.Error as error:
        return is_busy(error)
    return False


def is_claimed(folder: Path) -> bool:
    return is_locked(folder) or bool(living_holder(folder))


def living_holder(folder: Path) -> dict[str, Any]:
    """The heartbeat's contents and `time`; empty if there is none, or its process has ended."""
    holder = _read_heartbeat(folder)
    if not holder or time.time() - holder["time"] > _SILENT_SECONDS:
        return {}
    if holder.get("token") in _left_behind:
        return {}
    if holder.get("machine") != _machine():
        return holder
    # Here the process itself can be looked for. Another inode means a copy of the folder.
    started = holder.get("started")
    with suppress(OSError):
        is_original = holder.get("inode") == folder.stat().st_ino
        if is_original and started and started == _start_time(holder.get("pid")):
            return holder
    return {}


def describe_process() -> dict[str, Any]:
    """What `has_ended` needs to find this process."""
    pid, namespace = os.getpid(), None
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    place = {"host": socket.gethostname(), "machine": _machine(), "namespace": namespace}
    return place | {"pid": pid, "started": _start_time(pid)}


def has_ended(process: Mapping[str, Any]) -> bool:
    """Whether that process is known to have ended, which only its own machine can tell."""
    own = describe_process()
    is_here = all(process.get(key) == own[key] for key in ("host", "machine", "namespace"))
    return is_here and process.get("started") not in (None, _start_time(process.get("pid")))


def mark_as_held(copy: Path, is_held: bool) -> None:
    """Make a copy of a run look as its original does, for the next half minute."""
    if is_held:
        write_whole(copy / HEARTBEAT_FILE, '{"machine": "another"}')
    else:
        (copy / HEARTBEAT_FILE).unlink(missing_ok=True)


def _read_heartbeat(folder: Path) -> dict[str, Any]:
    try:
        with (folder / HEARTBEAT_FILE).open("rb") as file:  # Opening gets past NFS's cache.
            return json.load(file) | {"time": os.fstat(file.fileno()).st_mtime}
    except (OSError, ValueError, TypeError):
        return {}


def _outwait_heartbeat(folder: Path) -> None:
    """A job that was requeued on another node must wait for its predecessor, not be refused."""
    first, deadline = living_holder(folder), time.monotonic() + _SILENT_SECONDS
    while (holder := living_holder(folder)) and time.monotonic() < deadline:
        if holder != first:
            raise _in_use(folder, f"a process on {holder.get('host')}")
        time.sleep(0.05)


def _machine() -> str:
    """Containers on one machine have host names of their own, but share its boot and its locks."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def _start_time(pid: object) -> str | None:
    """With the pid, it names one process. `None` for one that has ended, and without `/proc`."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return None
    return None if fields[0] in "ZX" else fields[19]


def _lock(folder: Path) -> sqlite3.Connection:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _refuse_clashes(folder)
        if not (folder / LOCK_FILE).exists():  # Closing it would drop this process's lock.
            (folder / LOCK_FILE).touch()
    except RunFolderError:
        raise
    except OSError as error:
        raise _unwritable(folder, error) from error
    for path in (folder, folder / LOCK_FILE, folder / HISTORY_FILE, folder / CHECKPOINTS_FOLDER):
        if path.exists() and not os.access(path, os.W_OK):
            raise RunFolderError(f"{path} is read-only. Allow writing, or copy the run folder.")
    try:
        lock = try_lock(folder / LOCK_FILE, seconds=1)
    except sqlite3.Error as error:
        raise explain(error, folder / LOCK_FILE) from error
    if lock is None:
        raise _in_use(folder, "another process")
    return lock


def _refuse_clashes(folder: Path) -> None:
    names = sorted(os.listdir(folder))
    if HISTORY_FILE in names:
        return
    if CHECKPOINTS_FOLDER in names and LOCK_FILE in names:
        raise RunFolderError(
            f"{folder} holds checkpoints, but its {HISTORY_FILE} is missing. Restore it, or use "
            "a new folder; load_weights() still reads the checkpoints."
        )
    for name in names:
        if name == CHECKPOINTS_FOLDER or name.startswith(f"{HISTORY_FILE}-"):
            raise RunFolderError(
                f"{folder} holds other files and no Stoker run, and a run needs the name {name!r} "
                "for itself. Move that away, or choose another run_dir."
            )
        if all(os.path.exists(folder / name / own) for own in (HISTORY_FILE, LOCK_FILE)):
            raise RunFolderError(
                f"{folder} holds other runs, such as {name!r}, which a run here would hide from "
                "`stoker ls` and the viewer. Choose a folder inside it as run_dir."
            )


def _in_use(folder: Path, holder: str) -> RunFolderError:
    fix = "Wait for it or stop it, or choose another run_dir."
    # `multiprocessing` imports the script under this name, and only then makes it `__main__`.
    script = sys.modules.get("__mp_main__")
    if script and script.__name__ == "__mp_main__" and script is not sys.modules["__main__"]:
        fix = (
            "This is a worker process, and it has started to run your script again. Put the "
            'script\'s training under `if __name__ == "__main__":`.'
        )
    return RunFolderError(f"The run folder {folder} is in use: {holder} is training in it. {fix}")


def _unwritable(folder: Path, error: OSError) -> RunFolderError:
    return RunFolderError(
        f"Cannot write to the run folder {folder}: {error.strerror}. "
        "Choose a run_dir that is a writable folder."
    )
