"""Bringing a run's state to a step: load the nearest checkpoint, repeat the steps, check them."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Literal

from torch.optim import Optimizer

from stoker._algorithms.tuning.tuner import Tuner
from stoker._checkpoint.run_state import RunState, states_by_rank
from stoker._checkpoint.store import Snapshot
from stoker._errors import ResumeError, StokerError
from stoker._forking import recorded
from stoker._forking.plan import LOSS, Plan
from stoker._loop.extension import CALLBACKS, TrainingExtension, by_name
from stoker._loop.main_loop import MainLoop
from stoker._loop.persistence import FolderPersistence, Persistence
from stoker._loop.state import LoopParts
from stoker._parallel import ranks
from stoker._remote.address import Address
from stoker._resume.live_objects import note_replay
from stoker._resume.policy import INHERITED, Resume, cannot_carry_over
from stoker._resume.resumer import Resumer, RunObjects
from stoker._resume.settings import describe_settings, differences, optimizers_and_schedulers

Changes = dict[tuple[str, str], str]
_MOST_LISTED = 10
_ROUNDING = 1e-4


class Arrived(BaseException):
    """It ends a repetition. No extension is told of an end, or of an error."""


class _Hooks(TrainingExtension):
    """Runs the repetition's own code among the extensions."""

    uses_rng = per_process_state = _logs_custom_keys = False

    def __init__(self, *, is_first: bool, **callbacks: Callable[..., None]) -> None:
        super().__init__()
        place = {"stage": "measure", "leads_stage": True} if is_first else {"stage": "show"}
        vars(self).update(place, **callbacks, uses_rng=False)

    def close(self) -> None:
        """The callbacks are the loop's methods, and a cycle would keep the model in memory."""
        for name in CALLBACKS:
            vars(self).pop(name, None)


class _PlannedResumer(Resumer):
    """Loads the plan's checkpoint, where it lies and under the settings that it was made with."""

    def follow(self, plan: Plan, extensions: Iterable[str], changed: Changes) -> None:
        self._plan, self._extensions, self._planned = plan, set(extensions), frozenset(changed)

    @property
    def changes(self) -> list[str]:
        return self._auditor.changes

    def open(self, state: RunState, objects: RunObjects) -> None:
        super().open(state, objects)
        self._settings = self._plan.settings

    def restore(self, state: RunState, objects: RunObjects) -> bool:
        if not (is_loaded := super().restore(state, objects)):
            parts = optimizers_and_schedulers(objects.algorithm, objects.extensions)
            recorded.adopt_starting_values(parts, self._settings)
        return is_loaded

    def after_flush(self, *, concluding: bool) -> None:
        """It gives no verdict. What the checkpoint lacks is carried over to the fork's."""

    def undo(self) -> None:
        self._auditor.undo()

    def _decide(self, parts: Mapping[str, Any]) -> Resume:
        self._writer.open()
        return Resume(self._plan.first if self._plan.source else None, self._planned)

    def _read_files(self, step: int) -> Snapshot:
        assert self._plan.source
        saved = self._plan.source.read()
        for state in (saved.state, *states_by_rank(saved)):
            own = state.get("extensions", {}).items()
            state["extensions"] = {name: each for name, each in own if name in self._extensions}
        return replace(saved, manifest=saved.manifest | {INHERITED: True})

    def _is_past_limit(self, saved: Snapshot) -> bool:
        return False


class ScratchFolder(FolderPersistence):
    """The folder of a repetition. It is resumed as the plan says, and an error saves nothing.

    Attributes:
        prepare: it runs before the folder is opened, and gets the stack that ends the run.
        saves: the requests that are carried out. "best" are those for a new best score.
    """

    _resumer_class = _PlannedResumer
    _resumer: _PlannedResumer

    def __init__(self, parts: LoopParts, prepare: Callable[[ExitStack], None]) -> None:
        super().__init__(parts, None, "auto", quiet=True)
        self.prepare: Callable[[ExitStack], None] | None = prepare
        self.saves: Literal["none", "best", "all"] = "none"

    @property
    def resumer(self) -> _PlannedResumer:
        return self._resumer

    def save(self) -> None:
        request, self.request = self.request, None
        is_best = request and (request.best or {}).get("step") == self._progress.step
        if request and (self.saves == "all" or (self.saves == "best" and is_best)):
            self.request = request._replace(keep=1)
            super().save()

    def _prepare(self, release: ExitStack) -> None:
        prepare, self.prepare = self.prepare, None  # It would keep the loop in a cycle.
        assert prepare
        prepare(release)

    def _expects_saves(self) -> bool:
        return False


class Repetition(MainLoop):
    """A loop's objects, taken through a stored run's steps in a scratch folder.

    Only those extensions take part that the run had too, and none that shows or saves, unless it
    is one of `savers`. A subclass says what happens on arrival, and ends by raising `Arrived`.
    """

    _persistence: ScratchFolder

    def __init__(
        self, loop: MainLoop, plan: Plan, savers: type[TrainingExtension] | None = None
    ) -> None:
        self._plan, self._has_started, self._has_arrived = plan, False, False
        self._difference: str | None = None
        self._has_moved_rates = False
        self._checked = plan.first
        self._shared = {
            name: each
            for name, each in by_name(loop.extensions).items()
            if name in plan.extensions or not plan.extensions
            if each.stage not in ("show", "save") or (savers and isinstance(each, savers))
        }
        extensions = [
            _Hooks(is_first=True, after_batch=self._after_update),
            *self._shared.values(),
            _Hooks(is_first=False, before_batch=self._before_update, on_row=self._check),
        ]
        options: Any = {"run_dir": plan.folder, "config": plan.config, "shard": loop.shard}
        super().__init__(loop.algorithm, loop.data, extensions, quiet=True, **options)
        self._announces = not loop.quiet and ranks.is_main() and plan.first < plan.step

    def repeat(self, name: str) -> None:
        """`name` is the run's, which errors give in place of the scratch folder."""
        plan = self._plan
        if self._announces:
            print(f"Repeating steps {plan.first + 1} to {plan.step} of {name}.", flush=True)
        try:
            with suppress(Arrived):
                self.run(*plan.limits)
        except StokerError as error:
            error.args = (str(error).replace(str(plan.folder), name), *error.args[1:])
            raise
        finally:
            self.extensions = []  # The hooks would keep this loop, and the model, in a cycle.
            self._dispatcher.attach([])

    def _arrive(self) -> None:
        """The state is that of the plan's step, with the end of its epoch if it had one."""

    def _before_next_update(self, batch: Any) -> None:
        """The step after that has its batch and its rates, and the extensions have seen it."""

    def _after_update(self, batch: Any) -> None:
        """After any step, before the extensions."""

    def _adopt(self, undo: ExitStack) -> None:
        recorded.adopt_setup(self._persistence.objects(), self._plan.setup, undo)

    def _make_persistence(
        self, parts: LoopParts, address: Address | None, resume: str
    ) -> Persistence:
        return ScratchFolder(parts, self._take_recorded_settings)

    def _take_recorded_settings(self, undo: ExitStack) -> None:
        plan, parts = self._plan, self._persistence.optimizers()
        recorded.adopt_loading(self.data, plan.settings, plan.setup, undo)
        now = describe_settings(plan.config, self.algorithm.model, parts, self._data_stream)
        self._changes = differences(plan.settings or now, now)
        if cannot_carry_over(self._changes, parts):
            raise ResumeError(
                f"Cannot {plan.task}: its state cannot be loaded into a different model or "
                f"optimizer.{_listed(self._changes.values())}\nTo start from its weights, use "
                "load_weights()."
            )
        other_data = {key: text for key, text in self._changes.items() if key[0] == "data"}
        if other_data and plan.first < plan.step:
            causes = _listed(other_data.values())
            raise plan.refusal(f"its steps cannot be repeated on other data.{causes}")
        # These schedulers cannot take the saved state. The recorded rates stand in for them.
        unfit = {
            (section, name): text
            for (section, name), text in self._changes.items()
            if not isinstance(parts.get(section), Optimizer) and name in ("class", "schedulers")
            if name == "class" or _form(plan.settings[section][name]) != _form(now[section][name])
        }
        self._persistence.resumer.follow(plan, self._dispatcher.named, other_data | unfit)
        self._adopt(undo)
        note_replay(self.algorithm.model)

    def _after_start(self) -> None:
        """The plan's checkpoint is loaded, and no step has been repeated yet."""
        for path, tuner in self.algorithm.find_parts(Tuner).items():
            if self._plan.tuning and "." not in path:  # New trials might choose otherwise.
                tuner.load_state_dict(self._plan.tuning)

    def _should_continue(self) -> bool:
        """The run's limits and stops do not count, as its history shows that it continued."""
        if not self._has_started:
            self._has_started = True
            self._after_start()
        super()._should_continue()
        self.status["stop_reason"] = None
        if self._agreed_signal:
            return False
        plan, progress = self._plan, self.progress
        ends_epoch = plan.epoch_ends.get(progress.epochs_done + 1) == plan.step > plan.first
        if progress.step == plan.step and not (ends_epoch or self._has_arrived):
            self._require_same_steps()
            self._has_arrived = True
            self._arrive()
        elif self._difference or progress.step == plan.first + 1:
            self._require_same_steps()
        return True

    def _before_update(self, batch: Any) -> None:
        step = self.progress.step + 1
        row, scale = self._plan.rows.get(step, {}), self._step_runner.rate_scale
        rates = {key: rate / scale for key, rate in row.items()}
        self._has_moved_rates |= recorded.adopt_rates(self.algorithm, rates)
        if self._has_arrived:
            self._before_next_update(batch)
        elif step > self._plan.step:
            raise self._plan.refusal(f"step {step - 1} had ended an epoch, but the data has more.")

    def _check(self, step: int, row: Mapping[str, Any]) -> None:
        if self._difference or step <= self._checked:
            return
        self._checked, old, new = step, self._plan.rows.get(step, {}).get(LOSS), row.get(LOSS)
        if old is None and new is not None:
            self._difference = (
                f"The history lacks the loss of step {step}. If `Recover` skipped that batch, "
                "pass it here too."
            )
        elif old is None or new is None:
            self._difference = None if old is new else f"Step {step} is skipped now."
        elif old != new and not (math.isnan(old) and math.isnan(new)):
            self._difference = f"The loss of step {step} was {old:.9g}, and is now {new:.9g}."
            if math.isclose(old, new, rel_tol=_ROUNDING):
                self._difference += (
                    " That may be rounding: other hardware, ranks, compile or tune, or kernels "
                    "that are not deterministic (see torch.use_deterministic_algorithms)."
                )

    def _require_same_steps(self) -> None:
        self._flush()
        self._check(self.progress.step, self._run_writer.row(self.progress.step))
        if not self._difference:
            return
        plan, changes = self._plan, ranks.run_on_main(lambda: self._persistence.resumer.changes)
        start = f"its checkpoint of step {plan.first}" if plan.first else "its start"
        advice = (
            "Look for changed code or data, other frozen layers, a removed extension, unseeded "
            "randomness, or settings that a resume has changed since that start."
        )
        if not plan.source:
            advice = (
                "It has no state from before that step, so this script must build the model anew, "
                "with the same seed, code and data."
            )
        if self._has_arrived and plan.step:
            advice += (
                f" Step {plan.step + 1} runs only to check the update before it. If its batch is "
                f"all that you have changed, fork at step {plan.step - 1}."
            )
        causes = f" This has changed:{_listed(changes)}" if changes else ""
        raise plan.refusal(
            f"the steps from {start} come out otherwise than they did. {self._difference} "
            f"{advice}{causes}"
        )


def _form(inner: list[dict[str, Any]]) -> list[list[str]]:
    """It tells the classes of the schedulers within a sequential or a chained one."""
    return list(map(sorted, inner))


def _listed(lines: Iterable[str]) -> str:
    return "".join(f"\n  {line}" for line in list(lines)[:_MOST_LISTED])
