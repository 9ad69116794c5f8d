"""Schedulers that are stepped too often, too seldom, or never."""

import gc
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.optim import lr_scheduler as kinds

from stoker._algorithms.optimizers import parameters_of
from stoker._compat.loops import inner_schedulers
from stoker._probing.refusals import UncheckableError
from stoker._watch.loop_bugs.base import Check, Loop
from stoker._watch.parts import parameter_ids
from stoker._watch.sites import Site, user_site
from stoker.doctor._checks.schedules import CYCLES, EARLY_END, ZERO_RATE, highest_rate, rates_at

_MIN_STEPS = 8
_UPDATES_BEFORE_SEARCH = 2  # By then a scheduler that follows the updates has shown itself.
_STEEP = 50  # No schedule is meant to lower the rate so many times within an epoch.
_LONGEST_WARM_UP = 60  # This is in epochs.
_DECAYS = (kinds.StepLR, kinds.MultiStepLR, kinds.ExponentialLR)
_ENDLESS = (*_DECAYS, kinds.ReduceLROnPlateau)
_TOO_OFTEN = (
    "Step it once per epoch, or give its arguments (such as `T_max` or `step_size`) in updates."
)
_TOO_SELDOM = (
    "Call `scheduler.step()` after every update, or give the scheduler's arguments in epochs."
)


@dataclass
class Tracked:
    """A scheduler, with its count and the loop's step when it was first seen.

    Attributes:
        is_seldom: its optimizer has made several updates in a row without it.
        foreseen: the length for which it was last played through.
    """

    scheduler: Any
    first_count: float
    first_step: int
    site: Site | None = None
    peak: float = 0.0
    last_count: float | None = None
    idle_updates: int = 0
    is_seldom: bool = False
    zero_since: int | None = None
    foreseen: tuple[Any, ...] = ()


class Schedules(Check):
    """It reads each scheduler's own count, so the steps outside the windows are known too."""

    codes = ("bad-schedule",)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._tracked: dict[int, Tracked] = {}
        self._first_rates = self._rates()
        self._has_searched = False
        self._last_backward = -1

    @property
    def schedulers(self) -> list[Any]:
        inner = [one for c in self._tracked.values() for one in inner_schedulers(c.scheduler)]
        return [c.scheduler for c in self._tracked.values() if c.scheduler not in inner]

    def on_scheduler_step(self, scheduler: Any) -> None:
        # A scheduler's constructor takes a step too, to the count of 0.
        if scheduler.last_epoch > 0 and (tracked := self._follow(scheduler)):
            tracked.site = tracked.site or user_site()
            tracked.peak = max(tracked.peak, _rate(scheduler.optimizer))

    def after_update(self, optimizer: Any) -> None:
        if self._last_backward == self.loop.backwards:  # One optimizer may wrap another.
            return
        self._last_backward = self.loop.backwards
        for key, tracked in list(self._tracked.items()):
            scheduler = tracked.scheduler
            if parameters_of(scheduler.optimizer)[0] is not parameters_of(optimizer)[0]:
                continue
            if scheduler.optimizer.param_groups[0] is not optimizer.param_groups[0]:
                del self._tracked[key]  # Its optimizer was replaced, as after a search for a rate.
            else:
                is_idle = scheduler.last_epoch == tracked.last_count
                tracked.idle_updates = tracked.idle_updates + 1 if is_idle else 0
                tracked.is_seldom |= tracked.idle_updates > 1
                tracked.last_count = scheduler.last_epoch

    def look(self) -> None:
        if self.loop.updates > _UPDATES_BEFORE_SEARCH:
            self._search()
        if self.loop.steps < _MIN_STEPS or "bad-schedule" in self.loop.reported:
            return
        for scheduler in self.schedulers:
            self._judge(self._tracked[id(scheduler)], self.loop.steps_left)

    def conclude(self) -> None:
        self.loop.steps_left = 0
        self.look()
        schedules = [self._tracked[id(scheduler)] for scheduler in self.schedulers]
        is_unmoved = all(tracked.scheduler.last_epoch <= 0 for tracked in schedules)
        if schedules and is_unmoved and self.loop.epochs > 1 and self._rates() == self._first_rates:
            self._report(
                schedules[0],
                f"was never stepped in {self.loop.epochs} epochs, so the learning rate never "
                "changed",
                "Call `scheduler.step()` after each epoch or after each update, whichever unit "
                "the scheduler's arguments count.",
            )

    def _rates(self) -> list[float]:
        return [_rate(optimizer) for optimizer in self.loop.optimizers]

    def _follow(self, scheduler: Any) -> Tracked | None:
        if id(scheduler) not in self._tracked:
            trained = parameter_ids(self.loop.optimizers)
            if trained.isdisjoint(map(id, parameters_of(scheduler.optimizer))):
                return None
            tracked = Tracked(scheduler, scheduler.last_epoch, self.loop.steps)
            if scheduler.last_epoch <= 1:
                tracked.first_count = tracked.first_step = 0
            if isinstance(scheduler, _DECAYS):
                tracked.peak = max(map(float, scheduler.base_lrs))
            # A loop may build a new one at every epoch.
            self._tracked = dict(list(self._tracked.items())[-8:]) | {id(scheduler): tracked}
        return self._tracked[id(scheduler)]

    def _search(self) -> None:
        """An optimizer does not know its schedulers, but they leave `initial_lr` in its groups."""
        if self._has_searched:
            return
        self._has_searched = True
        known = {id(parameters_of(scheduler.optimizer)[0]) for scheduler in self.schedulers}
        groups = [
            one
            for one in self.loop.optimizers
            if "initial_lr" in one.param_groups[0] and id(parameters_of(one)[0]) not in known
        ]
        holders = gc.get_referrers(*groups) if groups else []
        # An object refers to its attributes either itself or through its `__dict__`.
        if tables := [one for one in holders if type(one) is dict and "base_lrs" in one]:
            holders += gc.get_referrers(*tables)
        for holder in holders:
            if issubclass(type(holder), kinds.LRScheduler):
                self._follow(holder)

    def _judge(self, tracked: Tracked, steps_left: int | None) -> None:
        scheduler, loop = tracked.scheduler, self.loop
        rate, steps = _rate(scheduler.optimizer), loop.steps - tracked.first_step
        tracked.peak = max(tracked.peak, rate)
        if not rate <= ZERO_RATE * tracked.peak or isinstance(scheduler, CYCLES):
            tracked.zero_since = None
        elif tracked.zero_since is None:
            tracked.zero_since = loop.steps
        moved = scheduler.last_epoch - tracked.first_count
        since = tracked.zero_since
        # A warm-up may start at zero, and stay there for one long accumulation.
        is_stuck = since is not None and (tracked.peak > 0 or tracked.is_seldom)
        if is_stuck and (since or 0) + _MIN_STEPS < EARLY_END * loop.steps:
            self._report(
                tracked,
                f"has been stepped {scheduler.last_epoch:g} times in {loop.steps} steps, and the "
                f"learning rate has been almost zero ({rate:.1g}) since step {since} or earlier",
                _TOO_SELDOM if not tracked.peak else _TOO_OFTEN,
            )
        elif not tracked.is_seldom and min(moved, steps) >= _MIN_STEPS:
            self._judge_often(tracked, moved / steps, steps_left)
        elif tracked.is_seldom and loop.epochs and 0 < moved <= loop.epochs + 1:
            self._judge_seldom(tracked, steps_left)

    def _judge_often(self, tracked: Tracked, pace: float, steps_left: int | None) -> None:
        scheduler, epoch = tracked.scheduler, int(pace * (self.loop.epoch_steps or 0))
        count, problem = int(scheduler.last_epoch + pace * (steps_left or 0)), None
        if type(scheduler) is kinds.CosineAnnealingLR and scheduler.T_max < EARLY_END * count:
            problem = (
                f"the learning rate reaches its minimum after {scheduler.T_max} updates, and then "
                "climbs again"
            )
        elif isinstance(scheduler, kinds.ReduceLROnPlateau):
            if _rate(scheduler.optimizer) < tracked.peak and scheduler.patience < min(
                epoch, _STEEP
            ):
                problem = (
                    f"it lowers the learning rate after only {scheduler.patience} noisy batches"
                )
        elif type(scheduler) in _DECAYS and epoch > _MIN_STEPS and not tracked.foreseen:
            tracked.foreseen = (epoch,)
            end = epoch if steps_left is None else min(epoch, count)
            first, last = rates_at(scheduler, [0, end])
            if last * _STEEP < first:
                problem = (
                    f"the learning rate falls from {first:.2g} to {last:.2g} within the first epoch"
                )
        if problem:
            self._report(tracked, f"is stepped at every update, so {problem}", _TOO_OFTEN)

    def _judge_seldom(self, tracked: Tracked, steps_left: int | None) -> None:
        scheduler, problem = tracked.scheduler, None
        total = None if steps_left is None else self.loop.steps + steps_left
        if tracked.foreseen == (total,) or isinstance(scheduler, _ENDLESS):
            return
        tracked.foreseen = (total,)
        with suppress(UncheckableError):
            points = [1, _LONGEST_WARM_UP, _LONGEST_WARM_UP + 5]
            early, late, later = rates_at(scheduler, points)
            if early < late < later and scheduler.last_epoch < _LONGEST_WARM_UP:
                problem = f"its warm-up takes over {_LONGEST_WARM_UP} epochs"
            elif total and total > 4 * _MIN_STEPS:
                half, before, end = rates_at(scheduler, [total // 2, int(0.98 * total) - 1, total])
                if _STEEP * abs(end) < before and _STEEP * half > tracked.peak:
                    problem = (
                        f"its schedule is as long as the run's {total} steps, so it barely begins"
                    )
        if problem:
            self._report(tracked, f"is stepped once per epoch, but {problem}", _TOO_SELDOM)

    def _report(self, tracked: Tracked, problem: str, fix: str) -> None:
        message = f"The {type(tracked.scheduler).__name__} {problem}."
        self.report("bad-schedule", message, fix, tracked.site or self.loop.site)


def _rate(optimizer: Any) -> float:
    """NaN for an optimizer that chooses its own."""
    has_rates = all(group.get("lr") is not None for group in optimizer.param_groups)
    return highest_rate(optimizer) if has_rates else math.nan
