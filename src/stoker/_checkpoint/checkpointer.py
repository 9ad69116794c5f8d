"""Saving a run's state beside its history."""

import time
from collections.abc import Callable, Container, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from stoker._algorithms.base import Algorithm
from stoker._checkpoint.background import BackgroundWriter
from stoker._checkpoint.cost import SaveCost, SaveOptions
from stoker._checkpoint.finite import FiniteCheck
from stoker._checkpoint.frozen import FrozenWeights, frozen_bytes, note_run
from stoker._checkpoint.rescue import Rescue
from stoker._checkpoint.retention import NEEDS, Horizon, Retention, no_horizon
from stoker._checkpoint.run_state import RunState
from stoker._checkpoint.shard_writer import ShardWriter
from stoker._checkpoint.start import write_start
from stoker._checkpoint.store import CheckpointStore, Snapshot
from stoker._errors import RunFolderError, warn
from stoker._parallel import ranks
from stoker._parallel.mesh import require_all_ranks
from stoker._run.outage import FailedWriteError, Outage
from stoker._run.values import to_plain
from stoker._run.writer import LiveReader, RunWriter
from stoker._utils.shards import has_shards

_MOST_START_BYTES = 2**26  # A larger state would add a noticeable wait to each run.


class _Save(NamedTuple):
    """A checkpoint that is on its way. All ranks know of it."""

    step: int
    retention: Retention | None
    best: Mapping[str, Any]


class Checkpointer:
    """Writes one run folder's checkpoints, from `begin` until `suspend`.

    Attributes:
        last_saved_step: that of the newest checkpoint that it has written or resumed from.
        upload: if set, it gets each new checkpoint's step and retention, and lists the checkpoints.
        kept: the steps whose checkpoints no save drops, by who wants them.
        horizon: no save drops the way back to a step from there on.
        marks: more entries for each manifest.
    """

    def __init__(self, folder: Path, writer: RunWriter, quiet: bool = False) -> None:
        self.options = SaveOptions()
        self._writer, self._progress = writer, writer.progress
        self.store = CheckpointStore(folder)
        self.last_saved_step: int | None = None
        self.upload: Callable[[int, Retention | None], None] | None = None
        self.kept: dict[str, Container[int]] = {}
        self.horizon: Horizon = no_horizon
        self.marks: dict[str, Any] = {}
        self._settings: Mapping[str, Any] | None = None
        self._finished_at: tuple[int, int] | None = None
        self._best: Mapping[str, Any] = {}
        self._finite_check = FiniteCheck()
        self._outage = Outage()
        self._rescue = Rescue(folder)
        self._frozen = FrozenWeights()
        self._background = BackgroundWriter()
        self._pending: _Save | None = None
        self._writing: tuple[Snapshot, Future[None]] | None = None
        self._cost = SaveCost(writer, quiet)

    @property
    def last_begun_step(self) -> int | None:
        """It is ahead of `last_saved_step` while a checkpoint is written in the background."""
        return self._pending.step if self._pending else self.last_saved_step

    @property
    def best(self) -> Mapping[str, Any]:
        """The description of the best score, as of the last save that has begun."""
        return self._pending.best if self._pending else self._best

    def suspend(self) -> None:
        """Save nothing for now, because the objects in memory are not the run's state."""
        self._settings = None

    def begin(self, settings: Mapping[str, Any]) -> None:
        """`settings` go into each manifest."""
        self._settings = settings
        self._outage.end()

    def note_script(self, algorithm: Algorithm, saved: Snapshot | None, *, is_new: bool) -> None:
        """Before `saved` is loaded: the weights are still those that the script has built."""
        modules = algorithm.find_parts(nn.Module).values()
        if self.options.trainable_only and (ranks.is_main() or has_shards(modules)):
            self._frozen.note(algorithm, saved, is_new=is_new)
        note_run(algorithm.model)

    def note_start(self, algorithm: Algorithm) -> None:
        """Before the first step: what is not finite now is so on purpose."""
        self._finite_check.note_start(algorithm)
        self._cost.start(frozen_bytes(algorithm))

    def resume_from(self, manifest: Mapping[str, Any], *, is_final: bool) -> None:
        """Resume from that checkpoint. A final one is not written again unless the run moves on."""
        self._best, self.last_saved_step = manifest["best"] or {}, manifest["step"]
        if is_final:
            self._finished_at = (manifest["step"], manifest["epochs"])
        if ranks.is_main():
            self._require_folder()
            self.store.tidy(manifest["step"])
            self._list_checkpoints()

    def save_start(self, state: RunState) -> None:
        """Keep a small run's state before its first step, for forks from early steps.

        All ranks call it. A failure is left for the first real save to report.
        """
        size = sum(p.nbytes for p in state.model.parameters() if not nn.parameter.is_lazy(p))
        if state.is_sharded or size > _MOST_START_BYTES or not state.can_capture():
            return
        with suppress(Exception):  # A `state_dict` may need what the first step makes.
            if (snapshot := state.capture()) and snapshot.count_bytes() <= _MOST_START_BYTES:
                facts = {"step": 0, "epochs": 0, "best": None, "settings": self._settings}
                snapshot = replace(snapshot, manifest=facts)
                with ranks.local_only():
                    if self.options.trainable_only:
                        snapshot = self._frozen.leave_out(snapshot, state.model)
                self._require_folder()
                write_start(snapshot, self.store.folder.parent)

    def go_back(self, step: int, best: Mapping[str, Any]) -> None:
        """Drop the checkpoints after `step`. All ranks call it, before the history is cut."""
        self.settle(wait=True, is_followed=True)

        def drop() -> int | None:
            self._require_folder()
            self.store.drop_after(step)
            return max(self.store.steps(), default=None)

        self._best, self._finished_at, self.last_saved_step = best, None, ranks.run_on_main(drop)
        if self.last_saved_step is None:  # A kill must now start the run again.
            self._writer.delete_entry("checkpoints")
        elif ranks.is_main():
            self._list_checkpoints()

    def save(self, state: RunState, keep: int | None, best: Mapping[str, Any] | None) -> None:
        """Commit the history, publish a checkpoint, and only then drop old ones.

        Weights that have become NaN raise, and are not saved. If the folder cannot take the
        checkpoint, it goes elsewhere, and the error says where.
        """
        started = time.monotonic()
        self.settle(wait=True, is_followed=True)
        step, epochs = self._progress.step, self._progress.epochs_done
        if self._settings is None or self._finished_at == (step, epochs):
            return
        best = self._best if best is None else best
        needs = self._ways_back() if ranks.is_main() else []
        kept = ({best.get("step", -1), *needs}, *self.kept.values())
        save = _Save(step, Retention(keep, kept) if keep else None, best)
        if state.is_sharded:
            require_all_ranks()
        captured = state.capture()

        def start() -> tuple[bool, int]:
            assert captured is not None
            facts = {"step": step, "epochs": epochs, "best": to_plain(save.best) or None}
            facts |= {NEEDS: needs} if needs else {}
            snapshot = replace(captured, manifest=facts | self.marks | {"settings": self._settings})
            if self.options.trainable_only:
                snapshot = self._frozen.leave_out(snapshot, state.model)
            reader = LiveReader(self._writer)
            self._finite_check.require(state.model, snapshot.weights, reader, self.last_saved_step)
            if state.is_sharded:
                return self._start_sharded(snapshot, save), snapshot.count_bytes()
            return self._start(snapshot, save), snapshot.count_bytes()

        # The ranks must agree on whether to wait, so the main one's answer counts.
        is_in_background, size = (
            ranks.all_gather(start())[0] if state.is_sharded else ranks.run_on_main(start)
        )
        self._pending = save
        if not is_in_background:
            self.settle(wait=True)
        waited = time.monotonic() - started
        self._cost.add(waited, size, self.options, is_last=not self._has_steps_left())

    def settle(self, *, wait: bool, is_followed: bool = False) -> None:
        """Take in the outcome of the last save, if it has one by now. All ranks call it.

        Args:
            is_followed: another save is about to begin, so this one was not the run's last.
        """
        if (save := self._pending) is None:
            return
        try:
            is_saved = ranks.run_on_main(lambda: self._outcome(save, wait, is_followed))
        except Exception:  # After a second Ctrl-C the outcome is still to come, for `close`.
            self._pending = None
            raise
        if is_saved is not None:
            self._pending = None
            self._end_own_part()
        if is_saved:
            self._best, self.last_saved_step = save.best, save.step
            if ranks.is_main() and not self._writer.lost_folder():
                self._list_checkpoints(save.retention)

    def close(self) -> None:
        """However the run has ended, no write may continue in a folder that is no longer locked."""
        try:
            if self._writing and (save := self._pending) and ranks.is_main():
                with ranks.local_only():
                    self.settle(wait=True)
        except RunFolderError as error:
            warn(f"The checkpoint of step {save and save.step} was not saved. {error}")
        finally:
            writing, self._writing, self._pending = self._writing, None, None
            self._background.release()
            if writing:
                writing[1].exception()

    def _ways_back(self) -> list[int]:
        """The last checkpoint up to the horizon, and the next, which will take its place.

        A better score may yet be abandoned, so the best of each one since then stays too.
        """
        if (horizon := self.horizon()) is None:
            return []
        steps = self.store.steps()
        first = max((n for n in steps if n <= horizon), default=0)
        since = [n for n in steps if n >= first]
        needs = set(since[:2])
        for step in since:
            with suppress(RunFolderError):  # Only going back to a damaged one is an error.
                needs.add((self.store.manifest(step)["best"] or {}).get("step", -1))
        return [n for n in steps if n in needs]

    def _start(self, snapshot: Snapshot, save: _Save) -> bool:
        """True if the write continues in the background. `_outcome` deals with its errors."""

        def write(contents: Snapshot) -> None:
            self._outage.outlast(lambda: self.store.write(contents, self._require_folder))
            self._outage.end()
            self._prune(save)

        return self._run(snapshot, write, self._writer.commit)

    def _start_sharded(self, snapshot: Snapshot, save: _Save) -> bool:
        """`_start`, on all ranks."""
        shard_writer, is_main = ShardWriter(self.store, self._outage), ranks.is_main()

        def write(contents: Snapshot) -> None:
            shard_writer.write(contents, self._require_folder)
            self._outage.end()
            if is_main:
                self._prune(save)

        snapshot = snapshot.shared_out()
        if not is_main:
            snapshot = replace(snapshot, tensors={})
        return self._run(snapshot, write, lambda: ranks.run_on_main(self._writer.commit))

    def _end_own_part(self) -> None:
        """The main rank's outcome stands for that of a rank that has only written its shards."""
        writing, self._writing = self._writing, None
        if writing:
            writing[1].exception()

    def _prune(self, save: _Save) -> None:
        if save.retention and not self._writer.lost_folder():
            self.store.prune(save.retention)

    def _run(
        self, snapshot: Snapshot, write: Callable[[Snapshot], None], commit: Callable[[], None]
    ) -> bool:
        done: Future[None] = Future()
        try:
            commit()
            if self.options.background and self._has_steps_left():
                self._writing = self._background.start(snapshot, write)
                return True
            write(snapshot)
            done.set_result(None)
        except RunFolderError as error:
            done.set_exception(error)
        self._writing = (snapshot, done)
        return False

    def _outcome(self, save: _Save, wait: bool, is_followed: bool) -> bool | None:
        """Whether the checkpoint was published; `None` while it is being written."""
        assert self._writing is not None
        snapshot, writing = self._writing
        if not (wait or writing.done()):
            return None
        error = writing.exception()
        self._writing = None
        if error is None:
            return True
        is_ordinary = save.retention and save.best.get("step") != save.step
        may_skip = is_ordinary and (is_followed or self._has_steps_left())
        if isinstance(error, FailedWriteError) and may_skip:
            warn(f"{error} Training continues without this checkpoint.")
            return False
        if isinstance(error, RunFolderError):
            self._rescue.save(snapshot, self._writer, error)
            raise error
        raise RunFolderError(
            f"The checkpoint of step {save.step} was not saved: {error!r}"
        ) from error

    def _has_steps_left(self) -> bool:
        status = self._progress.status
        is_ending = status["state"] != "running" or status["stop_reason"] or "error" in status
        return not (is_ending or self._progress.has_reached_limit())

    def _require_folder(self) -> None:
        if lost := self._writer.lost_folder():
            raise lost

    def _list_checkpoints(self, retention: Retention | None = None) -> None:
        if self.upload:
            return self.upload(self.last_saved_step or 0, retention)
        best = {"best": self._best.get("step"), "best_key": self._best.get("key")}
        self._writer.set_entry("checkpoints", {"steps": self.store.steps(), **best})
