"""A `view` or `reshape` that was meant to move axes."""

import inspect
import math
import os
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from stoker._reachable.kinds import is_users
from stoker._run.findings import Finding
from stoker.doctor import _reruns as reruns
from stoker.doctor._loss_recorder import RECURRENT
from stoker.doctor._module_names import described
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import tensors_of

_RESHAPES = ("view", "reshape", "view_as", "reshape_as")
_READS_AXES = ("conv", "multi_head", "scaled_dot", "bmm", "matmul", "einsum", *RECURRENT)
Shape = tuple[int, ...]


def reshape_for_permute(patient: TracedPatient) -> Finding | None:
    if not _may_matter(patient):
        return None
    watcher = _Reshapes(patient)
    reruns.step_under(patient, watcher, backward=False)
    for before, after, place, line in watcher.found:
        if any(other[:2] == (after, before) for other in watcher.found):
            continue  # It is undone again.
        return finding(
            "mixed-axes",
            f"{described(place)} reshapes {before} to {after}, at {line}. An axis changes its "
            "place, but a reshape keeps the order in memory, so values of different positions and "
            "channels are mixed up.",
            "Move the axes with `permute` or `transpose`, and reshape only to split or join "
            "axes that are neighbors.",
            where=place,
        )
    return None


def _may_matter(patient: TracedPatient) -> bool:
    """A flat input has no axes to mix up, and a linear head does not mind their order."""
    trace, modules = patient.trace, patient.index.modules_by_name
    inputs = tensors_of(patient.batch)
    has_axes, is_reshaped = any(x.ndim > 2 for x in inputs), False
    for name, where in trace.functions:
        if name.startswith(_READS_AXES) and is_reshaped:
            return True
        has_axes = has_axes or name.startswith((*_READS_AXES, "embedding"))
        if name in _RESHAPES and has_axes:
            is_reshaped |= where is None or is_users(type(modules.get(where)).__module__)
    size = reruns.batch_size(patient) if is_reshaped else math.inf
    return any(comparison.target.numel() > 2 * size for comparison in trace.comparisons)


class _Reshapes(TorchFunctionMode):
    """Notes each reshape in the user's own code that moves an axis."""

    def __init__(self, patient: TracedPatient) -> None:
        super().__init__()
        self.found: list[tuple[Shape, Shape, str | None, str]] = []
        self._names = {id(module): name for module, name in patient.index.module_names.items()}
        self._convolved: Shape = ()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name.startswith("conv") and isinstance(result, Tensor):
            self._convolved = tuple(result.shape)
        elif name in _RESHAPES and args and result.is_floating_point():
            before, after = tuple(args[0].shape), tuple(result.shape)
            has_channels = before == self._convolved and args[0].is_contiguous()
            if moves_an_axis(before, after) or (has_channels and _moves_channels(before, after)):
                self._note(before, after)
        return result

    def _note(self, before: Shape, after: Shape) -> None:
        frames = []
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_code.co_name != "__torch_function__":
                frames.append(frame)
        if is_users(frames[0].f_globals.get("__name__")):
            owners = (id(frame.f_locals.get("self")) for frame in frames)
            place = next((self._names[owner] for owner in owners if owner in self._names), None)
            line = f"{os.path.basename(frames[0].f_code.co_filename)}:{frames[0].f_lineno}"
            self.found.append((before, after, place, line))


def moves_an_axis(before: Shape, after: Shape) -> bool:
    """Whether the shapes of each example have a size in common that is not in the same place."""
    if not before or before[:1] != after[:1]:
        return False
    short, long = sorted(([n for n in shape[1:] if n > 1] for shape in (before, after)), key=len)
    if _regroups_channels(before[1:], after[1:]) or _regroups_channels(after[1:], before[1:]):
        return False
    if len(short) == len(long):
        # Relative positions are shifted by padding one column and swapping the last two sizes.
        is_shift = len(short) > 1 and short[:-2] == long[:-2] and abs(short[-1] - short[-2]) == 1
        return short != long and sorted(short) == sorted(long) and not is_shift
    if (len(short), len(long)) != (2, 3) or short[0] == long[0] or short[1] == long[2]:
        return False
    return short[0] in long[1:] or short[1] == long[0]


def _regroups_channels(image: Shape, grouped: Shape) -> bool:
    """Whether a square image's channels are split into groups or heads, whose sizes may recur."""
    if len(image) != 3 or image[1] != image[2] or len(grouped) < 2:
        return False
    channels, pixels = image[0], image[1] * image[2]
    return grouped[-1] % pixels == 0 and (grouped[-1] != channels or channels == pixels)


def _moves_channels(before: Shape, after: Shape) -> bool:
    """Whether a convolution's (batch, channels, ...) became rows that are as long as channels."""
    if len(before) < 3 or len(after) < 2 or after[-1] != before[1] or before[1] == 1:
        return False
    return before[1] not in (before[-1], math.prod(before[2:])) and math.prod(before[2:]) > 1
