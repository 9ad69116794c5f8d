"""An HDF5 file of tables that many runs share."""

import re
import shutil
import sqlite3
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from stoker._errors import InvalidValueError, import_extra
from stoker._reports.atomic_write import ExportError, explained, replacing
from stoker._run.folder import try_lock

# Escape what HDF5 or PyTables would split, hide or refuse, and what already looks escaped.
_RESERVED = re.compile(
    r"[/\x00-\x1f\ud800-\udfff]|%(?=[0-9A-F]{2})|\.\Z|^_(?=[cfgvip]_|_members__\Z)"
)


def add_table(file: Path, place: Sequence[str], columns: dict[str, Any]) -> str:
    """Put a table at `place`, a path of groups, in place of any that is there. Returns its key.

    HDF5 does not survive two writers or a killed one, so writers take turns, each on a copy.
    """
    key = "/".join(map(_group_name, place))
    tables = import_extra("tables", "export", "An HDF5 archive")
    pandas = import_extra("pandas", "export", "An HDF5 archive")
    frame = pandas.DataFrame(columns)
    with _locked(file), replacing(file) as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore", tables.NaturalNameWarning)
        warnings.simplefilter("ignore", pandas.errors.PerformanceWarning)
        # pandas pickles some of what it writes, and the caller can do nothing about that.
        warnings.filterwarnings("ignore", "serializing objects with pickle")
        if file.exists() and file.stat().st_size:
            shutil.copyfile(file, scratch)
        try:
            frame.to_hdf(scratch, key=key, mode="a")
            pandas.read_hdf(scratch, key)  # PyTables can lose a failed write in silence.
        except (tables.HDF5ExtError, tables.NodeError, LookupError, TypeError) as error:
            raise ExportError(
                f"Cannot add {key!r} to {file}: it is not an HDF5 archive of runs, it is damaged, "
                "or the disk is full. Nothing was changed. Free some space, or name another file."
            ) from error
    return key


def _group_name(name: str) -> str:
    if not isinstance(name, str) or not name:
        raise InvalidValueError(
            f"The name of a dataset or a run must be non-empty text, not {name!r}."
        )

    def escape(match: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in match[0].encode("utf-8", "surrogatepass"))

    return _RESERVED.sub(escape, name)


@contextmanager
def _locked(file: Path) -> Iterator[None]:
    """Wait for other writers."""
    with explained(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            # The waits are short, so that Ctrl-C is heard.
            while not (lock := try_lock(file.with_name(f".{file.name}.lock"), seconds=0.25)):
                pass
        except sqlite3.Error as error:
            raise OSError(f"its lock file .{file.name}.lock is unusable ({error})") from error
    with closing(lock):
        yield
