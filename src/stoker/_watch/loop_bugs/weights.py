"""A cheap view of the parameters that one optimizer updates."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from stoker._algorithms.optimizers import parameters_of
from stoker._utils.shards import local_part

_SAMPLED = 4


class WeightSample:
    """A few small parameters from all over an optimizer's, which stand for all of them."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        trained = [p for p in parameters_of(optimizer) if p.requires_grad]
        trained = [p for p in trained if not torch.nn.parameter.is_lazy(p)]
        size = max(1, -(-len(trained) // _SAMPLED))
        shares = [trained[start : start + size] for start in range(0, len(trained), size)]
        self._sample = sorted((min(share, key=Tensor.numel) for share in shares), key=Tensor.numel)
        self._start = self._weight_norms()

    def gradient_size(self) -> float:
        """The norm of the first gradient that is not zero, or 0. It waits for the device."""
        gradients = (p.grad for p in self._sample if p.requires_grad and p.grad is not None)
        return next(filter(None, (float(vector_norm(_local(g))) for g in gradients)), 0.0)

    def has_moved(self) -> bool:
        return self._weight_norms() != self._start

    def _weight_norms(self) -> list[float]:
        return [float(vector_norm(_local(p), 1)) for p in self._sample]


def _local(tensor: Tensor) -> Tensor:
    values = local_part(tensor).detach()  # A sharded tensor's norm would be a collective.
    return values.coalesce().values() if values.is_sparse else values
