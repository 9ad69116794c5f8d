"""Whether the inputs reach the output: all of them, each one, and most positions of a sequence."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from stoker._run.findings import Finding
from stoker._utils import trees
from stoker.doctor import _reruns as reruns
from stoker.doctor._causes.paths.sequences import sequences_of
from stoker.doctor._checks import gradient_flow
from stoker.doctor._checks.parameters import has_shut_gate
from stoker.doctor._evidence import DRY_RUN, FORWARD, Evidence
from stoker.doctor._module_names import described, layer_of, owner
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import tensors_of
from stoker.doctor._trace import ModuleCall, Trace

_NO_GRADIENT = 1e-8  # This is gradient RMS times weight RMS, over the loss.
_CLEAR_CHANGE = 1e-3  # A smaller change has faded away, and was not cut off.
_MAX_INPUTS, _UNMOVED_SHARE, _STALL_PASSES = 4, 0.5, 12
_POSITIONS_FIX = (
    "Check which position is read: a recurrent or causal model has seen everything only at the "
    "last real one (with padding on the left, that is -1 and not `mask.sum(1) - 1`). Check that "
    "no attention mask is inverted, so that it keeps the padding and hides the rest."
)


def at_start(patient: TracedPatient) -> Finding | None:
    trace = patient.trace
    if not trace.module_calls or not trace.is_finite:
        return None
    call, matrices = trace.module_calls[0], gradient_flow.trained_matrices(patient)
    least = _NO_GRADIENT * max(map(abs, trace.losses), default=0)
    idle = [gradient.rms * gradient.weight_rms <= least for _, gradient in matrices]
    is_cut = bool(idle) and all(idle[: gradient_flow.first_layers(trace)])
    is_sequential = reruns.recurs(trace) or reruns.attends(trace)
    if not (any(idle) or is_sequential or len(tensors_of(call.arguments)) > 1):
        return None
    is_gated = has_shut_gate(patient)
    if (is_gated and any(idle)) or _has_dead_layer(trace):
        return None
    found = _constant_output(patient, call) if is_cut else None
    if not found and _is_users_wiring(call):
        found = _ignored_positions(patient, trace, call) if is_sequential else None
        found = found or (None if is_gated else _ignored_argument(patient, trace, call))
    return found or _idle_recurrence(patient, trace)


def after_stall(patient: TracedPatient, evidence: Evidence) -> Finding | None:
    """Gates that started at zero hid these faults at the start."""
    evidence.budget.spend(_STALL_PASSES * FORWARD)
    trace = trace_after_stall(patient, evidence)
    if not trace.module_calls or _has_dead_layer(trace):
        return None
    call = trace.module_calls[0]
    found = _constant_output(patient, call)
    if not found and _is_users_wiring(call):
        found = _ignored_argument(patient, trace, call)
    return found or _idle_recurrence(patient, trace)


def trace_after_stall(patient: TracedPatient, evidence: Evidence) -> Trace:
    """A trace with the model's arguments, which that of a real step lacks."""
    if "paths-trace" not in evidence.results:
        evidence.budget.spend(DRY_RUN)
        evidence.results["paths-trace"] = patient.dry_run(patient.batch)
    return evidence.results["paths-trace"]  # type: ignore[no-any-return]


def _has_dead_layer(trace: Trace) -> bool:
    """That cuts the path too, and has codes of its own."""
    return any(gradient_flow.dead_share(x) >= gradient_flow.DEAD_SHARE for x in trace.activations)


def _constant_output(patient: TracedPatient, call: ModuleCall) -> Finding | None:
    if not (inputs := tensors_of(call.arguments)):
        return None
    axis = reruns.batch_axis(inputs[0], reruns.batch_size(patient))
    others = reruns.picked(call, torch.arange(inputs[0].shape[axis]).roll(1), axis)
    if reruns.is_meant_to_mix(call, inputs) or not _is_unmoved(patient, call, others):
        return None
    if (place := _place_of_loss(patient, call, others)) is None:
        return None
    module = patient.index.modules_by_name.get(place)
    fix = "Look for a softmax or a norm over a dimension of size 1, or a mean right after a norm."
    if isinstance(module, nn.LayerNorm) and tuple(module.normalized_shape) == (1,):
        fix = (
            "A LayerNorm over a single feature always outputs its bias. Remove it, or put it "
            "before the head."
        )
    elif isinstance(module, nn.Softmax | nn.LogSoftmax):
        fix = "A softmax over one value is always 1. Check its `dim`; one logit needs a sigmoid."
    elif (found := sequences_of(patient, call)) and found.is_padded:
        fix = _POSITIONS_FIX
    return finding(
        "input-ignored",
        f"The output is the same for all {inputs[0].shape[axis]} examples. They differ until "
        f"{described(place)}, and not after it, so the model can learn only a constant.",
        fix,
        "error",
        where=place,
    )


def _is_users_wiring(call: ModuleCall) -> bool:
    """A library's model takes arguments that some settings leave unused."""
    inputs = tensors_of(call.arguments)
    return reruns.has_own_code(call) and bool(inputs) and not reruns.is_meant_to_mix(call, inputs)


def _ignored_positions(patient: TracedPatient, trace: Trace, call: ModuleCall) -> Finding | None:
    if not (found := sequences_of(patient, call)):
        return None
    classes = (one.target for one in trace.comparisons if one.mask is not None)
    if any(target.numel() >= found.real.numel() // 2 for target in classes):
        return None  # Each position has a target of its own.
    counts = found.real.cumsum(1)
    inner = found.real & (counts > 1) & (counts < counts[:, -1:])
    given, other = found.call.arguments, found.arguments_changed_at(inner)
    (new,) = (y for x, y in zip(*map(tensors_of, (given, other)), strict=True) if x is found.tensor)
    changed = (new != found.tensor).movedim(found.axes, (0, 1)).flatten(1).any(1)

    def unmoved(training: bool) -> int:
        run = functools.partial(reruns.outputs, patient, found.call, training=training)
        first = run(given) if training else reruns.baseline(patient, call)
        if not first or (before := found.pooled(first[0][1])) is None:
            return 0
        second = run(other)
        return int((~reruns.moved(before, second[0][1].view_as(before)).any(1) & changed).sum())

    least = max(2, _UNMOVED_SHARE * int(changed.sum()))
    if (count := unmoved(False)) < least or unmoved(True) < least:
        return None
    return finding(
        "input-ignored",
        f"Most of each sequence cannot reach the output: for {count} of {int(changed.sum())} "
        "examples, it stayed the same when all real positions but the first and last were changed.",
        _POSITIONS_FIX,
    )


def _ignored_argument(patient: TracedPatient, trace: Trace, call: ModuleCall) -> Finding | None:
    size = reruns.batch_size(patient)
    named = [(name, x) for name, x in _named(call) if _is_input(name, x, size, trace)]
    if len(tensors_of(call.arguments)) < 2 or len(named) < 2:
        return None
    before = reruns.outputs(patient, call, call.arguments, every=True, training=True)
    for name, tensor in named[:_MAX_INPUTS] if before else ():
        other = reruns.replaced(call, tensor, tensor.roll(1, reruns.batch_axis(tensor, size)))
        after = reruns.outputs(patient, call, other, every=True, training=True)
        if torch.equal(before[0][1], after[0][1]):
            return finding(
                "input-ignored",
                f"The model's {name}, of shape {tuple(tensor.shape)}, cannot reach its output: "
                "when it was swapped between examples, the output stayed exactly the same.",
                "Look in `forward` for a variable that is overwritten or is used instead of it, "
                "or a result that is dropped. If the model does not need it, do not pass it.",
            )
    return None


def _named(call: ModuleCall) -> list[tuple[str, Any]]:
    args, kwargs = call.arguments
    parameters = inspect.signature(call.module.forward).parameters.values()
    names = [f"input `{one.name}`" for one in parameters if one.kind == one.POSITIONAL_OR_KEYWORD]
    names += [f"argument {number + 1}" for number in range(len(names), len(args))]
    # A whole batch may be passed by name, with ids and weights that the model has no use for.
    given = [(f"input `{key}`", x) for key, x in kwargs.items()]
    return [*zip(names, args, strict=False)] + [
        (name, x) for name, x in given if name in names or getattr(x, "ndim", 0) > 1
    ]


def _is_input(name: str, x: Any, size: int, trace: Trace) -> bool:
    """Whether it differs between examples, and is no mask, length or target."""
    if not isinstance(x, Tensor) or size not in x.shape[:2] or x.dtype == torch.bool:
        return False
    if any(word in name for word in ("mask", "len", "label", "target", "weight", "index", "idx")):
        return False
    targets = (one.target for one in trace.comparisons if one.target.numel() == x.numel())
    if any((target.flatten().to(x.device) == x.flatten()).all() for target in targets):
        return False
    is_mask = x.ndim > 1 and len(x.flatten()[:4096].real.unique()) <= 2
    is_lengths = x.ndim == 1 and not x.is_floating_point() and _may_be_lengths(x, trace)
    return not (is_mask or is_lengths or torch.equal(x, x.roll(1, reruns.batch_axis(x, size))))


def _may_be_lengths(x: Tensor, trace: Trace) -> bool:
    others = [other for other in tensors_of(trace.module_calls[0].arguments) if other.ndim > 1]
    longest = max((max(other.shape[:2]) for other in others), default=0)
    return reruns.recurs(trace) and 1 <= int(x.min()) <= int(x.max()) <= longest


def _idle_recurrence(patient: TracedPatient, trace: Trace) -> Finding | None:
    """A recurrent weight gets no gradient if only the first step from a zero state counts."""
    for name, gradient in trace.gradients.items():
        if not gradient or gradient.rms or "weight_hh" not in name.rpartition(".")[2]:
            continue
        entry = trace.gradients.get(name.replace("weight_hh", "weight_ih"))
        if not entry or not entry.rms:
            continue
        if name.endswith("_reverse"):
            message = f"`{name}` gets no gradient: the backward direction is read after one step."
            fix = "Join the two final states, `h_n[-2]` and `h_n[-1]`, instead of `output[:, -1]`."
            return finding("input-ignored", message, fix, "note", where=layer_of(name))
        module = patient.index.modules_by_name.get(owner(name))
        runs = sum(layer.name == layer_of(name) for layer in trace.layers)
        if not isinstance(module, nn.RNNBase) and runs < 2:
            continue  # A cell that runs once serves as a gated layer.
        if any(module is call.module for call in trace.module_calls) or _is_given_state(trace):
            continue  # The state may be zero only at first.
        return finding(
            "input-ignored",
            f"`{name}` gets a gradient of exactly zero: only the layer's first step counts, so it "
            "carries nothing from one position to the next.",
            "Read its output at the last position, not the first. Check that its input has time "
            "on the axis that `batch_first` says, and that a loop over time steps passes the "
            "hidden state on.",
            where=layer_of(name),
        )
    return None


def _is_given_state(trace: Trace) -> bool:
    leaves = list(trees.leaves(trace.module_calls[0].arguments))
    return any(x is None or (isinstance(x, Tensor) and not x.any()) for x in leaves)


def _is_unmoved(patient: TracedPatient, call: ModuleCall, other: Any) -> bool:
    """In training mode, because fresh running statistics may let a deep model's signal fade."""
    given = (call.arguments, other)
    first, second = (reruns.outputs(patient, call, x, every=True, training=True) for x in given)
    if not first:  # Such as a cache, beside the logits.
        first, second = (reruns.outputs(patient, call, x, training=True) for x in given)
    return bool(first) and not reruns.differ(first[0][1], second[0][1])


def _place_of_loss(patient: TracedPatient, call: ModuleCall, other: Any) -> str | None:
    """The module after the last one whose output differs, if the difference ends abruptly."""
    given = (call.arguments, other)
    first, second = (reruns.outputs(patient, call, x, inner=True, training=True) for x in given)
    inputs = [(call.name, tensors_of(x)[0].float()) for x in given]
    pairs = list(zip([inputs[0], *first], [inputs[1], *second], strict=False))
    changes = [_relative_change(a, b) for (_, a), (_, b) in pairs]
    last = max((n for n, change in enumerate(changes) if change > _CLEAR_CHANGE), default=None)
    if last is None or last + 1 == len(pairs) or changes[last + 1] > _CLEAR_CHANGE * changes[last]:
        return None
    return reruns.callable_place(patient, pairs[last + 1][0][0])


def _relative_change(first: Tensor, second: Tensor) -> float:
    if first.shape != second.shape:
        return 1.0
    # A mean after a norm leaves rounding errors, which are large only beside each other.
    return float((first - second).abs().max() / first.abs().max().clamp(min=0.01))
