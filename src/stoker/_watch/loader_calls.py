"""Seeing a loop iterate over `DataLoader`s, with one patch for all who listen."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch.utils.data import DataLoader

from stoker._compat.loaders import iterator_class
from stoker._watch.patches import intercepting


class LoaderCalls:
    """Turns the calls into `tell(event, *arguments)`. A call is patched only while one listens.

    Attributes:
        around_loading: it gives a block in which the loader's own code and the listeners run.
        seconds: how long the latest batch took to come.
    """

    def __init__(self) -> None:
        self.around_loading: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.seconds = 0.0
        self._tells: dict[str, list[Callable[..., None]]] = {"__iter__": [], "__next__": []}
        self._patches = {name: ExitStack() for name in self._tells}

    def passes(self, tell: Callable[..., None]) -> AbstractContextManager[None]:
        """A block with the event `on_pass(loader, iterator)`."""
        return self._listening(tell, DataLoader, "__iter__", self._iter)

    def batches(self, tell: Callable[..., None]) -> AbstractContextManager[None]:
        """A block with the events `on_batch(iterator, batch)` and `on_exhausted(iterator)`."""
        return self._listening(tell, iterator_class(), "__next__", self._next)

    @contextmanager
    def _listening(
        self, tell: Callable[..., None], owner: type, name: str, instead: Callable[..., Any]
    ) -> Iterator[None]:
        tells, patch = self._tells[name], self._patches[name]
        if not tells:
            patch.enter_context(intercepting(owner, name, instead))
        tells.append(tell)
        try:
            yield
        finally:
            tells.remove(tell)
            if not tells:
                patch.close()

    def _iter(self, original: Any, loader: DataLoader[Any]) -> Any:
        tells = list(self._tells["__iter__"])
        with self.around_loading():  # Workers must not inherit a function mode.
            iterator = original(loader)
            for tell in tells:
                tell("on_pass", loader, iterator)
        return iterator

    def _next(self, original: Any, iterator: Any) -> Any:
        tells = list(self._tells["__next__"])  # A listener may come or go during the call.
        with self.around_loading():
            started = time.perf_counter()
            try:
                batch = original(iterator)
            except StopIteration:
                for tell in tells:
                    tell("on_exhausted", iterator)
                raise
            self.seconds = time.perf_counter() - started
            for tell in tells:
                tell("on_batch", iterator, batch)
        return batch
