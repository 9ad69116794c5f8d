"""Whether each parameter belongs to the model, gets a gradient, and is updated."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from stoker._algorithms.optimizers import parameters_of
from stoker._compat.tensors import is_sharded
from stoker._probing.refusals import UncheckableError
from stoker._reachable.kinds import is_a, is_users
from stoker._reachable.walker import Walker
from stoker._run.findings import Finding
from stoker._utils.devices import devices_of
from stoker._utils.shards import local_part
from stoker.doctor._module_names import common_place, described, is_within, join, listed, owner
from stoker.doctor._patient import TracedPatient, finding

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
# With these functions a model may choose its path from a tensor's values.
_CHOICES = {"unique", "topk", "argmax", "multinomial", "nonzero", "item", "tolist"}
_CHOICES |= {"__index__", "__bool__", "__int__"}
_STEP_FUNCTIONS = {"round", "floor", "ceil", "sign", "trunc", "heaviside"}
_ROUTING_BATCHES = 5
_SHUT_GATE_RMS = 1e-3  # This is for a scalar or a vector. A matrix must be exactly zero.


def not_optimized(patient: TracedPatient) -> Finding | None:
    names, optimized = patient.index.parameter_names, _optimized(patient)
    trainable = {parameter for parameter in names if parameter.requires_grad}
    if not optimized:
        return None  # The algorithm updates its weights by hand.
    try:
        with_gradient = patient.trace.with_gradient
    except UncheckableError:
        with_gradient = trainable
        if trainable & optimized and optimized <= names.keys():
            if trainable <= optimized:
                return None
            # Only a gradient tells a forgotten layer from a teacher. Shards have a real step's.
            shards = [p for p in trainable if is_sharded(p) and p.grad is not None]
            if not shards:
                raise
            with_gradient = {p for p in shards if local_part(p.grad).any()}
    forgotten = (trainable & with_gradient) - optimized
    if not (left := [name for parameter, name in names.items() if parameter in forgotten]):
        return None
    known = {p for m in patient.algorithm.find_parts(nn.Module).values() for p in m.parameters()}
    stale = [p for p in optimized - known - with_gradient if p not in names and p.requires_grad]
    where = common_place(left, names.values())
    message = f"{listed(left)} {'are' if len(left) > 1 else 'is'} trainable but in no optimizer"
    if not stale:
        return finding(
            "not-optimized",
            f"{message}: the gradient is computed at each step and never used.",
            "Give the optimizer `model.parameters()`. If this part is meant to stay fixed, freeze "
            "it with `requires_grad_(False)`, which also saves time.",
            where=where,
        )
    question = "Was it built on another copy of the model?"
    if trainable & optimized:
        question = f"Was `{where}` replaced after the optimizer was built?"
    message += f", which holds {len(stale)} tensors that are no longer in the model. {question}"
    fix = "Build the optimizer last, from the parameters of the model that you train."
    return finding("not-optimized", message, fix, "error", where=where)


def _optimized(patient: TracedPatient) -> set[Tensor]:
    return {parameter for optimizer in patient.optimizers for parameter in parameters_of(optimizer)}


def unregistered_parameter(patient: TracedPatient) -> Iterator[Finding]:
    trace, optimized = patient.partial_trace, _optimized(patient)
    # Such a tensor stays behind when the model moves to a GPU, and the step then fails on it.
    devices = devices_of(patient.model)
    leaves = [leaf for leaf in trace.unregistered if trace.error and leaf.device not in devices]
    if not leaves:
        leaves = [leaf for leaf in patient.trace.unregistered if leaf in trace.with_gradient]
    holders = _plain_attributes(patient) if leaves else {}
    if hidden := [leaf for leaf in leaves if leaf in holders]:
        updated = all(leaf in optimized for leaf in hidden)
        attributes = list(dict.fromkeys(join(*holders[leaf]) for leaf in hidden))
        yield finding(
            "unregistered-parameter",
            f"{listed(attributes)} holds {len(hidden)} "
            "trainable tensors that are not among the model's parameters, so they are not "
            f"{'' if updated else 'trained, '}saved or moved with it.",
            "Keep layers in an `nn.ModuleList` or `nn.ModuleDict`, not a plain list or dict. Wrap "
            "a tensor in `nn.Parameter`, after any `.to()` or arithmetic.",
            "warning" if updated else "error",
            where=holders[hidden[0]][0],
        )
    made = [
        leaf
        for leaf in leaves
        if isinstance(leaf, nn.Parameter) and leaf not in holders and leaf not in optimized
        if trace.unregistered[leaf] is not None and leaf in trace.created_in_step
    ]
    if made:
        place = trace.unregistered[made[0]]
        yield finding(
            "unregistered-parameter",
            f"{described(place)} makes {len(made)} new parameters while it runs, the first of "
            f"shape {tuple(made[0].shape)}. They are in no optimizer, so they stay random.",
            "Make the layer in `__init__`. If its size is not known there, use `nn.LazyLinear`.",
            "error",
            where=place,
        )


def _plain_attributes(patient: TracedPatient) -> dict[Tensor, tuple[str, str]]:
    """For each leaf in a plain attribute, the module's name and the attribute's."""
    names = patient.index.module_names
    holders: dict[Tensor, tuple[str, str]] = {}
    walker = Walker(code=False, beside=[*names, *patient.index.parameter_names])
    for module, name in names.items():
        for attribute, held in vars(module).items():
            for place in walker.walk({attribute: held}):
                if is_a(value := place.value, Tensor):
                    made_from: Any = value.grad_fn.next_functions if value.grad_fn else ()
                    sources = [node.variable for node, _ in made_from if hasattr(node, "variable")]
                    holders |= dict.fromkeys([*sources, value], (name, attribute))
    return holders


def no_gradient(patient: TracedPatient) -> Iterator[Finding]:
    trace, index = patient.trace, patient.index
    names = index.parameter_names.values()
    if index.parameter_names and not any(p.requires_grad for p in index.parameter_names):
        if not trace.with_gradient:
            message = f"All {len(names)} parameters are frozen, so the loss has nothing to train."
            fix = "Call `requires_grad_(True)` on the part that should learn."
            yield finding("no-gradient", message, fix, "error")
        return
    missing = [name for name, gradient in trace.gradients.items() if gradient is None]
    cut = [name for name in reversed(trace.used_parameters) if name in missing]
    idle = [name for name in missing if name not in trace.used_parameters]
    if idle:  # Another batch may take another path.
        with contextlib.suppress(UncheckableError):  # As with a stream, one batch must do.
            for batch in patient.batches(_ROUTING_BATCHES)[1:]:
                used = patient.dry_run(batch, backward=False).used_parameters
                idle = [name for name in idle if name not in used]
    if cut and not _are_teachers(cut, patient):
        where, modes = common_place(cut, names), trace.training_modes
        is_only_part_in_eval = modes.get(where) is False and any(modes.values())
        meant = _is_library_part(cut, patient) or is_only_part_in_eval
        yield finding(
            "no-gradient",
            f"`{where}` runs, but no gradient comes back to {listed(cut[::-1])}: its result is "
            "dropped, or the graph is cut after it.",
            "Look between it and the loss for an unused result, `.detach()`, `.data`, `.numpy()`, "
            "`torch.tensor(...)`, `argmax` or `torch.no_grad()`. If it should stay fixed, use "
            "`requires_grad_(False)`.",
            "error" if len(missing) == len(trace.gradients) else "note" if meant else "warning",
            where=where,
        )
    if idle and not _are_teachers(idle, patient):
        where = common_place(idle, names)
        meant = _is_library_part(idle, patient) or _may_be_routed(where, patient)
        message = f"`{where}` was never used in the trial step, so {listed(idle)} got no gradient."
        if meant:
            message += " That is expected if the model uses different layers for different batches."
        fix = "Call it in `forward` (is another layer called twice?), or remove it."
        yield finding("no-gradient", message, fix, "note" if meant else "warning", where=where)
    all_zero = {name for name, gradient in trace.gradients.items() if gradient and not gradient.rms}
    zero = [name for name in trace.used_parameters if name in all_zero]
    step_calls = [call for call in trace.functions if call.name.rstrip("_") in _STEP_FUNCTIONS]
    # A loss of differences cancels the last bias, with or without a step function.
    if (
        any(not name.endswith("bias") for name in zero)
        and step_calls
        and not has_shut_gate(patient)
    ):
        function, place = step_calls[-1]
        message = (
            f"The gradient of {listed(zero)} is exactly zero, and {described(place)} calls "
            f"`{function}`, whose gradient is zero everywhere."
        )
        fix = "Use a straight-through estimator: `x + (x.round() - x).detach()`."
        yield finding("no-gradient", message, fix, where=common_place(zero[::-1], names))


def has_shut_gate(patient: TracedPatient) -> bool:
    """Whether a weight starts at or near zero and is learning, as in LoRA, ReZero or LayerScale.

    What lies before such a gate has no gradient until it opens, and that is meant.
    """
    return any(
        gradient.weight_rms <= (_SHUT_GATE_RMS if parameter.squeeze().ndim < 2 else 0)
        for parameter, name in patient.index.parameter_names.items()
        if (gradient := patient.trace.gradients.get(name)) and gradient.rms
        if "bias" not in name.rpartition(".")[2]
    )


def _are_teachers(names: list[str], patient: TracedPatient) -> bool:
    """Whether each is a copy of a parameter that learns, as in an EMA or a target network."""
    wanted, fingerprints = set(names), patient.trace.fingerprints
    learning = {fingerprints.get(parameter) for parameter in patient.trace.with_gradient}
    return all(
        fingerprints[own] in learning
        for own, name in patient.index.parameter_names.items()
        if name in wanted
    )


def _is_library_part(names: list[str], patient: TracedPatient) -> bool:
    """Whether all are spare parts of a library's model, such as BERT's pooler."""
    index = patient.index
    every = list(index.parameter_names.values())
    while names:
        place = common_place(names, every)
        parent = owner(place)
        while parent and isinstance(index.modules_by_name.get(parent), _CONTAINERS):
            parent = owner(parent)
        module = index.modules_by_name.get(parent)
        if isinstance(module, _CONTAINERS) or is_users(type(module).__module__):
            return False
        every = [name for name in every if not is_within(name, place)]
        names = [name for name in names if not is_within(name, place)]
    return True


def _may_be_routed(name: str, patient: TracedPatient) -> bool:
    """Whether the step chose its path: by a tensor's value, by chance, or by a task's name."""
    trace, index, batch = patient.trace, patient.index, patient.batch
    if trace.used_python_rng or isinstance(index.modules_by_name.get(owner(name)), nn.ModuleDict):
        return True
    flags = [x for _, _, (args, kwargs) in trace.module_calls for x in (*args, *kwargs.values())]
    if isinstance(batch, tuple | list | Mapping):
        flags += batch.values() if isinstance(batch, Mapping) else batch
    places = {place for function, place in trace.functions if function in _CHOICES}
    chooses = any(place is not None and is_within(name, place) for place in places)
    return chooses or any(isinstance(flag, str | int) for flag in flags)
