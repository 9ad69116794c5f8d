"""What every kind of data offers the stream."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, DistributedSampler

END: Any = object()  # This takes the place of a batch when the epoch is over.


class ReadOptions(NamedTuple):
    """How a stream is read.

    Attributes:
        training: only training calls `set_epoch`, because scoring may share its dataset.
        resumable: whether a checkpoint may be taken, which is worth some bookkeeping.
        quiet: a replay does not say how far it is.
    """

    training: bool = False
    resumable: bool = False
    quiet: bool = False


class Drawn(NamedTuple):
    """What a map-style loader's batch was made from.

    Attributes:
        indices: the sampler's, or this rank's slice of them.
        places: with a user's `collate_fn`, the `confirmed_places` or a function that gives them.
    """

    indices: Any
    places: Any = None


class Source(ABC):
    """One kind of data, read an epoch at a time.

    Attributes:
        kind: its name in a checkpoint.
        generators: the data's own generators; their state is training's random state too.
        saved_parts: the objects whose `state_dict` it saves.
        faults: what a resume has found to be otherwise than before, until somebody takes it.
        drawn: the fields of the last batch's `Drawn`, if the data has indices.
    """

    kind: str
    generators: list[Any]
    drawn: tuple[Any, Any] | None = None

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.saved_parts: list[Any] = []
        self.faults: list[str] = []

    @abstractmethod
    def begin(self, epoch: int) -> None:
        """Start an epoch, drawing from the random generators as `iter(data)` would."""

    @abstractmethod
    def next(self) -> Any:
        """The next batch, or `END`."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What `resume` needs, beyond the random state of the moment."""

    @abstractmethod
    def resume(self, state: dict[str, Any], epoch: int, position: int | None) -> None:
        """Go to `position` batches into `epoch`, or to just before that epoch if it is `None`."""

    @abstractmethod
    def stop_workers(self) -> bool:
        """End any worker processes. True if the epoch must now be resumed to continue."""


def samplers_of(data: Any) -> Iterator[Any]:
    """A loader's samplers, outermost first."""
    if isinstance(data, DataLoader):
        sampler: Any = data.sampler if data.batch_sampler is None else data.batch_sampler
        while sampler is not None:
            yield sampler
            sampler = getattr(sampler, "sampler", None)


def has_distributed_sampler(data: Any) -> bool:
    return any(isinstance(sampler, DistributedSampler) for sampler in samplers_of(data))


def set_epoch(data: Any, epoch: int) -> None:
    datasets = (*_datasets_in(data), *_datasets_in(getattr(data, "dataset", None)))
    _tell_epoch((*datasets, *samplers_of(data)), epoch)


def _datasets_in(dataset: Any) -> Iterator[Any]:
    """Within `Subset`, `ConcatDataset` and the like. One with `set_epoch` sees to its own parts."""
    yield dataset
    if isinstance(dataset, Dataset) and not hasattr(dataset, "set_epoch"):
        own = getattr(dataset, "__dict__", {})
        several = own.get("datasets")
        several = list(several.values()) if isinstance(several, Mapping) else several
        for inner in (own.get("dataset"), *(several if isinstance(several, list | tuple) else ())):
            if inner is not None:
                yield from _datasets_in(inner)


def set_dataset_epoch(dataset: Any, epoch: int) -> None:
    """For a persistent worker, which has its own copy."""
    _tell_epoch(_datasets_in(dataset), epoch)


def _tell_epoch(parts: Iterable[Any], epoch: int) -> None:
    for part in {id(part): part for part in parts}.values():
        if callable(method := getattr(part, "set_epoch", None)):
            method(epoch)


def count_batches(data: Any) -> int | None:
    """How many batches the data says that it has. Only exhaustion ends an epoch, though."""
    try:
        return len(data)
    except (TypeError, NotImplementedError, OverflowError):
        pass
    if (batches := getattr(data, "num_batches", None)) is not None:
        return int(batches)
    examples, size = getattr(data, "num_examples", None), getattr(data, "batch_size", None)
    return -(-int(examples) // int(size)) if examples is not None and size else None
