"""A thread that keeps a tracker up to date with a run's history."""

import threading
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from stoker._errors import RunFolderError
from stoker._media.base import file_named_in, is_reference
from stoker._run.reader import LAST_STEP, RunReader
from stoker._trackers.client import Rows, RunInfo
from stoker._trackers.ledger import Ledger, Record, note_going_back
from stoker._trackers.process import ClientProcess, TrackerError

_PAUSE_SECONDS = 1.0
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 5.0, 300.0
_UNANSWERED_SECONDS = 30.0
_VALUES_AT_ONCE, _FILES_AT_ONCE = 2000, 8


class Destination(NamedTuple):
    """`client` names a subclass of `Client`, whose `open` takes the `options`."""

    client: str
    options: dict[str, Any]
    every_n_batches: int


class Forwarder:
    """It holds no queue: it reads from the history what the ledger in `folder` says is unsent.

    So an outage costs no memory, and what it has held back is sent later, also by a resume.

    Attributes:
        last_step: the rows up to it are final. The loop's thread moves it.
        refusal: the first thing that was left out for good.
    """

    def __init__(
        self, destination: Destination, run: RunInfo, reader: RunReader, folder: Path, step: int
    ) -> None:
        self._destination, self._run, self._reader, self._folder = destination, run, reader, folder
        self.refusal: str | None = None
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._process: ClientProcess | None = None
        self._failure: str | None = None
        self._asked_at: float | None = None
        self._final_state: str | None = None
        self._is_done = self._is_abandoned = False
        self._went_back = LAST_STEP
        self.go_back(step)
        self._thread = threading.Thread(target=self._work, name="stoker-tracker", daemon=True)
        self._thread.start()

    def go_back(self, step: int) -> None:
        """The run continues from `step`, whose row is open again."""
        with self._lock:
            self.last_step, self._went_back = step - 1, min(self._went_back, step)
            note_going_back(self._folder, step)

    def problem(self) -> str | None:
        """Why the tracker is falling behind, if it is."""
        asked_at = self._asked_at
        if asked_at and (silence := time.monotonic() - asked_at) > _UNANSWERED_SECONDS:
            return self._failure or f"it has not answered for {silence:.0f} seconds"
        return self._failure

    def close(self, state: str, last_step: int, seconds: float) -> str | None:
        """Send the rest, for at most `seconds`. The result says why that failed, if it did."""
        self.last_step, self._final_state = last_step, state
        self._closing.set()
        try:
            self._thread.join(seconds)
            problem = self._failure or f"it did not take everything within {seconds:g} seconds"
            return None if self._is_done else problem
        finally:
            with self._lock:
                self._is_abandoned = True
                if self._process:
                    self._process.kill()
            self._thread.join(1)

    def _work(self) -> None:
        self._pause = _FIRST_RETRY_SECONDS
        while True:
            is_last_try = self._closing.is_set()
            try:
                self._forward()
                return
            except Exception as error:
                self._failure = str(error) if isinstance(error, TrackerError) else repr(error)
            finally:
                if self._process:
                    self._process.close()
            if is_last_try or self._is_abandoned:
                return
            self._closing.wait(self._pause)
            self._pause = min(2 * self._pause, _LAST_RETRY_SECONDS)

    def _forward(self) -> None:
        with self._lock:
            if self._is_abandoned:
                return
            self._process = ClientProcess(self._destination.client)
        ledger = Ledger(self._folder, self._call("open", self._run, self._destination.options))
        if (step := self._call("lacks_from")) is not None:
            ledger.forget(step)
        sent_findings = None
        while True:
            state = self._final_state  # It is read first, so that this pass has the last rows.
            while self._send_rows(ledger):
                pass
            if (findings := self._reader.findings()) != sent_findings:
                self._call("set_findings", list(map(asdict, findings)))
                sent_findings = findings
            if state:
                self._call("close", state)
                self._is_done = True
                return
            self._closing.wait(_PAUSE_SECONDS)

    def _send_rows(self, ledger: Ledger) -> bool:
        """Some of them. False if none is left."""
        with self._lock:
            went_back, self._went_back, last = self._went_back, LAST_STEP, self.last_step
        if went_back != LAST_STEP:
            ledger.go_back(went_back)
        used = self._reader.steps_used(ledger.next_step)
        if not used or used[0] > last:
            return False
        end = min(last, used[0] + _VALUES_AT_ONCE // max(1, len(self._reader.keys())))
        rows: Rows = []
        records: list[Record] = []
        files = 0
        for step, row in self._read(used[0], end):
            new, checksums = ledger.news(step, row)
            rows += [(step, self._with_media(new))] if new else []
            records += checksums
            files += sum(is_reference(x) and bool(file_named_in(x)) for x in new.values())
            if files >= _FILES_AT_ONCE:
                end = step
                break
        if rows:
            self._call("log", rows)
        with self._lock:  # The run may have gone back meanwhile.
            ledger.note(records, min(end + 1, self._went_back))
        self._failure, self._pause = None, _FIRST_RETRY_SECONDS
        return end < last

    def _read(self, first: int, last: int) -> Rows:
        rows: dict[int, dict[str, Any]] = {}
        for key, step, value in self._reader.all_points(first, last):
            is_thinned = step % self._destination.every_n_batches and key.startswith("batch/")
            if not (key.startswith("_") or (is_thinned and not is_reference(value))):
                rows.setdefault(step, {})[key] = value
        return sorted(rows.items())

    def _with_media(self, row: dict[str, Any]) -> dict[str, Any]:
        for key in [key for key, value in row.items() if is_reference(value)]:
            try:
                row[key] = self._reader.files().value(row[key])
                row[key].to_bytes()
            except RunFolderError as error:
                del row[key]
                self.refusal = self.refusal or f"{key!r} ({error})"
        return row

    def _call(self, method: str, *arguments: Any) -> Any:
        assert self._process
        self._asked_at = time.monotonic()
        try:
            result, refusals = self._process.call(method, *arguments)
        finally:
            self._asked_at = None
        self.refusal = self.refusal or next(iter(refusals), None)
        return result
