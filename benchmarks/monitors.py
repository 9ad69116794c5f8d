"""What the monitors cost: python -m benchmarks.monitors

An epoch of a 784-256-10 MLP with all three at their defaults, against one with none; and
`WeightMonitor` on 100 million values, against NumPy's five statistics.
"""

import statistics
import time

import numpy as np
import torch
from torch import nn

from stoker import GradientDescent, MainLoop, Pipeline
from stoker.evaluation import Classification
from stoker.extensions import ActivationMonitor, GradientMonitor, WeightMonitor


def descent(model):
    optimizer = torch.optim.Adam(model.parameters())
    return GradientDescent(Pipeline(model, Classification(10)), optimizer, device="cpu")


def seconds(work, *args):
    started = time.perf_counter()
    work(*args)
    return time.perf_counter() - started


def epoch_ratios(repeats=7):
    torch.manual_seed(0)
    data = [(torch.randn(128, 784), torch.randint(10, (128,))) for _ in range(469)]

    def epoch(*monitors):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
        return seconds(MainLoop(descent(model), data, monitors).run, 1)

    epoch()
    return [
        epoch(WeightMonitor(), GradientMonitor(), ActivationMonitor()) / epoch()
        for _ in range(repeats)
    ]


def large_tensor_ratio():
    model = nn.Linear(10_000, 10_000, bias=False)
    values, expected = model.weight.detach().numpy(), {}
    names = ("min", "mean", "median", "std", "max")
    by_numpy = seconds(lambda: expected.update({one: getattr(np, one)(values) for one in names}))
    loop = MainLoop(descent(model), [None], [WeightMonitor(before_training=True)])
    own = seconds(loop.run, 0)
    for name, value in expected.items():
        np.testing.assert_allclose(loop.log.last(f"weights/weight/{name}"), value, atol=1e-7)
    return own / by_numpy


if __name__ == "__main__":
    ratios = epoch_ratios()
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(f"An epoch with monitors: {statistics.median(ratios):.3f} times one without ({spread})")
    print(f"100 million weights: {large_tensor_ratio():.2f} times NumPy's time")
