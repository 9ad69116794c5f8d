"""Reading a run folder, whether or not a process is training in it."""

import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from stoker._errors import MissingRunError, RunFolderError
from stoker._run.claim import is_claimed
from stoker._run.database import Database
from stoker._run.image import to_image
from stoker._run.reader import RunReader
from stoker._run.schema import HISTORY_FILE, explain, has_schema, is_busy
from stoker._run.view import UnsettledError, View

T = TypeVar("T")

_LOCKED_SECONDS = 10
_COMMIT_SECONDS = 1  # A commit that takes longer is not waited for.
_TRIES = 4  # A run that starts or ends meanwhile can spoil a reading.


class FolderReader(RunReader):
    """Answers each question from the disk afresh.

    With `holds_connection` it keeps one connection, but no lock, until `close`.
    """

    run_dir: Path

    def __init__(self, run_dir: Path, *, holds_connection: bool = False) -> None:
        self.run_dir, self._holds_connection = run_dir, holds_connection
        self._file = run_dir / HISTORY_FILE
        self._held: View | None = None
        self._unchecked: sqlite3.Connection | None = None
        if not self._file.is_file():
            raise MissingRunError(
                f"{run_dir} is not a run folder: it has no {HISTORY_FILE}. "
                "Name the folder that was given to fit() as run_dir."
            )
        if not self._read(lambda connection: has_schema(connection, self._file)):
            self.close()
            raise RunFolderError(
                f"The history {self._file} is empty: it is damaged, or the run has only just "
                "started."
            )

    def status(self) -> dict[str, Any]:
        status = self._recorded_status()
        if status["state"] == "running" and not is_claimed(self.run_dir):
            # Both are looked at again, so that a run just ending or starting is not dead.
            status = self._recorded_status()
            if status["state"] == "running" and not is_claimed(self.run_dir):
                status["state"] = "dead"
        return status

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        if self._unchecked:
            return self._unchecked.execute(sql, parameters).fetchall()
        self._refresh()
        return self._read(lambda connection: connection.execute(sql, parameters).fetchall())

    def batched(self, ask: Callable[..., T], *args: Any) -> T:
        """`ask(self, *args)`, with one check for changed files in place of one for each query.

        If they have changed, `ask` is called again in the usual way. It must have no side effects.
        """

        def read(connection: sqlite3.Connection) -> T:
            self._unchecked = connection
            try:
                return ask(self, *args)
            finally:
                self._unchecked = None

        with suppress(OSError, sqlite3.Error, UnsettledError):
            return self._read_once(read, may_copy=False)
        return ask(self, *args)

    def image(self) -> bytes:
        """The whole history at one moment."""
        self._refresh()
        return self._read(to_image)

    def close(self) -> None:
        if self._held:
            self._held.connection.close()
            self._held = None

    def _recorded_status(self) -> dict[str, Any]:
        if not isinstance(status := self.entry("status", {}), dict):
            raise explain(sqlite3.DatabaseError("malformed status"), self._file)
        return {"state": "running", "iterations_done": 0, "epochs_done": 0} | status

    def _refresh(self) -> None:
        """A reader of a copy brings that up to date here."""

    def _read(self, read: Callable[[sqlite3.Connection], T]) -> T:
        started, failures = time.monotonic(), 0
        deadline = started + _LOCKED_SECONDS
        while True:
            try:
                may_copy = failures > 0 or time.monotonic() > started + _COMMIT_SECONDS
                return self._read_once(read, may_copy=may_copy)
            except RunFolderError:
                raise
            except OSError as error:
                raise RunFolderError(f"Cannot read the history {self._file}: {error}.") from error
            except sqlite3.Error as error:
                failures += not is_busy(error)
                if failures >= _TRIES or time.monotonic() > deadline:
                    raise explain(error, self._file) from error
            except UnsettledError:
                if time.monotonic() > deadline:
                    raise RunFolderError(
                        f"The history {self._file} changes faster than it can be read here, where "
                        "its writer's file locks are not visible. Read it on the node that trains."
                    ) from None
            time.sleep(0.02)

    def _read_once(self, read: Callable[[sqlite3.Connection], T], *, may_copy: bool) -> T:
        view, self._held = self._held or View(self._file, may_copy=may_copy), None
        with ExitStack() as stack:
            stack.enter_context(closing(view.connection))
            try:
                result = read(view.connection)
            finally:
                view.require_unchanged()  # If they have changed, an error means nothing either.
            if self._holds_connection:
                self._held = view
                stack.pop_all()
            return result


class ImageReader(RunReader):
    """Reads a `FolderReader.image`, which no longer changes."""

    def __init__(self, image: bytes) -> None:
        self.run_dir, self._database = None, Database(image=image)

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self._database.query(sql, parameters)

    def status(self) -> dict[str, Any]:
        return self.entry("status", {"iterations_done": 0})
