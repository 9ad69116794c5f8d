"""Examining an algorithm before it trains."""

from typing import Any

from torch.optim import Optimizer

from stoker._history.findings import Finding
from stoker._training.algorithm import Algorithm
from stoker._training.optimizers import parameters_of
from stoker.doctor._report import Report


def examine(algorithm: Algorithm, train: Any, valid: Any = None) -> Report:
    """Look for faults, and leave everything as it was."""
    held = {id(p) for one in algorithm._find(Optimizer).values() for p in parameters_of(one)}
    named = algorithm.model.named_parameters()
    left = [name for name, p in named if held and p.requires_grad and id(p) not in held]
    fix = "Build the optimizer last."
    return Report(
        [Finding("not-optimized", "warning", n, 0, f"`{n}` is in no optimizer.", fix) for n in left]
    )
