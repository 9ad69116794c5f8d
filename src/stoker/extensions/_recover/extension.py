"""The extension: it feeds the detector, takes the run back, and carries out the plan."""

import copy
import math
import sys
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from stoker._algorithms.gradient_descent import GradientDescent
from stoker._algorithms.hooks import HookHandle
from stoker._algorithms.step_runner import optimizers_by_rate_key
from stoker._algorithms.updater import Updater
from stoker._errors import InvalidStateError, InvalidValueError, NonFiniteError, require_count
from stoker._log.history import reader_of
from stoker._log.log import writer_of
from stoker._loop.controls import controls_of
from stoker._loop.extension import TrainingExtension, is_watched
from stoker._parallel import ranks
from stoker._resume.policy import ORIGIN
from stoker._run.findings import Finding
from stoker._utils.stateful import has_state
from stoker.doctor._checks.curves import LossCurve
from stoker.doctor._moving_targets import names_a_reward, need_not_fall
from stoker.doctor._report import as_text
from stoker.doctor._spikes import Suspects
from stoker.extensions._recover import messages
from stoker.extensions._recover.detector import BlowUp, Detector, Reading
from stoker.extensions._recover.plan import REACH, Plan, Recovery, abandoned_stretch

_LOSS = "batch/loss"
_MOST_UNDONE_FINDINGS = 10


class Recover(TrainingExtension):
    """Rolls back after a loss spike or repeated NaNs, skips the batches to blame, and continues.

    It acts when the loss or the gradient norm jumps and does not come back down, or when steps keep
    producing NaN. If the run diverges at the same place again, it also lowers the learning rate.
    Each recovery is recorded as a finding. A healthy run is unchanged, bit for bit.

    Args:
        max_tries: How many times to try at one place. After that, the run is rolled back to the
            last good step and raises an error.
        name: The extension's name, by default that of its class.

    Example:
        ```python
        fit(algorithm, train, valid, epochs=9, run_dir="runs/a", extensions=[Recover()])
        ```
    """

    stage = "measure"
    leads_stage = True
    uses_rng = per_process_state = _logs_custom_keys = False
    _resets_state = True

    def __init__(self, max_tries: int = 3, *, name: str | None = None) -> None:
        super().__init__(name)
        self._max_tries = require_count("max_tries", max_tries, least=0)
        self._detector, self._plan = Detector(), Plan()
        self._earliest: int | None = None  # The run cannot go back past this step.
        self._settings: int | None = None  # It is a checksum of those that hold from there on.
        self._undone_count = self._halvings = 0
        self._norms: dict[int, float] = {}  # These and the undone steps wait for their rows.
        self._undone: set[int] = set()
        self._due: tuple[Recovery, dict[str, Any]] | None = None
        self._updaters: list[Updater] = []
        self._optimizer: Any = None  # It is the one whose rate is logged.
        self._raising: list[GradientDescent] = []
        self._hook = HookHandle()

    def _on_attach(self) -> None:
        super()._on_attach()
        if is_watched(self.main_loop):
            raise InvalidValueError(
                f"{self.name} cannot work under watch, because it cannot roll back your own loop "
                "and its data. Leave it out, or train with fit."
            )

    def before_training(self) -> None:
        loop = self.main_loop
        if isinstance(loop.data, Iterator) and not has_state(loop.data):
            raise InvalidValueError(
                f"{self.name} must be able to read batches again, and a generator or iterator can "
                "be read only once. Pass something that starts afresh, such as a DataLoader."
            )
        if sum(isinstance(other, Recover) for other in loop.extensions) > 1:
            raise InvalidValueError("Two Recovers would undo each other's work. Pass one.")
        self._plan = Plan(reader_of(loop.log))
        self._updaters = list(loop.algorithm.find_parts(Updater).values())
        self._optimizer = optimizers_by_rate_key(loop.algorithm).get("lr")
        descents = loop.algorithm.find_parts(GradientDescent).values()
        self._raising = [each for each in descents if each.on_nonfinite == "raise"]
        for descent in self._raising:
            descent.on_nonfinite = "skip"
        self._hook = loop.algorithm.register_nonfinite_hook(lambda e: self._undone.add(e.step))
        controls_of(loop).persistence.rewinder.hold(self._horizon)

    def on_resumption(self) -> None:
        loop, settings = self.main_loop, self._describe_settings()
        # An earlier checkpoint would bring the old settings back. And a run that has stopped tries
        # again, because the cause may have been fixed in its data or its code.
        if self._settings not in (None, settings) or self._stops_after(loop.progress.step):
            self._plan.cut(loop.progress.step, writer_of(loop.log))
            self._begin()
        elif self._due:  # The last call of `run()` was interrupted before it could go back.
            self._request()

    def before_batch(self, batch: Any) -> None:
        plan, step = self._plan, self.main_loop.progress.step + 1
        for updater in self._updaters:
            updater.gradient_norm = None  # It may sit this step out, as a GAN's generator does.
        if not plan.recoveries:
            return
        if news := plan.recoveries[plan.count_before(step - 1) : plan.count_before(step)]:
            self._announce(news)
        scale = plan.rate_scale(step)
        if self._optimizer and (ceiling := plan.ceiling(step)):
            rate = float(self._optimizer.param_groups[0].get("lr") or 0)
            # Scaling, unlike clamping, keeps the shape of the decay that follows a warm-up.
            while ceiling < rate * scale / 2**self._halvings < math.inf:
                self._halvings += 1
        runner = controls_of(self.main_loop).step_runner
        runner.skips, runner.rate_scale = plan.skips(step), scale / 2**self._halvings

    def after_batch(self, batch: Any) -> None:
        loop = self.main_loop
        step, norms = loop.progress.step, [each.gradient_norm for each in self._updaters]
        if not loop.progress.step_was_skipped and any(norms):
            self._norms[step] = math.hypot(*filter(None, norms))
        elif self._plan.suspects(step):
            self._name_examples(step)
        # The first step makes lazy layers and tuning's choices, which are not to be made again.
        if self._earliest is None:
            self._begin()
        elif (loop.log.run_dir is None and not step % REACH) or self._stops_after(step):
            self._save()

    def on_row(self, step: int, row: dict[str, Any]) -> None:
        if self._due:
            return
        reading = self._reading(step, row)
        self._norms.pop(step, None)
        self._undone.discard(step)
        if reading and (blow_up := self._confirmed(self._detector.read(reading))):
            self._go_back(blow_up)
        elif reading and self._raising and self._detector.undone == [step]:
            self._undone_count += 1
            if self._undone_count <= _MOST_UNDONE_FINDINGS:
                self._report(messages.undone(step, self._undone_count == _MOST_UNDONE_FINDINGS))

    def after_training(self) -> None:
        loop = self.main_loop
        if self._due or self._earliest is None:
            return
        # The last row comes only after this, and then goes to the real detector.
        detector = copy.deepcopy(self._detector)
        reading = self._reading(loop.progress.step, loop.log.current_row)
        found = (reading and detector.read(reading)) or detector.conclude()
        if blow_up := self._confirmed(found):
            return self._go_back(blow_up)
        if doubt := detector.doubt():
            self._report(messages.too_late(doubt))
        self._earliest = None  # The script may change anything before it trains on.

    def close(self) -> None:
        self._hook.remove()
        for descent in self._raising:
            descent.on_nonfinite = "raise"
        self._updaters, self._raising, self._optimizer = [], [], None

    def state_dict(self) -> dict[str, Any]:
        # The plan is in the history instead, because it must outlive a rollback.
        return {
            "detector": asdict(self._detector),
            "earliest": self._earliest,
            "settings": self._settings,
            "undone_count": self._undone_count,
            "halvings": self._halvings,
            "norms": dict(self._norms),
            "undone": sorted(self._undone),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._detector, self._due = Detector(**state["detector"]), None
        self._earliest, self._settings = state["earliest"], state["settings"]
        self._undone_count, self._halvings = state["undone_count"], state["halvings"]
        self._norms, self._undone = dict(state["norms"]), set(state["undone"])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_hook": HookHandle()}

    def _begin(self) -> None:
        self._earliest, self._settings = self.main_loop.progress.step, self._describe_settings()
        self._save()

    def _save(self) -> None:
        controls_of(self.main_loop).persistence.request_save()  # Without a folder, to memory.

    def _describe_settings(self) -> int:
        reader = reader_of(self.main_loop.log)
        return zlib.crc32(ascii([reader.entry("settings"), reader.entry(ORIGIN)]).encode())

    def _horizon(self) -> int | None:
        if self._earliest is None:
            return None
        return max(self._earliest, self._plan.horizon(self.main_loop.progress.step - 1))

    def _reading(self, step: int, row: Mapping[str, Any]) -> Reading | None:
        """There is none for a step that was skipped on purpose, or whose batch had no weight."""
        loss, is_undone = row.get(_LOSS), step in self._undone
        if loss is None or ("batch/skipped" in row and not (is_undone or math.isfinite(loss))):
            return None
        return Reading(step, loss, self._norms.get(step, 0.0), row.get("batch/lr", 0.0), is_undone)

    def _confirmed(self, blow_up: BlowUp | None) -> BlowUp | None:
        """A climb is no fault in a GAN or in reinforcement learning, which is slow to find out."""
        if blow_up and not blow_up.culprits:
            loop = self.main_loop
            curve = LossCurve(need_not_fall=names_a_reward(loop.log.keys()))
            if ranks.run_on_main(lambda: need_not_fall(loop.algorithm, loop.data, curve)):
                self._detector.may_climb = True
                return None
        return blow_up

    def _stops_after(self, step: int) -> bool:
        return any(r.back == step and r.tries > self._max_tries for r in self._plan.recoveries[-1:])

    def _go_back(self, blow_up: BlowUp) -> None:
        loop = self.main_loop
        reader = reader_of(loop.log)
        earliest = self._earliest or loop.progress.step
        recovery = self._plan.propose(blow_up, earliest, self._detector.highest_rate)
        recovery = recovery._replace(
            cause=recovery.cause + messages.also_found(loop.log.findings, recovery),
            loss=str(dict(reader.points(_LOSS, recovery.back, recovery.back)).get(recovery.back)),
        )
        self._due = recovery, abandoned_stretch(reader, recovery.back + 1, recovery.last)
        self._request()

    def _request(self) -> None:
        assert self._due
        loop, (recovery, stretch) = self.main_loop, self._due

        # Until this is written, a kill leaves the run as it once was, and it blows up again.
        def record() -> None:
            self._plan.add(recovery, stretch, writer_of(loop.log))
            _say(messages.recovered(recovery, self._max_tries, loop.log.run_dir))

        rewinder = controls_of(loop).persistence.rewinder
        rewinder.request(rewinder.nearest(recovery.back), record)

    def _announce(self, recoveries: list[Recovery]) -> None:
        """At the last good step, so that the findings are the same from whichever checkpoint."""
        loop, step = self.main_loop, self.main_loop.progress.step
        loop.flush()
        for recovery in recoveries:
            is_exact = recovery.back != step or recovery.loss == str(
                loop.log.current_row.get(_LOSS)
            )
            found = messages.recovered(recovery, self._max_tries, loop.log.run_dir, is_exact)
            loop.log.add_finding(found)
            if found.severity == "error":
                text = f"{found.message}\nFix: {found.fix}"
                raise (
                    NonFiniteError(text, found.step)
                    if recovery.nonfinite
                    else InvalidStateError(text)
                )

    def _name_examples(self, step: int) -> None:
        """Call it when their batch is skipped: the model then has the weights that met them."""
        loop = self.main_loop
        loop.flush()  # The limit must not depend on when the rows have arrived.
        suspects = Suspects(limit=self._detector.loss_limit)
        suspects.keep_skipped(step, controls_of(loop).examples, saves=bool(loop.log.run_dir))
        self._report(suspects.explain(messages.skipped_batch(step), loop.log))

    def _report(self, finding: Finding) -> None:
        self.main_loop.log.add_finding(finding)
        _say(finding)


def _say(finding: Finding) -> None:
    if ranks.is_main():
        print(f"Recover's {as_text(finding)}", file=sys.stderr, flush=True)
