"""The same training batches in both modes: which module makes eval mode worse, and why."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from stoker._compat.modules import is_batch_norm
from stoker._run.findings import Finding
from stoker._utils import trees
from stoker.doctor._causes import passes
from stoker.doctor._causes.roles import changed
from stoker.doctor._causes.validation.symptoms import is_below_zero, latest_score
from stoker.doctor._evidence import FORWARD, Evidence
from stoker.doctor._module_names import described
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import tensors_of

_SCORED, _FOR_STATISTICS, _EXAMPLES, _TELLING_BATCH = 4, 12, 96, 16
_GAP_OF_LOSS, _GAP_OF_FALL, _CLOSED, _WIDE, _FAR_BELOW = 0.6, 0.06, 0.6, 0.35, 0.2
_GAP_OF_VIEWS = 0.5  # This is a share of the gap that counts otherwise.
_SMALL_BATCH, _SLOW, _FAST = 8, 0.05, 0.5  # The last two are momenta.
_NEVER_CATCHES_UP = 0.1  # So much of the initial statistics is left when the run ends.


def worse_in_eval_mode(patient: TracedPatient, evidence: Evidence) -> str | None:
    """Statistics that lag early may catch up, so this looks again when the run is well along."""
    if not passes.is_late(evidence) or not passes.can_score(patient):
        return None
    rows, norms = trees.count_examples(patient.batch), _batch_norms(patient)
    is_suspect = False
    if norms and evidence.occasion == "checkup":
        calls = [call for call in patient.forward_trace.functions if call.name == "batch_norm"]
        is_suspect = rows < _SMALL_BATCH or len(calls) > len(set(calls))
        is_suspect |= any(not _SLOW < (norm.momentum or 0) < _FAST for norm in norms)
    if not is_suspect and (evidence.occasion == "end" or not evidence.is_last):
        score = latest_score(patient, evidence)
        is_suspect = score is not None and _is_gap(evidence, score[1], score[0])
    if not is_suspect:
        return None
    if rows >= _TELLING_BATCH:
        trained, evaluated = _both_modes(patient, evidence, [patient.batch])[:, 0]
        if not _is_gap(evidence, trained, evaluated):
            return None
    trained, evaluated = _measured(patient, evidence)[1].mean(1)
    if not _is_gap(evidence, trained, evaluated):
        return None
    return f"training batches score {evaluated:.3g} in eval mode, and {trained:.3g} in training"


def mode_gap(patient: TracedPatient, evidence: Evidence) -> Finding | None:
    if not passes.can_score(patient):
        return None
    batches, losses = _measured(patient, evidence)
    trained, evaluated = losses.mean(1)
    seen = (
        f"The same training batches have a loss of {trained:.3g} in training mode, and of "
        f"{evaluated:.3g} in eval mode."
    )
    if is_below_zero(patient, evidence, trained, evaluated):
        return finding(
            "mode-gap",
            f"{seen} A cross-entropy is never negative, so eval mode computes something else.",
            "Use one loss in both modes. `nll_loss` expects the output of `log_softmax`; raw "
            "scores go to `cross_entropy`.",
        )
    if 0 <= evaluated < _FAR_BELOW * trained:
        fix = "Unless a margin, a penalty or dropout explains it, check how each is averaged."
        return finding("mode-gap", seen, fix, "note")
    # An average over several views should help, so there a smaller gap is already a fault.
    if is_small := not _is_gap(evidence, trained, evaluated):
        is_harmed = _is_gap(evidence, trained, evaluated, _GAP_OF_VIEWS)
        if not (is_harmed and (views := _added_views(patient, evidence, batches[0]))):
            return None
        seen += f" In eval mode the model runs {views} times on a batch, and in training once."
    is_wide = evaluated - trained > _WIDE * abs((evidence.curve.start or 0) - trained)
    if len(batches) > _SCORED:
        worst = (losses[0] - losses[1]).argsort()[:_SCORED]
        batches, (trained, evaluated) = [batches[i] for i in worst], losses[:, worst].mean(1)
        seen += f" The {_SCORED} worst batches have {evaluated:.3g}."
    limit = evaluated - _CLOSED * (evaluated - trained)

    def switched(modules: Sequence[nn.Module]) -> float:
        def switch(_: object) -> None:
            for module in modules:
                module.training = True

        return passes.mean_loss(patient, evidence, batches, prepare=switch)

    norms = _batch_norms(patient)
    by_norms = bool(norms) and (mended := switched(norms)) < limit
    suspects = norms if by_norms else _all_modules(patient)
    if by_norms and is_small:
        return None
    mended = mended if by_norms else trained
    while len(suspects) > 1:
        halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        mended, suspects = min(((switched(half), half) for half in halves), key=lambda x: x[0])
    name = patient.index.module_names.get(suspects[0])
    # An evaluator that asks `model.training` cannot be told from the model's own `forward`.
    place = "the `training` flag of the model itself" if name == "" else described(name)
    seen += f" With only {place} in training mode, the loss is {mended:.3g}."
    if by_norms:
        return _statistics(patient, evidence, batches, limit, seen, suspects[0])
    if _is_teacher_forced(patient, evidence, batches[0]):
        if not (is_wide and passes.is_late(evidence)):
            return None  # A model's own predictions are a worse guide, above all early on.
        seen += (
            " In training the model is given its targets (teacher forcing), and it fails without "
            "them."
        )
    return finding(
        "mode-gap",
        seen,
        "Compare what that code, and the evaluator, do with and without `training`. Both must "
        "give outputs and targets of one scale and meaning, and a hand-written dropout must "
        "divide by its keep probability. Test-time augmentation must use only changes that "
        "training has, on the same axes.",
        where=name,
    )


def _added_views(patient: TracedPatient, evidence: Evidence, batch: Any) -> int:
    """How often the model runs in eval mode, if that is on more inputs of training's shapes."""
    evidence.budget.spend(2 * FORWARD)
    calls: list[list[Any]] = []

    def note(_: nn.Module, args: Any) -> None:
        calls[-1].append([x.shape for x in tensors_of(args)])

    for training in () if isinstance(patient.model, torch.jit.ScriptModule) else (True, False):
        calls.append([])
        with passes.scoring(patient, training=training) as stack:
            stack.enter_context(patient.model.register_forward_pre_hook(note))
            passes.losses_on(patient, [batch])
    views = len(calls[1]) if calls else 0
    return views if views > 1 and calls[1] == views * calls[0] else 0


def _is_teacher_forced(patient: TracedPatient, evidence: Evidence, batch: Any) -> bool:
    """Whether, in training mode, the model's output changes with the targets."""
    roles, tensors = passes.roles_in(patient, evidence), tensors_of(batch)
    if len(tensors) < 2:
        return False
    place = roles.target if roles else len(tensors) - 1
    evidence.budget.spend(2 * FORWARD)
    other = changed(batch, place, lambda y: y.roll(1, 0))
    return passes.outputs_differ(patient, [batch], [other], training=True)


def _statistics(
    patient: TracedPatient,
    evidence: Evidence,
    batches: list[Any],
    limit: float,
    seen: str,
    layer: Any,
) -> Finding | None:
    """Try running statistics that are recomputed for the present weights."""
    others = evidence.batches(patient, _FOR_STATISTICS)
    evidence.budget.spend(len(others))
    calls: list[None] = []
    norms = _batch_norms(patient)

    def recompute(stack: contextlib.ExitStack) -> None:
        for norm in norms:
            norm.reset_running_stats()
            norm.momentum, norm.training = None, True
        with layer.register_forward_hook(lambda *_: calls.append(None)):
            passes.losses_on(patient, others)
        for norm in norms:
            norm.training = False

    mended = passes.mean_loss(patient, evidence, batches, prepare=recompute)
    name = patient.index.module_names[layer]
    seen += f" With all running statistics recomputed, it is {mended:.3g}."
    if len(calls) >= 2 * len(others) and not mended < limit:
        cause = (
            f"The layer runs {len(calls) // len(others)} times in a step, and keeps one set of "
            "statistics for inputs that differ."
        )
        fix = (
            "Use a separate BatchNorm for each kind of input, or concatenate the inputs into one "
            "batch."
        )
    elif not mended < limit:
        cause = "The model relies on each batch's own statistics."
        fix = "Use larger, well shuffled batches, or `GroupNorm` or `LayerNorm`."
    else:
        left = (1 - (layer.momentum or 0)) ** (patient.steps or math.inf)
        catches_up = layer.momentum is None or left < _NEVER_CATCHES_UP
        if catches_up and not passes.is_late(evidence):
            return None
        cause = f"BatchNorm's running statistics, at a momentum of {layer.momentum}, do not fit."
        fix = (
            "PyTorch's `momentum` is the weight of the new batch, so Keras's 0.99 is 0.01 and the "
            "default is 0.1. Use the default, lower the learning rate at the end, or recompute "
            "the statistics with `torch.optim.swa_utils.update_bn`."
        )
    return finding("mode-gap", f"{seen} {cause}", fix, where=name)


def _measured(patient: TracedPatient, evidence: Evidence) -> tuple[list[Any], np.ndarray]:
    if "modes" not in evidence.results:
        batches = passes.sample(patient, evidence, _EXAMPLES)
        evidence.results["modes"] = batches, _both_modes(patient, evidence, batches)
    return evidence.results["modes"]  # type: ignore[no-any-return]


def _both_modes(patient: TracedPatient, evidence: Evidence, batches: list[Any]) -> np.ndarray:
    """Each batch's loss in training mode, and below it in eval mode."""
    evidence.budget.spend(2 * len(batches) * FORWARD)
    losses = []
    for training in (True, False):
        with passes.scoring(patient, training=training):
            losses.append(passes.losses_on(patient, batches))
    return np.array(losses)


def _is_gap(evidence: Evidence, trained: float, evaluated: float, share: float = 1.0) -> bool:
    fall = abs((evidence.curve.start or 0) - trained)
    return evaluated - trained > share * (_GAP_OF_LOSS * abs(trained) + _GAP_OF_FALL * fall)


def _all_modules(patient: TracedPatient) -> list[nn.Module]:
    """Also the pipeline and its evaluator, which may ask for the mode themselves."""
    roots = patient.algorithm.find_parts(nn.Module).values()
    return list(dict.fromkeys(module for root in roots for module in root.modules()))


def _batch_norms(patient: TracedPatient) -> list[Any]:
    """Those that keep statistics, and are not frozen."""
    modules: list[Any] = list(patient.model.modules())
    norms = [module for module in modules if is_batch_norm(module)]
    return [m for m in norms if m.running_mean is not None and m.training == patient.model.training]
