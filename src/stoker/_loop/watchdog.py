"""Noticing that a run hangs, and saying where."""

import collections
import functools
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from stoker._algorithms.step_runner import StepRunner
from stoker._checkpoint.checkpointer import Checkpointer
from stoker._compat.frames import frames_of, is_compiling_or_debugging
from stoker._data.stream import DataStream
from stoker._loop.dispatcher import Dispatcher
from stoker._loop.roll_call import RollCall
from stoker._mirror.uploads import Uploads
from stoker._run.findings import Finding
from stoker._run.writer import RunWriter
from stoker._scoring.scorer import heartbeat, score
from stoker._text import format_duration, printable

_POLL_SECONDS = 0.5
_LEAST_PATIENCE = 20.0
_FIRST_PATIENCE = 300.0  # For work whose pace is not known yet.
_ROLL_CALL_SECONDS = 7.0
_SLOWDOWN = 5  # A wait is a stall if it is so many times as long as any like it before.
_BUSY_SHARE = 0.1
_FRAMES_SHOWN = 12

_READING, _STEPPING, _SCORING = "reading data", "in a step", "validating"
_STARTING_EPOCH, _SAVING, _IN_EXTENSION = "starting an epoch", "saving", "in an extension"
# The first of these that is on the stack says what the run is doing.
_ACTIVITIES = {
    Checkpointer.save.__code__: _SAVING,
    Uploads.wait.__code__: _SAVING,
    Uploads.finish.__code__: _SAVING,
    score.__code__: _SCORING,
    Dispatcher.call.__code__: _IN_EXTENSION,
    StepRunner.step.__code__: _STEPPING,
    DataStream.next.__code__: _READING,
}
_FIX = (
    "See the last line of your own code in the stack. If it is only slow, do nothing: the run "
    "continues. To end the run, send SIGTERM twice; it resumes from its last checkpoint."
)


class Watchdog:
    """A thread that looks at the run's counters and stack, so that a step does nothing for it.

    Attributes:
        is_stalled: the present wait has been found to be a stall.
    """

    def __init__(self, writer: RunWriter) -> None:
        self._writer, self._progress = writer, writer.progress
        self.is_stalled = False

    @contextmanager
    def watching(self, roll_call: RollCall | None) -> Iterator[None]:
        """Watch the calling thread."""
        self._roll_call, self._thread_id = roll_call, threading.get_ident()
        self._first_step: int | None = None
        self._longest: dict[str, float] = collections.defaultdict(float)
        self._warm_up = self._overdue = 0.0
        self._own_report: dict[str, Any] | None = None
        ended = threading.Event()
        jobs = [functools.partial(self._watch, ended)]
        if roll_call:
            report, listens = lambda: self._own_report, lambda: self._overdue > 0
            jobs.append(functools.partial(roll_call.keep_posting, report, listens, ended))
        threads = [
            threading.Thread(target=job, name="stoker-watchdog", daemon=True) for job in jobs
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            ended.set()
            for thread in threads:
                thread.join(1)  # It may itself hang, on the store or on a pipe that nobody reads.
            self.is_stalled, self._roll_call = False, None

    def begin_training(self) -> None:
        self._first_step = self._progress.step

    def _watch(self, ended: threading.Event) -> None:
        # Polls are counted, not seconds, so that a process that was suspended is not blamed.
        last, waited, cpu = None, 0.0, 0.0
        while not ended.wait(_POLL_SECONDS):
            frames = frames_of(self._thread_id)
            activity, progress = self._activity(frames), self._progress
            moment = (activity, progress.step, progress.epochs_done, heartbeat.batches)
            if moment != last or any(is_compiling_or_debugging(frame) for frame, _ in frames):
                if last:
                    self._learn(last[0], last[1], waited)
                last, waited, cpu = moment, 0.0, time.process_time()
                self._own_report, self._overdue, self.is_stalled = None, 0.0, False
            else:
                waited += _POLL_SECONDS
                is_busy = time.process_time() - cpu > _BUSY_SHARE * waited
                self._overdue = waited - self._patience(activity, is_busy)
            if self._overdue > 0 and not self.is_stalled:
                self._own_report = {"activity": activity, "stack": _stack(frames)}
                self._report(waited)
            del frames  # They would keep a finished step's tensors alive.

    def _activity(self, frames: list[tuple[FrameType, int]]) -> str:
        codes = {frame.f_code for frame, _ in frames}
        found = next((name for c, name in _ACTIVITIES.items() if c in codes), "between two steps")
        starts = found == _READING and not self._progress.status.get("batches_in_epoch")
        return _STARTING_EPOCH if starts else found

    def _steps_done(self, step: int) -> int:
        return 0 if self._first_step is None else step - self._first_step

    def _learn(self, activity: str, step: int, waited: float) -> None:
        if self._steps_done(step):
            self._longest[activity] = max(self._longest[activity], waited)
            return
        # A slow first step says little about the later ones. Workers start again, though.
        self._warm_up = max(self._warm_up, waited)
        if activity in (_READING, _STARTING_EPOCH):
            self._longest[_STARTING_EPOCH] = max(self._longest[_STARTING_EPOCH], waited)

    def _patience(self, activity: str, is_busy: bool) -> float:
        done = self._steps_done(self._progress.step)
        pace = max(self._longest[activity], self._warm_up if done < 2 else 0)
        is_new = (
            not done
            or activity == _SAVING
            or (activity == _SCORING and heartbeat.is_first)
            # An extension or a metric may do rare, long work.
            or (activity in (_IN_EXTENSION, _SCORING) and is_busy)
        )
        return max(_FIRST_PATIENCE if is_new else _LEAST_PATIENCE, _SLOWDOWN * pace)

    def _report(self, waited: float) -> None:
        roll_call, rank, size = self._roll_call, 0, 1
        reports = {0: self._own_report}
        if roll_call:
            rank, size = roll_call.rank, roll_call.size
            reports = roll_call.reports() | {rank: self._own_report}
            # This rank may only be waiting for one that is slow for a good reason.
            if self._overdue < _ROLL_CALL_SECONDS or not all(reports.values()):
                return
        self.is_stalled = True
        if rank == min(reports):
            step = self._progress.step
            message = f"Nothing has moved for {format_duration(waited)}. {_describe(reports, size)}"
            with suppress(Exception):  # The main thread will meet a fault of the folder itself.
                self._writer.add_finding(Finding("stalled", "warning", None, step, message, _FIX))
            text = f"warning: stalled at step {step}\n{message}\nFix: {_FIX}"
            with suppress(Exception):
                print(printable(text, lines=True), file=sys.stderr, flush=True)


def _stack(frames: list[tuple[FrameType, int]]) -> str:
    return "".join(traceback.StackSummary.extract(iter(frames[-_FRAMES_SHOWN:])).format()).rstrip()


def _describe(reports: dict[int, Any], size: int) -> str:
    """The silent ranks, then each distinct stack. The rarest is the likeliest cause."""
    alike = collections.defaultdict(list)
    for rank, report in sorted(reports.items()):
        alike[report["activity"], report["stack"]].append(rank)
    parts = [
        f"On {_named(group)}, {activity}:\n{stack}"
        for (activity, stack), group in sorted(alike.items(), key=lambda pair: len(pair[1]))
    ]
    if silent := [rank for rank in range(size) if rank not in reports]:
        parts.insert(0, f"No answer from {_named(silent)}: stopped, dead or cut off.")
    return "\n".join(parts)


def _named(group: list[int]) -> str:
    more = f" and {len(group) - 8} more" if len(group) > 8 else ""
    return ", ".join(f"rank {rank}" for rank in group[:8]) + more
