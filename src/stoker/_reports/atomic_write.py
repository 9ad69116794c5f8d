"""Writing a file so that readers see the old one or the whole new one."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stoker._errors import InvalidTypeError, InvalidValueError, StokerError
from stoker._run.folder import sync
from stoker._run.schema import HISTORY_FILE, LOCK_FILE

FilePath = str | os.PathLike[str]


class ExportError(StokerError, OSError):
    pass


def file_path(path: FilePath) -> Path:
    """The file that `path` names, through links."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"The file must be a path, not a {type(path).__name__}.")
    file = Path(os.path.realpath(os.path.expanduser(path)))
    if os.path.exists(file) and not os.path.isfile(file):
        raise InvalidValueError(f"{os.fspath(path)!r} is a folder or a device. Name a file.")
    if file.name.startswith((HISTORY_FILE, LOCK_FILE)) and (file.parent / HISTORY_FILE).exists():
        raise InvalidValueError(f"{file} belongs to a run's own history. Choose another name.")
    return file


@contextmanager
def explained(file: Path) -> Iterator[None]:
    """Turn the system's refusal to write `file` into a clear error."""
    try:
        yield
    except OSError as error:
        if isinstance(error, StokerError):
            raise
        raise ExportError(
            f"Cannot write {file}: {error.strerror or error}. Nothing was changed. "
            "Choose a writable place with free space."
        ) from error


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Give a scratch path to write, which replaces `file` if the block ends without an error."""
    scratch = file.with_name(f".stoker-{secrets.token_hex(8)}.tmp")
    with explained(file):
        if file.exists() and not os.access(file, os.W_OK):
            raise PermissionError("it is read-only")
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            sync(scratch)
            with suppress(FileNotFoundError):
                shutil.copymode(file, scratch)
            scratch.replace(file)
        finally:
            scratch.unlink(missing_ok=True)
