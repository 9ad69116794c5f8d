"""Comparing a compiled pass with an eager one, which is the last defence against a stale graph."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from stoker._algorithms.optimizers import gradients_of
from stoker._algorithms.updater import Updater
from stoker._algorithms.whole_step.program import Program
from stoker._utils.devices import tensor_norms


class Pass(NamedTuple):
    """What a pass gave, before it was taken back."""

    loss: float
    gradients: dict[Tensor, Tensor]
    buffers: list[Tensor]


def eager_pass(program: Program, updater: Updater, batch: Any) -> Pass:
    """It is a real pass, which hooks see."""
    with program.taking_back():
        loss = updater.compute_gradients(batch)[0]
        updater.pending = None
        return Pass(loss.item(), gradients_of(updater.optimizer), _buffers(program))


def compiled_pass(program: Program, batch: list[Tensor]) -> Pass | None:
    """`None` if it is not finite, or has no weight."""
    with program.taking_back():
        done = program.run_pass(batch)
        return Pass(*done, _buffers(program)) if done else None


def difference(eager: Pass, compiled: Pass, tolerance: float) -> str | None:
    """How they differ by more than rounding, in words. `tolerance` is the loss's."""
    if not math.isclose(compiled.loss, eager.loss, rel_tol=tolerance, abs_tol=tolerance / 10):
        return f"its loss was {compiled.loss:.6g}, and an eager pass's {eager.loss:.6g}"
    if eager.gradients.keys() != compiled.gradients.keys():
        return "an eager pass gave gradients to other parameters"
    for name, expected, found in (
        ("gradient", eager.gradients.values(), map(compiled.gradients.get, eager.gradients)),
        ("buffers' state", eager.buffers, compiled.buffers),
    ):
        size = _norm(expected)
        error = _norm(a - b for a, b in zip(expected, found, strict=True))  # type: ignore[operator]
        # Rounding flips a few ReLUs and maxima, which moves a gradient far more than the loss.
        if error > max(0.05, 10 * tolerance) * size + tolerance:
            return f"its {name} was {error:.3g} away from an eager pass's, of norm {size:.3g}"
    return None


def _buffers(program: Program) -> list[Tensor]:
    return [tensor.detach().float().nan_to_num(0, 0, 0) for tensor in program.written]


def _norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(tensor_norms([tensor.float()])[0].item() for tensor in tensors))
