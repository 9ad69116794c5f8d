"""A change as a record in a checkpoint: where it belongs, and its way back there."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from stoker._algorithms.optimizers import load_optimizer_state
from stoker._compat.internals import is_hook_table
from stoker._compat.modules import buffer_table, is_persistent_buffer
from stoker._compat.tensors import hook_tables
from stoker._reachable.baseline import ABSENT, Change, value_at
from stoker._reachable.decoding import decode, fill
from stoker._reachable.digests import digest, name_of
from stoker._reachable.kinds import is_a
from stoker._reachable.places import Place, Via
from stoker._resume.inventory import Inventory, has_state_dict, owner_of
from stoker._resume.reasons import Reason
from stoker._resume.triage import Saved, users_hooks

Record = dict[str, Any]


class Records:
    """Each has a `path` and a `digest`, and a `value` if it is saved or a `text` if not."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory, self._known = inventory, inventory.known

    def address(self, change: Change) -> Record:
        place, region = change.place, self._inventory.region(change.place)
        address: Record = {"path": place.path, "in_place": change.in_place, "root": region.root}
        if not change.in_place and (owner := place.parent):
            index = next(n for n, (table, _) in enumerate(owner.tables) if table is place.table)
            address["slot"] = [owner.path, index, place.key]
            if is_a(owner.value, nn.Module) and place.table is buffer_table(owner.value):
                address["persistent"] = is_persistent_buffer(owner.value, place.key)
        return address

    def of_saved(self, saved: Iterable[Saved]) -> dict[str, Record]:
        return {
            change.name: self.address(change)
            | {"value": node, "digest": _digest(change.value, node)}
            for change, node, _ in saved
        }

    def of_left_out(self, change: Change, reason: Reason) -> Record:
        place, owner = change.place, owner_of(change.place)
        fix = f"Give `{name_of(owner.value)}` a `state_dict`."
        if reason is Reason.STRUCTURE:
            fix = "Do it when the script starts, or again in `before_training`."
        elif place.via is Via.VARIABLE:
            fix = "Keep it in an object that has a `state_dict`."
        elif has_state_dict(owner.value):
            fix = f"Add it to the `state_dict` of `{name_of(owner.value)}`."
        text = f"`{place.path}` changed during training and is in no checkpoint. {fix}"
        if is_hook_table(place.key):
            text = _about_hooks(owner)
        return self.address(change) | {
            "digest": _deep_digest(place, change.value),
            "text": text,
            "certain": reason in (Reason.STATE, Reason.STRUCTURE),
        }

    def of_hooked_tensor(self, place: Place) -> Record:
        found = {
            "digest": _digest_of_hooks(place.value),
            "text": _about_hooks(place),
            "hooks": True,
        }
        return self.address(Change(place, place.value, ABSENT, True)) | found | {"certain": True}

    def resolve(self, record: Record) -> Place | None:
        """`None` if the script no longer has such a place."""
        places = self._known.places
        place = places.get(record["path"])
        if "slot" not in record or (place and place.via is Via.VARIABLE):
            return place
        path, index, key = record["slot"]
        if (owner := places.get(path)) is None or index >= len(owner.tables):
            return None
        table, via = owner.tables[index]
        return place if place and place.table is table else owner.child(table, via, key, ABSENT)

    def matches(self, record: Record) -> bool:
        """Whether its place holds what it held at the save."""
        if (place := self.resolve(record)) is None:
            return False
        value = place.value if record["in_place"] else value_at(place)
        if "value" in record:
            return _digest(value, record["value"]) == record["digest"]
        now = _digest_of_hooks(value) if "hooks" in record else _deep_digest(place, value)
        return now == record["digest"]

    def note_moved(self, records: Mapping[str, Record]) -> None:
        for record in records.values():
            if place := self.resolve(record):
                self._inventory.baseline_of(place).note_moved(place, in_place=record["in_place"])

    def put(self, records: Mapping[str, Record]) -> None:
        """A failure is silent here, and shows in `matches`."""
        self.note_moved(records)
        shared: dict[int, Any] = {}
        for record in sorted(records.values(), key=lambda record: not record["in_place"]):
            if place := self.resolve(record):
                with suppress(LookupError, TypeError, ValueError, RuntimeError, AttributeError):
                    self._put(record, place, shared)

    def load_states(self, records: Mapping[str, Record]) -> None:
        """For records of whole `state_dict`s."""
        for record in records.values():
            if place := self.resolve(record):
                _load_into(place.value, decode(record["value"], self._known, {}))

    def _put(self, record: Record, place: Place, shared: dict[int, Any]) -> None:
        node = record["value"]
        if _tag(node) == "state":
            return _load_into(value_at(place), decode(node[1], self._known, {}))
        if _tag(node) == "order" and self.matches(record):
            return  # These objects have trained on, so their first order is not known.
        first = self._inventory.baseline_of(place).first_contents(place)
        value = decode(node, self._known, shared, first)
        if record["in_place"]:
            fill(place.value, value)
        elif "persistent" in record and value is not ABSENT and place.parent:
            place.parent.value.register_buffer(place.key, value, record["persistent"])
        else:
            assign(place, value)


def assign(place: Place, value: Any) -> None:
    if value is not ABSENT:
        place.table[place.key] = value
    elif place.key in place.table:
        del place.table[place.key]


def _tag(node: Any) -> Any:
    return node[0] if type(node) is list else None


def _load_into(part: Any, state: Any) -> None:
    if is_a(part, Optimizer):
        load_optimizer_state(part, state)
    else:
        part.load_state_dict(state)


def _digest(value: Any, node: Any) -> int:
    return digest(value == os.getpid() if _tag(node) == "pid" else value)


def _deep_digest(place: Place, value: Any) -> int:
    return digest(users_hooks(value)) if is_hook_table(place.key) else digest(value, objects=True)


def _digest_of_hooks(tensor: Tensor) -> int:
    return digest(list(map(users_hooks, hook_tables(tensor).values())))


def _about_hooks(owner: Place) -> str:
    return (
        f"The hooks of `{owner.path}` changed during training, and no checkpoint can hold them. "
        "Set them again in `before_training`."
    )
