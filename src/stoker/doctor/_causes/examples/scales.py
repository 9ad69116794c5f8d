"""Features whose scales or offsets slow down the first layer that learns."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn

from stoker._run.findings import Finding
from stoker.doctor._causes import passes
from stoker.doctor._evidence import Evidence
from stoker.doctor._forks import can_fork
from stoker.doctor._module_names import described, owner
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import tensors_of

_EXAMPLES, _MIN_EXAMPLES, _TRIAL_STEPS, _SCORED = 128, 16, 12, 3
_UNEVEN, _SMALL, _OFFSET, _UNIT = 20.0, 0.1, 4.0, 0.01
_STILL_HIGH, _MIN_GAIN, _GAIN_RATIO = 0.2, 0.1, 2.5


def uneven_features(patient: TracedPatient, evidence: Evidence) -> str | None:
    start = evidence.curve.start or 0
    if not passes.is_settled(evidence) or evidence.rates.is_warming_up:
        return None
    if not (
        found := _features(
            patient, evidence, is_high=passes.recent_loss(evidence) > _STILL_HIGH * start
        )
    ):
        return None
    return f"the features that reach {described(found[0])} are far from zero mean and unit variance"


def unscaled_features(patient: TracedPatient, evidence: Evidence) -> Finding | None:
    if not (found := _features(patient, evidence)):
        return None
    name, layer, x = found
    batches = evidence.batches(patient, _TRIAL_STEPS + _SCORED)
    scored = batches[-_SCORED:]
    trained = (batches[:-_SCORED] or batches) * _TRIAL_STEPS
    before = passes.mean_loss(patient, evidence, scored, training=True)
    trial = functools.partial(
        passes.loss_after_training, patient, evidence, trained[:_TRIAL_STEPS], scored
    )
    plain = trial(lambda _: _restart(patient, layer))
    scaled = trial(functools.partial(_standardise, patient, layer, x))
    if not before - scaled > max(_MIN_GAIN * abs(before), _GAIN_RATIO * (before - plain)):
        return None
    spreads = x.std(0)[x.std(0) > 0]
    return finding(
        "bad-inputs",
        f"The features that reach {described(name)} have standard deviations from "
        f"{spreads.min():.2g} to {spreads.max():.2g}, and means of up to "
        f"{x.mean(0).abs().max():.2g}. From a loss of "
        f"{before:.3g}, {_TRIAL_STEPS} more steps reach {plain:.3g}, and {scaled:.3g} with "
        "standardized features.",
        "Standardize each feature with the training data's statistics, or put a `BatchNorm1d` "
        "before this layer.",
        where=name,
    )


def _features(
    patient: TracedPatient, evidence: Evidence, *, is_high: bool = True
) -> tuple[str, nn.Linear, Tensor] | None:
    """The first layer that learns and its inputs, if those are suspect."""
    if "features" in evidence.results:
        return evidence.results["features"]  # type: ignore[no-any-return]
    if not can_fork(patient):
        return None
    learning = {name for p, name in patient.index.parameter_names.items() if p.requires_grad}
    used = list(patient.forward_trace.used_parameters)
    first = next((name for name in used if name in learning), "")
    layer = patient.index.modules_by_name.get(owner(first))
    if type(layer) is not nn.Linear or layer.bias is None or not layer.bias.requires_grad:
        return None
    if first == used[0]:  # The batch itself shows whether a pass is worth its cost.
        tables = [x for x in tensors_of(patient.batch) if x.is_floating_point() and x.ndim > 1]
        if not any(_is_suspect(x.flatten(1)[:, :1024].float()) for x in tables):
            return None
    elif not is_high:
        return None
    rows: list[Tensor] = []

    def keep(_: nn.Module, args: tuple[Any, ...]) -> None:
        for x in (given.detach().reshape(-1, layer.in_features) for given in args[:1]):
            rows.append(x[:: 1 + len(x) // _EXAMPLES].float().clone())

    def listen(stack: contextlib.ExitStack) -> None:
        stack.enter_context(layer.register_forward_pre_hook(keep))

    batches = passes.sample(patient, evidence, _EXAMPLES)[:4]
    passes.mean_loss(patient, evidence, batches, training=True, prepare=listen)
    x = torch.cat(rows or [torch.empty(0)])  # A layer may be used without a plain call.
    is_suspect = len(x) >= _MIN_EXAMPLES and _is_suspect(x)
    found = evidence.results["features"] = (owner(first), layer, x) if is_suspect else None
    return found


def _is_suspect(x: Tensor) -> bool:
    if len(x) < 2:
        return False
    spreads, means = torch.std_mean(x, 0)
    if not (varies := spreads > 0).any():
        return False
    largest = torch.maximum(spreads.max(), means.abs().max() / 2)
    # Rows of length 1, such as embeddings and TF-IDF, are small on purpose.
    small = 0.0 if (x.norm(dim=1) - 1).abs().median() < _UNIT else _SMALL
    limit = max(float(largest) / _UNEVEN, float(means.abs().median()) / _OFFSET, small)
    return float(spreads[varies].median()) < limit


def _restart(patient: TracedPatient, layer: nn.Linear) -> None:
    """The optimizer's running averages are of the old gradients. Both trials go without them."""
    for optimizer in patient.optimizers:
        optimizer.state.update({p: {} for p in layer.parameters() if p in optimizer.state})


def _standardise(
    patient: TracedPatient, layer: nn.Linear, x: Tensor, stack: contextlib.ExitStack
) -> None:
    """The layer computes the same as before, but its weights now meet standardized features."""
    spreads, means = torch.std_mean(x, 0)
    # A feature that is seldom on would be blown up.
    is_steady = (x != x.median(0).values).float().mean(0) > 0.1
    spreads = spreads.where(is_steady, spreads.max().clamp(max=1))
    spreads, means = spreads.to(layer.weight), means.to(layer.weight)
    with torch.no_grad():
        layer.bias.add_(layer.weight @ means)
        layer.weight.mul_(spreads)
    _restart(patient, layer)
    hook = layer.register_forward_pre_hook(lambda _, args: (args[0] - means) / spreads)
    stack.enter_context(hook)
