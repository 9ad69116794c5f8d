"""Comparing a compiled step with torch's own, which is the last defence against a stale graph."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stoker._algorithms.optimizers import clip_gradients
from stoker._algorithms.updater import Updater
from stoker._algorithms.whole_step.program import Program
from stoker._utils import rng
from stoker._utils.devices import tensor_norms

_SAMPLED_ELEMENTS = 64


class Pass(NamedTuple):
    """What an eager pass gave. The gradients are those of a program's slots, after clipping."""

    loss: float
    gradients: list[Tensor | None]


def eager_pass(program: Program, updater: Updater, batch: Any) -> Pass:
    """It is a real pass, which hooks see, and all that it does to tensors is taken back."""
    leaves = {leaf: leaf.grad for leaf in program.trace.leaves}
    copies = [tensor.detach().clone() for tensor in program.written]
    for leaf in leaves:
        leaf.grad = None
    with rng.preserved():
        loss = updater.compute_gradients(batch)[0]
    found = [p.grad for p in updater.parameters() if p.grad is not None]
    gradients = [slot.weight.grad for slot in program.slots]
    if updater.clip_norm is not None and found:
        clip_gradients(found, tensor_norms(found), updater.clip_norm)
    updater.pending = None
    for tensor, copy in zip(program.written, copies, strict=True):
        tensor.detach().copy_(copy)
    for leaf, gradient in leaves.items():
        leaf.grad = gradient
    return Pass(loss.item(), gradients if len(found) == len(gradients) else [None])


def difference(
    program: Program, eager: Pass, outputs: Sequence[Tensor], is_narrow: bool
) -> str | None:
    """How the compiled pass differs by more than rounding, in words."""
    # Rounding flips a few ReLUs and maxima, and convolutions on a GPU round to TF32.
    tolerance = 0.05 if is_narrow else 1e-4 if outputs[0].is_cpu else 5e-3
    loss = outputs[0].item()
    if not math.isclose(loss, eager.loss, rel_tol=tolerance, abs_tol=tolerance / 10):
        return f"its loss was {loss:.6g}, and an eager pass's {eager.loss:.6g}"
    expected = [gradient for gradient in eager.gradients if gradient is not None]
    if len(expected) != len(program.slots):
        return "an eager pass gave gradients to other parameters"
    found = [outputs[2 + slot.gradient] for slot in program.slots]
    size = math.hypot(*map(_norm, expected))
    error = math.hypot(*(_norm(a - b) for a, b in zip(expected, found, strict=True)))
    if error > (0.5 if is_narrow else 0.05) * size + tolerance:
        return f"its gradient was {error:.3g} away from an eager pass's, whose norm is {size:.3g}"
    return None


def sample_state(program: Program) -> list[tuple[Tensor, dict[str, Tensor]]]:
    """A few elements of each weight and of its state, before a step."""
    return [
        (_sample(slot.weight), {name: _sample(x) for name, x in slot.state.items()})
        for slot in program.slots
    ]


def update_difference(
    program: Program, updater: Updater, before: list[tuple[Tensor, dict[str, Tensor]]]
) -> str | None:
    """After that step: torch's optimizers repeat its update on the samples."""
    groups = [(each, group) for each in updater.optimizers for group in each.param_groups]
    for index, (optimizer, group) in enumerate(groups):
        pairs = [pair for pair in zip(program.slots, before, strict=True) if pair[0].group == index]
        if not pairs:
            continue
        settings = {name: group[name] for name in optimizer.defaults if name in group}
        settings |= {
            "params": [weight for _, (weight, _) in pairs],
            "fused": None,
            "foreach": False,
        }
        twin = type(optimizer)([settings | {"capturable": False}], lr=1.0)  # type: ignore[call-arg]
        starts = [weight.clone() for _, (weight, _) in pairs]
        for slot, (weight, state) in pairs:
            weight.grad, twin.state[weight] = _sample(slot.weight.grad), state
        twin.step()
        for (slot, (weight, _)), start in zip(pairs, starts, strict=True):
            rounding = 4 * torch.finfo(slot.weight.dtype).eps * _norm(weight)
            if _norm(weight - _sample(slot.weight)) > 0.05 * _norm(weight - start) + rounding:
                return f"its last update was not that of {type(optimizer).__name__}"
    return None


def _sample(tensor: Any) -> Tensor:
    values = tensor.detach().reshape(-1)[:_SAMPLED_ELEMENTS] if tensor.ndim else tensor.detach()
    return values.to("cpu", torch.float64, copy=True)


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor.float() if tensor.itemsize < 4 else tensor).item()
