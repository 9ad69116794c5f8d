"""Passes over data loaders, and which of them are trained on."""

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from stoker._algorithms.optimizers import parameters_of
from stoker._utils import trees
from stoker._watch.loop_bugs.base import Check, Loop
from stoker._watch.sites import Site, user_site

_RESTARTS = 8


@dataclass
class Pass:
    """Only weak references are kept, since an iterator owns its worker processes."""

    loader: weakref.ref[DataLoader[Any]]
    iterator: weakref.ref[Any]
    site: Site | None
    batches: int = 0
    is_exhausted: bool = False
    is_trained_on: bool = False

    @property
    def is_over(self) -> bool:
        return self.is_exhausted or self.iterator() is None


class Passes(Check):
    """A loader is trained on if a backward pass follows a batch while its pass continues."""

    codes = ("no-set-epoch", "same-batch", "trains-on-validation")

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self.latest: Pass | None = None
        self._passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._trained: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()
        self._orders: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._drawn: list[Pass] = []  # These gave a batch since the last backward pass.
        self._source: Pass | None = None  # This one alone gave the batches of that backward pass.
        self._main: tuple[int, int, int] | None = None
        self._restarts = 0
        self._first_batches: deque[list[float]] = deque(maxlen=_RESTARTS - 1)
        self._epoch_ends: dict[str, tuple[int, int]] = {}

    def is_trained_on(self, loader: DataLoader[Any]) -> bool:
        return loader in self._trained

    def count_epoch(self, source: str) -> None:
        """Each `source` has its own count, as a loop may both tell and show an epoch's end."""
        count, last = self._epoch_ends.get(source, (0, 0))
        if self.loop.steps > last:
            self._epoch_ends[source] = (count + 1, self.loop.steps)
            self.loop.epochs = max(self.loop.epochs, count + 1)
            self.loop.epoch_steps = self.loop.steps / self.loop.epochs

    def on_pass(self, loader: DataLoader[Any], iterator: Any) -> None:
        if self.is_trained_on(loader):
            self.count_epoch("seen")
        self.latest = Pass(weakref.ref(loader), weakref.ref(iterator), user_site())
        self._passes[iterator] = self.latest

    def on_batch(self, iterator: Any, batch: Any) -> None:
        if current := self._passes.get(iterator):
            current.batches += 1
            if self._restarts and current.batches == 1:
                tensors = (leaf for leaf in trees.leaves(batch) if isinstance(leaf, Tensor))
                self._first_batches.append([float(tensor.sum()) for tensor in tensors])
            self._drawn = [*(one for one in self._drawn[-8:] if one is not current), current]

    def on_exhausted(self, iterator: Any) -> None:
        if current := self._passes.get(iterator):
            current.is_exhausted = True

    def before_backward(self, loss: Tensor | None) -> None:
        drawn, self._drawn = self._drawn, []
        if not drawn:
            return
        feeding = [one for one in drawn if not one.is_over]
        self._check_restarts(drawn)
        self._source = feeding[0] if len(feeding) == 1 and feeding[0] is drawn[-1] else None
        # One loss may be summed over a whole pass.
        for current in feeding or (drawn[-1:] if not self.loop.updates else []):
            if not current.is_trained_on and (loader := current.loader()) is not None:
                current.is_trained_on = True
                self._trained.add(loader)
                self._check_order(loader, current)

    def after_update(self, optimizer: Optimizer) -> None:
        source, loop = self._source, self.loop
        if not source or (loader := source.loader()) is None or not (size := _length(loader)):
            return
        if not loop.epochs and loop.steps and source.batches > 1:
            loop.epoch_steps = size * (loop.steps + 1) / source.batches
        sampler, trained = _sampler_of(loader), id(parameters_of(optimizer)[0])
        examples = _length(loader.dataset)
        if isinstance(sampler, RandomSampler) or getattr(sampler, "shuffle", False) is True:
            self._main = (id(loader.dataset), examples, trained)
        elif isinstance(sampler, SequentialSampler) and self._main:
            dataset, main_examples, main_trained = self._main
            is_held_out = dataset != id(loader.dataset) and 2 * examples <= main_examples
            is_alone = all(one is source or one.is_over for one in self._passes.values())
            if self.has_streak("held out", is_held_out and is_alone and trained == main_trained):
                self.report(
                    "trains-on-validation",
                    f"After a pass over {main_examples} shuffled examples, the optimizer also "
                    f"steps in a pass over {examples} others that are not shuffled. If those are "
                    "for validation, its scores are not to be trusted.",
                    "Call neither `backward()` nor `optimizer.step()` while validating.",
                    source.site,
                )

    def on_window_end(self) -> None:
        self._drawn, self._source = [], None

    def _check_order(self, loader: DataLoader[Any], current: Pass) -> None:
        sampler = _sampler_of(loader)
        # A subclass may count its epochs by itself.
        if type(sampler).__iter__ is not DistributedSampler.__iter__ or not sampler.shuffle:
            return
        if self._orders.get(sampler) == (order := (sampler.seed, sampler.epoch)):
            self.report(
                "no-set-epoch",
                f"The `DistributedSampler` is still at epoch {sampler.epoch} in a new pass, so "
                "every epoch has the same batches in the same order.",
                "Call `sampler.set_epoch(epoch)` before each pass.",
                current.site,
            )
        self._orders[sampler] = order

    def _check_restarts(self, drawn: list[Pass]) -> None:
        last, loader = drawn[-1], drawn[-1].loader()
        is_first_again = (
            len(drawn) == 1
            and last.batches == 1
            and loader is not None
            and isinstance(_sampler_of(loader), SequentialSampler)
            and _length(loader) > 1
        )
        self._restarts = self._restarts + 1 if is_first_again else 0
        # A dataset may make up new examples at each reading. Augmentation leaves the labels.
        sums = zip(*self._first_batches, strict=False)
        if self._restarts >= _RESTARTS and any(len(set(one)) == 1 for one in sums):
            self.report(
                "same-batch",
                f"Each of {self._restarts} backward passes in a row took the first batch of a new "
                f"pass over a loader that does not shuffle. Its other {_length(loader) - 1} "
                "batches are never used.",
                "Loop over the loader. `next(iter(loader))` starts again each time.",
                last.site,
            )


def _sampler_of(loader: DataLoader[Any]) -> Any:
    if loader.batch_sampler is None:
        return loader.sampler
    return getattr(loader.batch_sampler, "sampler", loader.batch_sampler)


def _length(data: Any) -> int:
    """0 for a stream. A loader that is asked for a stream's length warns if that is passed."""
    dataset = data.dataset if isinstance(data, DataLoader) else data
    if isinstance(dataset, IterableDataset):
        return 0
    try:
        return len(data)
    except TypeError:
        return 0
