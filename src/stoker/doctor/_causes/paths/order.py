"""Whether the model reads a sequence along time, in order, and from a fresh state."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stoker._reachable.kinds import is_users
from stoker._run.findings import Finding
from stoker._utils import trees
from stoker.doctor import _reruns as reruns
from stoker.doctor._causes.paths.reach import trace_after_stall
from stoker.doctor._causes.paths.sequences import Sequences, sequences_of
from stoker.doctor._checks.leakage import shifted_targets
from stoker.doctor._checks.parameters import has_shut_gate
from stoker.doctor._evidence import FORWARD, Evidence
from stoker.doctor._loss_recorder import RECURRENT
from stoker.doctor._module_names import owner
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import is_shuffled, tensors_of
from stoker.doctor._trace import Trace
from stoker.doctor._tracing import copied

_MIN_CONFLICTS, _CONFLICT_SHARE = 8, 0.25
_CORRELATED_SIGMAS, _INDEPENDENT_SIGMAS, _CORRELATION_BATCHES = 6, 3, 4
_POSITIONS_FIX = (
    "Attention alone treats a sequence as a set. Add a positional encoding or embedding to the "
    "input, and check that it differs along time and that its result is used."
)


def order_ignored(patient: TracedPatient) -> Finding | None:
    """Order is known to matter if equal tokens of one sequence have different targets."""
    trace = patient.trace
    if not (found := _attended(patient, trace)) or found.tensor.is_floating_point():
        return None
    if shifted_targets(trace, found.tensor, found.axes[1]) is not None:
        return None  # A causal mask tells positions apart.
    for comparison in trace.comparisons:
        if comparison.mask is None or comparison.target.numel() != found.real.numel():
            continue
        target, counted = (
            x.reshape(found.tensor.shape).movedim(found.axes, (0, 1))
            for x in (comparison.target, comparison.mask)
        )
        tokens, order = found.rows.masked_fill(~(counted & found.real), -1).sort(1)
        target, repeats = target.gather(1, order), (tokens.diff() == 0) & (tokens[:, 1:] >= 0)
        conflicts = int((repeats & (target.diff() != 0)).sum())
        enough = max(_MIN_CONFLICTS, _CONFLICT_SHARE * int(repeats.sum()))
        if conflicts < enough or has_shut_gate(patient):  # A table of positions may start at zero.
            continue
        if _is_blind_to_order(patient, found):
            message = (
                "The model cannot tell positions apart: reordering a sequence only reorders its "
                f"outputs. Yet {conflicts} repeated tokens in this batch have a different target "
                "than the same token elsewhere in their sequence."
            )
            return finding("order-ignored", message, _POSITIONS_FIX)
    return None


def order_after_stall(patient: TracedPatient, evidence: Evidence) -> Finding | None:
    if not reruns.attends(patient.forward_trace):
        return None
    found = _attended(patient, trace_after_stall(patient, evidence))
    evidence.budget.spend(4 * FORWARD)
    if not found or not (output := reruns.baseline(patient, found.call)):
        return None
    # Targets for each token show at the start whether order matters.
    is_tagger = found.pooled(output[0][1]) is None and not found.tensor.is_floating_point()
    if is_tagger or not _is_blind_to_order(patient, found):
        return None
    message = (
        f"The loss has stalled after {evidence.step} steps, and the model cannot see order: with "
        "each sequence reversed, its outputs are the same. That is right only for sets."
    )
    return finding("order-ignored", message, _POSITIONS_FIX)


def _attended(patient: TracedPatient, trace: Trace) -> Sequences | None:
    if not trace.module_calls or reruns.recurs(trace) or not reruns.attends(trace):
        return None
    return sequences_of(patient, trace.module_calls[0])


def _is_blind_to_order(patient: TracedPatient, found: Sequences) -> bool:
    """Reverse the real positions. Positions may also come as another argument, which then stays."""
    places = torch.arange(found.real.shape[1], device=found.real.device).expand_as(found.real)
    first_real = found.real.int().argmax(1, keepdim=True)
    mirrored = 2 * first_real + found.real.sum(1, keepdim=True) - 1 - places
    examples = torch.arange(len(places), device=places.device)[:, None]
    index = examples, mirrored.where(found.real, places).clamp(0, places.shape[1] - 1)
    first = reruns.baseline(patient, found.call)
    second = reruns.outputs(patient, found.call, found.arguments_with(found.rows[index]))
    if not first or torch.equal(found.rows, found.rows[index]):
        return False
    before, after = found.by_position(first[0][1]), found.by_position(second[0][1])
    if found.pooled(first[0][1]) is None and before is not None and after is not None:
        before, after = before[index][found.real], after[found.real]
    else:
        before, after = first[0][1], second[0][1]
    if reruns.differ(before, after):
        return False
    # A model that ignores its input altogether has another fault.
    changed = reruns.outputs(patient, found.call, found.arguments_changed_at(found.real))
    return reruns.differ(first[0][1], changed[0][1])


def steps_through_features(patient: TracedPatient) -> Finding | None:
    """A recurrent layer that takes the last axis for time, where the data runs along the other."""
    trace = patient.trace
    if not trace.layers or trace.layers[0].function not in RECURRENT:
        return None
    name = trace.layers[0].name
    layer = patient.index.modules_by_name.get(name)
    inputs = tensors_of([call.arguments for call in trace.module_calls[:1]])
    if not isinstance(layer, nn.RNNBase) or not inputs or inputs[0].ndim != 3:
        return None
    _, width, steps = shape = inputs[0].shape
    if not 2 < layer.input_size == width < steps or len(inputs[0]) != reruns.batch_size(patient):
        return None
    found = tensors_of(patient.batches(_CORRELATION_BATCHES))
    if not (same := [x for x in found if x.shape[1:] == shape[1:]]):
        return None
    values = torch.cat(same).float()
    values = ((values - values.mean(0)) / values.std(0)).nan_to_num(0, 0, 0)
    across, along = (values[:, 1:] * values[:, :-1]), (values[..., 1:] * values[..., :-1])
    noise = 1 / math.sqrt(along.numel())
    across, along = across.mean(), along.mean()
    if not across > _CORRELATED_SIGMAS * noise or along.abs() > _INDEPENDENT_SIGMAS * noise:
        return None
    return finding(
        "mixed-axes",
        f"`{name}` takes {steps} steps along the last axis of inputs of shape {tuple(shape)}. "
        f"Neighbors on that axis are unrelated (correlation {along:.2f}), but those on the axis "
        f"that it takes for features are related ({across:.2f}), as steps in time would be.",
        f"Check the `permute` before it against the data's layout. Its `input_size` is probably "
        f"{steps}.",
        where=name,
    )


def carried_state(patient: TracedPatient) -> Finding | None:
    """Run one batch twice, and see whether a recurrent layer starts from another state."""
    trace = patient.trace
    if not reruns.recurs(trace) or not is_shuffled(patient.train) or not _may_keep_state(patient):
        return None
    calls = _RecurrentCalls(patient.index.parameter_names)
    reruns.step_under(patient, calls, backward=False, times=2)
    half = len(calls.seen) // 2
    for (name, first), (_, second) in zip(calls.seen[:half], calls.seen[half:], strict=False):
        if reruns.differ(first[0], second[0]):
            return None
        if any(reruns.differ(a, b) for a, b in zip(first, second, strict=False)):
            return finding(
                "carried-state",
                f"`{name}` starts each batch from the state in which the last one ended: given "
                "one batch twice, it started from two states. The batches are shuffled, so that "
                "state belongs to other examples.",
                "Start each batch from a fresh state. Carry it on only if each row continues the "
                "same row of the last batch, with no shuffling.",
                where=name,
            )
    return None


def _may_keep_state(patient: TracedPatient) -> bool:
    """A kept state is an argument of the model, or an attribute of one of the user's modules."""
    calls = patient.trace.module_calls
    later = [x for call in calls for x in list(trees.leaves(call.arguments))[1:]]
    if any(x is None or (isinstance(x, Tensor) and x.is_floating_point()) for x in later):
        return True
    own = (vars(m) for m in patient.index.module_names if is_users(type(m).__module__))
    held = (x for attributes in own for key, x in attributes.items() if not key.startswith("_"))
    return any(x is None or isinstance(x, Tensor | tuple) for x in held)


class _RecurrentCalls(TorchFunctionMode):
    """Notes the input and the starting state of each recurrent call."""

    def __init__(self, names: dict[Tensor, str]) -> None:
        super().__init__()
        self._names = names
        self.seen: list[tuple[str, list[Tensor]]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in RECURRENT:
            floats = [x for x in tensors_of(args) if x.is_floating_point()]
            layer = next((owner(self._names[x]) for x in floats if x in self._names), "")
            self.seen.append((layer, [copied(x[:2]) for x in floats if x not in self._names]))
        return func(*args, **(kwargs or {}))
