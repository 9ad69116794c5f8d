"""All that a run's objects can reach, and which of it the checkpoint holds by other means."""

import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from stoker._algorithms.base import Algorithm
from stoker._algorithms.optimizers import parameters_of
from stoker._algorithms.updater import Updater
from stoker._compat.internals import LOADER_POSITION, is_hook_table, module_books
from stoker._compat.modules import buffer_table, is_compile_wrapper, is_persistent_buffer
from stoker._compat.tensors import hook_tables
from stoker._data.stream import DataStream
from stoker._reachable.baseline import Baseline
from stoker._reachable.kinds import (
    UTILITIES,
    attributes_of,
    is_a,
    is_foundation,
    is_table,
    is_users,
    is_utility,
    package_of,
)
from stoker._reachable.places import Place, Via
from stoker._reachable.values import Known
from stoker._reachable.walker import Walker
from stoker._resume.steering import steers
from stoker._utils.modules import unwrap
from stoker.evaluation import Pipeline

_WHOLE_BYTES = 2**26  # A model's own arrays are compared whole up to this size.
_DATA = (Dataset, Sampler, DataLoader)
_OPTIMIZER_FIELDS = ("state", "param_groups", "defaults")


class RunObjects(NamedTuple):
    """The live objects of a run. The extensions are by name."""

    algorithm: Algorithm
    extensions: Mapping[str, Any]
    stream: DataStream


class Region(NamedTuple):
    """Where in a run a place lies.

    Attributes:
        root: `"data"` for the training data, or the name of another root.
        is_data: within a dataset, a sampler or a loader, where large values are examples.
        in_library: within the variables of an installed package.
        stream: the class of the stream around it, if that answers for its own position.
        is_saved: within plain containers that their owner's `state_dict` holds.
    """

    root: str
    is_data: bool = False
    in_library: bool = False
    stream: type | None = None
    is_saved: bool = False


class Inventory:
    """One walk, at the start of a run.

    Attributes:
        data: the baseline of the training data, which a replay of the epoch must take back.
        rest: that of all else.
        stateful: the places of objects with a `state_dict` that nothing else calls.
        leaves: the places of the tensors that may be frozen or unfrozen.
    """

    def __init__(self, objects: RunObjects) -> None:
        self._objects, source = objects, objects.stream.source
        self.known = Known()
        self.data, self.rest = Baseline(keeps_arrays=True), Baseline()
        self.stateful: list[Place] = []
        self.leaves: list[Place] = []
        self._regions: dict[Place, Region] = {}
        self.saved = self.saved_now()
        walker = self._walker = Walker(
            tensors=True, beside=[getattr(each, "generator", each) for each in source.generators]
        )
        self._not_data = {id(part) for part in _training_roots(objects.algorithm).values()}
        self._walk(walker, {"data": objects.stream.data})
        self._not_data = set()
        self._walk(walker, _training_roots(objects.algorithm))
        self._walk(walker, _extension_roots(objects, self.known))
        self._hookless = [place for place in self.leaves if not hook_tables(place.value)]

    def saved_now(self) -> dict[int, Any]:
        """By id, the objects and tensors whose state the checkpoint holds under keys of its own."""
        algorithm, extensions, stream = self._objects
        parts = [
            algorithm.model,
            *algorithm.find_parts(object).values(),
            *stream.source.saved_parts,
        ]
        for extension in extensions.values():
            is_built_in = type(extension).state_dict.__module__.startswith("stoker.extensions")
            scheduler = attributes_of(extension).get("scheduler") if is_built_in else None
            parts += [extension, scheduler]
        for part in parts.copy():
            if isinstance(part, Optimizer):
                parts += parameters_of(part)
            for module in part.modules() if isinstance(part, nn.Module) else ():
                buffers = buffer_table(module).items()
                parts += [module, *module.parameters(recurse=False)]
                parts += [x for key, x in buffers if is_persistent_buffer(module, key)]
        return {id(part): part for part in parts if part is not None}

    def region(self, place: Place) -> Region:
        if place in self._regions:
            return self._regions[place]
        value, parent = place.value, place.parent
        is_data = place.path.rpartition(".")[2] == "data"
        region = Region(place.path, is_data) if parent is None else self.region(parent)
        if place.via is Via.VARIABLE and place.table is not None:
            in_library = not is_users(place.table.module)
            region = Region(region.root, region.is_data, in_library)
        elif parent is not None and place.via is not Via.ITEM:
            owner = parent.value
            is_own = is_a(owner, LRScheduler) and is_foundation(type(owner).state_dict.__module__)
            region = region._replace(is_saved=is_own and not is_a(value, Optimizer))
            if region.is_data and self._keeps_its_position(owner):
                region = region._replace(stream=type(owner))
            elif is_a(owner, _DATA) or _is_guest(owner, region.stream):
                region = region._replace(stream=None)
        return region._replace(is_data=True) if is_a(value, _DATA) else region

    def is_read(self, place: Place) -> bool:
        """Whether any code that training runs reads an attribute of that name."""
        return place.via is Via.ITEM or place.key in self._walker.read_names

    def is_tested(self, place: Place) -> bool:
        """Whether such code asks if it is set, and so would make it again by itself."""
        return place.key in self._walker.tested_names

    def newly_hooked(self) -> list[Place]:
        return [place for place in self._hookless if hook_tables(place.value)]

    def baseline_of(self, place: Place) -> Baseline:
        return self.data if self.region(place).root == "data" else self.rest

    def _keeps_its_position(self, part: Any) -> bool:
        if is_a(part, DataLoader) or not has_state_dict(part) or not is_a(part, Iterable):
            return False
        return self._objects.stream.source.kind == "stateful" or not is_users(type(part).__module__)

    def _walk(self, walker: Walker, roots: Mapping[str, Any]) -> None:
        entered: set[int] = set()

        def enter(place: Place) -> bool:
            value = place.value
            if _is_library_code(place, self) or (
                is_bookkeeping(place) and not _leads_to_users_code(place)
            ):
                return False
            if id(value) in self._not_data or (self._not_data and _is_saved_module(value, self)):
                return False
            entered.add(id(place))
            return not is_a(value, Updater)

        for place in walker.walk(roots, enter):
            self.known.add(place)
            if id(place) in entered or place.tables:
                self._watch(place)

    def _watch(self, place: Place) -> None:
        value = place.value
        region = self._regions[place] = self.region(place)
        baseline = self.data if region.root == "data" else self.rest
        baseline.watch_tables(place)
        if is_a(value, Tensor) and value.is_leaf and not region.is_data:
            self.leaves.append(place)
        if id(value) in self.saved or region.is_saved:
            return
        if region.is_data:
            baseline.watch_contents(place)
        else:  # A weight shows its writes, and a frozen teacher is too large to read at each save.
            baseline.watch_contents(place, whole=0 if is_a(value, nn.Parameter) else _WHOLE_BYTES)
        is_stream = is_a(value, DataLoader) or (region.is_data and is_a(value, Iterable))
        is_other = is_a(value, (nn.Module, Algorithm, type)) or is_stream or region.stream
        if has_state_dict(value) and not is_other and not region.in_library:
            self.stateful.append(place)


def has_state_dict(value: Any) -> bool:
    return all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict"))


def owner_of(place: Place) -> Place:
    """The object, class, module or function that holds the place, perhaps within containers."""
    while place.parent is not None and place.via is Via.ITEM:
        place = place.parent
    return place.parent or place


def is_bookkeeping(place: Place) -> bool:
    """Whether it is an attribute that torch or Stoker keeps for itself."""
    if place.parent is None or place.via is not Via.ATTRIBUTE or type(place.key) is not str:
        return False
    owner, key = place.parent.value, place.key
    if is_a(owner, nn.Module):
        if place.table is not attributes_of(owner):
            return False
        is_wrapper = is_a(owner, DistributedDataParallel) or is_compile_wrapper(owner)
        if key in module_books() or (is_wrapper and key != "training"):
            return True
    elif (is_a(owner, Optimizer) and key in _OPTIMIZER_FIELDS) or (
        is_a(owner, DataLoader) and (key[:1] == "_" or key == LOADER_POSITION)
    ):
        return True
    is_open = is_a(owner, (types.FunctionType, types.SimpleNamespace))
    return is_table(owner) or (
        key[:1] == "_" and not is_open and is_utility(type(owner).__module__)
    )


def _is_library_code(place: Place, inventory: Inventory) -> bool:
    """Following a utility's code would cost seconds, and could lead back into any module."""
    value = place.value
    if is_a(value, types.ModuleType):
        return is_users(vars(value).get("__name__")) and inventory.region(place).in_library
    is_code = is_a(value, (type, types.FunctionType))
    if is_code and package_of(value.__module__) in (*UTILITIES, "datasets", "sklearn"):
        return True
    return place.via is Via.VARIABLE and package_of(place.table.module) in UTILITIES


def _leads_to_users_code(place: Place) -> bool:
    """Hooks may have state, and so may a wrapper whose `state_dict` is another optimizer's."""
    owner: Any = place.parent.value if place.parent else None
    if place.key == "state" and is_a(owner, Optimizer):
        return type(owner).state_dict is not Optimizer.state_dict
    return is_hook_table(place.key)


def _is_guest(part: Any, stream: type | None) -> bool:
    """A library's stream does not answer for the user's objects in it, such as what it maps."""
    return stream is not None and is_users(type(part).__module__) > is_users(stream.__module__)


def _is_saved_module(value: Any, inventory: Inventory) -> bool:
    return is_a(value, nn.Module | Optimizer) and id(value) in inventory.saved


def _training_roots(algorithm: Algorithm) -> dict[str, Any]:
    roots: dict[str, Any] = {}
    if isinstance(pipeline := attributes_of(algorithm).get("pipeline"), Pipeline):
        roots = {"model": unwrap(pipeline.model), "evaluator": pipeline.evaluator}
    return roots | {"algorithm": algorithm}


def _extension_roots(objects: RunObjects, known: Known) -> dict[str, Any]:
    """Of an extension that only watches, only the data and the scheduler can affect the run."""
    roots: dict[str, Any] = {}
    for name, extension in objects.extensions.items():
        own = attributes_of(extension)
        roots |= {f"{name}.{key}": own[key] for key in ("data", "scheduler") if key in own}
        if not is_foundation(type(extension).__module__) and steers(extension, known):
            roots[name if name not in ("data", "model", "algorithm") else f"{name}'"] = extension
    return roots
