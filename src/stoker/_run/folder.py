"""A run folder's path, and what differs between file systems."""

import os
import re
import secrets
import sqlite3
import sys
from contextlib import suppress
from pathlib import Path, PurePath

from stoker._errors import InvalidTypeError, InvalidValueError
from stoker._run.schema import is_busy

_addresses: dict[Path, str] = {}
_LOCAL_FILE_SYSTEMS = frozenset(
    {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "tmpfs", "xfs", "zfs"}
)


def folder_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"The run folder must be a path, not a {type(path).__name__}.")
    if path == "":
        raise InvalidValueError("The run folder's path is empty. Name a folder, such as 'runs/a'.")
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError:
        raise InvalidValueError(f"{path} begins with an unknown user's home folder.") from None


def stand_in(folder: Path, address: str) -> None:
    """Note that a local folder holds the files of `address`, for `shown`."""
    _addresses[folder] = address


def shown(folder: Path) -> str:
    """The name by which the user knows a folder: its address if it stands in for one."""
    for place in (folder, *folder.parents):
        if place in _addresses:
            return "/".join((_addresses[place], *folder.relative_to(place).parts))
    return str(folder)


def sqlite_uri(file: PurePath, options: str) -> str:
    """SQLite takes no host in a URI, so that of a Windows share goes into the path."""
    return f"{re.sub('^file://(?!/)', 'file:////', file.as_uri())}?{options}"


def try_lock(file: Path, seconds: float) -> sqlite3.Connection | None:
    """Lock `file` until the connection closes; `None` if another holds it for that long.

    The lock is an SQLite transaction: that is portable, ends with the process however it dies,
    and unlike `flock` is not kept alive by forked loader workers.
    """
    lock = sqlite3.connect(os.fsencode(file), timeout=seconds, check_same_thread=False)
    try:
        lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except sqlite3.Error as error:
        lock.close()
        if is_busy(error):
            return None
        raise
    return lock


def write_whole(file: Path, text: str) -> None:
    """A reader finds the old text or the new one, never a part."""
    part = file.with_name(f".part-{secrets.token_hex(4)}")
    part.write_text(text)
    part.replace(file)


def sync(path: Path) -> None:
    """Have a file's bytes, or a folder's names, on the disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
            if sys.platform == "darwin":  # There, fsync leaves the bytes in the drive's cache.
                import fcntl

                with suppress(OSError):  # Network file systems do not support it.
                    fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        finally:
            os.close(descriptor)
    except OSError:
        if not path.is_dir():  # Windows and some network file systems cannot sync a folder.
            raise


def is_on_local_disk(folder: Path) -> bool:
    """Whether the folder is known to be local. Where that cannot be told, it is taken not to be."""
    try:
        mounts = Path("/proc/self/mounts").read_text(errors="replace").splitlines()
    except OSError:
        return False
    real, depth, kind = folder.resolve(), -1, ""
    for line in mounts:
        _, place, system = line.split()[:3]
        mount = Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), place))
        if real.is_relative_to(mount) and len(mount.parts) >= depth:
            depth, kind = len(mount.parts), system
    return kind in _LOCAL_FILE_SYSTEMS
