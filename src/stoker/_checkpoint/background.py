"""Writing a checkpoint while training continues."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace

import torch
from torch import Tensor

from stoker._checkpoint.store import Snapshot
from stoker._utils.threads import in_thread


class BackgroundWriter:
    """Writes one snapshot at a time, from a copy on the host.

    The copy's memory is used again, because touching fresh pages takes longer than copying.
    """

    def __init__(self) -> None:
        self._weights: dict[str, Tensor] = {}
        self._tensors: dict[str, Tensor] = {}
        self._shards: dict[str, Tensor] = {}

    def start(
        self, snapshot: Snapshot, write: Callable[[Snapshot], None]
    ) -> tuple[Snapshot, Future[None]]:
        """The copy, and its write. The last write must have ended."""
        self._weights = _copied(snapshot.weights, self._weights)
        self._tensors = _copied(snapshot.tensors, self._tensors)
        self._shards = _copied(snapshot.own_shards, self._shards)
        copy = replace(
            snapshot, weights=self._weights, tensors=self._tensors, own_shards=self._shards
        )
        return copy, in_thread(lambda: write(copy), "stoker-checkpoint")

    def release(self) -> None:
        self._weights, self._tensors, self._shards = {}, {}, {}


def _copied(tensors: Mapping[str, Tensor], earlier: dict[str, Tensor]) -> dict[str, Tensor]:
    copies = {}
    for name, tensor in tensors.items():
        copy = earlier.pop(name, None)
        if copy is None or (copy.shape, copy.dtype) != (tensor.shape, tensor.dtype):
            copy = torch.empty(
                tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda
            )
        copies[name] = copy.copy_(tensor.detach())
    return copies
