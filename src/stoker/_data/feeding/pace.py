"""Timing the run's own batches: how long each takes in all, and how much of that is the wait."""

import math
import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from stoker._parallel import ranks

_ROUNDS, _SHORTEST_ROUND = 5, 4


class Pace(NamedTuple):
    """Seconds for each batch: from one to the next, and of these, those spent waiting for it."""

    total: float
    wait: float


class PaceMeter:
    """Measures in rounds, and takes their median, which a checkpoint or a checkup does not move.

    Args:
        workers: they deliver in bursts, so a round takes as many batches from each.
        group: how many batches a step takes.
    """

    def __init__(self, workers: int, group: int) -> None:
        burst = math.lcm(max(1, workers), group)
        self._round = burst * math.ceil(_SHORTEST_ROUND / burst)
        # A full queue at the start would flatter the workers, and their start would wrong them.
        self._warm_up = max(_SHORTEST_ROUND, 3 * workers)
        self._batches: list[Pace] = []
        self._asked = self._rest = 0.0
        self._given: float | None = None

    @property
    def is_warm(self) -> bool:
        return len(self._batches) >= self._warm_up

    @property
    def is_done(self) -> bool:
        return len(self._batches) >= self._warm_up + _ROUNDS * self._round

    def ask(self) -> None:
        self._asked = perf_counter()
        if self._given is not None:
            self._rest = self._asked - self._given
        self._given = None  # If the epoch ends here, what follows is no step.

    def give(self) -> None:
        self._given = perf_counter()
        wait = self._given - self._asked
        self._batches.append(Pace(self._rest + wait, wait))

    def pace(self) -> Pace:
        """All ranks call it, and get the slowest one's."""
        starts = range(self._warm_up, len(self._batches), self._round)
        rounds = [_each(statistics.fmean, self._batches[n : n + self._round]) for n in starts]
        return _each(max, ranks.all_gather(_each(statistics.median, rounds)))


def _each(combine: Callable[[Any], float], paces: list[Pace]) -> Pace:
    return Pace(*map(combine, zip(*paces, strict=True)))
