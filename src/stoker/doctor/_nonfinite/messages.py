"""What a replay found, as advice."""

import math
import re

import torch

from stoker._errors import NonFiniteError
from stoker._parallel import ranks
from stoker._run.findings import Finding
from stoker.doctor._naming import first_few
from stoker.doctor._nonfinite.places import Place
from stoker.doctor._nonfinite.replay import Fault
from stoker.doctor._nonfinite.tracing import Origin

_LISTED_RANGES = 3
_SHRINK = "Lower the learning rate, pass clip_norm, and check that the inputs are normalized."
_FIXES = {
    r"log(2|10|1p|it)?|xlogy": "Keep the argument above zero, as in x.clamp_min(1e-8).log(), or "
    "use a form that takes logits: log_softmax, logsigmoid, binary_cross_entropy_with_logits.",
    r"r?sqrt|pow": "Keep the base above zero, as in (x + 1e-8).sqrt(): a root is NaN below zero, "
    "and its gradient is infinite at zero.",
    r"div|reciprocal": "Keep the divisor away from zero, as in x / y.clamp_min(1e-8).",
    r"exp(2|m1)?|sinh|cosh": "Clamp the exponent, or use logsumexp, softmax or softplus, which do "
    "not overflow.",
    r"acos|asin|atanh|erfinv": "Keep the argument inside (-1, 1): x.clamp(-1 + 1e-6, 1 - 1e-6).",
    r"std|var|mean": "Check that it gets enough values, and that they are not all the same.",
}


def found(fault: Fault, error: NonFiniteError) -> Finding:
    origin, backward = fault.origin, fault.symptom in ("gradient", "norm")
    if origin is None:
        where, message, fix = _overflow(fault)
    elif origin.is_mask:
        where = None
        message = f"The infinite values of {_mask(origin)} reach {_symptom(fault)}."
        fix = "Check that no target is a masked position, and leave those out of sums."
    elif origin.kind == "operation":
        where, message, fix = _operation(origin)
    else:
        where, message, fix = _given(origin)
    if origin and fault.symptom != "loss":
        message += f" The loss is finite, but {_symptom(fault)} is not."
        if backward and not origin.backward:
            fix += (
                " Masking a value afterwards, as with torch.where, does not keep it out of the "
                "gradient: replace it before it is used."
            )
    message = " ".join(filter(None, [message, _examples(fault)]))
    if ranks.world_size() > 1:
        message += f" This is in rank {ranks.rank()}'s shard of the batch."
    return Finding(_code(backward), "error", where or None, error.step, message, fix)


def not_reproduced(error: NonFiniteError) -> Finding:
    reason = (
        f"The cause may be in another rank's shard of the batch than rank {ranks.rank()}'s."
        if ranks.world_size() > 1
        else "It may depend on compiled code, a nondeterministic kernel, random numbers that are "
        "not torch's, or state that the model keeps outside its buffers."
    )
    return _unexplained(error, f"An eager replay did not reproduce the NaN or inf. {reason}")


def replay_failed(error: NonFiniteError, failure: Exception) -> Finding:
    reason = f"{type(failure).__name__}: {failure}".splitlines()[0].rstrip(".")
    return _unexplained(error, f"The step produced NaN or inf, and its replay failed ({reason}).")


def _unexplained(error: NonFiniteError, message: str) -> Finding:
    fix = "Run the step under torch.autograd.detect_anomaly(), with compile=False."
    return Finding(_code("the gradient" in str(error)), "warning", None, error.step, message, fix)


def _code(backward: bool) -> str:
    return "nonfinite-backward" if backward else "nonfinite-forward"


def _overflow(fault: Fault) -> tuple[str | None, str, str]:
    if fault.symptom == "buffer":
        message = f"The loss is finite, but the forward pass overflowed the buffer `{fault.name}`."
    else:
        largest = f" The largest is that of `{fault.name}`." if fault.name else ""
        message = f"The gradients are finite, but so large that their norm overflows.{largest}"
    return (fault.name or "").rpartition(".")[0], message, _SHRINK


def _operation(origin: Origin) -> tuple[str | None, str, str]:
    what = f"The gradient of `{origin.name}`" if origin.backward else f"`{origin.name}`"
    message = f"{what} made {origin.value} in {_place(origin.place)}."
    if origin.mask:
        message += f" It was given the infinite values of {_mask(origin.mask)}."
        fix = (
            "Check that no row is fully masked, as for an example that is all padding, and that "
            "masked values are not multiplied by zero. Or mask with torch.finfo(x.dtype).min."
        )
        return origin.place.module, message, fix
    if origin.ranges and not origin.backward:
        spans = [f"[{low:.3g}, {high:.3g}]" for low, high in origin.ranges[:_LISTED_RANGES]]
        message += f" Its arguments were finite, in {' and '.join(spans)}."
    fix = next((fix for ops, fix in _FIXES.items() if re.fullmatch(ops, origin.name)), _SHRINK)
    if origin.dtype == torch.float16 and origin.value != "NaN":
        fix += " The largest float16 is 65,504; precision='bf16' has float32's range."
    return origin.place.module, message, fix


def _given(origin: Origin) -> tuple[str | None, str, str]:
    held = f"{origin.value} in {origin.count:,} of its {math.prod(origin.shape):,} values"
    if origin.kind == "batch":
        role = "input" if origin.entered else "target"
        reader = _place(origin.entered or origin.place)
        message = f"The {role} `{origin.name}` holds {held}, which are read in {reader}."
        return None, message, "Repair or drop these examples, or the step that prepares them."
    if origin.kind == "constant":
        message = f"A tensor that is read in {_place(origin.place)} already holds {held}."
        return origin.place.module, message, "Check how that tensor is made, and what updates it."
    message = f"The {origin.kind} `{origin.name}` held {held} before this step."
    fix = (
        "Check how it was initialized or loaded. If training did this, lower the learning rate; "
        "for float16 weights, keep them in float32 and pass precision='fp16'."
    )
    return origin.name, message, fix


def _place(place: Place) -> str:
    if place.module is None:
        owner = "the loss"
    else:
        owner = f"`{place.module}` ({place.kind})" if place.module else f"the model ({place.kind})"
    if not place.file:
        return owner
    source = f": `{place.source}`" if place.source else ""
    return f"{owner}, at {place.file}:{place.line}{source}"


def _mask(mask: Origin) -> str:
    if mask.kind in ("batch", "buffer"):
        return f"the {'mask' if mask.kind == 'batch' else 'buffer'} `{mask.name}`"
    return f"a mask in {_place(mask.place)}"


def _symptom(fault: Fault) -> str:
    if fault.symptom == "loss":
        return "the loss"
    if fault.symptom == "buffer":
        return f"the buffer `{fault.name}`"
    return f"the gradient of `{fault.name}`" if fault.name else "a gradient"


def _examples(fault: Fault) -> str:
    examples = fault.examples
    if not examples:
        given = fault.origin and fault.origin.kind not in ("operation", "batch")
        return "" if given else "It could not be traced to single examples."
    if len(examples) == fault.size > 1:
        return f"All {fault.size} examples of the batch show it."
    noun = "example" if len(examples) == 1 else "examples"
    others = "" if fault.complete else ", and perhaps from others"
    rows = f"{noun} {first_few(examples)} of the batch's {fault.size}"
    return f"It comes from {rows}, counted from 0{others}."
