"""What happens to the gradients between two updates."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stoker._algorithms.optimizers import parameters_of
from stoker._watch.loop_bugs.base import Check, Loop
from stoker._watch.loop_bugs.graphs import is_plain_mean
from stoker._watch.loop_bugs.weights import WeightSample
from stoker._watch.sites import Site, user_site

_WASTED_PASSES = 8  # So many gradients are thrown away, with no update at all, before it is a bug.
_LONGEST_ACCUMULATION = 256


@dataclass
class Backward:
    """One backward pass as one optimizer saw it, with the loop's counts at that time."""

    site: Site | None
    is_mean: bool
    steps: int
    batches: int
    updates: int
    size_before: float
    size_after: float = 0.0


@dataclass
class Accumulation:
    """One optimizer's backward passes since its last update.

    Attributes:
        batches: the loop's count at that update, if it was within this window.
        size_used: the gradient's size when it was first clipped, unscaled or given to a step.
    """

    name: str
    sample: WeightSample
    passes: list[Backward] = field(default_factory=list)
    batches: int | None = None
    size_used: float | None = None
    passes_before_step: int = 0
    has_stepped: bool = False
    unused_passes: int = 0


class Gradients(Check):
    """It goes by the gradients themselves, so any way of clearing them counts."""

    codes = (
        "no-backward",
        "no-optimizer-step",
        "no-zero-grad",
        "discarded-gradients",
        "undivided-accumulation",
    )

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._pending: dict[frozenset[int], Accumulation] = {}
        self._scaler_steps = 0

    def _pending_of(self, optimizer: Optimizer) -> Accumulation | None:
        """Optimizers are known by their parameters, as SAM and libraries wrap one in another."""
        if not self._pending:  # By now lazy modules have their parameters.
            for given in self.loop.optimizers:
                pending = Accumulation(type(given).__name__, WeightSample(given))
                self._pending[frozenset(map(id, parameters_of(given)))] = pending
        return self._pending.get(frozenset(map(id, parameters_of(optimizer))))

    def before_backward(self, loss: Tensor | None) -> None:
        loop = self.loop
        if loop.optimizers and not self._pending:
            self._pending_of(loop.optimizers[0])
        is_mean = loss is not None and is_plain_mean(loss)
        for pending in self._pending.values():
            size = pending.sample.gradient_size()
            pending.size_used = None
            del pending.passes[:-_LONGEST_ACCUMULATION]
            pending.passes.append(
                Backward(loop.site, is_mean, loop.steps, loop.batches, loop.updates, size)
            )

    def after_backward(self) -> None:
        for pending in self._pending.values():
            if not pending.passes:
                continue
            last = pending.passes[-1]
            last.size_after = pending.sample.gradient_size()
            pending.unused_passes += last.size_after != last.size_before
            if not (self.loop.updates or self._scaler_steps) and pending.unused_passes:
                wasted = sum(not one.size_before for one in pending.passes) > _WASTED_PASSES
                # Adversarial training makes many passes for one batch.
                steps = max(self.loop.steps, self.loop.batches) > _WASTED_PASSES
                if (wasted and steps) or self.loop.steps > _LONGEST_ACCUMULATION:
                    self._report_no_step(pending)

    def before_clip(self, parameters: list[Tensor], max_norm: float | None) -> None:
        self.before_unscale()

    def before_unscale(self) -> None:
        for pending in self._pending.values():
            if pending.size_used is None and len(pending.passes) > 1:
                pending.size_used = pending.sample.gradient_size()

    def before_scaler_step(self, scaler: Any, optimizer: Optimizer) -> None:
        self._scaler_steps += 1
        if pending := self._pending_of(optimizer):
            pending.has_stepped = True

    def before_update(self, optimizer: Optimizer) -> None:
        if pending := self._pending_of(optimizer):
            pending.has_stepped = True
            pending.passes_before_step = self.loop.backwards
            if not (size := pending.sample.gradient_size()) or pending.size_used is None:
                pending.size_used = size

    def after_update(self, optimizer: Optimizer) -> None:
        if not (pending := self._pending_of(optimizer)):
            return
        if not self.loop.backwards:
            self._check_for_backward(pending)
        feeding = [one for one in pending.passes if one.size_after != one.size_before]
        if feeding and pending.batches is not None:
            self._check_clearing(pending, feeding)
            if pending.passes_before_step == self.loop.backwards:  # No closure made more of them.
                self._check_discarding(pending, feeding)
                self._check_dividing(pending, feeding)
        pending.passes, pending.batches, pending.size_used = [], self.loop.batches, None

    def on_window_end(self) -> None:
        for pending in self._pending.values():
            pending.passes, pending.batches = [], None

    def conclude(self) -> None:
        # One of several optimizers may be meant to start late, so that needs a longer run.
        is_long = self.loop.steps >= _LONGEST_ACCUMULATION or not self.loop.updates
        for pending in self._pending.values():
            if is_long and not pending.has_stepped and pending.unused_passes > 1:
                self._report_no_step(pending)

    def _report_no_step(self, pending: Accumulation) -> None:
        if "no-optimizer-step" not in self.loop.reported and not pending.sample.has_moved():
            self.report(
                "no-optimizer-step",
                f"{pending.unused_passes} backward passes gave gradients to the parameters of "
                f"{pending.name}, but its `step` was never called, and they have not changed.",
                "Call `optimizer.step()`, with the parentheses, after `backward()`.",
                self.loop.site,
                "warning" if self.loop.updates else "error",
            )

    def _check_for_backward(self, pending: Accumulation) -> None:
        is_idle = not pending.size_used and not pending.sample.has_moved()
        if self.has_streak(("idle", id(pending)), is_idle):
            self.report(
                "no-backward",
                f"{pending.name} steps with no gradients: `backward` is never called, and the "
                "weights do not change.",
                "Call `loss.backward()`, with the parentheses, before `optimizer.step()`.",
                user_site(),
                "error",
            )

    def _check_clearing(self, pending: Accumulation, feeding: list[Backward]) -> None:
        if self.has_streak(("stale", id(pending)), all(one.size_before for one in pending.passes)):
            self.report(
                "no-zero-grad",
                f"The gradients of {pending.name} are never cleared: each backward pass adds to "
                "those of all earlier updates.",
                "Call `optimizer.zero_grad()` once for each update, before `backward()` or after "
                "`step()`.",
                feeding[-1].site,
                "error",
            )

    def _check_discarding(self, pending: Accumulation, feeding: list[Backward]) -> None:
        last = feeding[-1]
        if self.has_streak(("wiped", id(pending)), bool(last.size_after) and not pending.size_used):
            self.report(
                "discarded-gradients",
                "The gradients are cleared between `backward()` and the `step()` of "
                f"{pending.name}, so it steps without gradients.",
                "Use the order `zero_grad()`, `backward()`, `step()`.",
                user_site(),
                "error",
            )
        # SAM and attacks clear gradients of the same batch; GANs those of another's update.
        lost = [
            one
            for one in feeding
            if (one.site, one.updates) == (last.site, last.updates)
            and (one.batches < last.batches or one.steps < last.steps)
        ]
        is_losing = bool(lost) and not last.size_before and self._scaler_steps <= self.loop.updates
        if self.has_streak(("lost", id(pending)), is_losing):
            self.report(
                "discarded-gradients",
                f"Each update follows {len(lost) + 1} batches, but the gradients are cleared "
                "before the last one's backward pass, so the others are lost.",
                "To accumulate gradients, call `zero_grad()` only after `optimizer.step()`.",
                last.site,
            )

    def _check_dividing(self, pending: Accumulation, feeding: list[Backward]) -> None:
        first, last, count = feeding[0], feeding[-1], len(feeding)
        is_summed = (
            count > 1
            and not first.size_before
            and all(one.size_before for one in feeding[1:])
            and all(one.is_mean and one.site == last.site for one in feeding)
            and first.updates == last.updates
            and pending.size_used == last.size_after  # The gradients were not divided either.
        )
        if self.has_streak(("summed", id(pending)), is_summed):
            # The parts of one batch may be terms of one loss, such as a sequence's chunks.
            batches = self.loop.batches - (pending.batches or 0)
            are_batches = batches >= count or last.steps > first.steps
            is_sure = are_batches or (not batches and len(self._pending) == 1)
            self.report(
                "undivided-accumulation",
                f"Each update adds up the gradients of {count} mean losses without dividing, so "
                f"the gradient is {count} times that of one large batch.",
                f"Call `(loss / {count}).backward()`.",
                last.site,
                "warning" if is_sure else "note",
            )
