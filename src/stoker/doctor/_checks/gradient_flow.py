"""How the signal and its gradient fare from layer to layer."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from stoker._probing.refusals import UncheckableError
from stoker._run.findings import Finding
from stoker.doctor import _reruns as reruns
from stoker.doctor._checks.parameters import has_shut_gate
from stoker.doctor._loss_recorder import WEIGHT_LAYERS
from stoker.doctor._module_names import layer_of, listed, owner
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import tensors_of
from stoker.doctor._trace import Activation, Gradient, Trace

_MIN_LAYERS, _RECURRENT_GATES, _ATTENTION_INPUTS = 3, 4, 3
# The first quarter's gradient, and the first half's, as shares of the largest.
_VANISHED_QUARTER, _VANISHED_HALF, _VANISHED_WITHOUT_HEAD = 1e-4, 0.05, 1e-3
_VANISHED_OF_LOSS, _VANISHED_SIGNAL = 1e-7, 1e-3
_EXPLODED_SIGNAL, _EXPLODED_GRADIENT = 100, 1e3  # These are factors of growth.
_MIN_EFFECT_FORWARD, _MIN_EFFECT_BACKWARD = 1, 0.1  # An effect is gradient RMS times weight RMS.
DEAD_SHARE, _SATURATED_LIVE_SHARE = 0.75, 0.1
_MIN_UNITS, _MIN_SAMPLES, _CONFIRMING_BATCHES = 8, 32, 8
_SATURATING = ("sigmoid", "tanh")
_INIT_FIX = (
    "Initialize for the activation (`nn.init.kaiming_normal_` for ReLU), and in a deep model add "
    "normalization layers or residual connections."
)


def trained_matrices(patient: TracedPatient) -> list[tuple[str, Gradient]]:
    """The trained weight matrices, in the order in which they ran."""
    trace = patient.trace
    names = {name for p, name in patient.index.parameter_names.items() if p.ndim > 1}
    return [
        (name, gradient)
        for name, function in trace.used_parameters.items()
        if name in names and function.startswith(WEIGHT_LAYERS)
        if (gradient := trace.gradients.get(name))
    ]


def symmetric_init(patient: TracedPatient) -> Finding | None:
    trace, matrices = patient.trace, trained_matrices(patient)
    layers = {layer.name for layer in trace.layers[:-1]}
    all_equal = all(gradient.distinct_rows for _, gradient in matrices)
    gated = has_shut_gate(patient) and not all_equal
    stuck = []
    for name, gradient in matrices:
        # Each of a recurrent layer's gates has its own gradient.
        gates = _RECURRENT_GATES if trace.used_parameters[name].startswith(("lstm", "gru")) else 1
        is_alike = gradient.distinct_rows and gradient.distinct_rows <= gates
        if layer_of(name) in layers and is_alike and (gradient.rms or not gated):
            stuck.append(name)
    if not stuck:
        return None
    return finding(
        "symmetric-init",
        f"All units of {listed(stuck)} start with the same weights and get the same gradient, so "
        "they will stay alike: the layer acts as a single unit.",
        "Initialize the weights randomly, as PyTorch does by default. Only a bias, or the last "
        "layer of a branch, may start constant.",
        "error",
        where=layer_of(stuck[0]),
    )


def vanishing_gradients(patient: TracedPatient) -> Finding | None:
    trace, matrices = patient.trace, trained_matrices(patient)
    if has_shut_gate(patient) or not trace.is_finite or not _vanishing(trace, matrices):
        return None
    # Layers side by side, as an actor and its critic, may have losses of any two sizes.
    return _vanishing(trace, _in_line(patient, matrices))


def _in_line(
    patient: TracedPatient, matrices: list[tuple[str, Gradient]]
) -> list[tuple[str, Gradient]]:
    """The first of the matrices, and those that its result passes through."""
    tracker = _Downstream(patient.index.parameter_names, matrices[0][0])
    try:
        reruns.step_under(patient, tracker, backward=False)
    except UncheckableError:
        return matrices
    return [pair for pair in matrices if pair[0] in tracker.reached]


class _Downstream(TorchFunctionMode):
    """Follows all that is computed from one parameter, and notes the parameters that it meets."""

    def __init__(self, names: dict[Tensor, str], source: str) -> None:
        super().__init__()
        self.reached = {source}
        self._names = names
        self._derived = WeakTensorKeyDictionary({p: True for p in names if names[p] == source})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operands = tensors_of((args, kwargs))
        if any(x in self._derived for x in operands):
            self.reached.update(self._names[x] for x in operands if x in self._names)
            is_write = getattr(func, "__name__", "") == "__setitem__"
            self._derived.update(dict.fromkeys(tensors_of(args[0] if is_write else result), True))
        return result


def first_layers(trace: Trace) -> int:
    """How many matrices to judge together. Queries and keys start with next to no gradient."""
    return _ATTENTION_INPUTS if reruns.attends(trace) else 1


def _vanishing(trace: Trace, matrices: list[tuple[str, Gradient]]) -> Finding | None:
    if len(matrices) < _MIN_LAYERS:
        return None
    sizes, growth = [gradient.rms for _, gradient in matrices], _growth(trace)
    early, late = max(sizes[: max(first_layers(trace), len(sizes) // 4)]), max(sizes)
    where, late_name = layer_of(matrices[0][0]), matrices[sizes.index(late)][0]
    # The fall must be a steady one: attention's queries and a small head each make a single step.
    steady = max(sizes[: len(sizes) // 2 + 1]) < _VANISHED_HALF * late
    steady = steady and early <= _VANISHED_WITHOUT_HEAD * max(sizes[:-1])
    if early < _VANISHED_QUARTER * late and steady:
        evidence = f"falls from {late:.1e} in `{late_name}` to {sizes[0]:.1e} in `{where}`"
    elif (
        late < _VANISHED_OF_LOSS * min(map(abs, trace.losses), default=0)
        and growth < _VANISHED_SIGNAL
    ):
        evidence = (
            f"is at most {late:.1e} in every weight, and the signal shrinks by a factor of "
            f"{1 / max(growth, 1e-38):.0e} on its way forward"
        )
    else:
        return None
    message = f"Over {len(matrices)} layers the gradient (RMS) {evidence}. They will barely learn."
    return finding("vanishing-gradients", message, _INIT_FIX, where=where)


def exploding_gradients(patient: TracedPatient) -> Finding | None:
    trace, matrices = patient.trace, trained_matrices(patient)
    if not matrices:
        return None
    name, largest = max(matrices, key=lambda pair: _or_infinite(pair[1].rms))
    # Each gradient is set against its weight's size, which a normalization layer cancels.
    effects = [_or_infinite(gradient.rms * gradient.weight_rms) for _, gradient in matrices]
    peak, late = max(effects), max(effects[-max(1, len(effects) // 4) :])
    depth, growth = len(trace.layers), _growth(trace)
    limit = max(_EXPLODED_GRADIENT * late, *map(abs, trace.losses), _MIN_EFFECT_BACKWARD)
    if depth >= _MIN_LAYERS and growth > _EXPLODED_SIGNAL and peak > _MIN_EFFECT_FORWARD:
        evidence = f"The signal grows {growth:.0e}-fold over {depth} layers"
    elif trace.is_finite and late and peak > limit:
        evidence = f"The gradient grows {peak / max(late, 1e-38):.0e}-fold on its way back"
    else:
        return None
    message = f"{evidence}, and the gradient of `{name}` has an RMS of {largest.rms:.1e}."
    return finding("exploding-gradients", message, _INIT_FIX, where=layer_of(name))


def _growth(trace: Trace) -> float:
    """The largest output among the last layers, over the first layer's."""
    sizes = [layer.output_rms for layer in trace.layers]
    if not sizes or not 0 < sizes[0] < math.inf:
        return 1.0
    return max(map(_or_infinite, sizes[-2:])) / sizes[0]


def _or_infinite(value: float) -> float:
    return math.inf if math.isnan(value) else value


def dead_units(patient: TracedPatient, trace: Trace | None = None) -> Finding | None:
    trace = trace or patient.trace
    matrices = [name for p, name in patient.index.parameter_names.items() if p.ndim > 1]
    zero = {
        owner(name) for name in matrices if (g := trace.gradients.get(name)) and not g.weight_rms
    }
    suspects = [
        units
        for units in trace.activations
        if units.depth < len(trace.layers) and len(units.live_counts) >= _MIN_UNITS
        if units.layer not in zero and dead_share(units) >= DEAD_SHARE
    ]
    if not suspects or not math.isfinite(sum(trace.losses)):
        return None
    batches = patient.batches(_CONFIRMING_BATCHES)
    try:
        more = [patient.dry_run(batch, backward=False) for batch in batches]
    except UncheckableError:  # One step is then only grounds for a suspicion.
        more = []
    for suspect in suspects:
        units = _pooled(suspect, [trace, *more])
        share, count = dead_share(units), len(units.live_counts)
        # A narrow layer's share is a small sample, so it must lie a standard error over the limit.
        is_most = share - math.sqrt(share * (1 - share) / count) >= DEAD_SHARE
        if is_most and units.samples >= _MIN_SAMPLES and _is_trained(patient, units):
            verb = "saturate" if units.function in _SATURATING else "never fire in"
            return finding(
                "dead-units",
                f"{round(share * count)} of the {count} units of `{units.layer}` {verb} their "
                f"{units.function}, over {units.samples} inputs. They pass no gradient.",
                "Lower the learning rate or add a warm-up, check the layer's bias and the scale of "
                "its weights and inputs, or put a normalization layer before the activation.",
                "warning" if more else "note",
                where=units.layer,
            )
    return None


def dead_share(units: Activation) -> float:
    allowed = _SATURATED_LIVE_SHARE * units.samples if units.function in _SATURATING else 0
    return int((units.live_counts <= allowed).sum()) / len(units.live_counts)


def _pooled(units: Activation, traces: list[Trace]) -> Activation:
    same = [other for trace in traces for other in trace.activations if other.layer == units.layer]
    same = [other for other in same if other.live_counts.shape == units.live_counts.shape]
    live_counts = torch.stack([other.live_counts for other in same]).sum(0)
    return units._replace(live_counts=live_counts, samples=sum(other.samples for other in same))


def _is_trained(patient: TracedPatient, units: Activation) -> bool:
    """A frozen layer's sparsity is not this run's doing."""
    module = patient.index.modules_by_name.get(units.layer)
    return module is None or any(p.requires_grad for p in module.parameters())
