"""What a model's output depends on that it should not: its mode, other examples, the future."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stoker._compat.modules import is_batch_norm
from stoker._probing.refusals import UncheckableError
from stoker._run.findings import Finding
from stoker.doctor import _reruns as reruns
from stoker.doctor._module_names import described, is_within, listed
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import tensors_of
from stoker.doctor._trace import Comparison, ModuleCall, Trace
from stoker.doctor._tracing import StepTracer

_GOLDEN_RATIO = 0.618  # Its multiples pick half of the examples, in no periodic pattern.
_MIN_SEQUENCE_LENGTH, _MIN_SHIFTED_TARGETS = 3, 4


def _open_trace(patient: TracedPatient) -> Trace:
    if isinstance(patient.model, torch.jit.ScriptModule):
        raise UncheckableError(
            "the doctor cannot see inside a TorchScript model. Examine the model before scripting "
            "it."
        )
    return patient.trace


def eval_mode(patient: TracedPatient) -> Iterator[Finding]:
    trace, index = _open_trace(patient), patient.index
    for call in trace.module_calls:
        learns = any(is_within(name, call.name) for name, g in trace.gradients.items() if g)
        if learns and (found := left_in_eval(patient, trace, call.name)):
            yield found
        elif any(on and is_within(place, call.name) for place, on in trace.dropouts):
            with patient.sandbox() as guard, patient.algorithm.evaluating():
                tracer = StepTracer(guard, index, backward=False)
                with tracer.attached():
                    reruns.run(call.module, call.arguments)
            if places := [place for place, active in tracer.trace.dropouts if active]:
                yield finding(
                    "eval-mode",
                    f"Dropout in {described(places[0])} stays on in eval mode, so validation "
                    "scores and predictions are noisy and worse than they should be.",
                    "Pass `training=self.training` to `F.dropout`, or make an `nn.Dropout` in "
                    "`__init__`. Attention needs `dropout_p=p if self.training else 0`.",
                    where=places[0],
                )


def left_in_eval(patient: TracedPatient, trace: Trace, root: str) -> Finding | None:
    modes = {name: mode for name, mode in trace.training_modes.items() if is_within(name, root)}
    if not modes or any(modes.values()):
        return None
    off = [place for place, on in trace.dropouts if place in modes and not on]
    off += [name for name in modes if _minds_its_mode(patient.index.modules_by_name[name])]
    effect = ". None of its layers behaves differently in eval mode."
    if off:
        layers = listed([name or "forward" for name in dict.fromkeys(off)])
        effect = f": {layers} will act as at test time."
    return finding(
        "eval-mode",
        f"{f'`{root}`' if root else 'The whole model'} trains in eval mode{effect}",
        "Call `model.train()` before training, and after any `model.eval()` of your own. "
        "`from_pretrained` gives a model in eval mode.",
        "warning" if off else "note",
        where=root,
    )


def _minds_its_mode(module: nn.Module) -> bool:
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
        return module.dropout > 0
    return is_batch_norm(module) and any(p.requires_grad for p in module.parameters())


def batch_mixing(patient: TracedPatient) -> Finding | None:
    """Give half the examples the others' values, and see whether the others' outputs move."""
    trace, size = _open_trace(patient), reruns.batch_size(patient)
    time_first = None  # An evaluator may call the layers one by one, on tensors of this shape.
    for call in trace.module_calls:
        inputs = tensors_of(call.arguments)
        if not inputs or reruns.is_meant_to_mix(call, inputs):
            continue
        shape, axis = inputs[0].shape, reruns.batch_axis(inputs[0], size)
        if len(shape) > 1 and shifted_targets(trace, inputs[0], 0) is not None:
            time_first = shape[:2]
        if shape[:2] == time_first:
            axis = 1
        if (count := shape[axis]) < 2 or (count > size and count % size):
            continue
        place = _mixing_place(patient, call, inputs[0], axis)
        if place is None:
            if found := _place_dependence(patient, call, count, axis):
                return found
            continue
        # The evaluator may have joined several views of the batch, or transposed it.
        is_unsure = len(shape) > 1 and shape[1 - axis] % size == 0
        if is_unsure and not _is_in(inputs[0], patient.batch):
            may_be_batch = shape[0] == shape[1] or axis == 1
            if may_be_batch and _mixing_place(patient, call, inputs[0], 1 - axis) is None:
                continue
        functions = {name for name, where in trace.functions if where == place}
        meant = "topk" in functions or (patient.index.is_adversarial and {"std", "var"} & functions)
        fix = (
            "Look for `view` or `reshape` where `permute` is needed, and for a softmax, mean or "
            "norm over dimension 0."
        )
        modules = patient.index.modules_by_name
        inner = [modules[name] for name in trace.training_modes if is_within(name, place)]
        if any(getattr(module, "batch_first", True) is False for module in inner):
            fix = "This layer treats dimension 0 as time. Build it with `batch_first=True`."
        return finding(
            "batch-mixing",
            f"Examples affect each other, starting in {described(place)}: after "
            f"{int(_half_of(count).sum())} of {count} examples were changed, the outputs of the "
            "others changed too, in eval mode.",
            fix,
            "note" if meant else "error",
            where=place,
        )
    return None


def _half_of(count: int) -> Tensor:
    return (torch.arange(count) * _GOLDEN_RATIO) % 1 > 0.5


def _mixing_place(
    patient: TracedPatient, call: ModuleCall, tensor: Tensor, axis: int
) -> str | None:
    changed, source = _half_of(tensor.shape[axis]), torch.arange(tensor.shape[axis])
    source[changed] = (~changed).nonzero()[:, 0].flip(0).repeat(2)[: int(changed.sum())]
    # Only this tensor's examples are picked anew. Masks and lengths stay.
    other = reruns.replaced(call, tensor, tensor.index_select(axis, source.to(tensor.device)))
    return _find_leak(patient, call, other, functools.partial(_moves_others, changed))


def _place_dependence(
    patient: TracedPatient, call: ModuleCall, count: int, axis: int
) -> Finding | None:
    """Fill the batch with copies of one example, and see whether their outputs differ."""
    trace = patient.trace
    if not reruns.attends(trace) or reruns.recurs(trace) or "topk" in dict(trace.functions):
        return None  # A recurrent state belongs to a row, and an expert may be full.
    if not reruns.has_own_code(call):
        return None
    args, kwargs = call.arguments
    for x in (*args, *kwargs.values()):
        is_mask_by_head = isinstance(x, Tensor) and x.ndim == 3 and count not in x.shape[:2]
        if is_mask_by_head or (isinstance(x, list | tuple) and len(x) == count):
            return None  # Its examples cannot be picked.

    def are_unequal(output: Tensor, _: Tensor | None = None) -> bool:
        views = [output.reshape(shape).movedim(dim, 0) for shape, dim in _views(output, count)]
        return bool(views) and all(reruns.differ(x, x[:1].expand_as(x)) for x in views)

    copies = reruns.picked(call, torch.zeros(count, dtype=torch.long), axis)
    is_suspect = any(are_unequal(output) for _, output in reruns.outputs(patient, call, copies))
    if not is_suspect or reruns.is_random(patient, call):
        return None
    place = reruns.first_place(patient, call, copies, copies, are_unequal)
    return finding(
        "batch-mixing",
        "An example's output depends on its position in the batch, starting in "
        f"{described(place)}: {count} copies of one example got different outputs, in eval mode.",
        "Positions are probably counted along the batch. With batch-first inputs, index the "
        "positional encoding by `x.size(1)`, and give it the shape (1, length, width).",
        "error",
        where=place,
    )


def _is_in(tensor: Tensor, batch: Any) -> bool:
    candidates = [x for x in tensors_of(batch) if x.dtype == tensor.dtype]
    return any(torch.equal(tensor.cpu(), x.cpu()) for x in candidates)


def _views(output: Tensor, count: int) -> list[tuple[Any, int]]:
    """Each shape and axis by which the output may run over `count` examples."""
    if count not in output.shape and output.ndim > 1 and len(output) % count == 0:
        rest = len(output) // count  # Batch and time were flattened, in one order or the other.
        return [((count, -1), 0), ((rest, count, -1), 1)]
    return [(output.shape, axis) for axis, n in enumerate(output.shape) if n == count]


def _moves_others(changed: Tensor, first: Tensor, second: Tensor) -> bool:
    count, views = len(changed), _views(first, len(changed))
    moved = reruns.moved(first, second)
    kept = (~changed).nonzero()[:, 0].to(moved.device)
    is_pairwise = first.shape == (count, count) and not moved[kept][:, kept].any()
    if is_pairwise and moved[kept].any() and moved[:, kept].any():
        return False  # These are scores of each example against each other.
    return bool(views) and all(moved.reshape(s).index_select(a, kept).any() for s, a in views)


def future_leak(patient: TracedPatient) -> Finding | None:
    """Change a sequence's second half, and see whether predictions in its first half move."""
    trace = _open_trace(patient)
    candidates = (
        (call, tokens, axis, counted)
        for call in trace.module_calls
        for tokens in tensors_of(call.arguments)
        if tokens.ndim > 1
        for axis in (1, 0)
        if (counted := shifted_targets(trace, tokens, axis)) is not None
    )
    if (candidate := next(candidates, None)) is None:
        return None
    call, tokens, axis, counted = candidate
    # Only counted targets matter: a prompt may be read in both directions.
    positions = counted.any(1 - axis).nonzero()[:, 0]
    cut = int(positions[len(positions) // 2]) + 1
    later = tokens.clone()
    tail = later.narrow(axis, cut, tokens.shape[axis] - cut)
    tail.copy_(tail.roll(1, 1 - axis) if len(tail) > 1 else tail.flip(axis))
    leaks = functools.partial(_moves_past, tokens.shape[:2], axis, counted.narrow(axis, 0, cut))
    if (place := _find_leak(patient, call, reruns.replaced(call, tokens, later), leaks)) is None:
        return None
    return finding(
        "future-leak",
        "The model predicts each next position, but can see it: changing its input from position "
        f"{cut} on changed earlier predictions, starting in {described(place)}. The loss will "
        "look excellent, and generation will fail.",
        "Give attention a causal mask and take its softmax over the keys, pad convolutions "
        "on the left only, and use no bidirectional layer.",
        "error",
        where=place,
    )


def shifted_targets(trace: Trace, inputs: Tensor, axis: int) -> Tensor | None:
    masks = (_shift_of(comparison, inputs, axis) for comparison in trace.comparisons)
    return next((mask for mask in masks if mask is not None), None)


def _shift_of(comparison: Comparison, inputs: Tensor, axis: int) -> Tensor | None:
    """If each target is the input one step later along `axis`: which positions have one."""
    target, length = comparison.target, inputs.shape[axis]
    if length < _MIN_SEQUENCE_LENGTH or inputs.is_floating_point() != target.is_floating_point():
        return None
    for steps in (length, length - 1):
        shape = [steps if dim == axis else n for dim, n in enumerate(inputs.shape)]
        if target.numel() != torch.Size(shape).numel():
            continue
        counted = torch.ones_like(target) > 0 if comparison.mask is None else comparison.mask
        counted, wanted = (x.reshape(shape).narrow(axis, 0, length - 1) for x in (counted, target))
        now, then = (inputs.narrow(axis, start, length - 1) for start in (0, 1))
        is_shifted = ((wanted == then) | ~counted).all()
        if is_shifted and ((wanted != now) & counted).sum() >= _MIN_SHIFTED_TARGETS:
            return counted.reshape(*counted.shape[:2], -1).any(2)
    return None


def _moves_past(shape: Any, axis: int, watched: Tensor, first: Tensor, second: Tensor) -> bool:
    moved, views = reruns.moved(first, second), []
    if first.shape[:2] == shape or first.shape[:1] == (shape.numel(),):
        views.append(moved.reshape(*shape, -1))
    if first.ndim == 3 and (len(first), first.shape[2]) == tuple(shape):  # Channels come first.
        views.append(moved.transpose(1, 2))
    pasts = [view.narrow(axis, 0, watched.shape[axis]).any(2) for view in views]
    return bool(views) and all((past & watched).any() for past in pasts)


def _find_leak(
    patient: TracedPatient, call: ModuleCall, other: Any, leaks: reruns.Leaks
) -> str | None:
    """The name of the module in which a leak starts, if there is one."""

    def shows(first: Tensor, second: Tensor) -> bool:
        return first.shape == second.shape and leaks(first, second)

    first, second = reruns.baseline(patient, call), reruns.outputs(patient, call, other)
    if not first:
        raise UncheckableError("the model's output holds no tensor of floats.")
    if not shows(first[0][1], second[0][1]):
        return None
    del first, second
    return reruns.first_place(patient, call, call.arguments, other, shows)
