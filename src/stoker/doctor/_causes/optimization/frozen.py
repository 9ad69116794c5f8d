"""Frozen weights that hold the model back."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from stoker._utils.devices import is_dense
from stoker.doctor._forks import Fork
from stoker.doctor._initial_weights import sampled
from stoker.doctor._module_names import owner
from stoker.doctor._patient import TracedPatient

_MAX_THAWED_ELEMENTS = 2**26  # More may leave no room for their gradients and optimizer state.
_MIN_ELEMENTS, _UNIFORM_TOLERANCE = 64, 0.1
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def frozen_weights(patient: TracedPatient) -> dict[str, Tensor]:
    """Those that the step uses, in that order, if they are few enough to be trained in a fork."""
    frozen = {
        patient.index.parameter_names[weight]: weight
        for weight in patient.model.parameters()
        if not weight.requires_grad and weight.is_floating_point() and is_dense(weight)
    }
    if not 0 < sum(map(Tensor.numel, frozen.values())) <= _MAX_THAWED_ELEMENTS:
        return {}
    return {name: frozen[name] for name in patient.forward_trace.used_parameters if name in frozen}


def never_trained(patient: TracedPatient, frozen: dict[str, Tensor]) -> list[str]:
    """The frozen layers, if they hold what an initialization left in them. Else none."""
    modules = patient.index.modules_by_name
    layers = {name: modules.get(name) for name in map(owner, frozen)}
    marks = [mark for layer in layers.values() if (mark := _is_as_initialised(layer)) is not None]
    return list(layers) if marks and all(marks) else []


def _is_as_initialised(layer: nn.Module | None) -> bool | None:
    """`None` if this layer cannot tell. Training moves each of these signs at once."""
    if isinstance(layer, _NORMS) and layer.weight is not None:
        return bool((layer.weight == 1).all())
    if not isinstance(layer, _LAYERS) or layer.weight.numel() < _MIN_ELEMENTS:
        return None
    if layer.bias is not None and not layer.bias.any():
        return True
    # PyTorch draws these weights evenly from within a bound.
    weights = sampled(layer.weight).float().abs() * math.sqrt(layer.weight[0].numel())
    if weights.max() <= 1.001 and abs(weights.mean() - 0.5) < _UNIFORM_TOLERANCE:
        return True
    return None if layer.bias is None else False


@contextlib.contextmanager
def thawed(weights: list[Tensor], fork: Fork, rates: list[float]) -> Iterator[list[float]]:
    held = set(fork.updater.parameters())
    try:
        for weight in weights:
            with torch.no_grad():
                weight.mul_(1)  # The sandbox saves what it sees written.
            weight.requires_grad_()
        if new := [weight for weight in weights if weight not in held]:
            fastest = rates.index(max(rates))
            own = fork.groups[fastest]
            own["params"] = [*own["params"], *new]
            own.pop("param_names", None)
        yield rates
    finally:
        for weight in weights:
            weight.requires_grad_(False).grad = None
