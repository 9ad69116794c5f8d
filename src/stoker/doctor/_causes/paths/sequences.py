"""Finding the sequences among a call's arguments, and their padding."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stoker.doctor import _reruns as reruns
from stoker.doctor._patient import TracedPatient
from stoker.doctor._sampling import tensors_of
from stoker.doctor._trace import ModuleCall

_MIN_LENGTH, _MIN_EXAMPLES, _MIN_PADDED_ROWS = 4, 2, 0.25
_MAX_INNER_SHARE = 0.03  # The padding's id may also stand for unknown words, or end a turn.
_MIN_SURPRISE = 25  # In nats. Runs that are likelier than this may be repeats of a real token.


@dataclass(frozen=True)
class Sequences:
    """A model's input of token ids or of frames.

    Attributes:
        axes: those of the batch and of time.
        real: for each example and position, whether it is no padding.
        is_marked: the model is also given a mask or lengths that say just that.
    """

    call: ModuleCall
    tensor: Tensor
    axes: tuple[int, int]
    real: Tensor
    is_marked: bool

    @property
    def rows(self) -> Tensor:
        """The tensor, with the batch first and time second."""
        return self.tensor.movedim(self.axes, (0, 1))

    @property
    def is_padded(self) -> bool:
        return not self.real.all()

    def arguments_with(self, rows: Tensor) -> Any:
        return reruns.replaced(self.call, self.tensor, rows.movedim((0, 1), self.axes).contiguous())

    def arguments_changed_at(self, chosen: Tensor) -> Any:
        """The arguments, with other real tokens or frames of the batch at the chosen positions."""
        rows, values = self.rows.clone(), self.rows[self.real]
        order = torch.randperm(len(values), generator=torch.Generator().manual_seed(0))
        rows[chosen] = values[order[torch.arange(int(chosen.sum())) % len(values)]]
        return self.arguments_with(rows)

    def by_position(self, output: Tensor, length: int | None = None) -> Tensor | None:
        """The output as (example, position, rest), if it has an entry for each position."""
        size, length = len(self.real), length or self.real.shape[1]
        is_time_first = self.axes == (1, 0)
        leading = (length, size) if is_time_first else (size, length)
        if output.shape[:2] == leading or (output.ndim < 3 and len(output) == size * length):
            output = output.reshape(*leading, -1)
            return output.transpose(0, 1) if is_time_first else output
        if output.ndim == 3 and output.shape[:2] == leading[::-1]:
            return output if is_time_first else output.transpose(0, 1)
        return output.mT if output.ndim == 3 and output.shape[::2] == (size, length) else None

    def pooled(self, output: Tensor) -> Tensor | None:
        """The output as (example, rest), if it is one vector for each example."""
        is_pooled = output.ndim <= 2 and len(output) == len(self.real)
        return output.reshape(len(output), -1) if is_pooled else None


def sequences_of(patient: TracedPatient, call: ModuleCall) -> Sequences | None:
    """The first argument that holds a sequence for each example."""
    inputs = tensors_of(call.arguments)
    shaped = (x for x in inputs if x.ndim == 2 + x.is_floating_point() and x.dtype != torch.bool)
    tensor = next((x for x in shaped if not _is_mask(x, call)), None)
    if tensor is None:
        return None
    size = reruns.batch_size(patient)
    axis = reruns.batch_axis(tensor, size)
    layouts = [(axis, 1 - axis)] + [(0, 2)] * (tensor.ndim == 3 and axis == 0)
    paddings = ((axes, real_positions(tensor.movedim(axes, (0, 1)))) for axes in layouts)
    axes, real = next((pair for pair in paddings if pair[1] is not None), (layouts[0], None))
    shape = tensor.shape[axes[0]], tensor.shape[axes[1]]
    if not _MIN_EXAMPLES <= shape[0] <= size or shape[1] < _MIN_LENGTH:
        return None
    mask = call.arguments[1].get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == shape and (kept := mask > 0).any(1).all():
        # The mask tells an end token from padding with the same id.
        is_one_run = (kept.int().diff().abs().sum(1) <= 1).all() and not kept.all()
        if is_one_run and (real is None or kept[real].all()):
            real = kept
    if real is None:
        return Sequences(call, tensor, axes, tensor.new_ones(shape, dtype=torch.bool), False)
    marks = (real, ~real, real.T, real.sum(1))
    others = [x.to(real.device) for x in inputs if x is not tensor]
    is_marked = any(x.shape == mark.shape and (x == mark).all() for x in others for mark in marks)
    return Sequences(call, tensor, axes, real, is_marked)


def _is_mask(tensor: Tensor, call: ModuleCall) -> bool:
    return any(x is tensor and "mask" in name for name, x in call.arguments[1].items())


def real_positions(rows: Tensor) -> Tensor | None:
    """Which positions are real, if rows of several lengths are padded with one value at one end."""
    is_uniform: Tensor | bool = True
    if rows.ndim == 3:
        low, high = rows.aminmax(dim=2)
        rows, is_uniform = low, low == high
    if rows.shape[1] < _MIN_LENGTH:
        return None
    for flips in ((), (1,)):
        # The shortest row shows the value, and ends with it at least twice.
        ends = rows[:, :2] if flips else rows[:, -2:]
        if not len(values := ends[:, 0][ends[:, 0] == ends[:, 1]]):
            continue
        is_value = ((rows == values.mode().values) & is_uniform).flip(flips)
        real = is_value.flip(1).cumprod(1).flip(1) == 0
        least, most = map(int, real.sum(1).aminmax())
        inner, total = int((is_value & real).sum()), int(real.sum())
        is_common = (~real[:, -1]).sum() >= _MIN_PADDED_ROWS * len(rows)
        if 0 < least < most and is_common and inner <= _MAX_INNER_SHARE * total:
            surprise = (real.numel() - total) * math.log(total / (inner + 1))
            if surprise > _MIN_SURPRISE:
                return real.flip(flips)
    return None
