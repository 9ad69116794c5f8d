"""The layout of a run folder and of its database. docs/run-folder.md describes it for users."""

import json
import re
import sqlite3
from pathlib import Path
from typing import Any

from stoker._errors import RunFolderError

HISTORY_FORMAT = 1
APPLICATION_ID = 0x53544B52  # These are the bytes of "STKR".

HISTORY_FILE = "history.db"
# This copy holds the history while a reader blocks commits, as it can without WAL.
NEWER_FILE = "history.db-newer"
LOCK_FILE = "run.lock"
HEARTBEAT_FILE = ".heartbeat"
CHECKPOINTS_FOLDER = "checkpoints"
TRACES_FOLDER = "traces"
DIFF_ENTRY = "git_diff"  # The checksum of the changes follows, after a slash.

# `value` has no declared type, so that integers, reals and text each stay what they are.
SCHEMA = f"""
BEGIN;
CREATE TABLE run (name TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE keys (id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE);
CREATE TABLE points (
    key_id INTEGER NOT NULL REFERENCES keys, step INTEGER NOT NULL, value,
    PRIMARY KEY (key_id, step)
) WITHOUT ROWID;
CREATE VIEW metrics AS SELECT step, key, value FROM points JOIN keys ON keys.id = key_id;
CREATE TABLE epochs (epoch INTEGER PRIMARY KEY, step INTEGER NOT NULL);
CREATE TABLE clock (step INTEGER PRIMARY KEY, seconds REAL NOT NULL);
CREATE TABLE findings (
    id INTEGER PRIMARY KEY, code TEXT NOT NULL, severity TEXT NOT NULL, location TEXT,
    step INTEGER NOT NULL, message TEXT NOT NULL, fix TEXT NOT NULL
);
CREATE TABLE starts (
    id INTEGER PRIMARY KEY, step INTEGER NOT NULL, time REAL NOT NULL, json TEXT NOT NULL
);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {HISTORY_FORMAT};
COMMIT;
"""
TABLES = re.findall(r"CREATE TABLE (\w+)", SCHEMA)


def has_schema(connection: sqlite3.Connection, path: Path) -> bool:
    """True for a history that this version reads, False for an empty file; otherwise raises."""
    application, version, tables = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not tables:
        return False
    if application != APPLICATION_ID:
        raise RunFolderError(f"{path} is another program's database. Choose another folder.")
    require_known_format(version, HISTORY_FORMAT, path)
    return True


def require_known_format(version: int, newest: int, path: Path) -> None:
    if version > newest:
        raise RunFolderError(
            f"{path} has format version {version}, from a newer Stoker; this one reads up to "
            f"version {newest}. Upgrade Stoker. Nothing was changed."
        )


def explain(error: sqlite3.Error, path: Path | None) -> RunFolderError:
    """An SQLite failure in the user's terms."""
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith("SQLITE_FULL"):
        problem = "cannot grow: the disk is full. Free some space and run the same command again"
    elif name.startswith("SQLITE_IOERR"):
        problem = (
            "cannot be read or written. If the disk is full or over quota, free some space and "
            "run the same command again. The file system must also support locks"
        )
    elif name.startswith(("SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_PERM")):
        problem = "is read-only or cannot be opened. Check its permissions, or copy the folder"
    elif is_busy(error):
        problem = "is locked by another program. Close that program's transaction"
    else:
        problem = (
            "is damaged. Restore it from a copy, or use a new folder; load_weights() still reads "
            "the checkpoints"
        )
    return RunFolderError(f"The history {path} {problem}. (SQLite: {error})")


def parse_entry(text: str, path: Path | None) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError) as error:
        raise explain(sqlite3.DatabaseError(f"malformed JSON: {error}"), path) from error


def is_failed_write(error: sqlite3.Error) -> bool:
    """Whether it may be the disk's fault, and may pass."""
    name = getattr(error, "sqlite_errorname", "")
    return name.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN"))


def is_busy(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")
