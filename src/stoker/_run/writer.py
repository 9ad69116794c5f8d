"""Writing a run's history. Every statement that changes one is here or in `database.py`."""

import json
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any

from stoker._errors import InvalidTypeError, RunFolderError, warn
from stoker._media.base import Media
from stoker._run.claim import LostFolderError
from stoker._run.database import Database
from stoker._run.examples import LOSSES_ENTRY, SUMMARY_ENTRY
from stoker._run.findings import Finding
from stoker._run.media_files import MediaFiles
from stoker._run.outage import FailedWriteError
from stoker._run.progress import Progress
from stoker._run.reader import RunReader
from stoker._run.schema import DIFF_ENTRY, HISTORY_FILE, parse_entry
from stoker._run.stored import FolderReader
from stoker._run.values import Value, storable, to_json, to_plain, to_value

Row = dict[str, Value | Media]


class RunWriter:
    """Writes one run, in memory until `open` takes its folder. It needs no main loop.

    Rows stay open in Python until a `flush` finds that a later step has begun.

    Attributes:
        progress: its step is that of the current row, and its status is written with the rows.
        files: those of its media values.
        lock: hold it to change several open rows, as a thread writes them out meanwhile.
        collect: before rows are read, it adds values that still wait elsewhere, as on a GPU. It
            returns false if it had to leave some waiting.
    """

    def __init__(self, run_dir: Path | None = None, config: dict[str, Any] | None = None) -> None:
        self.run_dir = run_dir
        self.config = config or {}
        self.progress = Progress()
        self.lock = threading.RLock()
        self.files = MediaFiles(run_dir)
        self._open_rows: dict[int, Row] = {}
        self._database: Database | None = None
        self.collect: Callable[[], bool] = lambda: True
        self._written_at = time.monotonic()
        self._use(Database())

    def _use(self, database: Database) -> None:
        self._database = database
        # These are what the database has been given, so that nothing unchanged is written again.
        self._written_rows: dict[int, Row] = {}
        self._written_entries: dict[str, str] = {}
        self._stops_if_lost = self._may_have_unused_files = False

    def open(self) -> None:
        """Lock the folder for writing. What it holds is not changed yet."""
        self._use(Database(self.run_dir, write_files=self.files.write))

    def open_copy(self, image: bytes) -> None:
        """Continue in memory from another writer's `image`, as ranks other than the main one do."""
        self._use(Database(image=image))

    def image(self) -> bytes:
        return self._open_database().image()

    def lost_folder(self) -> LostFolderError | None:
        """The error that says how the folder was lost while this writer held it, if it was."""
        return self._database.lost_folder() if self._database else None

    def give_up(self, error: LostFolderError) -> None:
        """Treat the folder as lost, for a cause that does not show in it."""
        if database := self._database:
            database.give_up(error)

    def close(self) -> None:
        """Unlock the folder. What has not been committed is dropped."""
        if self._database is not None and self._database.file:
            database, self._database = self._database, None
            database.close()

    def row(self, step: int) -> Row:
        """The open row of a step. Put only values there that `to_value` would leave as they are."""
        return self._open_rows.setdefault(step, {})

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            if not isinstance(key, str) or not key:
                raise InvalidTypeError(
                    f"A key of the log must be a name such as 'my/score', not {key!r}."
                )
            key, row = storable(key), self.row(step)
            if isinstance(value, Media) or isinstance(row.get(key), Media):
                self._replace(row, key, value)
            else:
                row[key] = to_value(key, value)

    def _replace(self, row: Row, key: str, value: Any) -> None:
        with self.lock:  # A file must not be deleted between its arrival and its row's.
            if isinstance(value, Media):
                self.files.add(value)
            before, row[key] = (
                row.get(key),
                value if isinstance(value, Media) else to_value(key, value),
            )
            self._may_have_unused_files |= isinstance(before, Media) and before != row[key]

    def delete(self, step: int, key: str) -> None:
        with self.lock:
            self._may_have_unused_files |= isinstance(self.row(step).pop(key), Media)
            self._written_rows.pop(step, None)
            of_key = "key_id IN (SELECT id FROM keys WHERE key = ?)"
            self._write(f"DELETE FROM points WHERE step = ? AND {of_key}", step, key)

    def end_epoch(self) -> None:
        self.progress.end_epoch()
        epoch, step = self.progress.epochs_done, self.progress.step
        self._write("REPLACE INTO epochs VALUES (?, ?)", epoch, step)

    def add_start(self, details: dict[str, Any]) -> None:
        details = dict(details)
        # Starts go into reports and JSON, which are shared, so the code's text is kept apart.
        if diff := details.pop(DIFF_ENTRY, None):
            self.set_entry(f"{DIFF_ENTRY}/{details['git_changes']['checksum']}", diff)
        start = (self.progress.step, time.time(), json.dumps(details))
        self._write("INSERT INTO starts VALUES (NULL, ?, ?, ?)", *start)

    def add_finding(self, finding: Finding) -> None:
        # A finding may quote the line of the script that holds the run's address.
        fields = [storable(to_plain(x)) if isinstance(x, str) else x for x in astuple(finding)]
        self._write("INSERT INTO findings VALUES (NULL, ?, ?, ?, ?, ?, ?)", *fields)

    def set_entry(self, name: str, value: Any) -> None:
        text = to_json(to_plain(value))
        with self.lock:
            if self._written_entries.get(name) != text:
                self._write("REPLACE INTO run VALUES (?, ?)", name, text)
                self._written_entries[name] = text

    def delete_entry(self, name: str) -> None:
        with self.lock:
            self._write("DELETE FROM run WHERE name = ?", name)
            self._written_entries.pop(name, None)

    def stored_entry(self, name: str) -> Any:
        """An entry as the folder has it. Unlike a query, this does not write the status first."""
        database = self._open_database()
        rows = database.query("SELECT json FROM run WHERE name = ?", (name,))
        return parse_entry(rows[0][0], database.file) if rows else None

    def rewind(self, step: int, *, epochs: int, findings: int, row: Mapping[str, Any]) -> None:
        """Forget all that came after `step`, whose row is open again with the values `row`."""
        of_any_key = "key_id IN (SELECT id FROM keys)"
        with self.lock:
            if (examples := self.stored_entry(SUMMARY_ENTRY)) and examples["step"] > step:
                self.delete_entry(SUMMARY_ENTRY)
                self.delete_entry(LOSSES_ENTRY)
            self._write(f"DELETE FROM points WHERE {of_any_key} AND step >= ?", step)
            self._write("DELETE FROM clock WHERE step > ?", step)
            self._write("DELETE FROM epochs WHERE epoch > ?", epochs)
            self._write("DELETE FROM findings WHERE id > ?", findings)
            self._open_rows, self._written_rows = {step: self.files.values(row)}, {}
            self._may_have_unused_files = True

    def forget_starts(self, step: int) -> None:
        """Those from `step` on."""
        self._write("DELETE FROM starts WHERE step >= ?", step)

    def flush(self) -> list[tuple[int, Row]]:
        """Write all rows, and return those before the current one, which are now final."""
        database, step = self._open_database(), self.progress.step
        database.outage.report()
        if self._stops_if_lost and (lost := self.lost_folder()):
            self._stops_if_lost = False  # Saving the run elsewhere takes another flush.
            raise lost
        with self.lock:
            self._write_open_rows()
            self._write("REPLACE INTO clock VALUES (?, ?)", step, self.progress.elapsed())
            if not database.file:
                database.commit()
                self.files.spool()
            return [(n, self._open_rows.pop(n)) for n in sorted(self._open_rows) if n < step]

    def commit(self, *, wait: bool = True) -> None:
        """Make the history durable. Any thread may call it.

        Unless `wait`, give up if the disk is full or another program is writing to the history.
        """
        self._write_open_rows()
        database = self._open_database()
        if not wait:
            with suppress(FailedWriteError):
                database.commit()
        elif not database.outage.outlast(database.commit):
            warn(f"Waiting for a program that is writing to {HISTORY_FILE} in {self.run_dir}.")
            while not database.outage.outlast(database.commit):
                time.sleep(0.1)
        if wait and database.file and self._may_have_unused_files:
            self._delete_unused_files(database)
        database.outage.report()

    def _delete_unused_files(self, database: Database) -> None:
        """Only after a commit: until then, a refusal or a kill brings the dropped rows back."""
        with self.lock, suppress(FailedWriteError):
            self._write_open_rows()
            if database.commit():
                self.files.keep_only(LiveReader(self).media_files)
                self._may_have_unused_files = False

    def commit_in_background(self, *, open_rows: bool) -> None:
        """`open_rows` is for a run of one rank.

        A long step or validation then does not hold back the rows before it, and a lost folder
        raises at the next flush. Several ranks can stop together only at the next checkpoint.
        """

        def write_if_stale(seconds: float) -> None:
            if open_rows and time.monotonic() - self._written_at > seconds:
                self._write_open_rows()

        self._stops_if_lost = open_rows
        self._open_database().keep_committing(write_if_stale)

    def query(self, sql: str, parameters: Sequence[Any] = (), open_rows: bool = True) -> list[Any]:
        """For a `LiveReader`. Without `open_rows`, the answer may lack the unflushed rows."""
        if self._database is None:
            assert self.run_dir is not None
            return FolderReader(self.run_dir).query(sql, parameters)
        if open_rows:
            self._write_open_rows()
        return self._database.query(sql, parameters)

    def __getstate__(self) -> dict[str, Any]:
        self._write_open_rows()
        names = ("run_dir", "config", "progress", "files", "_open_rows")
        kept = {name: vars(self)[name] for name in names}
        return kept | {"image": self._database and self._database.image()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        RunWriter.__init__(self)
        image = state.pop("image")
        vars(self).update(state, _database=Database(image=image) if image else None)

    def _open_database(self) -> Database:
        if self._database is None:
            raise RunFolderError(f"The run in {self.run_dir} is closed; run() opens it again.")
        return self._database

    def _write(self, sql: str, *parameters: Any) -> None:
        self._open_database().write(sql, parameters)

    def _write_open_rows(self) -> None:
        with self.lock:
            if (database := self._database) is None:
                return
            # The status is copied first, so that it never runs ahead of the rows.
            status = self.progress.status.copy()
            is_complete = self.collect()
            rows = {step: row.copy() for step, row in self._open_rows.copy().items()}
            written = self._written_rows
            database.write_rows(
                (step, _news(row, written[step]) if step in written else row)
                for step, row in rows.items()
            )
            self._written_rows = rows
            if is_complete:
                self.set_entry("status", status)
            self._written_at = time.monotonic()


def _news(row: Row, written: Row) -> Row:
    """Values are compared by identity, as NaN differs from itself, and 1 equals 1.0."""
    return {key: value for key, value in row.items() if value is not written.get(key)}


class LiveReader(RunReader):
    """Reads what a writer in this process has been given, committed or not."""

    def __init__(self, writer: RunWriter, open_rows: bool = True) -> None:
        self.run_dir, self._writer, self._open_rows = writer.run_dir, writer, open_rows

    def flushed(self) -> "LiveReader":
        """For another thread: it leaves the open rows alone, and never waits for a device."""
        return LiveReader(self._writer, open_rows=False)

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self._writer.query(sql, parameters, self._open_rows)

    def status(self) -> dict[str, Any]:
        return self._writer.progress.status

    def config(self) -> dict[str, Any]:
        return self._writer.config

    def files(self) -> MediaFiles:
        return self._writer.files

    def has_lost_folder(self) -> bool:
        return self._writer.lost_folder() is not None
