"""Which loaders a user's loop reads, and how long it waits for them."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from stoker._watch.loader_calls import LoaderCalls


class LoaderWatch:
    """Sees each batch that a `DataLoader` gives. A pass that began earlier has the loader `None`.

    Attributes:
        on_batch: if it is set, it gets each loader and batch.
        waited: the seconds spent on reading batches for training.
    """

    def __init__(self, model: nn.Module, calls: LoaderCalls) -> None:
        self._model, self._calls = model, calls
        self._loaders: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._evaluated: dict[int, Any] = {}
        self.on_batch: Callable[[Any, Any], None] | None = None
        self.waited = 0.0

    @contextmanager
    def attached(self) -> Iterator[None]:
        with self._calls.passes(self._on_call), self._calls.batches(self._on_call):
            yield

    def validation_loader(self, train: Any) -> Any:
        """The one loader of other data that was read for evaluation. Of several, none is sure."""
        trained = getattr(train, "dataset", None)
        others = [each for each in self._evaluated.values() if each.dataset is not trained]
        return others[0] if len(others) == 1 else None

    def _on_call(self, event: str, *arguments: Any) -> None:
        if event == "on_batch":
            self._note_batch(*arguments)
        elif event == "on_pass":
            loader, iterator = arguments
            # An iterator of persistent workers belongs to its loader, and must not keep that alive.
            self._loaders[iterator] = weakref.ref(loader)

    def _note_batch(self, iterator: Any, batch: Any) -> None:
        if torch.is_grad_enabled() and self._model.training:
            self.waited += self._calls.seconds
        elif len(self._evaluated) <= 2 and (loader := self._loader_of(iterator)) is not None:
            self._evaluated[id(loader.dataset)] = loader
        if self.on_batch:
            self.on_batch(self._loader_of(iterator), batch)

    def _loader_of(self, iterator: Any) -> Any:
        return (reference := self._loaders.get(iterator)) and reference()
