"""A change is tried on one fork, against a control fork at the run's own settings."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from stoker._utils import rng, trees
from stoker.doctor import _initial_weights as initial_weights
from stoker.doctor._evidence import Evidence
from stoker.doctor._forks import Fork, forked, micro_batches, rates_for, updater_to_fork
from stoker.doctor._patient import TracedPatient

# It changes a fork for the length of a block, and gives each group's rate from the run's own.
Edit = Callable[[Fork, list[float]], contextlib.AbstractContextManager[list[float]]]

_BATCHES, _TEST_BATCHES, _MAX_TEST_BATCHES, _TEST_EXAMPLES = 32, 4, 12, 64
_FORK_COST, _TEST_COST = 8.0, 0.4  # In steps: setting a fork up, and one pass without gradients.
_MOST = 205.0  # More of the budget would take over 300 steps' time on the smallest models.
_MIN_STEPS, _AMPLE_STEPS, _MAX_STEPS, _PACE_STEPS, _WARM_UP_STEPS = 20, 55, 80, 5, 10
# A change wins if it ends this share below the control, and gains so many times more.
_BETTER, _TIMES_THE_GAIN, _SHARE_OF_BATCHES = 0.1, 2.0, 0.75
_MORE_GAIN, _BELOW_THE_RUN = 0.3, 0.02


class Outcome(NamedTuple):
    """How a fork ended.

    Attributes:
        losses: on each test batch.
        pace: how far the fastest weight matrix moved in one of the first steps, over its size.
    """

    losses: list[float]
    pace: float

    @property
    def loss(self) -> float:
        return statistics.fmean(self.losses)


@contextlib.contextmanager
def _unchanged(fork: Fork, rates: list[float]) -> Iterator[list[float]]:
    yield rates


class Trials:
    """Forks of one length, which share their batches and their control.

    They are scored on batches that they did not train on, so that learning by heart cannot win.

    Args:
        rate: the highest group's, in the control.
        changes: how many changes the budget must last for. If there is room, it has one to spare.
        anew: start from newly drawn weights, as no setting may undo the damage to the run's own.
    """

    def __init__(
        self, patient: TracedPatient, evidence: Evidence, rate: float, changes: int, *, anew: bool
    ) -> None:
        self._patient, self._evidence, self.rate, self.anew = patient, evidence, rate, anew
        batches = micro_batches(patient, evidence.batches(patient, _BATCHES))
        count = math.ceil(_TEST_EXAMPLES / max(1, trees.count_examples(batches[0])))
        count = min(max(_TEST_BATCHES, count), _MAX_TEST_BATCHES, len(batches) // 3)
        order = torch.randperm(len(batches), generator=torch.Generator().manual_seed(0)).tolist()
        batches = [batches[place] for place in order]
        self._test, self._train = batches[:count] or batches, batches[count:]
        self._overhead = _FORK_COST + _TEST_COST * len(self._test)
        room = min(evidence.budget.left, _MOST) - 2 * _TEST_COST * len(self._test)
        longest, with_a_spare = (int(room / (changes + n) - self._overhead) for n in (1, 2))
        steps = with_a_spare if with_a_spare >= _AMPLE_STEPS else longest
        self.steps = max(_MIN_STEPS, min(_MAX_STEPS, steps))
        self._start = self._now = math.nan  # The loss where the forks start, and the run's own.
        self.control = self.run()

    def can_afford(self, forks: int) -> bool:
        return self._evidence.budget.left >= forks * (self.steps + self._overhead)

    def run(
        self, rate: float | None = None, edit: Edit = _unchanged, optimizer: Optimizer | None = None
    ) -> Outcome:
        patient, budget = self._patient, self._evidence.budget
        budget.spend(self.steps + self._overhead)
        with forked(patient, optimizer) as fork:
            if is_control := math.isnan(self._start):
                self._start = self._now = self._score(fork)
            if self.anew:
                rng.reseed(0)
                initial_weights.redraw(patient.index, self._evidence.initial)
                _forget(fork)
                self._start = self._score(fork) if is_control else self._start
            rng.reseed(0)
            own = rates_for(updater_to_fork(patient), self.rate if rate is None else rate)
            with edit(fork, own) as rates:
                return self._trained(fork, rates)

    def _score(self, fork: Fork) -> float:
        self._evidence.budget.spend(_TEST_COST * len(self._test))
        return statistics.fmean(fork.losses(self._test))

    def _trained(self, fork: Fork, rates: list[float]) -> Outcome:
        first, peak = self._evidence.rates.first, self._evidence.rates.peak
        warm_up = _WARM_UP_STEPS if self.anew and 2 * first < peak else 1
        matrices = [p for p in fork.updater.parameters() if p.ndim > 1 and p.requires_grad]
        before = [initial_weights.sampled(matrix).clone() for matrix in matrices]
        is_finite = fork.train(self._train, range(_PACE_STEPS), rates, warm_up)
        pace = max(map(_moved, matrices, before), default=0.0) / _PACE_STEPS
        if is_finite and fork.train(self._train, range(_PACE_STEPS, self.steps), rates, warm_up):
            return Outcome(fork.losses(self._test), pace)
        return Outcome([math.inf] * len(self._test), math.inf)

    def wins(self, outcome: Outcome, by: float = _BETTER) -> bool:
        """It must also beat the run itself, as the control may have been unlucky."""
        control, curve = self.control, self._evidence.curve
        rival = min(control.loss, self._start, curve.start or math.inf)
        better = sum(a < b for a, b in zip(outcome.losses, control.losses, strict=True))
        # New weights gain much by finding the targets' mean, at any setting.
        start = min(self._start, self._now)
        margin, gain = by * abs(rival), self._start - control.loss
        if self.anew and gain > margin:  # A loss with a high floor has little room.
            margin = min(margin, _MORE_GAIN * gain)
        return (
            outcome.loss < rival - margin
            and outcome.loss + _BELOW_THE_RUN * abs(outcome.loss) < self._now
            and start - outcome.loss > _TIMES_THE_GAIN * (start - control.loss)
            and better >= _SHARE_OF_BATCHES * len(self._test)
        )

    def describe(self, own: str, changed: str, outcome: Outcome) -> str:
        """Both results, as a sentence."""
        origin = "with reinitialized weights" if self.anew else "as it is now"
        return (
            f"In {self.steps} steps on a copy of the model {origin}, the loss went from "
            f"{self._start:.3g} to {self.control.loss:.3g} {own}, and to {outcome.loss:.3g} "
            f"{changed}."
        )


def _forget(fork: Fork) -> None:
    for optimizer in fork.updater.optimizers:
        if isinstance(optimizer, torch.optim.Adagrad):  # It makes its state only once.
            for tensor in trees.leaves(list(optimizer.state.values())):
                tensor.zero_()
        else:
            optimizer.state.clear()


def _moved(matrix: Tensor, before: Tensor) -> float:
    size = before.float().norm().item()
    return (initial_weights.sampled(matrix) - before).float().norm().item() / size if size else 0.0
