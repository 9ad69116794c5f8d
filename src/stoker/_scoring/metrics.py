"""Metrics with `update`, `compute` and `reset`, such as torchmetrics', over all ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stoker._compat.metrics import merge_metric_states, torchmetrics_in, without_metric_sync
from stoker._media.base import Media
from stoker._parallel import ranks
from stoker._utils import trees
from stoker._utils.devices import CPU


class Metrics:
    """One pass's metrics.

    torchmetrics' own synchronization hangs or fails when processes have seen different numbers of
    batches, or none, so their states are merged here. Other metrics' inputs are pooled instead.
    """

    def __init__(self, named: dict[str, Any], device: torch.device) -> None:
        self._named, self._device = named, device
        self._kept: list[Any] = []
        self._updated = False
        shared = ranks.world_size() > 1
        self._pooled = [m for m in named.values() if shared and not torchmetrics_in(m)]
        for metric in named.values():
            metric.reset()
            if isinstance(metric, nn.Module):
                metric.to(device)

    def update(self, inputs: tuple[Any, ...]) -> None:
        if inputs and isinstance(inputs[0], Tensor) and not inputs[0].numel():
            return  # All targets are ignored, which torchmetrics cannot take.
        self._updated = True
        if self._pooled:
            self._kept.append(trees.move(inputs, CPU))
        for metric in self._named.values():
            if not any(metric is pooled for pooled in self._pooled):
                metric.update(*inputs)

    def compute(self) -> dict[str, Any]:
        """The scores, by key. All ranks call it, and get the same."""
        if not self._named:
            return {}
        parts = [part for metric in self._named.values() for part in torchmetrics_in(metric)]
        if ranks.world_size() == 1:
            return self._scores(parts)
        states = trees.move([part.metric_state for part in parts], CPU)
        everyone = ranks.all_gather((states, self._kept) if self._updated else None)
        leader = next((rank for rank, report in enumerate(everyone) if report), 0)
        scores = None
        if ranks.rank() == leader:  # Some metrics learn their mode in `update`.
            reports = [trees.move(report, self._device) for report in everyone if report]
            for part, *all_states in zip(parts, *(states for states, _ in reports), strict=True):
                merge_metric_states(part, all_states)
            for metric in self._pooled:
                for inputs in (inputs for _, kept in reports for inputs in kept):
                    metric.update(*inputs)
            scores = self._scores(parts)
        return ranks.all_gather(scores)[leader] or {}

    def _scores(self, parts: list[Any]) -> dict[str, Any]:
        with without_metric_sync(parts):
            return _flattened("metric", {name: m.compute() for name, m in self._named.items()})


def _flattened(key: str, value: Any) -> dict[str, Any]:
    """A metric's result as numbers: one for each class, say, if it has several."""
    if isinstance(value, Tensor):
        value = value.squeeze().tolist()
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {k: v for name, item in items for k, v in _flattened(f"{key}/{name}", item).items()}
    return {key: value if isinstance(value, Media) else float(value)}
