"""Taking back what a step's forward pass did to the buffers."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from stoker._algorithms.nonfinite import is_checkable, is_finite, not_finite
from stoker._compat.modules import buffer_table, is_persistent_buffer
from stoker._compat.tensors import each_in_place, write_count
from stoker._reachable.kinds import is_foundation
from stoker._utils.devices import is_dense
from stoker._utils.modules import plain_name
from stoker.evaluation import Pipeline

# Larger buffers are mostly constant tables, and are looked at only when they show a change. Small
# ones are always looked at, because BatchNorm's kernel changes its statistics without showing it.
_SMALL = 16_384


class _Slot:
    """One buffer as it was before the step."""

    def __init__(
        self, name: str, module: nn.Module, key: str, buffer: Tensor, in_model: bool
    ) -> None:
        self.name, self.module, self.key, self.buffer = name, module, key, buffer
        self.in_model = in_model
        self.copy = buffer.detach().clone()
        self.version = write_count(buffer)
        self.small = buffer.numel() <= _SMALL
        # Masks and observers hold infinities, or the largest floats, on purpose.
        self.checked = is_checkable(buffer) and is_finite(_widened(buffer))

    def now(self) -> Tensor | None:
        return _buffer(self.module, self.key)

    def may_have_changed(self) -> bool:
        return (
            self.small or self.now() is not self.buffer or write_count(self.buffer) != self.version
        )

    def undo(self) -> None:
        now = self.now()
        if (
            now is not None
            and now.shape != self.copy.shape
            and _is_sound_cache(self.module, self.key)
        ):
            return
        if self.buffer.shape != self.copy.shape:
            self.buffer = self.copy.clone()
        buffer_table(self.module)[self.key] = self.buffer
        # Others are read-only.
        if 0 not in self.buffer.stride() and not self.buffer.is_inference():
            self.buffer.detach().copy_(self.copy)


def _buffer(module: nn.Module, key: str) -> Tensor | None:
    # A scripted module's buffers have no `get`.
    return buffer_table(module)[key] if key in buffer_table(module) else None  # noqa: SIM401


def _widened(buffer: Tensor) -> Tensor:
    """So that its norm does not overflow."""
    return buffer.float() if buffer.dtype is torch.float16 else buffer


def _is_sound_cache(module: nn.Module, key: str) -> bool:
    """A table that the step built must stay: its module may have noted the size elsewhere."""
    table = buffer_table(module)[key]
    if table is None or is_persistent_buffer(module, key):
        return False
    return not (is_checkable(table) and table.isnan().any())


class _AttributeRollback:
    """Tensors that an object keeps as plain attributes, such as a running center.

    They are restored but never checked, because any value may be kept there on purpose.
    """

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._before: dict[str, Any] = {}
        self._copies: dict[str, tuple[Tensor, int, Tensor]] = {}

    def remember(self) -> None:
        self._before = dict(vars(self._owner))
        known: dict[str, Any] = self._copies
        self._copies = {}
        for name, value in self._before.items():
            if _is_plain_state(value):
                old, version, copy = known.get(name, (None, 0, value))
                if old is not value or version != write_count(value) or value.numel() <= _SMALL:
                    copy = value.clone()
                self._copies[name] = (value, write_count(value), copy)

    def undo(self) -> None:
        attributes = vars(self._owner)
        for name, value in list(attributes.items()):
            # A new tensor that is sound may be a cache, whose size its owner has noted elsewhere.
            is_bad = isinstance(value, float) and not math.isfinite(value)
            if is_bad or (is_dense(value) and not_finite({name: value})):
                del attributes[name]
                if name in self._before:
                    attributes[name] = self._before[name]
        for name, (tensor, _, copy) in self._copies.items():
            if getattr(attributes.get(name), "shape", None) == tensor.shape == copy.shape:
                attributes[name] = tensor
                tensor.copy_(copy)


def _is_plain_state(value: Any) -> bool:
    is_data = type(value) is Tensor and is_dense(value) and not value.requires_grad
    return is_data and 0 not in value.stride() and not value.is_inference()


class BufferRollback:
    """Keeps a copy of the model's and the evaluator's running state from before the step."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._slots: list[_Slot] | None = None
        self._empty: list[tuple[nn.Module, str]] = []
        self._attributes: list[_AttributeRollback] = []

    def remember(self) -> None:
        filled = self._empty and any(_buffer(m, key) is not None for m, key in self._empty)
        if self._slots is None or filled:
            self._slots = self._find()
            if any(map(nn.parameter.is_lazy, self._pipeline.buffers())):
                self._slots = None  # This step creates the buffers.
            self._attributes = list(map(_AttributeRollback, self._owners_of_attributes()))
        for attributes in self._attributes:
            attributes.remember()
        if not self._slots:
            return
        changing = [slot for slot in self._slots if slot.may_have_changed()]
        for slot in changing:
            now = slot.now()
            if now is None or _form(now) != _form(slot.copy):
                self._slots = self._find()
                return
            slot.buffer, slot.version = now, write_count(now)
        by_type: dict[Any, list[_Slot]] = {}
        for slot in changing:  # A list of mixed types would take a kernel for each tensor.
            by_type.setdefault((slot.copy.dtype, slot.copy.device), []).append(slot)
        with torch.no_grad():
            for slots in by_type.values():
                each_in_place("copy_", [s.copy for s in slots], [s.buffer for s in slots])

    def changed(self) -> dict[str, Tensor]:
        """The buffers that the step may have written, and that should be finite."""
        if not self._slots:
            return {}
        return {
            slot.name: _widened(now)
            for slot in self._slots
            if slot.checked and slot.may_have_changed() and (now := slot.now()) is not None
        }

    def written_in_model(self) -> list[Tensor]:
        """The model's buffers that the step may have written. The evaluator's are a rank's own."""
        slots = (slot for slot in self._slots or () if slot.in_model and slot.may_have_changed())
        return [now for slot in slots if (now := slot.now()) is not None]

    def undo(self) -> None:
        for slot in self._slots or ():
            if slot.may_have_changed():
                slot.undo()
        for module, key in self._empty:
            if key in buffer_table(module) and not _is_sound_cache(module, key):
                buffer_table(module)[key] = None
        for attributes in self._attributes:
            attributes.undo()

    def _modules(self) -> dict[nn.Module, str]:
        """Those of the model and of the evaluator, by name."""
        model, evaluator = self._pipeline.model, self._pipeline.evaluator
        names = {module: plain_name(model, path) for path, module in model.named_modules()}
        roots = {f"evaluator.{k}": x for k, x in getattr(evaluator, "__dict__", {}).items()}
        for prefix, root in {"evaluator": evaluator, **roots}.items():
            if isinstance(root, nn.Module):
                for path, module in root.named_modules(prefix=prefix):
                    names.setdefault(module, path)
        return names

    def _owners_of_attributes(self) -> list[Any]:
        """The user's own evaluator, and each of the user's modules that holds a plain tensor."""
        evaluator = self._pipeline.evaluator
        evaluator = getattr(evaluator, "__self__", evaluator)
        owners: list[Any] = [
            m for m in self._modules() if any(map(_is_plain_state, vars(m).values()))
        ]
        if hasattr(evaluator, "__dict__") and all(evaluator is not owner for owner in owners):
            owners.append(evaluator)
        return [owner for owner in owners if not is_foundation(type(owner).__module__)]

    def _find(self) -> list[_Slot]:
        modules, in_model = self._modules(), set(self._pipeline.model.modules())
        self._empty = [
            (module, key)
            for module in modules
            for key, buffer in buffer_table(module).items()
            if buffer is None
        ]
        return [
            _Slot(f"{path}.{key}".lstrip("."), module, key, buffer, module in in_model)
            for module, path in modules.items()
            for key, buffer in buffer_table(module).items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
            if buffer.layout == torch.strided
        ]


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device
