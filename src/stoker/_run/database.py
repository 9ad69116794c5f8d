"""The writing connection to a history, in a file or in memory."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from stoker._errors import RunFolderError
from stoker._run import pages, schema
from stoker._run.claim import Claim, LostFolderError
from stoker._run.folder import is_on_local_disk, sqlite_uri, sync
from stoker._run.image import copy_tables, load_image, to_image
from stoker._run.outage import FailedWriteError, Outage, when_not_busy

# SQLite gives up the GIL once a statement, so they are large; it keeps each one that it has
# compiled, so they come in few sizes.
_POINTS_PER_STATEMENT = (2048, 256, 32, 4, 1)
# A row is on disk within two seconds: the thread's pause, plus how stale open rows may be.
_PACE = (0.5, 0.75)
# A commit rewrites a page for each key, so with many keys it comes as seldom as that allows.
_MANY_KEYS, _SLOW_PACE = 300, (1.5, 0.25)
_READER_SECONDS = 0.2  # An ordinary query is over by then.

# Loader workers are forked, and must not start while the writer thread is inside SQLite.
_open_databases: "weakref.WeakKeyDictionary[Database, Any]" = weakref.WeakKeyDictionary()
_held_for_fork: list[Any] = []


def _before_fork() -> None:
    for lock in list(_open_databases.values()):
        lock.acquire()
        _held_for_fork.append(lock)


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

    Queries see queued writes, which stay in the queue until a commit has succeeded. While a
    reader's lock holds up a commit, which happens only without WAL, the transaction stays open, and
    a copy of the whole history in `NEWER_FILE` keeps it safe. If the folder is lost, the history
    continues in memory, and only `commit` raises.
    """

    def __init__(
        self,
        folder: Path | None = None,
        image: bytes | None = None,
        write_files: Callable[[], None] = lambda: None,
    ) -> None:
        """`write_files` runs before each commit, so that no durable row names a missing file."""
        self._write_files = write_files
        self.file = folder / schema.HISTORY_FILE if folder else None
        self.outage = Outage()
        self._lock = threading.RLock()
        self._queue: list[tuple[str, Sequence[Any]]] = []
        self._applied = 0  # So many of the queue's writes are in the open transaction.
        self._must_start_over = False
        self._failure: RunFolderError | None = None
        self._lost: LostFolderError | None = None
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self._next_copy: float | None = None  # It is set for as long as there is a `NEWER_FILE`.
        self._journal = "memory"
        self._claim = Claim(folder) if folder else None
        self._connection = self._connect_in_memory()
        try:
            with self._explained():
                if self.file:
                    self._open_file(self.file)
                elif image:
                    load_image(self._connection, image)
                else:
                    self._connection.executescript(schema.SCHEMA)
                self._key_ids = dict(self._connection.execute("SELECT key, id FROM keys"))
                most = self._connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER)
                self._statement_sizes = [n for n in _POINTS_PER_STATEMENT if 3 * n <= most]
        except BaseException:
            self.close()
            raise

    def _connect_in_memory(self) -> sqlite3.Connection:
        connection = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, connection.close)
        return connection

    def _open_file(self, file: Path) -> None:
        assert self._claim is not None
        connection = self._connection = sqlite3.connect(file, timeout=60, check_same_thread=False)
        self._claim.note_history()
        exists = schema.has_schema(connection, file)
        if not exists and (file.parent / schema.CHECKPOINTS_FOLDER).exists():
            damage = sqlite3.DatabaseError("it is empty, but there are checkpoints")
            raise schema.explain(damage, file)
        if exists:
            (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
            if verdict != "ok":
                raise schema.explain(sqlite3.DatabaseError(verdict), file)
        connection.execute("PRAGMA busy_timeout = 20")
        pages.choose_journal(connection, wal=is_on_local_disk(file.parent))
        # A spill would ask for the lock that a reader denies, page after page.
        connection.executescript(
            "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA cache_spill = OFF;"
            "PRAGMA temp_store = MEMORY; PRAGMA busy_timeout = 60000"
        )
        if not exists:
            connection.executescript(schema.SCHEMA)
        self._journal = pages.journal_of(connection)
        self._adopt_newer_copy()
        connection.execute("PRAGMA busy_timeout = 20")
        _open_databases[self] = self._lock

    def _adopt_newer_copy(self) -> None:
        """Bring in what an earlier process could not commit. The reader may still be there."""
        assert self.file is not None
        if (newer := self.file.with_name(schema.NEWER_FILE)).exists():
            with closing(sqlite3.connect(sqlite_uri(newer, "immutable=1"), uri=True)) as source:
                copy_tables(source, self._connection)
            self._next_copy = 0.0

    def keep_committing(self, tick: Callable[[float], None]) -> None:
        """Start the thread. Before each commit, `tick` gets the seconds that rows may be stale."""

        def work() -> None:
            pause, stale = _PACE
            while not self._closing.wait(pause) and not (self._failure or self._lost):
                started = time.monotonic()
                with suppress(Exception):  # The main thread does the same work, and will report it.
                    tick(stale)
                with suppress(RunFolderError):  # The main thread will meet it too.
                    self.commit(in_background=True)
                pause, stale = _SLOW_PACE if len(self._key_ids) > _MANY_KEYS else _PACE
                if self.outage.is_on:  # Each try repeats the whole queue, which keeps growing.
                    pause = max(pause, 10 * (time.monotonic() - started))

        self._thread = threading.Thread(target=work, name="stoker-history", daemon=True)
        self._thread.start()

    def write(self, sql: str, parameters: Sequence[Any] = ()) -> None:
        if self._failure:
            raise self._failure
        self._queue.append((sql, parameters))

    def write_rows(self, rows: Iterable[tuple[int, Mapping[str, Any]]]) -> None:
        ids, flat = self._key_ids, list[Any]()
        for step, row in rows:
            for key, value in row.items():
                if key not in ids:
                    self.write("REPLACE INTO keys VALUES (?, ?)", (len(ids) + 1, key))
                    ids[key] = len(ids) + 1
                flat += (ids[key], step, value)
        start = 0
        for size in self._statement_sizes:
            while len(flat) - start >= 3 * size:
                sql = "REPLACE INTO points VALUES (?,?,?)" + ",(?,?,?)" * (size - 1)
                self.write(sql, flat[start : start + 3 * size])
                start += 3 * size

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        with self._lock, self._explained():
            return self._up_to_date().execute(sql, parameters).fetchall()

    def image(self) -> bytes:
        """The database as bytes, for `Database(image=...)`."""
        with self._lock, self._explained():
            connection = self._up_to_date()
            if self._lost or not self.file:  # The image of a database in memory lacks open writes.
                connection.commit()
                self._drop_applied()
            return to_image(connection)

    def give_up(self, error: LostFolderError) -> None:
        if self._claim:
            self._claim.give_up(error)

    def lost_folder(self) -> LostFolderError | None:
        """How the folder was lost, if it was. It looks afresh."""
        with self._lock:
            if self._claim and not self._lost and (lost := self._claim.lost_folder()):
                self._lost = lost
                self._move_into_memory()
            return self._lost

    def commit(self, *, in_background: bool = False) -> bool:
        """Make all writes durable. False if another program is itself writing to the history."""
        deadline = time.monotonic() + (_READER_SECONDS if self._next_copy is None else 0)
        while True:
            with self._lock, self._explained():
                if lost := self.lost_folder():
                    raise lost
                if self._try_commit():
                    self.outage.end()
                    return True
                if time.monotonic() >= deadline:
                    if not self._connection.in_transaction:
                        return False
                    is_due = not in_background or time.monotonic() >= (self._next_copy or 0)
                    if is_due and (self._applied or self._next_copy is None):
                        self._write_copy()
                        self.outage.end()
                    return True
            time.sleep(0.02)

    def close(self) -> None:
        self._closing.set()
        if self._thread:
            self._thread.join()
        _open_databases.pop(self, None)
        with self._lock:
            if self._journal == "truncate" and self._claim and not self._claim.lost_folder():
                with suppress(sqlite3.Error):  # This only removes the empty journal.
                    self._connection.rollback()
                    self._connection.execute("PRAGMA journal_mode = DELETE")
            self._connection.close()
        if self._claim:
            self._claim.close()

    def _try_commit(self) -> bool:
        try:
            if self.outage.is_on:
                self._start_over(self._journal)
            self._apply_queue()
            self._write_files()
            if self._journal == "wal":
                values = sum(len(parameters) for _, parameters in self._queue[: self._applied]) // 3
                pages.limit_wal(self._connection, len(self._key_ids), values)
            self._connection.commit()
        except sqlite3.OperationalError as error:
            if not schema.is_busy(error):
                raise
            return False
        if self.file and self._next_copy is not None:
            newer = self.file.with_name(schema.NEWER_FILE)
            when_not_busy(lambda: newer.unlink(missing_ok=True))
            sync(self.file.parent)
            self._next_copy = None
        self._drop_applied()  # Not before: a copy that stays is what `_start_over` goes back to.
        if self.file and len(self._key_ids) > _MANY_KEYS:
            pages.shrink(self._connection)
            self._journal = pages.journal_of(self._connection)
        return True

    def _drop_applied(self) -> None:
        del self._queue[: self._applied]
        self._applied = 0

    def _write_copy(self) -> None:
        assert self.file is not None
        started, newer = time.monotonic(), self.file.with_name(schema.NEWER_FILE)
        scratch = newer.with_name(f".{newer.name}")
        scratch.write_bytes(to_image(self._connection))
        sync(scratch)
        when_not_busy(lambda: scratch.replace(newer))
        self._next_copy = started + 10 * (time.monotonic() - started)
        self._drop_applied()
        sync(self.file.parent)

    def _up_to_date(self) -> sqlite3.Connection:
        """The connection, for reading. That needs neither the folder nor free space."""
        self.lost_folder()
        try:
            with self._explained():
                self._apply_queue()
        except FailedWriteError:
            # This transaction is never committed: `_try_commit` starts over.
            self._start_over("memory")
            self._apply_queue()
        return self._connection

    def _apply_queue(self) -> None:
        if self._failure:
            raise self._failure
        if self._must_start_over:
            self._start_over(self._journal)
        while self._applied < len(self._queue):
            if not self._connection.in_transaction:
                self._connection.execute("BEGIN IMMEDIATE")  # Only another writer can refuse this.
            self._connection.execute(*self._queue[self._applied])
            self._applied += 1

    def _start_over(self, journal: str) -> None:
        """Go back to the last durable state. The queue holds all that came after it."""
        self._connection.rollback()
        self._applied, self._must_start_over = 0, True
        if self._journal != "wal":
            self._connection.execute(f"PRAGMA journal_mode = {journal}")
        if self._next_copy is not None:
            self._adopt_newer_copy()
        self._must_start_over = False

    def _move_into_memory(self) -> None:
        """What can no longer be read is left behind."""
        assert self.file is not None
        old, self._connection = self._connection, self._connect_in_memory()
        with suppress(OSError, sqlite3.Error):
            # Without WAL, SQLite would take another run's journal at this path for its own.
            if self._journal == "wal" or old.in_transaction or not self.file.exists():
                load_image(self._connection, to_image(old))
        if not old.in_transaction:
            self._applied = 0
        old.close()
        if not schema.has_schema(self._connection, self.file):
            self._connection.executescript(schema.SCHEMA)
            keys = list(self._key_ids.items())
            self._connection.executemany("INSERT INTO keys (key, id) VALUES (?, ?)", keys)
            self._applied = 0
        self._must_start_over, self._failure = False, None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RunFolderError:
            raise
        except (sqlite3.Error, OSError) as error:
            raise self._failed(error) from error

    def _failed(self, error: sqlite3.Error | OSError) -> RunFolderError:
        if self in _open_databases and (lost := self.lost_folder()):
            return lost
        if isinstance(error, sqlite3.Error):
            failure = schema.explain(error, self.file)
            if schema.is_busy(error):
                return failure
            if not (self.file and schema.is_failed_write(error)):
                self._failure = failure  # The transaction is lost, so later ones would leave a gap.
                return failure
            passing = FailedWriteError(str(failure))
        else:
            passing = FailedWriteError(
                f"The history {self.file} cannot be written: {error.strerror}. If the disk is "
                "full, free some space."
            )
        self._must_start_over = True
        self.outage.note(passing)
        return passing
