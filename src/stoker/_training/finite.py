"""Seeing that a step is not finite, and taking back what its forward pass did to the buffers."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from stoker._basics.modules import plain_name

# Larger buffers are mostly constant tables, and are looked at only when they show a change. Small
# ones are always looked at, because BatchNorm's kernel changes its statistics without showing it.
_SMALL = 16_384


def norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    dense = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
    return torch._foreach_norm(dense) if dense else ()


def total(scalars: Sequence[Tensor]) -> Tensor:
    """One tensor that is finite if all of `scalars` are."""
    try:
        return torch.stack(list(scalars)).sum()
    except RuntimeError:  # the model spans devices
        return torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).sum()


def is_finite(tensor: Tensor) -> bool:
    return math.isfinite(total(norms([tensor.detach()])).item())


class _Slot:
    """One buffer as it was before the step."""

    def __init__(self, name: str, module: nn.Module, key: str, buffer: Tensor) -> None:
        self.name, self.module, self.key, self.buffer = name, module, key, buffer
        self.copy = buffer.detach().clone()
        self.version = _version(buffer)
        self.small = buffer.numel() <= _SMALL
        # Masks and observers hold infinities on purpose.
        self.checked = buffer.is_floating_point() and bool(buffer.isfinite().all())

    def now(self) -> Tensor | None:
        return self.module._buffers.get(self.key)

    def may_have_changed(self) -> bool:
        return self.small or self.now() is not self.buffer or _version(self.buffer) != self.version


def _version(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


class Buffers:
    """Keeps a copy of a model's buffers from before the step."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._slots: list[_Slot] | None = None

    def remember(self) -> None:
        if self._slots is None:
            self._slots = self._find()
            if any(map(nn.parameter.is_lazy, self._model.buffers())):
                self._slots = None  # this step creates them
        if not self._slots:
            return
        changing = [slot for slot in self._slots if slot.may_have_changed()]
        for slot in changing:
            now = slot.now()
            if now is None or _form(now) != _form(slot.copy):
                self._slots = self._find()
                return
            slot.buffer, slot.version = now, _version(now)
        if changing:
            with torch.no_grad():
                torch._foreach_copy_([s.copy for s in changing], [s.buffer for s in changing])

    def changed(self, *, checked: bool = True) -> dict[str, Tensor]:
        """The buffers that the step may have written; by default those that should be finite."""
        return {
            slot.name: now
            for slot in self._slots or ()
            if (slot.checked or not checked)
            and slot.may_have_changed()
            and (now := slot.now()) is not None
        }

    def undo(self) -> None:
        for slot in self._slots or ():
            if slot.may_have_changed():
                if slot.buffer.shape != slot.copy.shape:
                    slot.buffer = slot.copy.clone()
                slot.module._buffers[slot.key] = slot.buffer
                slot.buffer.detach().copy_(slot.copy)

    def _find(self) -> list[_Slot]:
        return [
            _Slot(plain_name(self._model, f"{path}.{key}".lstrip(".")), module, key, buffer)
            for path, module in self._model.named_modules()
            for key, buffer in module._buffers.items()
            if buffer is not None and not nn.parameter.is_lazy(buffer) and not buffer.is_sparse
        ]


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def first_not_finite(named: Iterable[tuple[str, Tensor | None]]) -> str | None:
    return next((name for name, one in named if one is not None and not is_finite(one)), None)
