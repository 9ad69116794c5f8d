"""The base class of extensions."""

import collections
import copy
import difflib
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from stoker._errors import InvalidStateError, InvalidValueError, suggest
from stoker._loop.loop_link import LoopLink

if TYPE_CHECKING:
    from stoker._loop.main_loop import MainLoop

STAGES = ("measure", "decide", "show", "save")
# Each callback, with the number of arguments that the loop passes to it.
CALLBACKS = {
    "before_training": 0,
    "on_resumption": 0,
    "before_epoch": 0,
    "before_batch": 1,
    "after_batch": 1,
    "after_epoch": 0,
    "after_training": 0,
    "on_interrupt": 0,
    "on_error": 1,
    "on_row": 2,
}


def require_callback(name: str) -> None:
    if name not in CALLBACKS:
        raise InvalidValueError(f"There is no callback {name!r}. {suggest(name, CALLBACKS)}")


class Binding(NamedTuple):
    """What an extension's base class needs from the dispatcher that calls it."""

    isolate_rng: Callable[[str], AbstractContextManager[Any]]
    conditions_changed: Callable[[], None]
    about_to_act: Callable[[str], None]


class TrainingExtension:
    """The base class of extensions, which are Stoker's callbacks.

    Override the callbacks that you need. Random numbers that a callback draws do not affect
    training's random state.

    `uses_rng` and `per_process_state` apply to the methods of the class that sets them. A subclass
    that overrides those methods gets the default again, unless it also sets the attribute.

    Args:
        name: The extension's name, by default that of its class. In `fit` and `make_loop`, an
            extension replaces the default extension of the same name.

    Attributes:
        stage: `"measure"`, `"decide"`, `"show"` or `"save"`. Stages run in that order. Extensions
            within a stage run in the order of their list.
        leads_stage: If true, the extension runs first in its stage. Set it if the others measure
            what this extension changes.
        main_process_only: If true, the extension runs only on rank 0. Set it for side effects such
            as printing or uploading.
        uses_rng: Set it to `False` to promise that the callbacks draw no random numbers, which
            saves about 0.1 ms per call. If such a callback raises an error, no checkpoint is saved.
        per_process_state: Set it to `False` if `state_dict` is the same on all ranks, so that it is
            saved only once.

    Example:
        ```python
        class HeadNorm(TrainingExtension):
            stage = "measure"

            def after_epoch(self):
                self.main_loop.log.current_row["head_norm"] = model.head.weight.norm()
        ```
    """

    stage: ClassVar[str] = "decide"
    leads_stage: ClassVar[bool] = False
    main_process_only: ClassVar[bool] = False
    uses_rng: ClassVar[bool] = True
    per_process_state: ClassVar[bool] = True

    # Built-in extensions declare these two as they do `uses_rng`. With the first, each new loop
    # starts from the state that the first loop did. Without the second, the extension logs only
    # Stoker's own keys, so that a misspelled score can be reported at once.
    _resets_state: ClassVar[bool] = False
    _logs_custom_keys: ClassVar[bool] = True

    # Defaults stand here, so that a subclass need not call __init__.
    _given_name: str | None = None
    _main_loop: LoopLink | None = None
    _first_state: dict[str, Any] | None = None
    _binding: Binding | None = None

    def __init__(self, name: str | None = None) -> None:
        self._given_name = name

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, member in vars(cls).items():
            if callable(member) and name not in CALLBACKS:
                _refuse_misspelt_callback(cls, name)

    @property
    def name(self) -> str:
        """The extension's name, by default that of its class."""
        return self._given_name or type(self).__name__

    @name.setter
    def name(self, name: str) -> None:
        self._given_name = name

    @property
    def main_loop(self) -> "MainLoop":
        """The loop that this extension is attached to."""
        if self._main_loop is None:
            raise InvalidStateError(
                f"{self.name} is not attached to a main loop yet. Pass it in extensions=[...], and "
                "use main_loop in its callbacks, not in __init__."
            )
        return self._main_loop.loop or self._main_loop.follow()

    @main_loop.setter
    def main_loop(self, main_loop: "MainLoop") -> None:
        if self._main_loop and self._main_loop.follow() is main_loop:
            self._main_loop.loop = main_loop
        else:
            self._main_loop = LoopLink(main_loop)
            self._on_attach()

    def dispatch(self, callback_name: str, *args: Any) -> None:
        """Run the callback named `callback_name` with `args`."""
        require_callback(callback_name)
        getattr(self, callback_name)(*args)

    def state_dict(self) -> dict[str, Any]:
        """Return the state that checkpoints should keep for this extension."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the `state` that `state_dict` returned."""

    def _isolate_rng(self, label: str) -> AbstractContextManager[Any]:
        """A block that draws from a seed for this step and label, and leaves training's state."""
        return self._binding.isolate_rng(label) if self._binding else nullcontext()

    def _on_attach(self) -> None:
        """On joining a loop, which may not be its first. This is where `_resets_state` acts."""
        if declared(self, "_resets_state", "state_dict"):
            if self._first_state is None:
                self._first_state = copy.deepcopy(self.state_dict())
            else:
                self.load_state_dict(copy.deepcopy(self._first_state))

    def before_training(self) -> None:
        """Called at the start of each `run()`.

        On a resume, the checkpoint is loaded afterwards, and overrides what this callback changes.
        """

    def on_resumption(self) -> None:
        """Called after `before_training` when a run resumes, and after a rollback."""

    def before_epoch(self) -> None:
        """Called once at the start of each epoch, however often that epoch is resumed."""

    def before_batch(self, batch: Any) -> None:
        """Called before the algorithm gets `batch`."""

    def after_batch(self, batch: Any) -> None:
        """Called after the update on `batch`. `log.current_row` is this step's row."""

    def after_epoch(self) -> None:
        """Called after an epoch's last batch. The current row has the `train/*` means."""

    def after_training(self) -> None:
        """Called when the run reaches its limit or is stopped, but not on a signal or error."""

    def on_interrupt(self) -> None:
        """Called after Ctrl-C, SIGTERM or a similar signal, once the current step has ended."""

    def on_error(self, error: BaseException) -> None:
        """Called before the exception `error` leaves `run()`."""

    def on_row(self, step: int, row: dict[str, Any]) -> None:
        """Called once for each finished row of the log, up to half a second after its step.

        Args:
            step: The step that the row belongs to.
            row: Its values by key, as Python values.
        """

    def after_last_checkpoint(self) -> None:
        """Called after `after_training` and the final checkpoint.

        Changes to the model made here are not in that checkpoint.
        """

    def close(self) -> None:
        """Called last in each `run()`, however it ends. An error here becomes a warning."""

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_main_loop", "_binding")}


def by_name(extensions: Iterable[TrainingExtension]) -> dict[str, TrainingExtension]:
    """In their order, under the names that checkpoints use: a repeated one gets `#2`, `#3`, ..."""
    named, counts = {}, collections.Counter[str]()
    for extension in extensions:
        counts[name := extension.name] += 1
        named[name + (f"#{counts[name]}" if counts[name] > 1 else "")] = extension
    return named


def bind(extension: TrainingExtension, binding: Binding) -> LoopLink | None:
    """Only the dispatcher calls it. The result is the extension's link to its loop."""
    extension._binding = binding  # noqa: SLF001
    return extension._main_loop  # noqa: SLF001


def is_watched(loop: Any) -> bool:
    """Whether the user's own code takes the steps, as under `watch`. It has no data then."""
    return loop.data is None


def declared(extension: TrainingExtension, attribute: str, *methods: str) -> bool:
    """Whether the attribute holds for any of `methods`.

    It speaks for a method only where it is set by the method's own class, or by a subclass of that.
    """
    classes = type(extension).__mro__

    def value_for(method: str) -> bool:
        if attribute in vars(extension):
            return vars(extension)[attribute]
        if method in vars(extension):
            return getattr(TrainingExtension, attribute)
        owner = next((cls for cls in classes if method in vars(cls)), TrainingExtension)
        speakers = (cls for cls in classes if attribute in vars(cls) and issubclass(cls, owner))
        return getattr(next(speakers, TrainingExtension), attribute)

    return any(map(value_for, methods))


def _refuse_misspelt_callback(cls: type, name: str) -> None:
    foreign = name.startswith("on_") and name.endswith(("_start", "_begin", "_end"))
    helper = name.startswith("_") or any(f"_{known}_" in f"_{name}_" for known in CALLBACKS)
    near = not helper and difflib.get_close_matches(name, CALLBACKS, 1, 0.88)
    if near or (foreign and any(word in name for word in ("epoch", "batch", "train", "fit"))):
        hint = f"Did you mean {near[0]!r}?" if near else f"They are: {', '.join(CALLBACKS)}."
        raise InvalidValueError(
            f"{cls.__name__}.{name} is not a callback, and would never be called. {hint} "
            "Start a helper's name with an underscore."
        )
