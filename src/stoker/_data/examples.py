"""From what a sampler has drawn to the indices of the dataset."""

import array
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, Subset, default_convert

from stoker._data.indexed import IndexedSource
from stoker._data.source import Drawn, Source, count_batches
from stoker._errors import InvalidValueError

Indices = NDArray[np.int64]


class UnknownExamplesError(InvalidValueError):
    """Its text is whole sentences, with the cause and the fix."""


class Origin(NamedTuple):
    """The dataset that the indices are of, and how many examples it has."""

    dataset: Any
    size: int


def origin_of(data: Any, source: Source) -> Origin:
    """It raises for data whose examples have no indices."""
    if not isinstance(source, IndexedSource):
        kind = type(data.dataset if type(data) is DataLoader else data).__name__
        problem = f"The training data, a {kind}, gives batches without indices"
    elif data.batch_sampler is None and not isinstance(data.sampler, BatchSampler):
        problem = "With batch_size=None, the loader's indices are those of whole batches"
    elif data.batch_sampler is None and data.collate_fn is not default_convert:
        problem = "With batch_size=None, the collate_fn gets no single examples, and is not checked"
    elif (size := count_batches(dataset := _underlying(data.dataset))) is None:
        problem = f"The dataset, a {type(dataset).__name__}, has no length"
    else:
        return Origin(dataset, size)
    raise UnknownExamplesError(
        f"{problem}. Examples have indices in a plain DataLoader(dataset, batch_size=...) over a "
        "map-style dataset."
    )


def keys_of(drawn: Drawn) -> list[Any]:
    """For each row of a batch, what the sampler gave. The list is a new one."""
    keys, places = drawn
    keys = keys.tolist() if hasattr(keys, "tolist") else list(keys)
    if places is None:
        return keys
    if not (places := places() if callable(places) else places):
        raise UnknownExamplesError(
            "The collate_fn drops, repeats or reorders examples, or leaves too few of their "
            "values as they were to show that it does not. Have it keep their order, and pass "
            "on something that tells them apart, such as an id."
        )
    return [keys[place] for place in places]


def indices_of(loader: Any, keys: list[Any]) -> Indices:
    """The indices in the dataset of `origin_of`. The keys may be those of many batches."""
    try:
        indices = np.asarray(array.array("q", keys))
    except TypeError:
        raise UnknownExamplesError(
            "The sampler gives keys that are not whole numbers. Give the dataset indices from 0."
        ) from None
    return _within(loader.dataset, indices)


def _is_plain(dataset: Any, kind: type) -> bool:
    """A subclass that reads in its own way is a dataset of its own."""
    own, methods = type(dataset), ("__getitem__", "__getitems__")
    return own is kind or (
        issubclass(own, kind)
        and all(getattr(own, name, None) is getattr(kind, name, None) for name in methods)
    )


def _underlying(dataset: Any) -> Any:
    if _is_plain(dataset, Subset):
        return _underlying(dataset.dataset)
    if _is_plain(dataset, ConcatDataset):
        first, others = _underlying(dataset.datasets[0]), dataset.datasets[1:]
        if all(_underlying(other) is first for other in others):  # They may be its folds.
            return first
    return dataset


def _within(dataset: Any, indices: Indices) -> Indices:
    if len(indices) and indices.min() < 0:
        indices = indices % len(dataset)
    if _underlying(dataset) is dataset:
        return indices
    if isinstance(dataset, Subset):
        chosen = dataset.indices
        if isinstance(chosen, Tensor | np.ndarray):
            chosen = chosen.cpu().numpy() if isinstance(chosen, Tensor) else chosen
            return _within(dataset.dataset, chosen[indices].astype(np.int64))
        return _within(dataset.dataset, np.array([chosen[n] for n in indices.tolist()], np.int64))
    starts = [0, *dataset.cumulative_sizes]
    parts, result = np.searchsorted(starts, indices, "right") - 1, np.empty_like(indices)
    for part in np.unique(parts):
        own = parts == part
        result[own] = _within(dataset.datasets[part], indices[own] - starts[part])
    return result
