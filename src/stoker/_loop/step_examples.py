"""The examples of the current step: their indices in the data set, and their losses."""

from typing import Any

import numpy as np

from stoker._algorithms.base import Algorithm, updater_of
from stoker._algorithms.batch_group import batches_in
from stoker._algorithms.step_losses import StepLosses
from stoker._data.examples import Indices, Origin, UnknownExamplesError, indices_of, origin_of
from stoker._data.source import has_distributed_sampler
from stoker._data.stream import DataStream
from stoker._parallel import ranks
from stoker.evaluation import Evaluator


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
        batches = batches_in(self.losses.batch)
        return not self.losses.is_padding and any(batch is not None for batch in batches)

    def indices(self) -> Indices:
        """Those of `origin`, in the order of the step's batches and of their rows."""
        pairs = zip(self._stream.drawn(), batches_in(self.losses.batch), strict=False)
        each = [indices_of(self._stream.data, drawn) for drawn, batch in pairs if batch is not None]
        return each[0] if len(each) == 1 else np.concatenate([np.empty(0, np.int64), *each])

    def indices_for(self, rows: int) -> Indices:
        """`indices`, for what has `rows` rows over the step's micro-batches."""
        indices = self.indices()
        if rows != len(indices):
            raise UnknownExamplesError(
                f"The sampler drew {len(indices)} examples, but the step has {rows} rows. Have the "
                "collate_fn, the model and the evaluator keep one row for each example, in "
                "dimension 0."
            )
        if self._is_split_otherwise():
            raise UnknownExamplesError(
                "The evaluator has a split method of its own, so its micro-batches may be in "
                "another order. Use accumulate in place of micro_batch_size."
            )
        return indices

    def _is_split_otherwise(self) -> bool:
        if not self.updater:
            return False
        forward = self.updater.forward
        evaluator = getattr(forward.pipeline.evaluator, "func", forward.pipeline.evaluator)
        is_own = getattr(type(evaluator), "split", Evaluator.split) is not Evaluator.split
        return is_own and bool(forward.micro_batch_size or forward.eager().shards > 1)


def examples_of(loop: Any) -> StepExamples:
    """They stay out of `MainLoop`'s public members, as nothing of them is public."""
    return loop._step_examples  # noqa: SLF001
