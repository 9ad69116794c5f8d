"""Sharding each batch across ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from stoker._data.source import count_batches, samplers_of
from stoker._data.workers import worker_options
from stoker._errors import InvalidValueError, warn
from stoker._parallel import ranks
from stoker._parallel.base import Parallelism
from stoker._utils import trees

Splitter = Callable[[Any, int], list[Any]]
SHARD_CHOICES = ("auto", True, False)


@dataclass
class BatchShard:
    """Takes this rank's even slice of each batch.

    If a batch has fewer examples than ranks, the spare ranks get a duplicate slice as padding,
    which must have zero weight.

    Attributes:
        split: cuts a batch that has been loaded whole.
        min_size: no slice has fewer examples than this, if the batch has as many.
        is_padding: whether the last slice that was taken is padding.
    """

    split: Splitter
    parallelism: Parallelism
    min_size: int = 1
    is_padding: bool = False

    def slice_of(self, indices: Any) -> tuple[Any, bool]:
        slices = trees.even_slices(len(indices), self._shard_count(len(indices)))
        rows, is_padding = self._for_this_rank(slices)
        return indices[rows], is_padding

    def take(self, indices: Any) -> Any:
        shard, self.is_padding = self.slice_of(indices)
        return shard

    def cut(self, batch: Any) -> Any:
        shards = self.split(batch, self._shard_count(trees.count_examples(batch)))
        shard, self.is_padding = self._for_this_rank(shards)
        return shard

    def _for_this_rank(self, shards: list[Any]) -> tuple[Any, bool]:
        rank = self.parallelism.data_rank
        return (shards[rank], False) if rank < len(shards) else (shards[0], True)

    def _shard_count(self, examples: int) -> int:
        return max(1, min(self.parallelism.data_size, examples // self.min_size))


def differs_between_ranks(description: Any) -> bool:
    return len(set(ranks.all_gather(trees.fingerprint(description)))) > 1


def require_same_loader(loader: DataLoader[Any]) -> None:
    dataset = loader.dataset
    subsets = [s.indices for s in samplers_of(loader) if type(s) is torch_data.SubsetRandomSampler]
    while isinstance(dataset, torch_data.Subset):
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    chosen = [rows if isinstance(rows, Tensor) else np.asarray(rows) for rows in subsets]
    if differs_between_ranks([count_batches(loader), count_batches(dataset), chosen]):
        raise other_data_error()


def other_data_error() -> InvalidValueError:
    return InvalidValueError(
        "The processes hold different data, so they cannot each take a slice of the same batch. "
        "Give whatever splits or shuffles the data a seeded generator of its own, as in "
        "random_split(..., generator=torch.Generator().manual_seed(0)): the global generators "
        "differ between processes. If each is meant to have data of its own, pass shard=False."
    )


def cannot_shard_error(data: Any) -> InvalidValueError:
    return InvalidValueError(
        f"Stoker cannot tell how to split this {type(data).__name__} across {ranks.world_size()} "
        "processes. Pass shard=False if each process already reads its own part, or shard=True if "
        "all read the same batches and each should keep a slice. A DataLoader over a map-style "
        "dataset needs neither."
    )


def without_padding(data: Any, slices: int) -> Any:
    """For scoring: a `DistributedSampler` repeats or drops examples, so use the whole dataset."""
    batches: Any = data.batch_sampler
    sampler = next(s for s in samplers_of(data) if isinstance(s, DistributedSampler))
    plain = (type(data), type(batches), type(sampler))
    if plain != (DataLoader, BatchSampler, DistributedSampler) or batches.sampler is not sampler:
        examples = count_batches(sampler.dataset) or 0
        if examples % sampler.num_replicas and ranks.is_main():
            warn(
                f"A DistributedSampler pads or drops examples to share out {examples}, and Stoker "
                "cannot undo that in this loader, so its results are slightly off. Leave that "
                "sampler out: Stoker splits the batches itself."
            )
        return data
    options = worker_options(data) | {"collate_fn": data.collate_fn}
    return DataLoader(data.dataset, batches.batch_size * slices, **options)
