"""State that changes inside a loader's workers, where no checkpoint can see it."""

import collections
import dis
import itertools
import types
from typing import Any

from torch.utils.data import DataLoader

from stoker._reachable.generators import is_private_generator
from stoker._reachable.kinds import is_a, is_users
from stoker._reachable.walker import Walker
from stoker._resume.hidden_state import LostState
from stoker._resume.steering import is_own_attribute

_READS = ("LOAD_ATTR", "LOAD_GLOBAL")


def lost_in_workers(data: Any, kind: str, *, mid_epoch: bool) -> list[LostState]:
    """New workers start from the main process's copy, as they do at each epoch unless they persist.

    A stream's workers read the epoch again, and those of a loader with a state have saved theirs.
    """
    if not (isinstance(data, DataLoader) and data.num_workers) or kind == "stateful":
        return []
    if not (data.persistent_workers or (mid_epoch and kind == "indexed")):
        return []
    roots = {"data.dataset": data.dataset, "data.collate_fn": data.collate_fn}
    places = list(Walker().walk(roots))
    functions = [p.value for p in places if is_a(p.value, types.FunctionType) and p.tables]
    own = [f.__code__ for f in functions if is_users(f.__module__) and f.__name__ != "set_epoch"]
    where = "in the loader's workers, where no checkpoint can see it."
    counters = [
        LostState(f"The data counts `{name}` up {where} Use `set_epoch`, or no workers.", True)
        for name in _counters_in(own)
    ]
    return counters + [
        LostState(f"`{place.path}` may be drawn from {where}", False)
        for place in places
        if is_private_generator(place.value) and place.parent is not None
    ]


def _counters_in(codes: list[types.CodeType]) -> list[str]:
    """The names that are updated as in `self.calls += 1`, and are read for more than that."""
    reads, updates, resets = (collections.Counter[str]() for _ in range(3))
    for code in codes:
        steps = list(dis.get_instructions(code))
        reads.update(step.argval for step in steps if step.opname in _READS)
        for index, (before, step) in enumerate(itertools.pairwise(steps), 1):
            is_own = step.opname == "STORE_ATTR" and is_own_attribute(steps, index)
            if is_own or step.opname == "STORE_GLOBAL":
                is_update = before.opname == "SWAP" or before.argrepr in ("+=", "-=", "*=")
                (updates if is_update else resets)[step.argval] += 1
    return [name for name, count in updates.items() if reads[name] > count and not resets[name]]
