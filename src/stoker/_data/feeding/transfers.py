"""Pinning the workers' next batch, and copying it to the GPU, while the present one trains."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from stoker._utils import trees


class Transfers:
    """Both options can be switched between any two batches, so no worker has to start again.

    Attributes:
        pins: put the batch in pinned memory.
        copies: then copy it to the device, on a side stream.
        failure: why it has had to give a batch as it came, if it has.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pins = self.copies = False
        self.failure: Exception | None = None
        self._thread: ThreadPoolExecutor | None = None
        self._stream: Any = None

    def ahead(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The same batches. An error comes out in its turn, and not a batch early."""
        pending: deque[Callable[[], Any]] = deque()
        while True:
            try:
                while len(pending) < (2 if self.pins and not self.failure else 1):
                    pending.append(self._begin(next(batches)))
            except Exception as error:
                while pending:
                    yield pending.popleft()()
                if isinstance(error, StopIteration):
                    return
                raise
            yield pending.popleft()()

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(cancel_futures=True)
        self._thread = None

    def _begin(self, batch: Any) -> Callable[[], Any]:
        if not self.pins or self.failure:
            return lambda: batch
        self._thread = self._thread or ThreadPoolExecutor(1, "stoker-transfers")
        future = self._thread.submit(self._transfer, batch, self.copies)
        return functools.partial(self._finish, batch, future.result)

    def _transfer(self, batch: Any, copies: bool) -> tuple[Any, Any]:
        """The batch, and the event that marks its arrival if it is on its way to the device."""
        with torch.cuda.device(self.device):  # A new thread would make a context on GPU 0.
            batch = trees.map_tensors(_pinned, batch)
            if not copies:
                return batch, None
            self._stream = self._stream or torch.cuda.Stream(self.device)
            with torch.cuda.stream(self._stream):
                batch = trees.map_tensors(lambda tensor: trees.move(tensor, self.device), batch)
                return batch, self._stream.record_event()

    def _finish(self, original: Any, result: Callable[[], tuple[Any, Any]]) -> Any:
        try:
            batch, arrival = result()
        except Exception as error:  # Pinned memory, or the GPU's, may have run out.
            self.failure = error
            return original
        if arrival is not None:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(arrival)
            for leaf in trees.leaves(batch):
                if isinstance(leaf, Tensor):
                    # Otherwise the side stream could reuse its memory while the step reads it.
                    leaf.record_stream(stream)
        return batch


def _pinned(tensor: Tensor) -> Tensor:
    return tensor.pin_memory() if tensor.is_cpu else tensor
