"""The learning rate's course over the whole run."""

import warnings
from collections.abc import Iterator
from typing import Any

from torch.optim import lr_scheduler as schedulers

from stoker._algorithms.schedulers import needs_count, step_scheduler
from stoker._compat.optim import closed_form, phases_of
from stoker._probing.refusals import UncheckableError
from stoker._probing.state_guard import StateGuard
from stoker._run.findings import Finding
from stoker.doctor._patient import TracedPatient, finding

_POINTS = 40
_MIN_STEPS, _MAX_STEPS = 10, 2000
EARLY_END = 0.7  # A schedule that ends within this share of the run is too short.
ZERO_RATE, _NEGATIVE_RATE = 1e-4, -1e-6  # These are shares of the peak rate.
_STILL_RISING = 1.02  # The rate grows by this factor in a quarter of the run after its end.
_FROM_STEP_ALONE = (schedulers.LambdaLR, schedulers.OneCycleLR, schedulers.CyclicLR)
CYCLES = (schedulers.CyclicLR, schedulers.CosineAnnealingWarmRestarts)
_FIX = (
    "Count the schedule in the unit that it is stepped in: `GradientDescent(scheduler=...)` steps "
    "at every update, so epochs × len(loader) times; `StepScheduler` steps once per epoch."
)


def bad_schedule(patient: TracedPatient) -> Iterator[Finding]:
    for scheduler, steps in patient.schedulers:
        if any(group.get("relative_step") for group in _groups(scheduler)):
            continue  # Adafactor sets its own rate, which such a scheduler only reports.
        if steps is None:
            raise UncheckableError("the run's length is not known. Pass steps=.")
        if problem := _judge(scheduler, steps):
            message = f"The {type(scheduler).__name__} is stepped {steps} times, but {problem}."
            meant = isinstance(scheduler, CYCLES)
            yield finding("bad-schedule", message, _FIX, "note" if meant else "warning")


def _groups(scheduler: Any) -> list[dict[str, Any]]:
    return getattr(getattr(scheduler, "optimizer", None), "param_groups", [])


def _judge(scheduler: Any, steps: int) -> str | None:
    if type(scheduler) is schedulers.OneCycleLR and scheduler.total_steps < steps:
        return f"it ends after {scheduler.total_steps}, and will raise an error there"
    if type(scheduler) is schedulers.CosineAnnealingLR and scheduler.T_max < EARLY_END * steps:
        return (
            f"the learning rate reaches its minimum at step {scheduler.T_max}, and then climbs "
            "again"
        )
    points = sorted({(steps - 1) * index // _POINTS for index in range(_POINTS + 1)})
    *rates, beyond = rates_at(scheduler, [*points, steps + steps // 4 + 1])
    peak = max(rates)
    if min(rates) < _NEGATIVE_RATE * abs(peak):
        first = next(point for point, rate in zip(points, rates, strict=True) if rate < 0)
        return f"the learning rate is negative from about step {first}"
    if rates == sorted(rates) and rates[0] < rates[-1] < beyond / _STILL_RISING:
        return (
            f"its warm-up lasts longer than the run: the learning rate is only {peak:.2g} at the "
            "end, and still rising"
        )
    alive = [point for point, rate in zip(points, rates, strict=True) if rate > ZERO_RATE * peak]
    last = max(alive, default=0)
    if last < EARLY_END * steps and steps >= _MIN_STEPS and not isinstance(scheduler, CYCLES):
        return f"the learning rate is almost zero ({rates[-1]:.1g}) from about step {last + 1} on"
    return None


def highest_rate(optimizer: Any) -> float:
    return max(float(group["lr"]) for group in optimizer.param_groups)


def rates_at(scheduler: Any, points: list[int]) -> list[float]:
    """The highest group's rate after each of so many steps, which must be in rising order."""
    with StateGuard(scheduler).protecting(), warnings.catch_warnings(action="ignore"):
        if _can_jump(scheduler):
            return [_jump(scheduler, point) for point in points]
        if needs_count(scheduler):
            return [_rate_when_told(scheduler, point) for point in points]
        if points[-1] > _MAX_STEPS:
            kind = type(scheduler).__name__
            raise UncheckableError(f"simulating a {kind} over the whole run would take too long.")
        rates, done = [], getattr(scheduler, "last_epoch", 0)
        for point in points:
            while done < point:
                scheduler.step()
                done += 1
            rates.append(highest_rate(scheduler.optimizer))
        return rates


def _rate_when_told(scheduler: Any, count: int) -> float:
    step_scheduler(scheduler, count)
    return highest_rate(scheduler.optimizer)


def _can_jump(scheduler: Any) -> bool:
    if type(scheduler) is schedulers.SequentialLR:
        return all(_can_jump(inner) for _, inner in phases_of(scheduler))
    return bool(closed_form(scheduler)) or type(scheduler) in (*_FROM_STEP_ALONE, *CYCLES)


def _jump(scheduler: Any, step: int) -> float:
    if type(scheduler) is schedulers.SequentialLR:
        start, inner = [phase for phase in phases_of(scheduler) if phase[0] <= step][-1]
        return _jump(inner, step - start)
    if type(scheduler) is schedulers.CosineAnnealingWarmRestarts:
        scheduler.step(step)
        return float(max(scheduler.get_last_lr()))
    scheduler.last_epoch = min(step, getattr(scheduler, "total_steps", step + 1) - 1)
    return float(max((closed_form(scheduler) or scheduler.get_lr)()))
