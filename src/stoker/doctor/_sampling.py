"""Reading the user's data without moving it on."""

import contextlib
import itertools
import math
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from stoker._data.fetching import fetcher
from stoker._data.source import samplers_of
from stoker._probing.refusals import UncheckableError
from stoker._probing.sandbox import Sandbox
from stoker._utils import trees

LABEL_KEYS = ("label", "labels", "target", "targets", "y", "class")


@contextlib.contextmanager
def rewound(data: Any) -> Iterator[None]:
    """Afterwards the data, its samplers and all generators are as they were."""
    if isinstance(data, Iterator):
        raise UncheckableError("the data can be read only once. Pass a DataLoader or a list.")
    roots = [] if type(data) in (list, tuple) else [data]  # Reading a list runs no code.
    with warnings.catch_warnings(action="ignore"), Sandbox(*roots, examples=True).run(seed=0):
        yield


def peek(data: Any, count: int, *, rows: int | None = None, in_use: bool = False) -> list[Any]:
    """Up to `count` batches, from all over the epoch if that is cheap; the first is the first.

    Args:
        rows: that many examples of each batch are enough.
        in_use: an epoch is under way, so the data must not be iterated a second time.
    """
    if type(data) in (list, tuple):
        return [data[index] for index in _spread(len(data), count)]
    if (indices := reachable_indices(data)) is not None:
        size, length = data.batch_sampler.batch_size, len(indices)
        if not (taken := min(size, rows or size, length)):
            return []
        with reading(data) as read:
            starts = [index * taken for index in _spread(length // taken, count)]
            picks: list[Sequence[int]] = [range(start, start + taken) for start in starts]
            if type(sampler := _plain_sampler(data)) is WeightedRandomSampler:
                picks = _by_weight(sampler, len(starts), taken)
            elif is_shuffled(data):
                choose = random.Random(0).sample
                picks = [choose(range(length), taken) for _ in starts]
            return [read([indices[place] for place in places]) for places in picks]
    if in_use:
        raise UncheckableError(
            "reading ahead in this data could change the run. Call examine() before training."
        )
    with rewound(data):
        return list(itertools.islice(copy_loader(data, workers=False), count))


def can_peek_in_use(data: Any) -> bool:
    """Whether `peek` can read it while an epoch is under way."""
    return type(data) in (list, tuple) or reachable_indices(data) is not None


def draw(data: Any, count: int, rows: int) -> list[Any]:
    """Up to `count` batches of `rows` examples: at random and none twice, if the data allows."""
    if (indices := reachable_indices(data)) is None:
        return [batch for batch in peek(data, count) if batch is not None]
    picks = pick(indices, count * rows)
    rows = max(1, min(rows, len(picks)))
    with reading(data) as read:
        # Each is copied at once, as a dataset may hand out the same memory again.
        starts = range(0, len(picks) - rows + 1, rows)
        batches = [trees.clone(read(picks[start : start + rows])) for start in starts]
    return [batch for batch in batches if batch is not None]


def pick(indices: Sequence[int], count: int) -> list[int]:
    """The same random choice at each call."""
    places = random.Random(0).sample(range(len(indices)), min(count, len(indices)))
    return [int(indices[place]) for place in places]


@contextlib.contextmanager
def reading(loader: Any) -> Iterator[Callable[[Sequence[int]], Any]]:
    """Gives a function from indices to their batch. What reading changes is restored at the end."""
    with contextlib.nullcontext() if is_fixed(loader) else rewound(loader):
        fetch = fetcher(loader)
        yield lambda indices: fetch([int(index) for index in indices])


def reachable_indices(data: Any) -> Sequence[int] | None:
    """The indices that a loader's sampler may draw, if that is known without asking it."""
    sampler = _plain_sampler(data)
    if type(sampler) in (SequentialSampler, RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is SubsetRandomSampler:
        indices = sampler.indices
        return indices if not len(indices) or hasattr(indices[0], "__index__") else None
    if type(sampler) is WeightedRandomSampler:
        weights = sampler.weights
        return range(len(weights)) if weights.all() else weights.nonzero()[:, 0].tolist()
    if type(sampler) is DistributedSampler:
        length = len(sampler.dataset)  # type: ignore[arg-type]
        if sampler.shuffle:
            return range(length)
        return range(sampler.rank, min(length, sampler.total_size), sampler.num_replicas)
    return None


def copy_loader(data: Any, *, workers: bool) -> Any:
    """A loader like `data` that has no position and no workers to share with it."""
    if not isinstance(data, DataLoader) or (
        type(data).__iter__ is not DataLoader.__iter__ and not hasattr(data, "state_dict")
    ):
        return data
    options: dict[str, Any] = {"collate_fn": data.collate_fn}
    if isinstance(data.dataset, torch.utils.data.IterableDataset):
        options |= {"batch_size": data.batch_size, "drop_last": data.drop_last}
    elif data.batch_sampler is None:
        options |= {"batch_size": None, "sampler": data.sampler}
    else:
        options |= {"batch_sampler": data.batch_sampler}
    if workers and data.num_workers:
        names = ("num_workers", "worker_init_fn", "multiprocessing_context", "timeout")
        options |= {name: getattr(data, name) for name in names}
    return DataLoader(data.dataset, **options)


def is_shuffled(data: Any) -> bool:
    return any(
        "Random" in type(sampler).__name__ or getattr(sampler, "shuffle", None) is True
        for sampler in samplers_of(data)
    )


def is_fixed(loader: Any) -> bool:
    """Whether reading it runs none of the user's code, so that an example is always the same."""
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) is TensorDataset and loader.collate_fn is default_collate


def tensors_of(tree: Any) -> list[Tensor]:
    """The ordinary tensors in it that have a dimension."""
    found = [leaf for leaf in trees.leaves(tree) if isinstance(leaf, Tensor)]
    return [t for t in found if t.ndim and t.numel() and t.layout == torch.strided]


def labels_of(batch: Any) -> Tensor | None:
    """The batch's class labels, one for each example, if it has any."""
    labels = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None
    if isinstance(batch, Mapping):
        labels = next((batch[key] for key in LABEL_KEYS if key in batch), None)
    if not isinstance(labels, Tensor) or not labels.ndim or not labels.numel():
        return None
    if labels.is_floating_point():
        if not ((labels == 0) | (labels == 1)).all():
            return None
        if labels.ndim == 2 and labels.shape[1] > 1 and (labels.sum(1) == 1).all():
            return labels.argmax(1)
    return labels.flatten().long() if labels.numel() == len(labels) else None


def _plain_sampler(data: Any) -> Any:
    """The sampler, if nothing else decides which examples form a batch."""
    if not isinstance(data, DataLoader) or type(data).__iter__ is not DataLoader.__iter__:
        return None
    return data.batch_sampler.sampler if type(data.batch_sampler) is BatchSampler else None


def _by_weight(sampler: WeightedRandomSampler, count: int, rows: int) -> list[Sequence[int]]:
    """Batches of places among the examples that have a weight."""
    bounds = sampler.weights[sampler.weights != 0].cpu().cumsum(0)
    drawn = torch.from_numpy(np.random.default_rng(0).random((count, rows))) * bounds[-1]
    return list(torch.searchsorted(bounds, drawn).tolist())


def _spread(length: int, count: int) -> list[int]:
    """Not quite evenly, or batches that take turns could all be of one kind."""
    stride = max(1, math.ceil(length / count))
    starts = enumerate(range(0, length, stride))
    return [min(start + index // 2 % stride, length - 1) for index, start in starts]
