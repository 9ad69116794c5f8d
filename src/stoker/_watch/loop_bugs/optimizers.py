"""Optimizers that are built again and again."""

import weakref
from collections import Counter

from torch.optim import Optimizer

from stoker._algorithms.optimizers import parameters_of
from stoker._watch.loop_bugs.base import Check, Loop
from stoker._watch.sites import user_site

_TOO_MANY = 4  # A run may have a few phases, each with an optimizer of its own.


class RecreatedOptimizers(Check):
    codes = ("optimizer-recreated",)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._starts_empty: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._fresh_starts: Counter[object] = Counter()

    def before_update(self, optimizer: Optimizer) -> None:
        if optimizer not in self._seen:
            self._seen.add(optimizer)
            if not optimizer.state:
                self._starts_empty.add(optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        if optimizer not in self._starts_empty:
            return
        self._starts_empty.discard(optimizer)
        trained = frozenset(id(p) for p in parameters_of(optimizer) if p.requires_grad)
        if not any(optimizer.state.values()):
            return  # Plain SGD has nothing to lose.
        if trained.isdisjoint(map(id, self.loop.model.parameters())):
            return
        key = (type(optimizer), trained, site := user_site())
        self._fresh_starts[key] += 1
        if self._fresh_starts[key] >= _TOO_MANY:
            self.report(
                "optimizer-recreated",
                f"{self._fresh_starts[key]} new {type(optimizer).__name__} optimizers have stepped "
                "the same parameters, and each began without the momentum of the one before.",
                "Build the optimizer once, before the loop. Change its learning rate with a "
                "scheduler.",
                site,
            )
