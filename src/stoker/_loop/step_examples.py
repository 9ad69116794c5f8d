"""The examples of the current step: their indices in the dataset, and their losses."""

from typing import Any

from stoker._algorithms.base import Algorithm, updater_of
from stoker._algorithms.batch_group import BatchGroup, batches_in
from stoker._algorithms.step_losses import StepLosses
from stoker._data.examples import (
    Indices,
    Origin,
    UnknownExamplesError,
    indices_of,
    keys_of,
    origin_of,
)
from stoker._data.source import has_distributed_sampler
from stoker._data.stream import DataStream
from stoker._parallel import ranks
from stoker.evaluation import Evaluator, Pipeline


class StepExamples:
    """For this rank, during one call of `run()`. Its methods raise `UnknownExamplesError`."""

    def __init__(self, algorithm: Algorithm, stream: DataStream, losses: StepLosses) -> None:
        self._stream, self.losses = stream, losses
        self.updater = updater_of(algorithm)

    @property
    def is_same_on_all_ranks(self) -> bool:
        """Whether an index is known to mean the same example on every rank."""
        stream = self._stream
        return ranks.world_size() == 1 or stream.is_shared or has_distributed_sampler(stream.data)

    def origin(self) -> Origin:
        return origin_of(self._stream.data, self._stream.source)

    def has_any(self) -> bool:
        """False if this rank has only padding, or batches that are `None`."""
        batch = self.losses.batch
        if type(batch) is BatchGroup and all(each is None for each in batch):
            return False
        return batch is not None and not self.losses.is_padding

    def indices(self, rows: int | None = None) -> Indices:
        """Those of `origin`, in the order of the step's batches and of their rows."""
        return indices_of(self._stream.data, self.keys(rows))

    def keys(self, rows: int | None = None) -> list[Any]:
        """What `indices_of` takes. With `rows`, they must fit so many rows of the step's passes."""
        keys = []
        for drawn, batch in zip(self._stream.drawn(), batches_in(self.losses.batch), strict=False):
            if batch is not None:
                keys += keys_of(drawn)
        if rows is None:
            return keys
        if rows != len(keys):
            raise UnknownExamplesError(
                f"The sampler drew {len(keys)} examples, but the step has {rows} rows. Have the "
                "collate_fn, the model and the evaluator keep one row for each example, in "
                "dimension 0."
            )
        if self._is_split_otherwise():
            raise UnknownExamplesError(
                "The evaluator has a split method of its own, so its micro-batches may be in "
                "another order. Use accumulate in place of micro_batch_size."
            )
        return keys

    def at_little_cost(self) -> tuple[list[Any], list[Any]] | None:
        """The `keys` and the `deferred` part of the plainest step, where each call would show."""
        losses = self.losses
        if type(losses.batch) is BatchGroup or losses.is_padding:
            return None
        if (part := losses.deferred()) is None:
            return None
        keys, places = self._stream.source.drawn or (None, None)
        if places is None and type(keys) is list and len(keys) == part.inputs[1].shape[0]:
            return keys.copy(), [part]
        return None

    def _is_split_otherwise(self) -> bool:
        forward = self.updater.forward if self.updater else None
        if not forward or not (forward.micro_batch_size or type(forward.pipeline) is not Pipeline):
            return False
        evaluator = getattr(forward.pipeline.evaluator, "func", forward.pipeline.evaluator)
        is_own = getattr(type(evaluator), "split", Evaluator.split) is not Evaluator.split
        return is_own and bool(forward.micro_batch_size or forward.eager().shards > 1)
