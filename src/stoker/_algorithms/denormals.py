"""Numbers too small for a float's exponent, with which a CPU computes many times more slowly.

The momentum of a weight that gets no gradient decays into them, and rounding then keeps it there.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stoker._utils.devices import is_dense

# A momentum of 0.5 takes 16 steps from here to a denormal. In an update it changes nothing.
FLUSH_PERIOD = 16
_NEGLIGIBLE = torch.finfo(torch.float32).tiny * 2**FLUSH_PERIOD


def momenta_of(optimizer: Optimizer) -> list[Tensor]:
    """Those of torch's SGD, Adam and AdamW."""
    names = ("exp_avg", "exp_avg_sq", "momentum_buffer")
    found: Any = (state.get(name) for state in optimizer.state.values() for name in names)
    return [tensor for tensor in found if is_dense(tensor) and tensor.is_floating_point()]


def flush_denormals(optimizers: list[Optimizer]) -> None:
    """The processor's own flag for this would reach only one of torch's threads."""
    for optimizer in optimizers:
        for tensor in momenta_of(optimizer):
            torch.ops.aten.hardshrink.out(tensor, _NEGLIGIBLE, out=tensor)
