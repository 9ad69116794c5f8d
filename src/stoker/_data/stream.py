"""The user's data as one stream of batches that can stop anywhere and continue."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch.utils.data import Dataset

from stoker._data import sharding
from stoker._data.attributes import put_attributes
from stoker._data.feed_tuner import FeedOptions, FeedTuner
from stoker._data.indexed import IndexedSource, has_exact_length, is_indexed
from stoker._data.iterables import ReplayedSource, StatefulSource, has_shuffle_buffer, state_owner
from stoker._data.sharding import BatchShard
from stoker._data.source import (
    END,
    Drawn,
    ReadOptions,
    Source,
    count_batches,
    has_distributed_sampler,
)
from stoker._errors import InvalidTypeError, InvalidValueError, warn
from stoker._parallel import ranks
from stoker._reachable.kinds import is_stokers

_NOTHING: Any = ...  # No batch has been read ahead. `None` would be a valid batch.


def require_batches(data: Any, role: str) -> None:
    examples = isinstance(data, Dataset) and not isinstance(data, Iterable)
    iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if examples or not iterable or isinstance(data, str | bytes | dict | type):
        raise InvalidTypeError(
            f"The {role} must be an iterable of batches, not a {type(data).__name__}. "
            "Wrap a dataset in torch.utils.data.DataLoader(dataset, batch_size=...)."
        )


def _choose_source(data: Any, shard: BatchShard | None, options: ReadOptions) -> Source:
    owner = state_owner(data)
    if is_indexed(data) and owner is not data:
        return IndexedSource(data, shard, options)
    if owner is not None and not has_shuffle_buffer(data):
        return StatefulSource(data, options)
    source = ReplayedSource(data, options)
    if owner is not None:
        source.kind = StatefulSource.kind  # Earlier runs on such data have recorded that kind.
    return source


def _copied(indices: Any) -> Any:
    """A sampler may reuse its list or array. It may also give a generator, which has no copy."""
    if hasattr(indices, "tolist"):
        return indices.tolist()
    return indices.copy() if isinstance(indices, list) else indices


class EpochState(Protocol):
    """Keeps what the data's objects hold beside their position, for the replay of an epoch."""

    def begin_epoch(self) -> None: ...

    def replaying(self) -> AbstractContextManager[None]: ...

    def look_again(self) -> None: ...


class DataStream:
    """Reads `data` an epoch at a time; with several ranks, this rank's shard of each batch.

    Attributes:
        position: the batches given in this epoch; `None` between epochs.
        epoch_state: set it if a checkpoint may be taken.
        tuner: what chooses how the batches are loaded, once `tune` has been called.
    """

    def __init__(
        self, data: Any, shard: Any, batch_shard: BatchShard, options: ReadOptions
    ) -> None:
        self._training = training = options.training
        self._shard: BatchShard | None = None
        self._compares_batch = False  # The next batch tells if all ranks read the same data.
        if ranks.world_size() > 1 and shard is not False and not has_distributed_sampler(data):
            self._shard = batch_shard
            if is_indexed(data):
                sharding.require_same_loader(data)
            elif training and shard == "auto" and not isinstance(data, list | tuple):
                raise sharding.cannot_shard_error(data)
            else:
                self._compares_batch = True
        self.data = data
        self.source = _choose_source(data, self._shard, options)
        self._shards_after_loading = not getattr(self.source, "slices", False)
        self._may_end_unevenly = False  # If so, each batch costs an all-reduce.
        self.position: int | None = None
        self.epoch_state: EpochState | None = None
        self.tuner: FeedTuner | None = None
        self._to_resume: dict[str, Any] | None = None
        self._peeked = _NOTHING
        self._has_given = False
        self._group: list[Drawn] | None = None
        self._owes_end = False  # The epoch ended within a group, and `END` has yet to be given.

    @property
    def is_shared(self) -> bool:
        return self._shard is not None

    @property
    def is_padding(self) -> bool:
        return self._shard is not None and self._shard.is_padding

    def tune(self, device: torch.device, group: int, readers: Iterable[Any]) -> None:
        """Look for a faster way to load, during the next batches. It comes before a state's load.

        Args:
            group: how many batches a step takes.
            readers: all that get the batches. Only Stoker's own are known to take them on `device`.
        """
        state = self.tuner.state_dict() if self.tuner else {"seeded": not self._has_given}
        options = FeedOptions(device, group, may_move=all(map(is_stokers, readers)))
        self.tuner = FeedTuner(self.data, self.source, options)
        self.tuner.load_state_dict(state)

    def next(self, epoch: int) -> Any:
        """The next batch of `epoch`, or `END` once."""
        if self.tuner:
            self.tuner.before_batch()
        batch = self._read(epoch) if self._peeked is _NOTHING else self._peeked
        self._peeked = _NOTHING
        if batch is not END:
            self.position = (self.position or 0) + 1
            self._has_given = True
            if self.tuner:
                self.tuner.after_batch()
            return batch
        if self._owes_end:
            self._owes_end = False
            return END
        given, self.position = self.position, None
        # When scoring data that is already sharded, a rank may have none.
        if not given and (self._training or self._shard or ranks.world_size() == 1):
            raise self._empty_error()
        return END

    def next_group(self, epoch: int, size: int) -> tuple[Any, bool]:
        """A list of up to `size` batches, or `END` once; and whether it is only padding."""
        own: list[Any] = []
        padding: list[Any] = []
        self._group = []
        while len(own) + len(padding) < size:
            if (batch := self.next(epoch)) is END:
                if not (own or padding):
                    return END, False
                self._peeked, self._owes_end = END, True
                break
            (padding if self.is_padding else own).append(batch)
            for indices, places in self._last_drawn():
                self._group.append(Drawn(_copied(indices), places))
        return own or padding, not own

    def drawn(self) -> list[Drawn]:
        """What each batch of the last step was made from. Padding has no part in it."""
        return self._last_drawn() if self._group is None else self._group

    def is_exhausted(self, epoch: int) -> bool:
        """Whether the epoch has no batch left. Only data at its stated length is asked."""
        if self._owes_end:
            return True
        at_length = bool(self.position) and self.position == count_batches(self.data)
        if self._may_end_unevenly or (self._to_resume and ranks.world_size() > 1):
            at_length = any(ranks.all_gather(at_length))
        if at_length and self._peeked is _NOTHING:
            self._peeked = self._read(epoch)
        return at_length and self._peeked is END

    def one_pass(self) -> Iterator[Any]:
        """All batches, with `None` in place of padding."""
        self.position = None
        while (batch := self.next(0)) is not END:
            yield None if self.is_padding else batch

    def state_dict(self) -> dict[str, Any]:
        state = self._to_resume or {"position": self.position, "source": self.source.state()}
        state = {key: value for key, value in state.items() if key not in ("owes_end", "feeding")}
        if self.tuner:
            state["feeding"] = self.tuner.state_dict()
        return state | {"owes_end": True} if self._owes_end else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """An empty state starts the epoch over.

        Skipping is left until a batch is wanted, because a finished run wants none.
        """
        self._to_resume, self.position = state or None, state.get("position")
        if self.tuner and state:
            self.tuner.load_state_dict(state.get("feeding", {}))
        self._owes_end = state.get("owes_end", False)
        self._peeked = END if self._owes_end else _NOTHING

    def close(self, *, keep_position: bool = False) -> None:
        """End the workers. A later `next` continues from here if `keep_position`."""
        try:
            has_workers = keep_position and getattr(self.data, "num_workers", False)
            state = self.state_dict() if has_workers else None
        finally:
            self._group = None
            must_resume = self.source.stop_workers()
            if self.tuner:
                self.tuner.close()
        if must_resume:
            self._to_resume = state

    def _last_drawn(self) -> list[Drawn]:
        return [Drawn(*self.source.drawn)] if self.source.drawn and not self.is_padding else []

    def _read(self, epoch: int) -> Any:
        if self._training and ranks.world_size() > 1 and (self._to_resume or self.position is None):
            self._may_end_unevenly = not self._ends_evenly()
            self._compares_batch = self.is_shared and not is_indexed(self.data)
        if self._to_resume:
            state, self._to_resume = self._to_resume, None
            self._resume(state["source"], epoch)
        if self.position is None:
            if self.epoch_state:
                self.epoch_state.begin_epoch()
            self.source.begin(epoch)
            self.position = 0
        return self._shard_of(self.source.next())

    def _resume(self, state: dict[str, Any], epoch: int) -> None:
        if "own" in state and isinstance(self.source, ReplayedSource):
            self.source = StatefulSource(self.data, self.source.options)
            if self.position is not None:
                self.source.faults.append(
                    "The checkpoint holds the stream's position, but not its shuffle buffer."
                )
        keeper = None if self.position is None else self.epoch_state
        attributes = state.get("attributes", {"start": {}, "now": {}})
        with keeper.replaying() if keeper else nullcontext():
            put_attributes(self.data, attributes["start"])
            if keeper and attributes["start"]:
                keeper.begin_epoch()
            self.source.resume(state, epoch, self.position)
        put_attributes(self.data, attributes["now"])
        if self.epoch_state:
            self.epoch_state.look_again()

    def _ends_evenly(self) -> bool:
        """Whether all ranks are sure to get the same number of batches."""
        if self._shard and is_indexed(self.data):
            return True
        lengths = set(ranks.all_gather(len(self.data) if has_exact_length(self.data) else None))
        return len(lengths) == 1 and None not in lengths

    def _shard_of(self, batch: Any) -> Any:
        if self._compares_batch:
            self._compares_batch = False
            if sharding.differs_between_ranks(None if batch is END else batch):
                if self._training:
                    raise sharding.other_data_error()
                self._shard = None
        if self._may_end_unevenly:
            ended, going = ranks.all_reduce_max([batch is END, batch is not END])
            if ended and going and ranks.is_main():
                warn(
                    "The processes' data differ in length. An epoch ends when the first of them "
                    "runs out, and the others' remaining batches are left out."
                )
            batch = END if ended else batch
        if self._shard and self._shards_after_loading and batch is not END:
            return self._shard.cut(batch)
        return batch

    def _empty_error(self) -> InvalidValueError:
        role = "training data" if self._training else "data to evaluate"
        if self._has_given or isinstance(self.data, Iterator):
            return InvalidValueError(
                f"The {role} is exhausted: a generator or iterator can be read only once. Pass "
                "something that starts afresh each time, such as a list or a DataLoader."
            )
        drops = getattr(self.data, "drop_last", False)
        hint = " With drop_last=True it needs a whole batch." if drops else ""
        return InvalidValueError(f"The {role} is empty: it gave no batch.{hint}")
