"""Extensions that do one thing, whenever they are told to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from stoker._errors import InvalidTypeError, InvalidValueError, require_count, suggest
from stoker._loop.extension import CALLBACKS, TrainingExtension, declared, require_callback

# Each trigger that is not itself a callback, and the callback in which it is tested.
_TRIGGERS = {
    "before_first_epoch": "before_epoch",
    "after_n_epochs": "after_epoch",
    "every_n_epochs": "after_epoch",
    "after_n_batches": "after_batch",
    "every_n_batches": "after_batch",
    "every_n_seconds": "after_batch",
}


class _UnknownTriggerError(InvalidValueError, TypeError):
    pass


@dataclass
class Condition:
    """When a `SimpleExtension` fires: in `callback`, on a trigger and its number or a predicate."""

    callback: str
    trigger: str | None = None
    number: Any = None
    predicate: Callable[[Any], bool] | None = None
    arguments: tuple[Any, ...] = ()
    place: int = 0  # It gives each of an extension's predicates other random numbers.
    last_time: float | None = field(default=None, compare=False)


class SimpleExtension(TrainingExtension, ABC):
    """An extension that calls `do` whenever one of its triggers fires.

    A subclass can set `default_triggers`. Turning any trigger on replaces those defaults, and
    passing `False` removes only that default.

    Args:
        name: The extension's name, by default that of its class.
        **triggers: When to fire. Pass `True` for a callback's name (such as `after_epoch`) or for
            `before_first_epoch`. Pass a number for `after_n_epochs`, `every_n_epochs`,
            `after_n_batches`, `every_n_batches` or `every_n_seconds`.

    Example:
        ```python
        class Sample(SimpleExtension):
            default_triggers = {"after_epoch": True}

            def do(self, which_callback, *args):
                self.main_loop.log.current_row["sample"] = generate()
        ```
    """

    default_triggers: ClassVar[dict[str, Any]] = {}
    # These defaults stay on beside other triggers, unless they are set to `False`.
    _closing_triggers: ClassVar[tuple[str, ...]] = ()
    _conditions: list[Condition]

    def __init__(self, *, name: str | None = None, **triggers: Any) -> None:
        super().__init__(name)
        self.set_conditions(**triggers)

    @abstractmethod
    def do(self, which_callback: str, *args: Any) -> None:
        """Do the extension's work. Subclasses implement this method.

        Args:
            which_callback: The name of the callback in which the trigger fired.
            *args: The callback's arguments, then the condition's. `parse_args` separates them.
        """

    def set_conditions(self, **triggers: Any) -> Self:
        """Replace all conditions, as if the extension had been created with `triggers`."""
        for trigger, value in triggers.items():
            _check_trigger(self.name, trigger, value)
        defaults = self.default_triggers
        if any(triggers.values()):
            defaults = {name: on for name, on in defaults.items() if name in self._closing_triggers}
        self._conditions = [
            Condition(_TRIGGERS.get(trigger, trigger), trigger, value)
            for trigger, value in (defaults | triggers).items()
            if value
        ]
        return self._conditions_changed()

    def add_condition(
        self,
        callbacks_names: str | Iterable[str],
        predicate: Callable[[Any], bool] | None = None,
        arguments: Sequence[Any] | None = None,
    ) -> Self:
        """Add another condition on which to fire, and return the extension.

        Args:
            callbacks_names: The callback, or callbacks, in which to test the condition.
            predicate: A function of the log. The extension fires if it returns true, or always if
                it is `None`.
            arguments: Extra arguments for `do`.
        """
        names = [callbacks_names] if isinstance(callbacks_names, str) else list(callbacks_names)
        for name in names:
            require_callback(name)
        if predicate is not None and not callable(predicate):
            raise InvalidTypeError(f"predicate must be a function of the log, not {predicate!r}.")
        extra = tuple(arguments or ())
        self._conditions += [
            Condition(name, predicate=predicate, arguments=extra, place=len(self._conditions))
            for name in names
        ]
        return self._conditions_changed()

    @staticmethod
    def parse_args(
        which_callback: str, args: Sequence[Any]
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Split the arguments of `do` into the callback's and the condition's.

        Args:
            which_callback: The first argument of `do`.
            args: Its other arguments.
        """
        require_callback(which_callback)
        count = CALLBACKS[which_callback]
        return tuple(args[:count]), tuple(args[count:])

    def dispatch(self, callback_name: str, *args: Any) -> None:
        super().dispatch(callback_name, *args)
        self._fire_triggers(callback_name, *args)

    def _fire_triggers(self, callback: str, *args: Any) -> None:
        due: list[tuple[Any, ...]] = []
        timers: list[tuple[Condition, float | None]] = []
        for condition in self._conditions:
            if condition.callback == callback and self._condition_holds(condition):
                if condition.trigger == "every_n_seconds":
                    timers.append((condition, condition.last_time))
                    condition.last_time = self.main_loop.progress.seconds
                if not any(_same(condition.arguments, other) for other in due):
                    due.append(condition.arguments)
        if not due:
            return
        isolates = declared(self, "uses_rng", "do")
        if isolates and self._binding:
            self._binding.about_to_act(callback)
        try:
            for index, arguments in enumerate(due):
                label = f"{callback} {index}" if index else callback
                with self._isolate_rng(label) if isolates else nullcontext():
                    self.do(callback, *args, *arguments)
        except Exception:
            for condition, last_time in timers:  # It is still due when the callback is made up.
                condition.last_time = last_time
            raise

    def _condition_holds(self, condition: Condition) -> bool:
        trigger, number = condition.trigger, condition.number
        if trigger not in _TRIGGERS:
            if condition.predicate is None:
                return True
            predicate: Any = condition.predicate
            is_own = getattr(predicate, "__self__", None) is self
            if is_own and not declared(self, "uses_rng", predicate.__name__):
                return bool(predicate(self.main_loop.log))
            with self._isolate_rng(f"{condition.callback} if {condition.place}"):
                return bool(predicate(self.main_loop.log))
        if trigger == "every_n_seconds":
            progress = self.main_loop.progress
            if condition.last_time is None or condition.last_time > progress.seconds:
                condition.last_time = progress.seconds_at_start
            return progress.seconds - condition.last_time >= number
        status = self.main_loop.log.status
        if trigger == "before_first_epoch":
            return status["epochs_done"] == 0
        done = status["epochs_done" if trigger.endswith("epochs") else "iterations_done"]
        return done == number if trigger.startswith("after") else done % number == 0

    def _conditions_changed(self) -> Self:
        if self._binding:
            self._binding.conditions_changed()
        return self


def conditions_of(extension: TrainingExtension) -> list[Condition]:
    """Those of a `SimpleExtension`. Other extensions have none."""
    if not isinstance(extension, SimpleExtension):
        return []
    if "_conditions" not in vars(extension):
        raise InvalidTypeError(f"{extension.name}.__init__ must call super().__init__(**triggers).")
    return list(extension._conditions)  # noqa: SLF001


def _check_trigger(owner: str, trigger: str, value: Any) -> None:
    if trigger not in _TRIGGERS and trigger not in CALLBACKS:
        raise _UnknownTriggerError(
            f"{owner} has no trigger or argument {trigger!r}. "
            f"{suggest(trigger, [*_TRIGGERS, *CALLBACKS])}"
        )
    if value is None or value is False:
        return
    if trigger == "every_n_seconds":
        if value is True or not isinstance(value, int | float) or not value > 0:
            raise InvalidValueError(f"every_n_seconds must be a number above 0, not {value!r}.")
    elif "_n_" in trigger:
        require_count(trigger, value)
    elif value is not True:
        raise InvalidValueError(
            f"{trigger} must be True or False, not {value!r}. For an interval, use every_n_epochs, "
            "every_n_batches or every_n_seconds."
        )


def _same(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    try:
        return first == second
    except (RuntimeError, ValueError):  # Arrays are the same only if they are one object.
        return False
