"""Running means of diagnostics."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stoker._diagnostics.diagnostic import (
    Diagnostic,
    Leaf,
    Mean,
    Weight,
    as_diagnostic,
    checked_weight,
    leaves_of,
    media_of,
    weight_of,
    with_media,
)
from stoker._errors import InvalidValueError
from stoker._media.base import Media
from stoker._utils.devices import widest_float


class Aggregator:
    """Averages diagnostics over batches, counting every example once.

    A value with a first dimension counts once per row, and keeps its other dimensions. A scalar
    counts `weight` times, or once if it is in the group `info`. A `Mean` brings its own weight.
    Sums stay on the device, in float64 if the device supports it.

    Example:
        ```python
        aggregator = Aggregator()
        for batch in loader:
            loss, diagnostics, output = pipeline(batch)
            aggregator.update(diagnostics, weight=pipeline.weight(batch))
        aggregator.data.log(writer, epoch)
        ```
    """

    def __init__(self) -> None:
        self._sums = WeightedSums()
        self._media: dict[tuple[str, str], Media] = {}

    def initialize(self) -> None:
        """Reset the aggregator."""
        self._sums, self._media = WeightedSums(), {}

    def update(self, diagnostic: Mapping[str, Any], weight: Weight = 1) -> None:
        """Add one batch's values.

        Args:
            diagnostic: A `Diagnostic`, or a dict of the same form.
            weight: How much the batch's scalars count, usually its number of examples.
        """
        diagnostic = as_diagnostic(diagnostic)
        self._sums.add(diagnostic, weight)
        self._media = media_of(diagnostic) | self._media

    @property
    def data(self) -> Diagnostic:
        """A new `Diagnostic` with the means so far."""
        return with_media(self._sums.means(), self._media)


class WeightedSums(dict[tuple[str, str], tuple[Tensor, Weight]]):
    """For each group and name: the weighted sum of its values, and the sum of their weights."""

    def add(self, diagnostic: Mapping[str, Any], weight: Weight) -> None:
        weight, sums = checked_weight(weight), {}
        for group, name, leaf in leaves_of(as_diagnostic(diagnostic)):
            count = weight_of(group, leaf, weight)
            if isinstance(count, Tensor) or count:
                sums[group, name] = _sum(leaf, count)
        self.merge(sums)

    def merge(self, sums: Mapping[tuple[str, str], tuple[Tensor, Weight]]) -> None:
        # All are worked out first, so that a refused update changes nothing.
        self.update({key: self._plus(key, *pair) for key, pair in sums.items()})

    def means(self) -> Diagnostic:
        groups: dict[str, dict[str, Tensor]] = {}
        for (group, name), (total, count) in self.items():
            groups.setdefault(group, {})[name] = total / count
        return Diagnostic(groups)

    def _plus(self, key: tuple[str, str], total: Tensor, count: Weight) -> tuple[Tensor, Weight]:
        if key not in self:
            return total, count
        before, counted = self[key]
        if before.shape != total.shape:
            raise InvalidValueError(
                f"{'/'.join(key)} had the shape {tuple(before.shape)} for each example, and now "
                f"{tuple(total.shape)}. Reduce the dimension that varies before you report it."
            )
        return before + total, counted + count


def _sum(leaf: Leaf, count: Weight) -> tuple[Tensor, Weight]:
    if isinstance(leaf, Tensor) and leaf.ndim:
        return leaf.sum(0, dtype=widest_float(leaf)), count
    value = leaf.value if isinstance(leaf, Mean) else leaf
    value = value.to(widest_float(value))
    if not isinstance(count, Tensor):
        return value * count, count
    count = count.to(value.device, value.dtype, non_blocking=value.is_cuda, copy=True)
    return torch.where(count > 0, value * count, 0.0), count  # A mean over nothing is NaN.
