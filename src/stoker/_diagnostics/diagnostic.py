"""The values that one batch reports."""

import numbers
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker._errors import InvalidTypeError, InvalidValueError
from stoker._media.base import Media
from stoker._utils.devices import dtype_on, to_floats, widest_float

Weight = float | Tensor
INFO = "info"  # Scalars in this group count once a batch, whatever its weight.
PER_EXAMPLE = "per_example"  # In the group "loss", this holds each example's loss.


def _to_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, Mapping):
        raise InvalidValueError(
            f"A diagnostic has two levels, group → name → value, but {name} is a third mapping. "
            "Join the inner names, as in {'loss': {'encoder_kl': ...}}."
        )
    try:
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            return torch.stack([item.detach() for item in value])
        array = np.array(value)
        if array.dtype.kind in "biuf":
            return torch.from_numpy(array.astype(np.float64))
    except (TypeError, ValueError, RuntimeError):
        pass
    raise InvalidTypeError(
        f"{name} must be a number, a rectangular list of numbers, a NumPy array or a tensor, not "
        f"{type(value).__name__} {value!r:.40}. Text goes in log.current_row, from an extension."
    )


def _copy_to(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mean):
        return Mean(_copy_to(value.value, device), _copy_to(value.weight, device))
    if not isinstance(value, Tensor):
        return value
    return value.to(device, dtype_on(device, value.dtype), copy=True)


def checked_weight(weight: Any) -> Weight:
    if isinstance(weight, Tensor) and weight.ndim == 0:
        return weight.detach() if weight.requires_grad else weight
    if type(weight) in (int, float) or isinstance(weight, numbers.Real):
        if weight >= 0:
            return float(weight)
    elif isinstance(weight, Tensor) and weight.numel() == 1:
        return weight.detach().reshape(())
    raise InvalidValueError(f"A weight must be one number, zero or more, not {weight!r:.60}.")


class Mean:
    """A diagnostic value together with what it is a mean over.

    Args:
        value: The mean, as a number or a tensor.
        weight: How much it counts when batches are averaged, such as a number of tokens.

    Example:
        ```python
        {"metric": {"recall": Mean(found / positives, positives)}}
        ```
    """

    __slots__ = ("value", "weight")

    def __init__(self, value: Any, weight: Weight) -> None:
        self.value = _to_tensor(value, "Mean's value")
        self.weight = checked_weight(weight)

    def item(self) -> float:
        """Return the value as a Python number, like a tensor's `item`."""
        return float(mean_of(self))

    __float__ = item

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec)

    def __repr__(self) -> str:
        return f"Mean({self.value!r}, {self.weight!r})"


Leaf = Tensor | Mean


def mean_of(leaf: Leaf) -> Tensor:
    """The mean of all elements, in storage of its own."""
    value = leaf.value if isinstance(leaf, Mean) else leaf
    return value.mean(dtype=widest_float(value)) if value.ndim else value.clone()


def weight_of(group: str, leaf: Leaf, batch_weight: Weight) -> Weight:
    """How much a leaf counts in a mean over batches."""
    if isinstance(leaf, Mean):
        return leaf.weight
    if leaf.ndim:
        return leaf.shape[0]
    return 1 if group == INFO else batch_weight


class _Group(dict[str, Leaf | Media]):
    """The values of one group. What is added later is checked and detached too."""

    def __setitem__(self, name: str, value: Any) -> None:
        if not isinstance(name, str):
            raise InvalidTypeError(f"A diagnostic's names must be strings, not {name!r}.")
        if value is not None:
            is_ready = isinstance(value, (Mean, Media))
            leaf = value if is_ready else _to_tensor(value, f"The value {name!r}")
            super().__setitem__(name, leaf)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value


class Diagnostic(MutableMapping[str, Any]):
    """The values that a batch reports, in two levels: group, then name.

    A value is a number, a list, a NumPy array, a tensor or a `Mean`; `None` is skipped. Values are
    stored as detached tensors. If a value has a first dimension, that dimension runs over the
    examples. A `stoker.media` value is never averaged: the first batch's value is kept.

    Args:
        mapping: The initial values, as `{group: {name: value}}`.

    Example:
        ```python
        Diagnostic({"loss": {"nll": [45.0, 58.0]}, "info": {"batch_size": 2}})
        ```
    """

    def __init__(self, mapping: Mapping[str, Any] | None = None) -> None:
        self._groups: dict[str, _Group] = {}
        if mapping is None:
            return
        if not isinstance(mapping, dict | Mapping):
            raise InvalidTypeError(
                "Diagnostics are a mapping of groups, such as {'metric': {'accuracy': 0.9}}, "
                f"not a {type(mapping).__name__}."
            )
        for group, values in mapping.items():
            self[group] = values

    def __setitem__(self, group: str, values: Any) -> None:
        if values is None:
            return
        if not isinstance(group, str) or not isinstance(values, dict | Mapping):
            raise InvalidValueError(
                f"A diagnostic has two levels, group → name → value, but {group!r} is not a named "
                f"group of values. Put it in one, as in {{'metric': {{{str(group)!r}: ...}}}}."
            )
        leaves = self._groups[group] = _Group()
        for name, value in values.items():
            leaves[name] = value

    def __getitem__(self, group: str) -> Any:
        return self._groups[group]

    def setdefault(self, group: str, default: Any = None) -> Any:
        """Return the values of `group`. If it is missing, first add it with those of `default`."""
        if group not in self._groups:
            self[group] = default or {}
        return self._groups[group]

    def __or__(self, other: Mapping[str, Any]) -> "Diagnostic":
        """Both one's values and the other's, group by group."""
        joined = Diagnostic(self)
        for group, leaves in as_diagnostic(other).items():
            for name, leaf in leaves.items():
                joined.setdefault(group)[name] = leaf
        return joined

    def __delitem__(self, group: str) -> None:
        del self._groups[group]

    def __iter__(self) -> Iterator[str]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def __repr__(self) -> str:
        return f"Diagnostic({self._groups!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ({group: dict(leaves) for group, leaves in self._groups.items()},)

    def __eq__(self, other: object) -> bool:
        def to_python(leaf: Leaf) -> Any:
            if isinstance(leaf, Mean):
                return leaf.value.tolist(), float(leaf.weight)
            return leaf.tolist()

        def plain(diagnostic: Diagnostic) -> dict[tuple[str, str], Any]:
            numbers = {(group, name): to_python(x) for group, name, x in leaves_of(diagnostic)}
            return numbers | media_of(diagnostic)

        return plain(self) == plain(other) if isinstance(other, Diagnostic) else NotImplemented

    def to(self, device: str | int | torch.device) -> "Diagnostic":
        """Return a copy on `device`."""
        place, copy = torch.device(device), Diagnostic()
        for group, leaves in self._groups.items():
            copy[group] = {name: _copy_to(leaf, place) for name, leaf in leaves.items()}
        return copy

    def log(self, writer: Any, global_step: int) -> None:
        """Write the mean of each value to TensorBoard, as `group/name`. Media are left out.

        Args:
            writer: A `SummaryWriter`.
            global_step: The step to write the values at.
        """
        for key, value in means_of(self).items():
            writer.add_scalar(key, value, global_step)


def leaves_of(diagnostic: Diagnostic) -> list[tuple[str, str, Leaf]]:
    """Its numbers."""
    return [
        (group, name, leaf)
        for group in diagnostic
        for name, leaf in diagnostic[group].items()
        if not isinstance(leaf, Media)
    ]


def media_of(diagnostic: Diagnostic) -> dict[tuple[str, str], Media]:
    return {
        (group, name): leaf
        for group in diagnostic
        for name, leaf in diagnostic[group].items()
        if isinstance(leaf, Media)
    }


def with_media(diagnostic: Diagnostic, media: Mapping[tuple[str, str], Media]) -> Diagnostic:
    for (group, name), value in media.items():
        diagnostic.setdefault(group)[name] = value
    return diagnostic


def means_of(diagnostic: Diagnostic) -> dict[str, float]:
    means = {f"{group}/{name}": mean_of(leaf) for group, name, leaf in leaves_of(diagnostic)}
    return dict(zip(means, to_floats(list(means.values())), strict=True))


def as_diagnostic(values: Any) -> Diagnostic:
    # `isinstance` is slow for the subclasses of an abstract class.
    return values if Diagnostic in type(values).__mro__ else Diagnostic(values)
