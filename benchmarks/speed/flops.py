"""The arithmetic of a step, and the rate at which this machine multiplies large matrices."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.contenders import moved


def of_step(job, device):
    """The operations of the matrix products and convolutions, forward and backward."""
    batch = moved(next(iter(job.data)), device)
    # The counter does not know every fused attention kernel.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        job.measure(job.model, batch)["loss"].backward()
    return counter.get_total_flops()


def matmul_rate(device, now):
    """Operations a second, in the fastest of some float32 products."""
    rates = []
    for size in (512, 1024) if device.type == "cpu" else (4096, 8192):
        left, right, product = torch.randn(3, size, size, device=device)
        for _ in range(8):
            started = now()
            torch.mm(left, right, out=product)
            rates.append(2 * size**3 / (now() - started))
    return max(rates)
