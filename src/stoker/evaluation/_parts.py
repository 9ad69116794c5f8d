"""Cutting a batch into parts, and gathering their results into the whole batch's.

Micro-batches and `DataParallelPipeline` both work this way.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stoker._diagnostics.aggregator import WeightedSums
from stoker._diagnostics.diagnostic import (
    INFO,
    Diagnostic,
    Leaf,
    Mean,
    leaves_of,
    media_of,
    with_media,
)
from stoker._utils import trees
from stoker._utils.devices import to_floats
from stoker.evaluation._evaluator import Result
from stoker.evaluation._pipeline import Pipeline, split_batch


def cut(pipeline: Pipeline, batch: Any, parts: int) -> tuple[list[Any], list[float]]:
    """At most `parts` pieces of the batch, and their weights."""
    pieces = split_batch(pipeline, batch, parts) if parts > 1 else [batch]
    return pieces, to_floats([pipeline.weight(piece) for piece in pieces])


def gather(
    results: Sequence[Result], pieces: Sequence[Any], weights: Sequence[float], device: torch.device
) -> Result:
    """The result that the uncut batch would have given."""
    if len(results) == 1:
        return results[0]
    total = sum(weights)
    # A part of weight zero has a NaN loss, and 0 × NaN is NaN.
    terms = [r[0].to(device) * (w / total) for r, w in zip(results, weights, strict=True) if w]
    loss = torch.stack(terms).sum() if terms else results[0][0].to(device)
    reports: dict[tuple[str, str], list[tuple[Leaf, float]]] = {}
    for (_, diagnostic, _), weight in zip(results, weights, strict=True):
        for group, name, leaf in leaves_of(diagnostic.to(device)):
            reports.setdefault((group, name), []).append((leaf, weight))
    groups: dict[str, dict[str, Leaf | None]] = {}
    for (group, name), parts in reports.items():
        groups.setdefault(group, {})[name] = _gather_leaf(group, parts, len(results))
    outputs = [trees.move(output, device) for _, _, output in results]
    output = trees.concatenate(outputs, list(map(trees.count_examples, pieces)))
    media = {key: x for result in reversed(results) for key, x in media_of(result[1]).items()}
    return loss, with_media(Diagnostic(groups), media), output


def _gather_leaf(group: str, parts: list[tuple[Leaf, float]], all_parts: int) -> Leaf | None:
    each_example = [leaf for leaf, _ in parts if isinstance(leaf, Tensor) and leaf.ndim]
    if len(each_example) == len(parts) and len({leaf.shape[1:] for leaf in each_example}) == 1:
        return torch.cat(each_example)
    sums = WeightedSums()
    for leaf, weight in parts:
        sums.add({"": {"": leaf}}, weight)
    if not sums:
        return None
    total, count = sums["", ""]
    scalars = all(isinstance(leaf, Tensor) and not leaf.ndim for leaf, _ in parts)
    if scalars and (len(parts) == all_parts or group == INFO):
        return total / count
    return Mean(total / count, count)
