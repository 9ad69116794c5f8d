"""When the checks look closely at a loop, and what keeps them from disturbing it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from stoker._run.findings import Finding
from stoker._watch.loader_calls import LoaderCalls
from stoker._watch.loop_bugs.base import Check, Loop, is_due
from stoker._watch.loop_bugs.clipping import Clipping
from stoker._watch.loop_bugs.events import Calls
from stoker._watch.loop_bugs.gradients import Gradients
from stoker._watch.loop_bugs.graphs import KeptGraphs
from stoker._watch.loop_bugs.modes import Modes
from stoker._watch.loop_bugs.optimizers import RecreatedOptimizers
from stoker._watch.loop_bugs.passes import Passes
from stoker._watch.loop_bugs.schedules import Schedules
from stoker._watch.loop_bugs.scoring import Scoring
from stoker._watch.sites import user_site

# A window ends after so many steps with an update, or else after so many steps.
_FIRST_WINDOW, _LATER_WINDOW = (10, 300), (4, 40)
_LOOK_SPACING = 1.25


class LoopChecks:
    """Finds the bugs of a loop from the order and the effects of its calls.

    A step's calls are patched only within windows: the first steps, and a few after a pass over a
    loader begins, an epoch ends or `eval()` is called. Any other step costs one comparison,
    and one hook if the model has dropout or BatchNorm.

    Attributes:
        unchecked: the reason for each code that could not be checked.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Iterable[Optimizer],
        report: Callable[[Finding], None],
        loaders: LoaderCalls | None = None,
    ) -> None:
        self.unchecked: dict[str, str] = {}
        loop = self._loop = Loop(model, list(optimizers), report)
        self._clipping, self._schedules = Clipping(loop), Schedules(loop)
        self._passes = Passes(loop)
        self._checks: list[Check] = [self._passes, Gradients(loop), self._clipping, self._schedules]
        self._checks += [Modes(loop, self._passes), Scoring(loop), KeptGraphs(loop)]
        self._checks += [RecreatedOptimizers(loop)]
        self._calls = Calls(self._on_call, loaders)
        self._window: ExitStack | None = None
        self._updates_left = self._last_window_step = self._updates_seen = self._next_look = 0
        self._occasions: Counter[str] = Counter()
        self._is_attached = self._is_busy = False

    @property
    def clip_norm(self) -> float | None:
        return self._clipping.max_norm

    @property
    def schedulers(self) -> list[Any]:
        return self._schedules.schedulers

    @contextmanager
    def attached(self) -> Iterator[None]:
        with self._calls.rare_calls(), ExitStack() as stack:
            self._tell("on_attach", stack)
            self._is_attached = True
            try:
                self._open_window(*_FIRST_WINDOW)
                yield
            finally:
                self._is_attached = False
                self._close_window()

    def after_step(self, step: int, planned_steps: int | None) -> None:
        loop = self._loop
        loop.steps += 1
        if loop.steps < self._next_look:
            return
        loop.steps_left = None if planned_steps is None else max(0, planned_steps - step)
        self._tell("look")
        self._updates_left -= loop.updates > self._updates_seen
        self._updates_seen = loop.updates
        if self._updates_left <= 0 or loop.steps >= self._last_window_step:
            self._close_window()
            self._next_look = int(loop.steps * _LOOK_SPACING)

    def end_epoch(self) -> None:
        self._passes.count_epoch("told")
        self._consider_window("epoch")

    def conclude(self) -> None:
        self._tell("conclude")
        loop = self._loop
        is_explained = loop.reported & {"no-backward", "no-optimizer-step"}
        if loop.steps > 1 and not (loop.backwards and loop.updates) and not is_explained:
            unseen = "an optimizer's `step`" if loop.backwards else "`backward`"
            reason = f"no call of {unseen} was seen. Is it compiled, or in another thread?"
            for code in (*Gradients.codes, *Clipping.codes, *KeptGraphs.codes, *Modes.codes):
                self.unchecked.setdefault(code, reason)

    def _on_call(self, event: str, *arguments: Any) -> None:
        if self._is_busy:
            return
        if event in ("on_pass", "on_eval"):
            is_training = event == "on_pass" and self._passes.is_trained_on(arguments[0])
            self._consider_window("training" if is_training else event)
        elif event == "on_batch":
            self._loop.batches += 1
        elif event == "before_backward":
            self._loop.backwards += 1
            self._loop.site = user_site()
        elif event == "after_update":
            self._loop.updates += 1
        if self._window or event != "on_pass":
            self._tell(event, *arguments)
        elif is_training:
            self._passes.count_epoch("seen")

    def _tell(self, event: str, *arguments: Any) -> None:
        self._is_busy = True
        try:
            for check in self._checks:
                try:
                    getattr(check, event)(*arguments)
                except Exception as error:
                    self._checks = [other for other in self._checks if other is not check]
                    self._give_up(check.codes, error)
                    check.on_window_end()
        finally:
            self._is_busy = False

    def _give_up(self, codes: Iterable[str], error: Exception) -> None:
        reason = f"following the loop's calls raised {type(error).__name__}: {error}"
        self.unchecked |= dict.fromkeys(codes, reason)

    def _consider_window(self, occasion: str) -> None:
        self._occasions[occasion] += 1
        if self._is_attached and is_due(self._occasions[occasion]):
            self._open_window(*_LATER_WINDOW)

    def _open_window(self, updates: int, steps: int) -> None:
        if self._window is None:
            self._window = ExitStack()
            self._updates_left = self._last_window_step = 0
            try:
                self._window.enter_context(self._calls.step_calls())
            except Exception as error:
                self._give_up((code for check in self._checks for code in check.codes), error)
                self._checks = []
        self._updates_left = max(self._updates_left, updates)
        self._last_window_step = max(self._last_window_step, self._loop.steps + steps)
        self._next_look = 0

    def _close_window(self) -> None:
        if self._window is not None:
            self._window.close()
            self._window = None
            self._tell("on_window_end")
