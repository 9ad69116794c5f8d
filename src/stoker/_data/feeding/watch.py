"""Noticing what keeps a dataset from being copied into workers: its state, and its handles."""

from typing import Any

from torch import Tensor

from stoker._log.log import Log
from stoker._probing.opaque import is_code, is_constant, is_lock, is_opaque, is_variable_of_utility
from stoker._probing.stand_ins import CACHED_FUNCTION
from stoker._reachable.baseline import Baseline
from stoker._reachable.generators import is_private_generator
from stoker._reachable.kinds import (
    GENERATORS,
    RESOURCES,
    UTILITIES,
    attributes_of,
    is_a,
    is_users,
    package_of,
)
from stoker._reachable.places import Place, Via
from stoker._reachable.walker import Walker
from stoker._run.progress import Progress


class DatasetWatch:
    """Remembers all that a dataset and a `collate_fn` reach, as it is now.

    Attributes:
        obstacle: what they hold that a worker could not use, in words, if anything.
    """

    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        self.obstacle: str | None = None
        self._baseline = Baseline()
        self._caches: list[tuple[Place, int]] = []
        entered: set[Place] = set()

        def enter(place: Place) -> bool:
            if _is_utilitys_own(place):
                return False
            entered.add(place)
            return True

        for place in Walker().walk({"dataset": dataset, "collate_fn": collate_fn}, enter):
            if place in entered or place.tables:
                self._watch(place)

    def change(self) -> str | None:
        """Something that has changed since, in words."""
        places = [change.place for change in self._baseline.changes()]
        places += [place for place, misses in self._caches if _misses(place) != misses]
        if not places:
            return None
        if is_private_generator(places[0].value):
            return f"`{places[0].path}` is a random generator, whose draws each worker would repeat"
        return f"`{places[0].path}` changes during the run, and each worker would have its own"

    def _watch(self, place: Place) -> None:
        value = place.value
        self._baseline.watch_tables(place)
        if is_a(value, Tensor):  # It counts its writes, so a sample of it is enough.
            self._baseline.watch_contents(place, whole=0)
        else:
            self._baseline.watch_contents(place)
        if _is_in_library(place):
            return
        if is_a(value, CACHED_FUNCTION):
            self._caches.append((place, _misses(place)))
        elif is_a(value, Tensor) and not value.is_cpu:
            self.obstacle = f"`{place.path}` is on {value.device}, which workers cannot use"
        elif _is_the_run(value):
            self.obstacle = f"`{place.path}` is part of the run, whose steps a worker cannot see"
        elif not self.obstacle and _is_handle(value):
            kind = type(value).__name__
            self.obstacle = f"`{place.path}` ({kind}) is an open handle, which workers cannot share"


def _misses(place: Place) -> int:
    return place.value.cache_info().misses


def _is_the_run(value: Any) -> bool:
    """The walk stays out of Stoker's own objects, such as the loop, which holds these."""
    is_own = package_of(type(value).__module__) == "stoker"
    return is_own and any(is_a(x, (Progress, Log)) for x in (value, *attributes_of(value).values()))


def _is_utilitys_own(place: Place) -> bool:
    """Its code and private attributes fill caches that change no result."""
    value, owner = place.value, place.parent and place.parent.value
    if is_variable_of_utility(place):
        return True
    if is_code(value) and package_of(getattr(value, "__module__", None)) in UTILITIES:
        return True
    is_private = place.via is Via.ATTRIBUTE and str(place.key).startswith("_")
    return is_private and package_of(type(owner).__module__) in UTILITIES


def _is_in_library(place: Place | None) -> bool:
    """Whether it lies within a global or a class attribute of an installed package."""
    while place is not None and not (place.via is Via.VARIABLE and place.table is not None):
        place = place.parent
    return place is not None and not is_users(place.table.module)


def _is_handle(value: Any) -> bool:
    """Beside Python's own files and sockets, it is whatever a library refuses to pickle."""
    if is_constant(value) or is_lock(value) or is_code(value) or is_a(value, (Tensor, *GENERATORS)):
        return False
    module = type(value).__module__
    if is_a(value, RESOURCES) or package_of(module) == "multiprocessing":
        return True
    if not (is_opaque(value) or package_of(module) in UTILITIES):
        return False
    try:
        value.__reduce_ex__(5)
    except Exception:
        return True
    return False
