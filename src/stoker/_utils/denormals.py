"""Numbers too small for a float's exponent, with which a CPU computes many times more slowly.

The momentum of a weight that gets no gradient decays into them, and rounding then keeps it there.
"""

import torch
from torch import Tensor

# A momentum of 0.5 takes 16 steps from here to a denormal. In an update it changes nothing.
FLUSH_PERIOD = 16
_NEGLIGIBLE = torch.finfo(torch.float32).tiny * 2**FLUSH_PERIOD


def without_denormals(tensor: Tensor) -> Tensor:
    return torch.where(tensor.abs() < _NEGLIGIBLE, 0.0, tensor)


def flush_denormals(tensor: Tensor) -> None:
    """In place. The processor's own flag for this would reach only one of torch's threads."""
    torch.ops.aten.hardshrink.out(tensor, _NEGLIGIBLE, out=tensor)
