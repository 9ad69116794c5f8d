"""Rolling a run back to an earlier state in mid-run, with its history and its checkpoints."""

import copy
from collections.abc import Callable, Container
from dataclasses import replace

from stoker._checkpoint.checkpointer import Checkpointer
from stoker._checkpoint.retention import Horizon, no_horizon
from stoker._checkpoint.run_state import RunState, copy_of
from stoker._checkpoint.store import Snapshot
from stoker._errors import InvalidStateError
from stoker._loop.state import LoopParts
from stoker._mirror.uploads import Uploads
from stoker._parallel import ranks
from stoker._resume.resumer import Resumer


class Rewinder:
    """One loop's rollbacks. All ranks make the same calls, at the same step.

    Attributes:
        is_due: a rollback has been requested. The loop makes it before its next batch, and saves
            no checkpoint until then.
    """

    def __init__(
        self,
        parts: LoopParts,
        checkpointer: Checkpointer | None = None,
        resumer: Resumer | None = None,
        uploads: Uploads | None = None,
    ) -> None:
        """A run without a folder has none of the last three."""
        self._writer, self._isolation = parts.writer, parts.isolation
        self._checkpointer, self._resumer, self._uploads = checkpointer, resumer, uploads
        self._snapshots: dict[int, Snapshot] = {}
        self._horizon: Horizon = no_horizon
        self.close()

    def open(self, state: Callable[[], RunState]) -> None:
        self._state = state

    def close(self) -> None:
        self._state = _not_running
        self._request: tuple[Snapshot | int, Callable[[], None]] | None = None
        self.is_due = False
        if self._horizon() is None:
            self._snapshots = {}
        self.hold(no_horizon)

    def hold(self, horizon: Horizon) -> None:
        """Keep what it takes to return to any step from `horizon()` on, by repeating steps."""
        self._horizon = horizon
        if self._checkpointer:
            self._checkpointer.horizon = horizon

    def keep_snapshot(self) -> None:
        """For a run without a folder: a snapshot that stays as long as the horizon needs it."""
        horizon = self._horizon() or 0
        oldest = max((n for n in self._snapshots if n <= horizon), default=0)
        self._snapshots = {n: each for n, each in self._snapshots.items() if n >= oldest}
        self._snapshots[self._writer.progress.step] = self.snapshot()

    def nearest(self, step: int) -> Snapshot | int:
        """The last checkpoint or kept snapshot up to `step`. Without one, `request` will fail."""
        found = max((n for n in (*self.saved_steps(), *self._snapshots) if n <= step), default=step)
        return self._snapshots.get(found, found)

    def keep(self, owner: str, steps: Container[int]) -> None:
        """No save drops the checkpoints of `steps`, until `owner` names others in their place."""
        if self._checkpointer:
            self._checkpointer.kept[owner] = steps

    def saved_steps(self) -> list[int]:
        """Those of the checkpoints in the run's folder. It waits for a save that is under way."""
        if not self._checkpointer:
            return []
        self._checkpointer.settle(wait=True, is_followed=True)
        return ranks.run_on_main(self._checkpointer.store.steps)

    def snapshot(self) -> Snapshot:
        """A copy of this rank's state in memory. Take it where a checkpoint would be whole.

        Call the loop's `flush` first.
        """
        state, progress = self._state(), self._writer.progress
        with self._isolation.isolated("Checkpoint", "save"):  # A `state_dict` may draw.
            taken = state.copy()
        best = dict(self._checkpointer.best) if self._checkpointer else {}
        facts = {"step": progress.step, "epochs": progress.epochs_done, "best": best or None}
        return replace(taken, manifest=facts)

    def request(self, target: Snapshot | int, then: Callable[[], None] = lambda: None) -> None:
        """Go back to a snapshot, or to the checkpoint of a step, once this callback has ended.

        Every extension gets its state of that time, and `on_resumption`. `then` runs after that,
        and is the place for what must outlive the rollback.
        """
        self._request, self.is_due = (target, then), True

    def go_back(self) -> Callable[[], None]:
        """For the loop, between two steps and after a flush. The result is the request's `then`."""
        assert self._request
        (target, then), self._request, self.is_due = self._request, None, False
        state, progress = self._state(), self._writer.progress
        saved = self._read(target, state)
        self._snapshots = {n: x for n, x in self._snapshots.items() if n <= saved.manifest["step"]}
        # A kill must find no checkpoint that is ahead of the history.
        if self._checkpointer and self._uploads:
            self._checkpointer.go_back(saved.manifest["step"], saved.manifest["best"] or {})
            self._uploads.drop_after(saved.manifest["step"])
        seconds, verdict = progress.elapsed(), progress.status.get("resume_check")
        if self._resumer:
            self._resumer.load_hidden(saved)
        state.load_model(saved)
        with self._writer.lock:  # The writer's thread must not see the new step with the old rows.
            state.load(saved)
        if self._resumer:
            self._resumer.after_going_back()
        progress.set_clock(max(ranks.all_gather(seconds)))  # The time was spent all the same.
        if verdict:
            progress.status["resume_check"] = verdict
        return then

    def _read(self, target: Snapshot | int, state: RunState) -> Snapshot:
        if isinstance(target, Snapshot):  # Loading takes shards as they are, and edits the state.
            saved = copy_of(target) if state.is_sharded else target
            return replace(saved, state=copy.deepcopy(saved.state))
        if not (self._resumer and target in self.saved_steps()):
            raise InvalidStateError(
                f"The run cannot go back to step {target}: it has no checkpoint."
            )
        return self._resumer.read_again(target)


def _not_running() -> RunState:
    raise InvalidStateError("A run's state can be taken only during run().")
