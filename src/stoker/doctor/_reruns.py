"""Running a traced call of a module again with other arguments, and comparing what comes out."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha
from torch.overrides import TorchFunctionMode

from stoker._compat.modules import buffer_table, is_batch_norm
from stoker._probing.refusals import UncheckableError
from stoker._reachable.kinds import is_users
from stoker._utils import rng, trees
from stoker.doctor._dry_run import trace_step
from stoker.doctor._loss_recorder import RECURRENT
from stoker.doctor._module_names import owner
from stoker.doctor._patient import TracedPatient
from stoker.doctor._sampling import tensors_of
from stoker.doctor._trace import ModuleCall, Trace
from stoker.doctor._tracing import copied

Outputs = list[tuple[str, Tensor]]
# From the outputs for the original and the changed input, it tells whether the change got through.
Leaks = Callable[[Tensor, Tensor], bool]
_ATTENTION = {"scaled_dot_product_attention", "multi_head_attention_forward", "softmax"}
_ROUNDING_EPSILONS, _HALF_PRECISION_EPSILONS, _NEGLIGIBLE_CHANGE = 50, 4, 1e-4
_MAX_KEPT_VALUES = 2**14
_baselines: weakref.WeakKeyDictionary[TracedPatient, tuple[ModuleCall, Outputs]]
_baselines = weakref.WeakKeyDictionary()


def attends(trace: Trace) -> bool:
    """Whether the model uses attention. A softmax in the evaluator is none."""
    return any(name in _ATTENTION and where is not None for name, where in trace.functions)


def recurs(trace: Trace) -> bool:
    return any(layer.function in RECURRENT for layer in trace.layers)


def has_own_code(call: ModuleCall) -> bool:
    """Whether any of the modules is of a class that the user wrote."""
    return any(map(is_users, {type(module).__module__ for module in call.module.modules()}))


def batch_size(patient: TracedPatient) -> int:
    """Dimension 0, unless the loader or the labels say that it is dimension 1."""
    tensors = tensors_of(patient.batch)
    stated = getattr(patient.train, "batch_size", None) or (tensors and len(tensors[-1]))
    if tensors and tensors[0].shape[1:2] == (stated,):
        return tensors[0].shape[1]
    return trees.count_examples(patient.batch)


def batch_axis(tensor: Tensor, size: int) -> int:
    return 1 if len(tensor) != size and tensor.shape[1:2] == (size,) else 0


def is_meant_to_mix(call: ModuleCall, inputs: list[Tensor]) -> bool:
    """Whether it normalizes over the batch even in eval mode, or its rows are a graph's nodes."""
    modules = list(call.module.modules())
    if any(is_batch_norm(module) and module.running_mean is None for module in modules):
        return True
    rows = len(inputs[0])
    held = [x for part in modules for x in (*vars(part).values(), *buffer_table(part).values())]
    given = [x for x in trees.leaves(call.arguments) if x is not inputs[0]]
    for x in held + given:
        if isinstance(x, Tensor) and (
            x.layout != torch.strided
            or (inputs[0].ndim == 2 and x.shape == (rows, rows) and x.is_floating_point())
            or (x.ndim == 2 and len(x) == 2 != rows and not x.is_floating_point())
        ):
            return True  # It is an adjacency matrix or a list of edges.
    return any(len(x) != rows and x.ndim == 1 for x in inputs)


def replaced(call: ModuleCall, old: Tensor, new: Tensor) -> Any:
    return trees.map_tensors(lambda x: new if x is old else x, call.arguments)


def picked(call: ModuleCall, rows: Tensor, axis: int) -> Any:
    """The arguments with these examples, in each tensor that has one entry for each example."""

    def pick(x: Tensor) -> Tensor:
        axes = [dim for dim in (axis, 1 - axis) if x.shape[dim : dim + 1] == rows.shape]
        return x.index_select(axes[0], rows.to(x.device)) if axes else x

    return trees.map_tensors(pick, call.arguments)


def moved(first: Tensor, second: Tensor) -> Tensor:
    """Where they differ by more than rounding, and by more than a trifle of the largest change."""

    def differences() -> Iterator[Tensor]:
        """In parts, because a third copy of the logits is more than training needs."""
        parts = (torch.atleast_1d(whole).chunk(4) for whole in (first, second))
        for one, other in zip(*parts, strict=True):
            yield (one - other).abs_().nan_to_num_(0, 0, 0)

    size = max(abs(float(bound.nan_to_num(0, 0, 0))) for bound in first.aminmax())
    epsilons = _HALF_PRECISION_EPSILONS if first.itemsize < 4 else _ROUNDING_EPSILONS
    rounding = torch.finfo(first.dtype).eps * epsilons * size
    limit = max(rounding, _NEGLIGIBLE_CHANGE * max(float(part.max()) for part in differences()))
    return torch.cat([part > limit for part in differences()]).reshape(first.shape)


def differ(first: Tensor, second: Tensor) -> bool:
    return first.shape != second.shape or bool(moved(first, second).any())


def callable_place(patient: TracedPatient, name: str) -> str:
    """The module itself, or the one that runs it if it is only a list."""
    while name and isinstance(patient.index.modules_by_name.get(name), nn.ModuleList):
        name = owner(name)
    return name


def first_place(
    patient: TracedPatient, call: ModuleCall, given: Any, other: Any, leaks: Leaks
) -> str:
    """The first module whose outputs for two sets of arguments show a leak."""
    first, second = (outputs(patient, call, one, inner=True) for one in (given, other))
    pairs = zip(first, second, strict=False)
    return callable_place(patient, next((n for (n, a), (_, b) in pairs if leaks(a, b)), call.name))


def is_random(patient: TracedPatient, call: ModuleCall) -> bool:
    """Whether it draws random numbers even in eval mode, so that any two outputs differ."""
    first, second = baseline(patient, call), outputs(patient, call, call.arguments, seed=1)
    return any(differ(a, b) for (_, a), (_, b) in zip(first, second, strict=True))


def baseline(patient: TracedPatient, call: ModuleCall) -> Outputs:
    """The output for the call's own arguments. Several checks need it, so a small one is kept."""
    if (kept := _baselines.get(patient)) and kept[0] is call:
        return kept[1]
    found = outputs(patient, call, call.arguments)
    if all(output.numel() <= _MAX_KEPT_VALUES for _, output in found):
        _baselines[patient] = call, [(name, copied(output)) for name, output in found]
    return found


def outputs(
    patient: TracedPatient,
    call: ModuleCall,
    given: Any,
    *,
    inner: bool = False,
    every: bool = False,
    training: bool = False,
    seed: int = 0,
    hooks: dict[Any, Any] | None = None,
) -> Outputs:
    """The module's first output of floats, in eval mode, with the name of its maker.

    Args:
        inner: before it, give each inner module's input and output.
        every: give all of its outputs, joined into one vector.
        training: leave the modules in the modes that they have.
        hooks: a forward hook for each of some modules.
    """
    seen: Outputs = []

    def note(name: str, value: Any) -> None:
        if floats := [x for x in tensors_of(value) if x.is_floating_point()]:
            seen.append((name, copied(floats[0]) if inner else floats[0]))

    mode = torch.no_grad if training else patient.algorithm.evaluating
    with patient.sandbox(), mode(), contextlib.ExitStack() as stack:
        # In eval mode, attention's fast path would read masks differently than training does.
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        for module, hook in (hooks or {}).items():
            stack.enter_context(module.register_forward_hook(hook))
        for module in call.module.modules() if inner else ():
            if module is not call.module and not isinstance(module, torch.jit.ScriptModule):
                name = patient.index.module_names[module]
                before = module.register_forward_pre_hook(lambda _, x, n=name: note(owner(n), x))
                after = module.register_forward_hook(lambda _, x, y, n=name: note(n, y))
                stack.enter_context(before)
                stack.enter_context(after)
        if seed:
            rng.reseed(seed)
        result = run(call.module, given)
        if every:
            leaves = [x for x in trees.leaves(result) if x is not None]
            # What an object of another kind holds, such as a distribution, cannot be compared.
            is_plain = leaves and all(isinstance(x, Tensor) for x in leaves)
            result = torch.cat([x.flatten().float() for x in leaves]) if is_plain else None
        note(call.name, result)
    return seen


def run(module: nn.Module, arguments: Any) -> Any:
    args, kwargs = trees.map_tensors(copied, arguments)
    return module(*args, **kwargs)


def step_under(
    patient: TracedPatient, mode: TorchFunctionMode, *, backward: bool, times: int = 1
) -> None:
    """Dry-run the step in one sandbox, each time from the same seed, while `mode` observes it."""
    batch = patient.part_that_fits(patient.batch)
    with patient.sandbox() as guard, mode:
        for _ in range(times):
            rng.reseed(0)
            trace = trace_step(patient.algorithm, patient.index, guard, batch, backward=backward)
            if trace.error:
                raise UncheckableError(f"a trial step raised {trace.error!r}")
