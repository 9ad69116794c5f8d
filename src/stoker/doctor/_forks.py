"""Forks of the run: training in the sandbox with one thing changed, which is then undone.

Unlike those of `fit(fork=...)`, they have no folder and leave nothing behind.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stoker._algorithms.backward import Probe
from stoker._algorithms.base import Algorithm, updater_of
from stoker._algorithms.batch_group import BatchGroup
from stoker._algorithms.gradient_descent import GradientDescent
from stoker._algorithms.updater import Updater
from stoker._compat.dispatch import without_interception
from stoker._probing.refusals import UncheckableError
from stoker._probing.state_guard import StateGuard
from stoker._utils import rng, trees
from stoker.doctor._patient import TracedPatient

_MAX_COPIED_ELEMENTS = 2**24


class Fork:
    """The update within a sandbox. Change its settings freely.

    Args:
        is_copied: all that can be reached has a copy, so only the first passes need watching.
    """

    def __init__(
        self, algorithm: Algorithm, updater: Updater, guard: StateGuard, is_copied: bool
    ) -> None:
        self.updater, self.guard, self._is_copied = updater, guard, is_copied
        self._algorithm = algorithm
        self._has_own_step = type(algorithm).process_batch is not GradientDescent.process_batch
        self._watched: set[str] = set()

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.updater.optimizer.param_groups

    def step(self, batch: Any) -> float:
        """As the algorithm takes it."""
        if not self._has_own_step:
            return self.update(batch)
        with self._pass("step"):
            return self._own_step(batch)

    def update(self, batch: Any, *, dense: bool = False) -> float:
        """The update alone. With `dense`, the gradients are such as any optimizer takes."""
        with self._pass("step"):
            loss = self.updater.compute_gradients(trees.clone(batch))[0]
            for parameter in self.updater.parameters() if dense else ():
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.to_dense()
            self.updater.apply_gradients()
            return loss.item()

    def train(
        self, batches: Sequence[Any], steps: range, rates: Sequence[float], warm_up: int = 1
    ) -> bool:
        """With a rate for each group. False if the loss stopped being finite."""
        for step in steps:
            for group, rate in zip(self.groups, rates, strict=True):
                group["lr"] = rate * min(1, (step + 1) / warm_up)
            if not math.isfinite(self.step(batches[step % len(batches)])):
                return False
        return True

    def losses(self, batches: Sequence[Any]) -> list[float]:
        """Each fork meets the same dropout and noise here. A NaN counts as infinite."""
        rng.reseed(0)
        return [loss if math.isfinite(loss) else math.inf for loss in map(self._loss, batches)]

    def _loss(self, batch: Any) -> float:
        with self._pass("loss"):
            if not self._has_own_step:
                return self.updater.forward(trees.clone(batch))[0].item()
            with self.updater.probing(self.updater.forward, Probe(dry_run=True)):
                return self._own_step(batch)

    def _own_step(self, batch: Any) -> float:
        batch = trees.clone(batch)
        is_grouped = self.updater.accumulate > 1 and type(batch) is not BatchGroup
        return float(self._algorithm.process_batch(BatchGroup([batch]) if is_grouped else batch)[0])

    def _pass(self, kind: str) -> contextlib.AbstractContextManager[Any]:
        """The sandbox's watch on each operator would treble a small model's step."""
        if self._is_copied and kind in self._watched:
            return without_interception()
        self._watched.add(kind)
        return contextlib.nullcontext()


def can_fork(patient: TracedPatient) -> bool:
    algorithm = patient.algorithm
    return updater_of(algorithm) is not None and len(algorithm.find_parts(Updater)) == 1


def updater_to_fork(patient: TracedPatient) -> Updater:
    updater = updater_of(patient.algorithm)
    if updater is None or not can_fork(patient):
        raise UncheckableError("trial runs need an algorithm with exactly one GradientDescent.")
    return updater


@contextlib.contextmanager
def forked(
    patient: TracedPatient, optimizer: Optimizer | None = None, *, whole_batches: bool = False
) -> Iterator[Fork]:
    """`optimizer` takes the place of the run's own. Steps get a micro-batch, or `whole_batches`."""
    updater = updater_to_fork(patient)
    forward = updater.forward.eager() if whole_batches else updater.forward.eager().unsplit()
    with patient.sandbox(weights=True) as guard, updater.probing(forward, optimizer=optimizer):
        elements = sum(place.value.numel() for place in guard.tensors)
        # A large model is slowed little by the watch, and only the watch can refuse a collective.
        is_grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
        is_copied = elements <= _MAX_COPIED_ELEMENTS and not is_grouped
        if is_copied:
            with without_interception():
                guard.copy_parameters()
                guard.copy_all_but_parameters()
        yield Fork(patient.algorithm, updater, guard, is_copied)


def micro_batches(patient: TracedPatient, batches: Sequence[Any]) -> list[Any]:
    forward = updater_to_fork(patient).forward.eager()
    return [forward.first_micro_batch(patient.part_that_fits(batch)) for batch in batches]


def has_rates(updater: Updater) -> bool:
    """L-BFGS, and Adafactor with relative steps, find the size of their steps themselves."""
    groups = updater.optimizer.param_groups
    return not isinstance(updater.optimizer, torch.optim.LBFGS) and all(
        isinstance(group.get("lr"), float | int | Tensor) and not group.get("relative_step")
        for group in groups
    )


def rates_for(updater: Updater, highest: float) -> list[float]:
    """Each group's rate, in the proportions that the run has."""
    groups = updater.optimizer.param_groups
    bases = [float(group.get("initial_lr", group["lr"])) for group in groups]
    return [highest * (base / max(bases) if max(bases) else 1.0) for base in bases]
