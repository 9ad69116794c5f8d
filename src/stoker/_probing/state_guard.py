"""Protecting all that a probe could change, each thing in the way that suits it."""

import collections
import contextvars
import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from stoker._compat.dispatch import without_function_modes, without_interception
from stoker._probing import stand_ins
from stoker._probing.refusals import NOT_SAFE, ProbeThread, Refusal, UncheckableError
from stoker._probing.saved_state import SavedState, read_only
from stoker._probing.side_effects import blocking_side_effects
from stoker._probing.survey import LONGEST_COPY, Survey, is_assignable
from stoker._reachable.kinds import ATOMS, CONTAINERS, is_a
from stoker._reachable.places import Place
from stoker._utils.devices import CPU

_LARGEST_EXAMPLES_COPY = 2**20  # This is in bytes.
_innermost: contextvars.ContextVar[Any] = contextvars.ContextVar("stoker_guard", default=None)


class StateGuard(Survey):
    """Saves what it finds. What cannot be restored is kept out of the probe's reach.

    Large tensors are not copied, so that a probe needs no second set of weights: a `Sandbox` sees
    their writes coming. With `weights=True` the trainable ones and the optimizers' state are.

    Attributes:
        saved: what `protecting` restores.
        used: the paths of the values whose stand-ins a probe has used.
    """

    def __init__(self, *roots: Any, weights: bool = False, examples: bool = False) -> None:
        self.saved = SavedState()
        self.used: set[str] = set()
        self._weights, self._examples, self._copies_all = weights, examples, False
        self._bytes_left = _LARGEST_EXAMPLES_COPY if examples else stand_ins.LARGEST_COPY
        self._large_arrays: list[Place] = []
        self._counts = (0, 0, 0, 0)  # So many tables, tensors, arrays and generators are saved.
        self._block: tuple[ProbeThread, ExitStack, dict[int, Any]] | None = None
        super().__init__(*roots, examples=examples)

    def extend(self, *places: Place) -> None:
        super().extend(*places)
        found: Any = (self.tables, self.tensors, self.arrays, self.generators)
        savers = (
            self.saved.add_table,
            self._save_tensor,
            self._save_array,
            self.saved.add_generator,
        )
        for values, count, save in zip(found, self._counts, savers, strict=True):
            for value in values[count:]:
                save(value)
        self._counts = tuple(map(len, found))  # type: ignore[assignment]

    @contextmanager
    def protecting(self) -> Iterator[ProbeThread]:
        """A block that starts without gradients, and whose effects are undone or refused."""
        outer, thread = _innermost.get(), ProbeThread()
        with ExitStack() as stack:
            if outer:  # Putting things back also takes its stand-ins away.
                stack.callback(outer.install)
            stack.callback(_innermost.reset, _innermost.set(self))
            stack.callback(setattr, self, "_block", self._block)
            stack.callback(self.saved.restore)
            stack.callback(thread.end)
            self.saved.restore(gradients=False)
            self._block = (thread, stack.enter_context(ExitStack()), {})
            try:
                self.install()
                with blocking_side_effects(thread, self._add_python_module, reads=self._examples):
                    yield thread
            except Refusal as refusal:
                raise UncheckableError(f"{NOT_SAFE}: {refusal}") from None
            except Exception as error:
                if (explained := self.explained(error)) is not error:
                    raise explained from error
                raise

    def install(self) -> None:
        """Put the stand-ins in their places, and make the large arrays read-only."""
        assert self._block is not None
        if self.obstacle:
            raise Refusal(self.obstacle)
        thread, cleanup, made = self._block
        for key, (value, reason) in self.swapped.items():
            if key not in made:
                made[key] = self._stand_in(value, reason, thread)
        for lock in self.locks:
            if id(lock) not in made:
                made[id(lock)] = stand_ins.releasing(lock, thread, cleanup)
        for place in self._large_arrays:
            array = place.value
            if id(array) in made or not array.flags.writeable:
                continue
            if type(array) in (np.ndarray, np.memmap) and all(
                map(is_assignable, self.places[id(array)])
            ):
                made[id(array)] = stand_ins.read_only_view(array, thread)
            else:
                cleanup.enter_context(read_only(array, place.path))
        for key, stand_in in made.items():
            for place in filter(is_assignable, self.places[key]):
                _assign(place, stand_in)

    def explained(self, error: Exception) -> Exception:
        """The error, or an `UncheckableError` if it came from a write to a protected array."""
        if not self._large_arrays or "read-only" not in str(error):
            return error
        paths = " or ".join(f"`{place.path}`" for place in self._large_arrays[:4])
        return UncheckableError(f"{NOT_SAFE}: it writes to {paths}, a large array.")

    def copy_parameters(self) -> None:
        """The copies wait on the host, so that they take no memory from a GPU."""
        for place in self.tensors:
            if isinstance(place.value, nn.Parameter):
                self.saved.add_values(place.value, CPU)

    def copy_all_but_parameters(self) -> None:
        self._copies_all = True
        for place in self.tensors:
            if not isinstance(place.value, nn.Parameter):
                self.saved.add_values(place.value)

    def adopt(self, leaf: Tensor) -> None:
        """Set aside the gradient of a leaf that turned up during the probe.

        Its values are not copied: it may be a view of a weight that the probe has changed.
        """
        if not self.saved.has_leaf(leaf):
            self.saved.add_leaf(leaf)
            leaf.grad = None

    def _save_tensor(self, place: Place) -> None:
        tensor = place.value
        if nn.parameter.is_lazy(tensor):
            return
        if tensor.is_leaf:
            self.saved.add_leaf(tensor)
        if self._block:  # The probe may have changed it already, and then the sandbox saw that.
            is_copied = self._copies_all
        elif tensor.requires_grad or (self._weights and _is_in_optimizer(place)):
            is_copied = self._weights
        else:  # Vectors are cheap to copy, and custom kernels may write to them without saying so.
            is_copied = tensor.ndim <= 1 and tensor.numel() <= LONGEST_COPY
        if is_copied:
            self.saved.add_values(tensor)

    def _save_array(self, place: Place) -> None:
        array = place.value
        if array.flags.writeable and array.nbytes <= self._bytes_left:
            self._bytes_left -= array.nbytes
            self.saved.add_array(array)
        elif array.flags.writeable:
            self._large_arrays.append(place)

    def _stand_in(self, value: Any, reason: Place, thread: ProbeThread) -> Any:
        if (copy := stand_ins.cheap_copy(value)) is not None:
            return copy
        return stand_ins.noting_use(
            self._guarded(value, reason, thread), functools.partial(self.used.add, reason.path)
        )

    def _guarded(self, value: Any, reason: Place, thread: ProbeThread) -> stand_ins.StandIn:
        if value is not reason.value or not is_a(value, (*CONTAINERS, set, np.ndarray)):
            name = f"`{reason.path}` ({type(reason.value).__name__})"
            return stand_ins.copying_on_use(value, name, thread, self._is_shared)

        @functools.cache
        def guard_all() -> None:
            if not self.open_container(reason):
                raise Refusal(f"it uses all of `{reason.path}`, which is too long to be restored.")
            self._add_late()

        def guard_item(item: Any) -> None:
            if type(item) not in ATOMS:
                self._add_late(Place(f"{reason.path}[...]", item))

        return stand_ins.guarding_on_use(value, thread, guard_item, guard_all)

    def _is_shared(self, value: Any) -> bool:
        """Whether a copy may keep it, because it is guarded itself."""
        if id(value) in self.swapped or type(value) in ATOMS:
            return False
        return self.holds(value) or (is_a(value, Tensor) and not self._copies_all)

    def _add_python_module(self, name: str) -> None:
        if not self.holds(sys.modules[name]):
            self._add_late(Place(name, sys.modules[name]))

    def _add_late(self, *places: Place) -> None:
        """For what the probe is about to reach for the first time."""
        with without_interception(), without_function_modes():
            self.extend(*places)
            self.install()


def _assign(place: Place, value: Any) -> None:
    """A subclass's own `__setitem__` may refuse, or do more."""
    bases = (dict, list, collections.deque, type(place.table))
    base: Any = next(base for base in bases if is_a(place.table, base))
    try:
        is_there = base.__getitem__(place.table, place.key) is place.value
    except LookupError:
        return
    if is_there:
        base.__setitem__(place.table, place.key, value)


def _is_in_optimizer(place: Place | None) -> bool:
    while place is not None and not is_a(place.value, Optimizer):
        place = place.parent
    return place is not None
