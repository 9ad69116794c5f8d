"""Whether padding changes what the model makes of the real positions."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stoker._probing.refusals import UncheckableError
from stoker._run.findings import Finding
from stoker._utils import trees
from stoker.doctor import _reruns as reruns
from stoker.doctor._causes.paths.sequences import Sequences, sequences_of
from stoker.doctor._checks.leakage import shifted_targets
from stoker.doctor._module_names import described
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import tensors_of
from stoker.doctor._trace import ModuleCall, Trace

# A move of the output is measured against its spread over the examples.
_ANY_MOVE, _SMALL_MOVE, _LARGE_MOVE = 1e-4, 0.03, 0.25
_MAX_POOLING = ("max", "amax", "max_pool", "adaptive_max_pool")


def padding_leak(patient: TracedPatient) -> Finding | None:
    trace = patient.trace
    call = next(iter(trace.module_calls), None)
    readers = (_has_embedding, _convolves, reruns.recurs, reruns.attends)
    if not call or not any(reads(trace) for reads in readers):
        return None
    if not (found := sequences_of(patient, call)) or not found.is_padded:
        return None
    if reruns.is_meant_to_mix(call, tensors_of(call.arguments)):
        return None
    mask = call.arguments[1].get("attention_mask")
    is_masked = _config(patient) and isinstance(mask, Tensor) and mask.shape == found.real.shape
    if is_masked and not mask[found.real].any():  # type: ignore[index]
        return finding(
            "padding-leak",
            f"`attention_mask` is 0 for all {int(found.real.sum())} real tokens of the batch, so "
            "attention sees only the padding.",
            "Invert it. In Hugging Face models, 1 marks a real token, which is the opposite of "
            "PyTorch's `key_padding_mask`.",
            "error",
        )
    is_left = not found.real[:, 0].all()
    if not is_left and shifted_targets(trace, found.tensor, found.axes[1]) is not None:
        return None  # No position sees a later one, or `future-leak` says so.
    # A library's model obeys its mask, unless it searches for the last token by its id.
    in_model = {name for name, where in trace.functions if where is not None}
    if is_masked and found.is_marked and not reruns.has_own_code(call) and "argmax" not in in_model:
        return None
    # Cutting off padding on the left would also move the positions.
    measured = None if is_left else _trimming(patient, found)
    if measured is None and (reruns.attends(trace) or reruns.recurs(trace)):
        measured = _refilling(patient, found)
    if measured is None:
        return None
    move, place, change = measured
    # A library's model makes no mask of its own, and its new attention is faint.
    is_unmasked = _config(patient) and len(_masks(call)) == 0
    if not move > (_ANY_MOVE if is_unmasked else _SMALL_MOVE) or reruns.is_random(patient, call):
        return None
    is_attention = reruns.attends(trace) and not (reruns.recurs(trace) or _convolves(trace))
    is_fault = is_attention or move > _LARGE_MOVE
    if not is_attention and any(name.startswith(_MAX_POOLING) for name in in_model):
        is_fault = False  # A maximum soon learns to pass over padding.
    if is_left and not (found.is_marked or _config(patient)):
        is_fault = False  # That is the usual remedy for a model without masks.
    return finding(
        "padding-leak",
        f"Padding changes the result, starting in {described(place)}: {change} moved the output "
        f"by {move:.2g} times its spread over the examples.",
        _fix(patient, found, is_left),
        "warning" if is_fault else "note",
        where=place,
    )


def _masks(call: ModuleCall) -> list[Tensor]:
    """The tensors beside the first that hold only zeros and ones, and are no labels."""
    others = [x for x in tensors_of(call.arguments)[1:] if x.ndim > 1]
    named = [x for key, x in call.arguments[1].items() if "mask" in key]
    return tensors_of(named) or [x for x in others if ((x == 0) | (x == 1)).all() and x.any()]


def _has_embedding(trace: Trace) -> bool:
    return any(function.startswith("embedding") for function in trace.used_parameters.values())


def _convolves(trace: Trace) -> bool:
    return any(layer.function == "conv1d" for layer in trace.layers)


def _config(patient: TracedPatient) -> Any:
    configs = (getattr(module, "config", None) for module in patient.index.module_names)
    return next((config for config in configs if hasattr(config, "pad_token_id")), None)


def _fix(patient: TracedPatient, found: Sequences, is_left: bool) -> str:
    config, trace = _config(patient), patient.trace
    if config and not _masks(found.call):
        return "Give the model an `attention_mask` that is 1 for real tokens and 0 for padding."
    if is_left:
        return (
            "The padding is on the left, so the last real token is at -1, not at `mask.sum(1) - "
            "1`, and the first is not at 0. Pool by the mask, and give attention the mask."
        )
    if reruns.recurs(trace):
        return (
            "The recurrent layer runs on through the padding. Use `pack_padded_sequence`, or read "
            "its output at `lengths - 1` and not at -1. Mask any mean or attention over time."
        )
    fix = "Leave the padding out of each mean over time, and divide by the real length."
    if config:
        pad = config.pad_token_id
        fix += f" A decoder's classifier finds the last token by `config.pad_token_id` ({pad})."
    elif reruns.attends(trace):
        fix += (
            " Give attention a padding mask, and check that it is not inverted: True hides a key "
            "in `key_padding_mask`, but keeps it in `scaled_dot_product_attention`. A mask of "
            "floats is added, so it needs -inf."
        )
    return fix


def _trimming(patient: TracedPatient, found: Sequences) -> tuple[float, str, str] | None:
    """Cut the padding off the shorter examples. `None` means that the model needs its length."""
    call, lengths, full = found.call, found.real.sum(1), found.real.shape[1]
    longest = lengths.sort().values[len(lengths) // 4]
    # Without a mask, the first pad may be an end token that the model looks for.
    length, is_short = int(longest) + (not found.is_marked), lengths <= longest
    if length >= full:
        return None
    # The longer examples make way, so that lengths and indices stay within the cut.
    stand_in = (lengths == longest).nonzero()[0, 0]
    rows = torch.arange(len(lengths), device=lengths.device).where(is_short, stand_in)
    padded = reruns.picked(call, rows, found.axes[0])
    trimmed = trees.map_tensors(functools.partial(_cut, found, length), padded)
    watched = found.real[:, :length] & is_short[:, None]

    def parts(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        """All of the first output, and what should be equal in both."""
        if first.shape == second.shape:
            is_by_example = len(first) == len(lengths)
            return (first, first[is_short], second[is_short]) if is_by_example else None
        whole, cut = found.by_position(first), found.by_position(second, length)
        if whole is None or cut is None or whole.shape[2] != cut.shape[2]:
            return None
        return whole[found.real], whole[:, :length][watched], cut[watched]

    try:
        after = reruns.outputs(patient, call, trimmed)
    except UncheckableError:
        raise
    except Exception:
        return None
    before = reruns.baseline(patient, call)
    if not before or not (share := _move(parts(before[0][1], after[0][1]))) > _ANY_MOVE:
        return 0.0, "", ""
    place = reruns.first_place(
        patient, call, padded, trimmed, lambda a, b: _move(parts(a, b)) > share / 100
    )
    return share, place, f"cutting it off the shortest examples ({full} positions to {length})"


def _cut(found: Sequences, length: int, tensor: Tensor) -> Tensor:
    """The tensor up to `length`, if it runs along the sequences and holds nothing after that."""
    full, time = found.real.shape[1], found.axes[1]
    dims = [dim for dim, n in enumerate(tensor.shape) if n == full]
    if len(dims) > 1 and tensor.shape[-2:] == (full, full) != found.real.shape:
        is_mask = len(tensor.unique()) <= 2
        if is_mask:
            return tensor[..., :length, :length].contiguous()
    if not dims or tensor.ndim < 2:
        return tensor
    dim = time if time in dims else dims[-1]
    rest = tensor.narrow(dim, length, full - length)
    is_same_in_all = tensor.ndim == 2 and (tensor == tensor.narrow(1 - dim, 0, 1)).all()
    if is_same_in_all or (rest == rest.flatten()[0]).all():
        return tensor.narrow(dim, 0, length).contiguous()
    return tensor


def _refilling(patient: TracedPatient, found: Sequences) -> tuple[float, str, str] | None:
    """Put other values at the padded positions, in a way that leaves any mask as it was."""
    call, given = found.call, found.call.arguments
    if found.tensor.is_floating_point():
        if not found.is_marked:
            return None
        given = found.arguments_changed_at(~found.real)

    def refill(module: nn.Module, args: Any, vectors: Tensor) -> Tensor | None:
        ids = args[0] if args else None
        if ids is None or ids.shape != found.tensor.shape or not torch.equal(ids, found.tensor):
            return None
        pads = (~found.real).movedim((0, 1), found.axes)[..., None]
        other = found.rows[found.real].median().expand_as(ids)
        return vectors.where(~pads, functional.embedding(other, module.weight))  # type: ignore[arg-type]

    def move(first: Tensor, second: Tensor) -> float:
        for view, chosen in ((found.pooled, slice(None)), (found.by_position, found.real)):
            if (one := view(first)) is not None and (other := view(second)) is not None:
                return _move((one[chosen], one[chosen], other[chosen]))
        return 0.0

    def both(inner: bool) -> list[tuple[str, float]]:
        hooks = {m: refill for m in call.module.modules() if isinstance(m, nn.Embedding)}
        first = reruns.outputs(patient, call, call.arguments, inner=inner)
        second = reruns.outputs(patient, call, given, inner=inner, hooks=hooks)
        return [(name, move(a, b)) for (name, a), (_, b) in zip(first, second, strict=False)]

    if not (share := max((share for _, share in both(False)), default=0)) > _ANY_MOVE:
        return None
    place = next((name for name, inner in both(True) if inner > share / 100), call.name)
    return share, reruns.callable_place(patient, place), "other values at the padded positions"


def _move(parts: tuple[Tensor, Tensor, Tensor] | None) -> float:
    """The RMS change from the second to the third, over the spread of the first's rows."""
    if parts is None or not reruns.differ(*parts[1:]):
        return 0.0
    everything, before, after = (part.float() for part in parts)
    spread = everything.var(0).mean().clamp(min=1e-12)
    return float(((before - after).square().mean() / spread).sqrt().nan_to_num(0))
