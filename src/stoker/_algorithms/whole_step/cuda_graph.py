"""Replaying a compiled step's kernels with one launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoker._compat.compiler import Compiled
from stoker._utils import rng


class CudaGraph:
    """Takes the compiled function's place. Each call overwrites the last one's outputs.

    Make it while the update is masked, because it runs the step once to warm up.
    """

    def __init__(self, call: Compiled, state: list[Tensor], batch: list[Tensor]) -> None:
        self._call, self._count, self._device = call, len(state), state[0].device
        self._batch = [_copy_of(tensor) for tensor in batch]
        self._record(state)

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        state = inputs[: self._count]
        # A graph holds addresses, and `weight.data = ...` gives a parameter another.
        if list(map(Tensor.data_ptr, state)) != self._addresses:
            self._record(state, warms_up=False)
        for own, tensor in zip(self._batch, inputs[self._count :], strict=True):
            _elements(own).copy_(_elements(tensor), non_blocking=True)
        self._graph.replay()
        return self._outputs

    def _record(self, state: list[Tensor], *, warms_up: bool = True) -> None:
        device = self._device
        current, side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
        self._graph = torch.cuda.CUDAGraph()
        with rng.preserved(), torch.cuda.device(device):  # It need not be the current one.
            if warms_up:
                side.wait_stream(current)
                with torch.cuda.stream(side):
                    self._call(state + self._batch)
                current.wait_stream(side)
            # A loader's thread may be pinning memory meanwhile.
            with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
                self._outputs = self._call(state + self._batch)
        self._addresses = list(map(Tensor.data_ptr, state))


def _copy_of(tensor: Tensor) -> Tensor:
    """It keeps the strides, for which the kernels were made."""
    copy = tensor.new_empty_strided(tensor.shape, tensor.stride())
    _elements(copy).copy_(_elements(tensor))
    return copy


def _elements(tensor: Tensor) -> Tensor:
    """Each of them once: an expanded tensor cannot be written to."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
