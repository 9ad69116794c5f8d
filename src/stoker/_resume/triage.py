"""Sorting what training has changed: into state to save, and what must be left out."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from stoker._compat.internals import is_hook_table
from stoker._reachable.baseline import Change, value_at
from stoker._reachable.digests import ARRAYS
from stoker._reachable.generators import is_private_generator
from stoker._reachable.kinds import is_a, is_stokers, is_users
from stoker._reachable.values import UnsaveableError, ValueEncoder
from stoker._resume.inventory import Inventory, has_state_dict, is_bookkeeping, owner_of
from stoker._resume.reasons import (
    LeftOutError,
    Reason,
    SizeLimit,
    reason_at_sight,
    reason_for_unsaveable,
)
from stoker._resume.ties import tie


class Saved(NamedTuple):
    change: Change
    node: Any
    size: int


class Triage(NamedTuple):
    saved: list[Saved]
    left_out: list[tuple[Change, Reason]]


def triage(changes: list[Change], inventory: Inventory, *, copies: bool = False) -> Triage:
    """With `copies`, the encoded values do not change when training continues."""
    encoded, left_out = [], []
    numbers: dict[int, tuple[int, Any]] = {}
    held = functools.cache(inventory.saved_now)
    for change in changes:
        try:
            if not _is_irrelevant(change, inventory, held):
                encoded.append(_encode(change, inventory, numbers, copies))
        except LeftOutError as error:
            if not inventory.region(change.place).in_library:
                left_out.append((change, error.reason))
            elif is_a(change.value, Iterator):
                left_out.append((change, Reason.UNCLEAR))
        except Exception:  # An odd object must not cost the checkpoint.
            left_out.append((change, Reason.UNCLEAR))
    saved, anchors = [], [(change, why) for change, why in left_out if why is not Reason.DERIVED]
    for each in encoded:
        reasons = (tie(each.change, other, why, inventory) for other, why in anchors)
        if reason := next(filter(None, reasons), None):
            left_out.append((each.change, reason))
        else:
            saved.append(each._replace(node=["pid"]) if _stamps_generator(each, encoded) else each)
    return Triage(saved, left_out)


def users_hooks(table: Any) -> list[Any]:
    return [hook for hook in table.values() if not is_stokers(hook)] if is_a(table, dict) else []


def _stamps_generator(saved: Saved, others: list[Saved]) -> bool:
    """Whether it is the id of the process that a generator is for, and must be the new one's.

    Any other process id comes back as it was, so that its owner opens its files again.
    """
    place, value = saved.change.place, saved.change.value
    if type(value) is not int or value != os.getpid():
        return False
    beside = (other.change for other in others if other.change.place.parent is place.parent)
    return any(is_private_generator(change.value) for change in beside)


def _is_irrelevant(change: Change, inventory: Inventory, held: Callable[[], Any]) -> bool:
    place, value, first, in_place = change
    region = inventory.region(place)
    if is_hook_table(place.key):
        return users_hooks(value) == users_hooks(first)
    if region.is_saved or is_stokers(value) or (is_bookkeeping(place) and not in_place):
        return True
    if in_place:
        is_replaced = is_a(value, Iterator) and value_at(place) is not value
        return is_replaced or (region.in_library and is_a(value, set))
    if region.in_library:  # A library's flags say what this process has set up.
        return not is_a(first, (int, float, *ARRAYS)) or type(first) is bool
    # The checkpoint holds it anyway, and can load it into what the script has put there.
    return _is_renewed(change, inventory) and id(value) in held()


def _is_renewed(change: Change, inventory: Inventory) -> bool:
    """Whether a tensor, a module or the like was replaced by a new one of the same form."""
    _, value, first, _ = change
    if type(value) is not type(first) or (inventory.known.path_of(value) and value is not first):
        return False
    if is_a(value, Tensor):
        return nn.parameter.is_lazy(value) or (value.shape, value.dtype) == (
            first.shape,
            first.dtype,
        )
    return has_state_dict(value)


def _encode(change: Change, inventory: Inventory, numbers: Any, copies: bool) -> Saved:
    place, value, first, in_place = change
    region, baseline = inventory.region(place), inventory.baseline_of(place)
    if is_hook_table(place.key):
        are_own = (is_users(getattr(hook, "__module__", None)) for hook in users_hooks(value))
        raise LeftOutError(Reason.STRUCTURE if any(are_own) or not value else Reason.RESOURCE)
    if region.stream and not is_private_generator(value):
        is_own = is_users(type(owner_of(place).value).__module__)
        is_buffer = is_own and is_a(value, list) and len(value) > 0
        raise LeftOutError(Reason.UNCLEAR if is_buffer else Reason.DERIVED)
    if in_place and baseline.was_converted(place):
        raise LeftOutError(Reason.STRUCTURE)
    if reason := reason_at_sight(change, is_data=region.is_data):
        raise LeftOutError(reason)
    limit = SizeLimit(change, inventory)
    encoder = ValueEncoder(inventory.known, baseline.moved, limit, numbers, copies=copies)
    try:
        if in_place:
            node = encoder.contents(value, first)
        elif _is_renewed(change, inventory) and not is_a(value, Tensor):
            node = ["state", encoder.state(value.state_dict())]
        else:
            node = encoder.binding(value, baseline.first_contents(place))
    except UnsaveableError as error:
        raise LeftOutError(reason_for_unsaveable(error.part, change, inventory)) from None
    return Saved(change, node, limit.size)
