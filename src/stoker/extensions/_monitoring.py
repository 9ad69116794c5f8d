"""What the monitors share: where their values go, and choosing the step to watch."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

from torch import Tensor, nn

from stoker._data.indexed import is_indexed
from stoker._errors import warn
from stoker._log.history import reader_of
from stoker._loop.triggers import Condition, SimpleExtension, conditions_of
from stoker._media.base import with_references
from stoker._parallel import ranks
from stoker._utils.modules import plain_name
from stoker._utils.shards import has_shards, reshard
from stoker._utils.stateful import load_fields, save_fields
from stoker.extensions._tensorboard import TensorBoard
from stoker.media import Histogram

# What a step showed: values for the log, and tensors for histograms.
Sample = tuple[dict[str, Any], dict[str, Tensor]]
_ENDINGS = ("after_epoch", "after_training")
# Each key of the checkpoint, which must never change, and its attribute.
_STATE_KEYS = {"values": "_values", "sampled_step": "_sampled_step", "owed": "_wants_sample"}
_STATE_KEYS |= {"epoch_length": "_last_epoch_length", "position": "_position"}


class Monitor(SimpleExtension):
    """Measures the model on the main rank, without ever ending the run.

    One that reads the weights of a sharded model runs on all ranks.
    """

    stage = "measure"
    main_process_only = True
    default_triggers: ClassVar[dict[str, Any]] = {"after_epoch": True}
    _reads_weights = True
    _has_warned = _is_sharded = _logs_histograms = False

    def _on_attach(self) -> None:
        super()._on_attach()
        if self._reads_weights and has_shards([self.main_loop.algorithm.model]):
            self._is_sharded = True
            self.main_process_only = False  # type: ignore[misc]

    def _parameters(self) -> dict[str, Tensor]:
        model = self.main_loop.algorithm.model
        if self._is_sharded:
            if ranks.is_alone():  # After an error, the other ranks may be anywhere.
                return {}
            reshard([model])
        named = model.named_parameters()
        return {plain_name(model, n): p for n, p in named if not nn.parameter.is_lazy(p)}

    def _boards(self) -> list[TensorBoard]:
        extensions = self.main_loop.extensions if ranks.is_main() else []
        return [board for board in extensions if isinstance(board, TensorBoard)]

    def _draw(self, histograms: Iterable[tuple[str, Tensor]]) -> dict[str, Histogram]:
        """The result is for the log. TensorBoard gets them from there, or else directly."""
        logged = {}
        for tag, values in histograms:
            values = values.abs() if values.is_complex() else values
            if not self._logs_histograms:
                for board in self._boards():
                    board.add_histogram(tag, values)
            elif (finite := (values := values.cpu()).isfinite()).any():
                logged[f"{tag}/histogram"] = Histogram(values if finite.all() else values[finite])
        return logged

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"{self.name} {message}")

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        """A measurement that fails must not end training."""
        try:
            yield
        except Exception as error:
            self._warn_once(f"left out what it could not measure ({error!r}). Training continues.")


class StepMonitor(Monitor):
    """Measures what exists only during a step, so it must know beforehand which step to watch.

    Counting triggers are foreseen. One that cannot be, such as a time or a predicate, is served
    by the next step.
    """

    uses_rng = per_process_state = _logs_custom_keys = False
    _resets_state = True

    def __init__(self, *, name: str | None = None, **triggers: Any) -> None:
        super().__init__(name=name, **triggers)
        self._values: dict[str, Any] = {}  # They are this epoch's latest sample.
        self._sampled_step = -1
        self._wants_sample = False
        self._last_epoch_length = 0
        self._position = 0
        self._is_armed = False
        self._finish: Callable[[], Sample] | None = None

    @abstractmethod
    def _watch_step(self, hooks: ExitStack) -> Callable[[], Sample]:
        """Set hooks that `hooks` will remove. The result is called after the step."""

    def before_epoch(self) -> None:
        self._values = {}

    def before_batch(self, batch: Any) -> None:
        self._is_armed = False
        if self._wants_sample or any(map(self._foresees, conditions_of(self))):
            self._start()

    def after_batch(self, batch: Any) -> None:
        log = self.main_loop.log
        self._position = log.status["batches_in_epoch"]
        finish, self._finish = self._finish, None
        if finish is None:
            return
        self._values, self._sampled_step = {}, self.main_loop.progress.step
        with self._harmless():
            self._values, histograms = finish()
            self._values |= with_references(self._draw(histograms.items()))
        if self._wants_sample:
            self._wants_sample = False
            self._log_sample()

    def after_epoch(self) -> None:
        self._last_epoch_length = self._position

    def do(self, which_callback: str, *args: Any) -> None:
        is_fresh = self._sampled_step == self.main_loop.progress.step
        if which_callback == "before_batch":
            self._wants_sample = True
            self._start()
        elif self._values and (which_callback in _ENDINGS or is_fresh):
            self._log_sample()
        elif not is_fresh or which_callback == "before_epoch":
            self._wants_sample = True

    def state_dict(self) -> dict[str, Any]:
        return save_fields(self, _STATE_KEYS)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_fields(self, _STATE_KEYS, state)

    def _log_sample(self) -> None:
        log = self.main_loop.log
        log.current_row.update(reader_of(log).files().values(self._values))

    def _start(self) -> None:
        """Put hooks around the step alone: other extensions run the model too, as to validate."""

        @contextmanager
        def watching() -> Iterator[None]:
            with ExitStack() as hooks:
                with self._harmless():
                    self._finish = self._watch_step(hooks)
                yield

        if not self._is_armed:
            self._is_armed = True
            self.main_loop.around_next_step(watching(), only_reads=True)

    def close(self) -> None:
        self._finish = None  # A step that failed leaves it set.

    def _foresees(self, condition: Condition) -> bool:
        """Whether the condition may want the coming step."""
        status, trigger, number = self.main_loop.log.status, condition.trigger, condition.number
        step, epoch = status["iterations_done"] + 1, status["epochs_done"] + 1
        if condition.callback == "after_batch":
            if trigger == "every_n_batches":
                return step % number == 0
            if trigger == "after_n_batches":
                return step == number
            return trigger != "every_n_seconds" and condition.predicate is None
        if condition.callback == "after_training" and step == status["limit_steps"]:
            return True
        if trigger == "every_n_epochs" and epoch % number:
            return False
        if trigger == "after_n_epochs" and epoch != number:
            return False
        return condition.callback in _ENDINGS and self._may_end_epoch()

    def _may_end_epoch(self) -> bool:
        loop = self.main_loop
        position, stated = loop.status["batches_in_epoch"] + 1, loop.status["batches_per_epoch"]
        if position in (stated, self._last_epoch_length):
            return True
        # Without a sure length, batches 1, 2, 4, ... ensure a sample from the epoch's second half.
        if position & (position - 1):
            return False
        sized = isinstance(loop.data, list | tuple) or is_indexed(loop.data)
        return not (sized and stated and self._last_epoch_length in (0, stated))
