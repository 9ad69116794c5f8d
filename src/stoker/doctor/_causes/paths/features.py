"""Targets that are also among a model's features."""

import torch
from torch import Tensor

from stoker._run.findings import Finding
from stoker.doctor import _reruns as reruns
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import tensors_of

_MIN_TARGETS = 8
_DRAWS = ("rand", "normal", "bernoulli", "multinomial")


def target_in_series(patient: TracedPatient) -> Finding | None:
    """A series that ends with the very values to forecast, as a window or a decoder's input."""
    trace = patient.trace
    if len(trace.comparisons) != 1 or not trace.module_calls:
        return None
    call, target = trace.module_calls[0], trace.comparisons[0].target
    if target.ndim not in (2, 3) or target.shape[1] < 2 or not target.is_floating_point():
        return None
    inputs = [x for x in tensors_of(call.arguments) if x.ndim in (2, 3)]
    series = next((x for x in inputs if _ends_with(x, target)), None)
    if series is None or len(target.unique()) < _MIN_TARGETS:
        return None
    # An autoencoder is given just its target, and a generative model hides it under noise.
    is_decoded = series is not inputs[0] and (reruns.recurs(trace) or reruns.attends(trace))
    is_longer = series.shape[1] > target.shape[1]
    if not (is_decoded or is_longer) or any(name.startswith(_DRAWS) for name, _ in trace.functions):
        return None
    # A model that shifts the series itself never reads its last step.
    changed = series.clone()
    changed[:, -1] = series[:, -1].roll(1, 0)
    given = (call.arguments, reruns.replaced(call, series, changed))
    first, second = (reruns.outputs(patient, call, one) for one in given)
    if not first or first[0][1].numel() != target.numel():
        return None
    if not reruns.differ(first[0][1], second[0][1]):
        return None
    return finding(
        "target-leak",
        f"The model is given what it should predict: its input of shape {tuple(series.shape)} ends "
        f"with all {target.shape[1]} steps of the target, and the last of them reaches the output.",
        "End the window before the target. Give a decoder the targets shifted by one step, or the "
        "same placeholders as at test time.",
    )


def _ends_with(series: Tensor, target: Tensor) -> bool:
    tail = series[:, -target.shape[1] :]
    is_alike = len(tail) == len(target) and tail.numel() == target.numel()
    return is_alike and tail.dtype == target.dtype and torch.equal(tail.reshape_as(target), target)
