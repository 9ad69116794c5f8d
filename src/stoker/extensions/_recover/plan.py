"""What a run does about its blow-ups. It is all in steps, so any checkpoint can lead up to it."""

import math
from typing import Any, NamedTuple

from stoker._run.reader import RunReader
from stoker._run.writer import LiveReader, RunWriter
from stoker.extensions._recover.detector import BlowUp

REACH = 300  # No recovery goes back further than this from the furthest step that the run has seen.
# A bad batch does its harm at once. Too high a rate does so for some time before the loss shows it.
_BACK_TO_SKIP, _BACK_TO_LOWER = 10, 200
_RATE_FACTOR = 0.25  # A fork can take a power of two out of a logged rate exactly.
_SAME_PLACE = 100  # A blow-up that begins within so many steps of the last one is that one again.
_RECOVERIES, _ABANDONED = "recoveries", "abandoned"


class Recovery(NamedTuple):
    """One way back. Its remedies change no step up to `back`.

    Attributes:
        back: the last good step.
        onset: the step at which the blow-up began.
        last: the last step that was abandoned.
        skipped: the first and the last step whose batch gives no update, if there are any.
        factor: it multiplies the learning rate after `back`, for the rest of the run.
        ceiling: the rate must stay at or below it, though a warm-up continues. 0 is for none.
        tries: how often the run has blown up at this place.
        cause: what was seen, in sentences.
        loss: that of the step `back`, as text, to check the repeated steps by.
    """

    back: int
    onset: int
    last: int
    skipped: list[int]
    factor: float
    ceiling: float
    tries: int
    nonfinite: bool
    cause: str
    loss: str = ""


class Plan:
    """A run's recoveries, in the order in which they were made. Its history holds them."""

    def __init__(self, run: RunReader | None = None) -> None:
        self.recoveries = [Recovery(**each) for each in (run.entry(_RECOVERIES, []) if run else [])]

    def skips(self, step: int) -> bool:
        return any(r.skipped and r.skipped[0] <= step <= r.skipped[1] for r in self.recoveries)

    def suspects(self, step: int) -> bool:
        """Whether a skipped stretch begins with this step, or ends with it at a NaN."""
        return any(r.skipped and step in r.skipped[: 1 + r.nonfinite] for r in self.recoveries)

    def rate_scale(self, step: int) -> float:
        return math.prod(each.factor for each in self.recoveries if each.back < step)

    def ceiling(self, step: int) -> float:
        return min((r.ceiling for r in self.recoveries if r.ceiling and r.back < step), default=0)

    def count_before(self, step: int) -> int:
        """How many recoveries have led to the run's first `step` steps.

        One that a later one went back past counts from there on, because it led to that one.
        """
        return max((n for n, each in enumerate(self.recoveries, 1) if each.back < step), default=0)

    def horizon(self, step: int) -> int:
        """The earliest step that a later recovery may go back to."""
        return max([step, *(each.last for each in self.recoveries)]) - REACH

    def propose(self, blow_up: BlowUp, earliest: int, highest_rate: float) -> Recovery:
        """Skip the culprits. If that has been tried there, or there are none, lower the rate."""
        onset, last, culprits, nonfinite, cause = blow_up
        before = self.recoveries[-1] if self.recoveries else None
        tries = before.tries + 1 if before and onset <= before.last + _SAME_PLACE else 1
        lowers = tries > 1 or not culprits
        back = onset - 1 - (_BACK_TO_LOWER if lowers else _BACK_TO_SKIP)
        back = max(back, earliest, self.horizon(last))
        skipped = [max(step, back + 1) for step in culprits]
        factor = _RATE_FACTOR if lowers else 1.0
        ceiling = factor * highest_rate if lowers else 0.0
        return Recovery(back, onset, last, skipped, factor, ceiling, tries, nonfinite, cause)

    def add(self, recovery: Recovery, stretch: dict[str, Any], writer: RunWriter) -> None:
        earlier = LiveReader(writer).entry(_ABANDONED, [])[: len(self.recoveries)]
        self.recoveries.append(recovery)
        writer.set_entry(_ABANDONED, [*earlier, stretch])
        writer.set_entry(_RECOVERIES, [each._asdict() for each in self.recoveries])

    def cut(self, step: int, writer: RunWriter) -> None:
        """Forget those that change only later steps, as other settings take over from `step`."""
        if (count := self.count_before(step)) < len(self.recoveries):
            del self.recoveries[count:]
            for name in (_RECOVERIES, _ABANDONED):
                writer.set_entry(name, LiveReader(writer).entry(name, [])[:count])


def abandoned_stretch(run: RunReader, first: int, last: int) -> dict[str, Any]:
    """The curves of these steps, at most `REACH`. Timings are left out, as they always differ."""
    points: dict[str, list[list[float]]] = {}
    for key, step, value in sorted(run.all_points(first, last), key=lambda point: point[:2]):
        if isinstance(value, int | float) and not key.startswith("time/"):
            points.setdefault(key, []).append([step, value])
    return {"first": first, "last": last, "points": points}
