"""Calling extensions: in order, timed, and without moving training's random state."""

import collections
import functools
import itertools
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from stoker._errors import InvalidTypeError, InvalidValueError, RunFolderError, require_choice
from stoker._loop.extension import (
    CALLBACKS,
    STAGES,
    Binding,
    TrainingExtension,
    bind,
    by_name,
    declared,
)
from stoker._loop.rng_isolation import RngIsolation
from stoker._loop.triggers import SimpleExtension, conditions_of
from stoker._loop.witness import Testimony, Witness
from stoker._parallel import ranks
from stoker._run.writer import Row

# The loop calls these two directly: they are no triggers, and do not pass through `dispatch`.
_HOOKS = (*CALLBACKS, "after_last_checkpoint", "close")
# In these, no step is under way and no batch has been read ahead.
BETWEEN_STEPS = (
    "before_epoch",
    "after_batch",
    "after_epoch",
    "after_training",
    "on_interrupt",
    "on_row",
)


class Failure(NamedTuple):
    """A callback that an error has cut short.

    Attributes:
        done: the extensions that had finished it.
        name: the one that raised, or `None` if the error came before the callback.
    """

    callback: str
    args: tuple[Any, ...]
    done: list[str]
    error: Exception
    name: str | None = None
    testimony: Testimony | None = None


def is_built_in(extension: TrainingExtension) -> bool:
    return type(extension).__module__.startswith("stoker.")


def only_reports(extension: TrainingExtension) -> bool:
    """Whether it is known to leave the run's state whole, wherever it fails."""
    return is_built_in(extension) and extension.stage in ("show", "save")


def checked_extensions(extensions: Any) -> list[TrainingExtension]:
    if not isinstance(extensions, Iterable):
        raise InvalidTypeError(
            "extensions must be a list, even for a single extension: extensions=[extension]."
        )
    listed = list(extensions)
    for index, extension in enumerate(listed):
        if not isinstance(extension, TrainingExtension):
            what = (
                f"the class {extension.__name__}"
                if isinstance(extension, type)
                else f"a {type(extension).__name__}"
            )
            raise InvalidTypeError(
                f"An extension must be an instance of TrainingExtension, not {what}."
            )
        require_choice(f"{extension.name}.stage", extension.stage, STAGES)
        if any(extension is other for other in listed[:index]):
            raise InvalidValueError(f"The same {extension.name} is listed twice in extensions.")
    return listed


class Dispatcher:
    """One loop's extensions.

    Attributes:
        named: the extensions, as `by_name` gives them.
        witness: if set, it looks at the state before each callback whose effects are unknown.
        failures: this run's, innermost first.
        waiting_rows: those that `on_row` has yet to get. They stay here while it `holds_rows`.
        hooked_steps: for each extension, the last step that it has put a context manager around.
    """

    def __init__(self, isolation: RngIsolation, profile: dict[str, Any]) -> None:
        self._isolation, self._profile = isolation, profile
        self.named: dict[str, TrainingExtension] = {}
        self._handlers: dict[str, list[tuple[str, str, Callable[..., None]]]] = {}
        self.reset()

    def reset(self) -> None:
        """Forget what belongs to one call of `run()`."""
        self.witness: Witness | None = None
        self.failures: list[Failure] = []
        self.waiting_rows: collections.deque[tuple[int, Row]] = collections.deque()
        self.holds_rows = False
        self.hooked_steps: dict[str | None, int] = {}
        self._calling: str | None = None
        self._testimony: tuple[str, str, Testimony] | None = None

    def attach(self, extensions: Iterable[TrainingExtension]) -> None:
        self.named = by_name(extensions)
        for name, extension in self.named.items():
            isolate = functools.partial(self._isolation.isolated, name)
            look = functools.partial(self._look_before, name)
            bind(extension, Binding(isolate, self._refresh, look))
        self._refresh()

    def detach(self, record: dict[str, Any], parts: dict[str, Any]) -> None:
        """After a run: leave no cycle. An extension that outlives the loop still has its `record`.

        The user's own also have its `parts`. The others have no use for them, and some are cycles.
        """
        self._handlers = {callback: [] for callback in _HOOKS}
        for name, extension in self.named.items():
            isolate = functools.partial(self._isolation.isolated, name)
            link = bind(extension, Binding(isolate, lambda: None, lambda _: None))
            if link and link.loop:
                link.loosen(record if is_built_in(extension) else record | parts)

    def active(self) -> dict[str, TrainingExtension]:
        """Those that run on this rank, in the order that they run in."""
        here = [
            pair for pair in self.named.items() if ranks.is_main() or not pair[1].main_process_only
        ]
        return dict(sorted(here, key=lambda p: (STAGES.index(p[1].stage), not p[1].leads_stage)))

    def listeners(self, callback: str) -> list[str]:
        return [name for name, _, _ in self._handlers[callback]]

    def call(
        self, callback: str, *args: Any, stages: Sequence[str] = STAGES, done: Collection[str] = ()
    ) -> None:
        """Call the extensions of these stages, but not those that are `done`."""
        seconds = self._profile["extensions"]
        for name, stage, handler in self._handlers[callback]:
            if stage in stages and name not in done:
                started = time.perf_counter()
                self._calling, self._testimony = name, None
                try:
                    handler(*args)
                except Exception as error:
                    earlier = itertools.takewhile(name.__ne__, self.active())
                    seen = self._testimony
                    own = seen[2] if seen and seen[:2] == (name, callback) else None
                    self.failures.append(
                        Failure(callback, args, [*done, *earlier], error, name, own)
                    )
                    raise
                seconds[name] += time.perf_counter() - started

    def deliver_rows(self) -> None:
        while self.waiting_rows and not self.holds_rows:
            self.call("on_row", *self.waiting_rows.popleft())

    @contextmanager
    def leading_up_to(self, callback: str, stages: Sequence[str] = STAGES) -> Iterator[None]:
        """If `on_row` or the run folder fails in this block, then `callback` is unfinished too."""
        try:
            yield
        except Exception as error:
            in_callback = self.failures and self.failures[-1].error is error
            if in_callback or isinstance(error, RunFolderError):
                done = [name for name, each in self.named.items() if each.stage not in stages]
                self.failures.append(Failure(callback, (), done, error))
            raise

    def note_hook(self, step: int) -> None:
        self.hooked_steps[self._calling] = step

    def call_each(self, callback: str, *args: Any) -> list[tuple[str, Exception]]:
        """Call all, whatever some raise. The result has the name and error of each that did."""
        errors = []

        def call(name: str, handler: Callable[..., None]) -> None:
            try:
                handler(*args)
            except Exception as error:
                errors.append((name, error))

        with ExitStack() as calls:  # It continues after a Ctrl-C too, and raises that at the end.
            for name, _, handler in reversed(self._handlers[callback]):
                calls.callback(call, name, handler)
        return errors

    def _refresh(self) -> None:
        """Work out who wants which callback, so that the others cost nothing."""
        self._handlers = {callback: [] for callback in _HOOKS}
        for name, extension in self.active().items():
            self._profile["extensions"].setdefault(name, 0.0)
            for callback, handlers in self._handlers.items():
                if handler := self._handler(name, extension, callback):
                    handlers.append((name, extension.stage, handler))

    def _handler(self, name: str, extension: TrainingExtension, callback: str) -> Any:
        if callback in CALLBACKS:
            own = [method for method in (callback, "dispatch") if _overrides(extension, method)]
            is_triggered = any(each.callback == callback for each in conditions_of(extension))
            if not (own or is_triggered):
                return None
            direct = not isinstance(extension, SimpleExtension) and "dispatch" not in own
            handler = (
                getattr(extension, callback)
                if direct
                else functools.partial(extension.dispatch, callback)
            )
        elif _overrides(extension, callback) and callable(handler := getattr(extension, callback)):
            own = [callback]
        else:
            return None
        if declared(extension, "uses_rng", *own):
            handler = self._isolated(name, callback, handler)
        if extension.main_process_only and ranks.world_size() > 1:
            handler = ranks.local_only()(handler)
        return handler

    def _isolated(self, name: str, callback: str, handler: Callable[..., None]) -> Any:
        def call(*args: Any) -> None:
            self._look_before(name, callback)
            with self._isolation.isolated(name, callback):
                handler(*args)

        return call

    def _look_before(self, name: str, callback: str) -> None:
        if not self.witness or self._testimony or callback not in BETWEEN_STEPS:
            return
        if not only_reports(extension := self.named[name]):
            with suppress(Exception):  # Without a testimony, the state counts as damaged.
                self._testimony = (name, callback, self.witness.look(extension))


def _overrides(extension: TrainingExtension, method: str) -> bool:
    base = SimpleExtension if isinstance(extension, SimpleExtension) else TrainingExtension
    own = getattr(extension, method)
    return getattr(own, "__func__", own) is not getattr(base, method)
