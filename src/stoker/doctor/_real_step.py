"""Tracing a step of the run itself, which needs no extra pass and leaves nothing to undo."""

import functools
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from stoker._algorithms.base import Algorithm, updater_of
from stoker._algorithms.gradient_descent import GradientDescent
from stoker._algorithms.hooks import HookHandle, has_closure
from stoker._algorithms.tuning.tuner import Tuner
from stoker._algorithms.updater import Updater
from stoker._compat.dispatch import CHANGED_BY_FUNCTION_MODES, is_compiled_function
from stoker._compat.modules import is_compiled
from stoker._probing.sandbox import in_sandbox
from stoker._probing.survey import Survey
from stoker._reachable.names import names_in
from stoker._utils.shards import has_shards
from stoker.doctor._model_index import ModelIndex
from stoker.doctor._tracing import StepTracer
from stoker.evaluation import DataParallelPipeline

_UNTRACEABLE = (nn.DataParallel, DataParallelPipeline)  # Replicas run in threads of their own.
_SETS_MODE = frozenset({"eval", "train", "training", "evaluating"})


def real_step_tracer(algorithm: Algorithm, *, backward: bool) -> "RealStepTracer | None":
    """A tracer for the next step, unless that could then compute in another way."""
    if any(tuner.chosen is None for tuner in algorithm.find_parts(Tuner).values()):
        return None
    if any(
        each.forward.compiled or each.is_compiled for each in algorithm.find_parts(Updater).values()
    ):
        return None
    survey = Survey(algorithm)
    if survey.obstacle or has_shards([algorithm.model]):
        return None
    if any(isinstance(module, _UNTRACEABLE) or is_compiled(module) for module in survey.modules):
        return None
    # In eval mode, attention has a fast path, which it leaves when it is watched.
    modes = {x.training for x in survey.modules if isinstance(x, nn.MultiheadAttention)}
    if False in modes:
        return None
    risky_names = CHANGED_BY_FUNCTION_MODES.keys() | (_SETS_MODE if modes else frozenset())
    for function in survey.functions:
        names = {function.__name__, *names_in(function.__code__).used}
        if is_compiled_function(function) or names & risky_names:
            return None
    return RealStepTracer(algorithm, survey, backward=backward)


class RealStepTracer(StepTracer):
    """It only reads. A failure of its own ends the trace, and never the step.

    Args:
        backward: also measure the gradients and the layers' signals.
    """

    def __init__(self, algorithm: Algorithm, survey: Survey, *, backward: bool) -> None:
        super().__init__(survey, ModelIndex(algorithm), backward=backward)
        self._algorithm, self._attachment = algorithm, ExitStack()
        self._is_paused = self._has_micro_batches = False

    @contextmanager
    def around(self, batch: Any) -> Iterator[None]:
        """The block is the step on `batch`."""
        updaters = self._algorithm.find_parts(Updater).values()
        self._quietly(self._count_micro_batches, batch)
        before = _python_random_state() if self.backward else None
        with HookHandle() as hooks:
            for updater in updaters:
                hooks.add(updater.gradient_hooks, functools.partial(self._on_gradients, updater))
            for optimizer in self._survey.optimizers:
                is_by_hand = all(optimizer not in updater.optimizers for updater in updaters)
                self._hook_optimizer(optimizer, is_by_hand, hooks)
            try:
                with self._attachment:
                    self._attachment.enter_context(self.attached())
                    yield
            except Exception as error:
                self.trace.error = self.trace.error or error
                raise
        self.trace.used_python_rng = self.backward and before != _python_random_state()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self._is_paused:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "backward" and not in_sandbox():
            self._is_paused = self._has_micro_batches  # As in a dry run, the first is enough.
        note_result = self._quietly(self._note_call, name, args, kwargs)
        result = func(*args, **kwargs)
        if note_result:
            self._quietly(note_result, result)
        return result

    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not (torch.compiler.is_compiling() or self._is_paused):
            self._quietly(super()._enter, module, args, kwargs)

    def _leave(self, *_: Any) -> None:
        if not (torch.compiler.is_compiling() or self._is_paused):
            self._quietly(super()._leave)

    def _quietly(self, work: Callable[..., Any], *args: Any) -> Any:
        if self.trace.error or in_sandbox():
            return None
        try:
            return work(*args)
        except Exception as error:
            self.trace.error = error.with_traceback(None)
            return None

    def _count_micro_batches(self, batch: Any) -> None:
        if updater := updater_of(self._algorithm):
            self._has_micro_batches = updater.forward.count_micro_batches(batch) > 1

    def _on_gradients(self, updater: Updater, _: object) -> None:
        self._is_paused = False
        self._quietly(self.note_pending_update, updater)
        if type(self._algorithm) is GradientDescent and not in_sandbox():
            self._attachment.close()  # Only the update is left, which runs faster untraced.

    def _hook_optimizer(self, optimizer: Optimizer, is_by_hand: bool, hooks: ExitStack) -> None:
        """What an optimizer does with the parameters is no use of them by the model."""

        def before_step(_: Any, args: Any, kwargs: Any) -> None:
            self._is_paused = not has_closure(args, kwargs)
            if is_by_hand and self._is_paused:
                self._quietly(self.note_update, optimizer)

        def after_step(_: Any, args: Any, kwargs: Any) -> None:
            if is_by_hand and has_closure(args, kwargs):
                self._quietly(self.note_update, optimizer)
            self._is_paused = False

        with suppress(AttributeError):  # A wrapper of another optimizer may have no hook tables.
            hooks.enter_context(optimizer.register_step_pre_hook(before_step))
            hooks.enter_context(optimizer.register_step_post_hook(after_step))


def _python_random_state() -> Any:
    return random.getstate(), repr(np.random.get_state(legacy=False))
