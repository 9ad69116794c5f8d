"""The writing connection to a history, in a file or in memory."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stoker._history.errors import RunFolderError
from stoker._history.folder import claim, is_on_local_disk
from stoker._history.schema import (
    CHECKPOINTS_FOLDER,
    HISTORY_FILE,
    SCHEMA,
    explain,
    has_schema,
    is_busy,
)
from stoker._history.values import Value

_POINTS_PER_STATEMENT = 2000  # SQLite gives up the GIL once a statement, so few large ones
_COMMIT_SECONDS = 0.5

# Loader workers are forked, and must not be born while the writer thread is inside SQLite.
_open_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
_held_for_fork: list[Any] = []


def _before_fork() -> None:
    for database in list(_open_databases):
        database._lock.acquire()
        _held_for_fork.append(database._lock)


def _after_fork_in_parent() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()


def _after_fork_in_child() -> None:
    _held_for_fork.clear()
    _open_databases.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )


class Database:
    """Writes are queued, so that training never waits for the disk; a thread commits them.

    Queries see queued writes. While a reader's lock holds up a commit, which happens only without
    WAL, the transaction stays open and grows.
    """

    def __init__(self, folder: Path | None = None, image: bytes | None = None) -> None:
        self.file = folder / HISTORY_FILE if folder else None
        self._lock = threading.RLock()
        self._queue: list[tuple[str, Sequence[Any]]] = []
        self._failure: RunFolderError | None = None
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self._claim = claim(folder) if folder else None
        self._connection = sqlite3.connect(":memory:", check_same_thread=False)
        self._finalizer = weakref.finalize(self, self._connection.close)
        try:
            with self._explained():
                if self.file:
                    self._finalizer()
                    self._open_file(self.file)
                elif image:
                    self._connection.deserialize(image)
                else:
                    self._connection.executescript(SCHEMA)
                self._key_ids = dict(self._connection.execute("SELECT key, id FROM keys"))
        except BaseException:
            self.close()
            raise

    def _open_file(self, file: Path) -> None:
        connection = self._connection = sqlite3.connect(file, timeout=60, check_same_thread=False)
        exists = has_schema(connection, file)
        if not exists and (file.parent / CHECKPOINTS_FOLDER).exists():
            raise explain(sqlite3.DatabaseError("it is empty, but there are checkpoints"), file)
        if exists and (verdict := connection.execute("PRAGMA quick_check(1)").fetchone()) != (
            "ok",
        ):
            raise explain(sqlite3.DatabaseError(verdict[0]), file)
        # WAL lets readers and the writer ignore each other, but needs memory shared between them.
        mode = "WAL" if is_on_local_disk(file.parent) else "DELETE"
        connection.executescript(f"PRAGMA journal_mode = {mode}; PRAGMA synchronous = FULL")
        if not exists:
            connection.executescript(SCHEMA)
        connection.execute("PRAGMA busy_timeout = 20")
        _open_databases.add(self)

    def keep_committing(self, tick: Callable[[], None]) -> None:
        """Start the thread, which calls `tick` before each commit."""

        def work() -> None:
            while not self._closing.wait(_COMMIT_SECONDS) and not self._failure:
                try:
                    tick()
                    self.commit()
                except RunFolderError as error:
                    self._failure = error

        self._thread = threading.Thread(target=work, name="stoker-history", daemon=True)
        self._thread.start()

    def write(self, sql: str, parameters: Sequence[Any] = ()) -> None:
        if self._failure:
            raise self._failure
        self._queue.append((sql, parameters))

    def write_rows(self, rows: Iterable[tuple[int, Mapping[str, Value]]]) -> None:
        ids, flat = self._key_ids, list[Any]()
        for step, row in rows:
            for key, value in row.items():
                if key not in ids:
                    ids[key] = len(ids) + 1
                    self.write("INSERT INTO keys VALUES (?, ?)", (ids[key], key))
                flat += (ids[key], step, value)
        for start in range(0, len(flat), 3 * _POINTS_PER_STATEMENT):
            piece = flat[start : start + 3 * _POINTS_PER_STATEMENT]
            self.write(
                f"REPLACE INTO points VALUES {','.join(['(?,?,?)'] * (len(piece) // 3))}", piece
            )

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        with self._lock, self._explained():
            self._apply_queue()
            return self._connection.execute(sql, parameters).fetchall()

    def commit(self, patience: float = 0) -> bool:
        """Make all writes durable. False if a reader's lock outlasts `patience` seconds."""
        deadline = time.monotonic() + patience
        while True:
            with self._lock, self._explained():
                try:
                    self._apply_queue()
                    self._connection.commit()
                    return True
                except sqlite3.OperationalError as error:
                    if not is_busy(error):
                        raise
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)

    def image(self) -> bytes:
        """The database as bytes, for `Database(image=...)`."""
        with self._lock, self._explained():
            self._apply_queue()
            image = bytearray(self._connection.serialize())
        image[18:20] = b"\x01\x01"  # the header's journal mode: a database in memory has no WAL
        return bytes(image)

    def close(self) -> None:
        self._closing.set()
        if self._thread:
            self._thread.join()
        _open_databases.discard(self)
        self._connection.close()
        if self._claim:
            self._claim.close()

    def _apply_queue(self) -> None:
        if self._failure:
            raise self._failure
        while self._queue:
            self._connection.execute(*self._queue[0])
            del self._queue[0]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            failure = explain(error, self.file)
            if not is_busy(error):
                self._failure = failure  # the transaction is lost, so later ones would leave a gap
            raise failure from error
