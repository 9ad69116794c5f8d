"""The state that is in nobody's `state_dict`: saving it, bringing it back, and naming the rest."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

from stoker._errors import warn
from stoker._reachable.baseline import ABSENT, Change, value_at
from stoker._reachable.decoding import fill
from stoker._reachable.digests import ARRAYS, digest
from stoker._reachable.kinds import is_a
from stoker._reachable.places import Place
from stoker._reachable.values import UnsaveableError, ValueEncoder
from stoker._resume.inventory import Inventory, RunObjects, has_state_dict, owner_of
from stoker._resume.reasons import Reason
from stoker._resume.records import Record, Records, assign
from stoker._resume.trainable import PendingGradients, Trainable
from stoker._resume.triage import Saved, triage
from stoker._utils import trees

_CACHE_SAMPLES, _LARGE_BYTES = 8, 2**26
_CHECKED = (Reason.UNCLEAR, Reason.STATE, Reason.STRUCTURE)


class LostState(NamedTuple):
    """Something that a resume did not bring back. If it is not `certain`, it may be no state."""

    text: str
    certain: bool


class HiddenState:
    """Watches a run's objects from its start, and saves what training changes in them."""

    def __init__(self, objects: RunObjects) -> None:
        self.inventory = Inventory(objects)
        self.gradients = PendingGradients(objects.algorithm)
        self._records = Records(self.inventory)
        self._trainable = Trainable(objects.algorithm, self.inventory)
        self._epoch_start: dict[str, Any] = {"values": {}, "states": {}}
        self._restored: dict[str, Record] = {}
        self._missing: dict[str, Record] = {}
        self._cache_samples: list[Record] = []
        self._has_warned = False

    def capture(self) -> dict[str, Any]:
        inventory, records = self.inventory, self._records
        states, failed = self._states(inventory.stateful)
        changes = inventory.data.changes()
        saved, left_out = triage(changes + inventory.rest.changes(), inventory)
        saved = [each for each in saved if not self._is_in_owners_state(each.change)]
        self._warn_of_size(saved)
        # What has first changed in this epoch began it with its first value.
        later = [c for c in changes if c.name not in self._epoch_start["values"]]
        firsts = [
            c._replace(value=c.first) for c in later if c.first is not ABSENT or not c.in_place
        ]
        start = records.of_saved(triage(firsts, inventory).saved) | self._epoch_start["values"]
        missing = {f"{p.path} hooks": records.of_hooked_tensor(p) for p in inventory.newly_hooked()}
        for change, reason in left_out + failed:
            if reason in _CHECKED:
                is_iterator = {"iterator": is_a(change.value, Iterator)}
                missing[change.name] = records.of_left_out(change, reason) | is_iterator
        return {
            "values": records.of_saved(saved),
            "states": states,
            "epoch_start": {"values": start, "states": self._epoch_start["states"]},
            "trainable": self._trainable.state_dict(),
            "gradients": self.gradients.state_dict(),
            "left_out": self._missing | missing,
            "caches": [x for c, why in left_out if why is Reason.CACHE for x in self._samples(c)],
        }

    def load(
        self,
        state: Mapping[str, Any],
        live: Collection[int],
        *,
        other_data: bool,
        other_batches: bool,
    ) -> None:
        """It comes before the algorithm's own load, which may need buffers and groups in place.

        Args:
            live: the ids of objects that are at the checkpoint's step already. They keep any edits.
            other_data: the training data is not the checkpoint's.
            other_batches: the batches may have another size now.
        """

        def fits(record: Record) -> bool:
            is_carried = other_batches and not record["in_place"] and "persistent" not in record
            if is_carried and any(
                is_a(x, Tensor) and x.ndim for x in trees.leaves(record.get("value"))
            ):
                return False
            return not (other_data and record["root"] == "data")

        def to_load(records: Mapping[str, Record], *, whole: bool = False) -> dict[str, Record]:
            places = {name: self._records.resolve(record) for name, record in records.items()}
            owners = {name: p and (p if whole else owner_of(p)).value for name, p in places.items()}
            return {
                name: r for name, r in records.items() if fits(r) and id(owners[name]) not in live
            }

        self._records.note_moved(state["values"])
        self._restored, self._missing = to_load(state["values"]), to_load(state["left_out"])
        self._cache_samples = list(filter(fits, state["caches"]))
        if not other_data:
            self._epoch_start = state["epoch_start"]
        self._records.put(self._restored)
        self._trainable.load_state_dict(state["trainable"], live)
        self.gradients.load_state_dict(state["gradients"])
        self._records.load_states(to_load(state["states"], whole=True))

    def undo(self) -> None:
        """Restore what a checkpoint would save, as it was at the start.

        An earlier checkpoint says nothing of what has first changed after it.
        """
        inventory = self.inventory
        saved, _ = triage(inventory.data.changes() + inventory.rest.changes(), inventory)
        for change, _, _ in saved:
            if not self._is_in_owners_state(change):
                _take_back(change)
        self._trainable.undo()

    def after_load(self) -> None:
        """Compare all that was restored with what was saved, now that all else has loaded."""
        records = self._records
        records.put({name: r for name, r in self._restored.items() if not records.matches(r)})
        for name, record in self._restored.items():
            if not records.matches(record):
                text = f"`{record['path']}` changed during training, and could not be restored."
                is_there = records.resolve(record) is not None
                self._missing[name] = record | {"value": None, "text": text, "certain": is_there}
        self._restored = {}
        self.look_again()

    def look_again(self, *, after_steps: bool = False) -> None:
        """Forget what the script, a replay or a step has made again as it was."""
        for name, record in list(self._missing.items()):
            # An iterator that steps have moved on only happens to look the same.
            if not (after_steps and record.get("iterator")) and self._records.matches(record):
                del self._missing[name]

    def lost_state(self) -> list[LostState]:
        """What has not come back. It stays in the checkpoints until `forget_lost_state`."""
        return [LostState(record["text"], record["certain"]) for record in self._missing.values()]

    def forget_lost_state(self) -> None:
        self._missing = {}

    def moved(self) -> list[str]:
        """The names of all that training has changed, as of the last `capture`."""
        return [*self.inventory.data.moved, *self.inventory.rest.moved]

    def owners(self) -> list[Any]:
        """The objects whose state it keeps."""
        changes = self.inventory.data.changes() + self.inventory.rest.changes()
        places = [*(owner_of(change.place) for change in changes), *self.inventory.stateful]
        return [place.value for place in places] + self._trainable.switched()

    def take_over(self, earlier: "HiddenState") -> None:
        """The loop has got other data or extensions. What has changed so far is still state."""
        state = earlier.capture()
        self._records.note_moved(state["values"])
        self._trainable.note_moved(state["trainable"])

    def refilled_otherwise(self) -> list[LostState]:
        """The caches that hold other values than before, as far as they have filled again."""
        waiting, spoilt = [], {}
        for record in self._cache_samples:
            place, entry, key = self._records.resolve(record), None, record["item"]
            with suppress(LookupError, TypeError):
                cache: Any = value_at(place) if place else ()
                entry = dict.get(cache, key) if is_a(cache, dict) else cache[key]
            if entry is None:
                waiting.append(record)
            elif _digest_of_entry(entry) != record["digest"]:
                spoilt[record["path"]] = LostState(
                    f"`{record['path']}` looks like a cache, so it is in no checkpoint, but it has "
                    "filled again with other values. Cache only what is not random, or give its "
                    "owner a `state_dict`.",
                    True,
                )
        self._cache_samples = [] if spoilt else waiting
        return list(spoilt.values())

    def begin_epoch(self) -> None:
        """Note the training data's state, from which a replay of this epoch would start."""
        self._epoch_start = self._data_state()

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Within it the training data is as at the epoch's start, and afterwards as it is now."""
        now, start = self._data_state(), self._epoch_start
        for change in self.inventory.data.changes():
            if change.name in now["values"] and change.name not in start["values"]:
                _take_back(change)
        self._records.put(start["values"])
        self._records.load_states(start["states"])
        yield
        self._records.put(now["values"])
        self._records.load_states(now["states"])

    def _data_state(self) -> dict[str, Any]:
        inventory = self.inventory
        own = [place for place in inventory.stateful if inventory.region(place).root == "data"]
        states, _ = self._states(own, copies=True)
        saved, _ = triage(inventory.data.changes(), inventory, copies=True)
        return {"values": self._records.of_saved(saved), "states": states}

    def _states(
        self, places: list[Place], *, copies: bool = False
    ) -> tuple[dict[str, Record], list[tuple[Change, Reason]]]:
        states, failed = {}, []
        wrappers = self._trainable.wrapping_optimizers() if places else []
        for place in places:
            change = Change(place, place.value, ABSENT, True)
            try:
                state = place.value.state_dict()
                if not any(_holds_tensors_of(wrapper, state) for wrapper in wrappers):
                    node = ValueEncoder(self.inventory.known, copies=copies).state(state)
                    states[place.path] = self._records.address(change) | {"value": node}
            except UnsaveableError:
                failed.append((change, Reason.STATE))
            except Exception:  # It may work only after a step. Its attributes are saved anyway.
                continue
        return states, failed

    def _is_in_owners_state(self, change: Change) -> bool:
        """What an optimizer's or an extension's own `state_dict` holds is not saved twice."""
        owner = owner_of(change.place).value
        is_saved = id(owner) in self.inventory.saved and has_state_dict(owner)
        return is_saved and not is_a(owner, nn.Module) and _holds_tensors_of(owner, change.value)

    def _warn_of_size(self, saved: list[Saved]) -> None:
        if not self._has_warned and (size := sum(each.size for each in saved)) > _LARGE_BYTES:
            self._has_warned, largest = True, max(saved, key=lambda each: each.size)
            warn(
                f"Attributes that training has changed add {size / 1e6:.0f} MB to each checkpoint; "
                f"the largest is `{largest.change.place.path}`. If a resume does not need it, put "
                "'cache' in its name. If it does, make it a buffer or part of a state_dict."
            )

    def _samples(self, change: Change) -> list[Record]:
        cache = change.value
        if is_a(cache, dict):
            items: Any = dict.items(cache)
        else:  # A list that is not indexed by example may hold others when it fills again.
            is_keyed = is_a(cache, list) and is_a(change.first, list) and change.in_place
            items = (
                enumerate(cache[: 2**12]) if is_keyed and len(cache) == len(change.first) else ()
            )
        filled = ((key, x) for key, x in items if type(key) in (int, str) and x is not None)
        return [
            self._records.address(change) | {"item": key, "digest": _digest_of_entry(entry)}
            for key, entry in itertools.islice(filled, _CACHE_SAMPLES)
        ]


def _take_back(change: Change) -> None:
    if not change.in_place:
        assign(change.place, change.first)
    elif change.first is not ABSENT:
        fill(change.value, change.first)


def _digest_of_entry(entry: Any) -> int:
    """A float beside the examples may be the time at which they were cached."""
    return digest([leaf for leaf in trees.leaves(entry) if type(leaf) is not float])


def _holds_tensors_of(owner: Any, value: Any) -> bool:
    own = {id(x) for x in trees.leaves(value) if is_a(x, ARRAYS) and not is_a(x, nn.Parameter)}
    try:
        return bool(own) and own <= set(map(id, trees.leaves(owner.state_dict())))
    except Exception:
        return False
