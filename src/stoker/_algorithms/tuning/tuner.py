"""Which options a run uses: chosen once, before its first update, and kept in its checkpoints."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from stoker._algorithms.batch_group import first_batch
from stoker._algorithms.tuning.benchmark import best_times, timed
from stoker._algorithms.tuning.fusing import Fusing, ProxyOptimizer
from stoker._algorithms.tuning.options import ChannelsLast, Compilation, Flushing, Option
from stoker._algorithms.tuning.trials import Outcome, Trial
from stoker._algorithms.updater import Updater
from stoker._algorithms.whole_step.runner import WholeStep
from stoker._compat.modules import is_compile_wrapper
from stoker._parallel import ranks
from stoker._probing.refusals import NOT_SAFE, UncheckableError
from stoker._probing.sandbox import in_sandbox
from stoker._probing.state_guard import StateGuard
from stoker._text import failed, printable
from stoker._utils.modules import has_lazy_tensors
from stoker.evaluation import DataParallelPipeline

# These names are part of the checkpoint format.
CHANNELS_LAST, COMPILE, FUSED = "channels_last", "compile", "fused optimizer"
DENORMALS, WHOLE_STEP = "flushing denormals", 'compile="step"'

_LEAST_SPEED_UP = 1.05
_MOST_BAD_BATCHES = 5
_COMPILES_ON = ("cuda",)
_SECONDS_THAT_REPAY_COMPILING = 600  # Compiling takes about a minute, and saves a tenth.
# Compiling a whole step takes so many seconds, and more for each parameter. It saves such a share.
_COMPILE_SECONDS, _COMPILE_SECONDS_EACH, _SAVED_SHARE = 12.0, 0.7, 0.25
_LEAST_SECONDS_EACH_OPERATOR = 0.03
_DENORMAL = 1e-41


class _RejectedError(Exception):
    """Why an option is not kept."""


class Tuner:
    """Tries each option on the first batch, and keeps those that are faster and agree.

    Attributes:
        chosen: the names of the options in use; `None` before the trials.
        verdicts: what each trial showed, in words.
    """

    def __init__(self, updater: Updater, whole_step: WholeStep | None) -> None:
        self._updater, self._forward = updater, updater.forward
        self._pipeline = updater.forward.pipeline
        self._fusing = Fusing(updater.optimizers)
        self._layout = ChannelsLast(self._pipeline, updater.optimizers)
        self._flushing, self._whole_step = Flushing(updater), whole_step
        self._options: dict[str, Option] = {
            CHANNELS_LAST: self._layout,
            COMPILE: Compilation(self._forward),
            FUSED: self._fusing,
            DENORMALS: self._flushing,
        }
        if whole_step:
            self._options[WHOLE_STEP] = whole_step
        updater.step_hooks += [self._fusing.guard, self._flushing.before_step]
        self.chosen: list[str] | None = None
        self.verdicts: dict[str, str] = {}
        self._on = False
        self._bad_batches = 0

    def before_step(self, batch: Any) -> None:
        if self.chosen is not None:
            if not self._on and not in_sandbox():
                self.switch(True)
            return
        # Do not tune yet if a checkpoint may restore an earlier choice, if this is only a dry run,
        # or if this step is the one that creates lazy layers.
        if self._updater.context.is_starting or in_sandbox() or has_lazy_tensors(self._pipeline):
            return
        self.chosen, self.verdicts = [], {}
        try:
            if self._try_on_the_model(batch):
                if self._fusing.candidates():
                    self._try(FUSED, self._time_fusing, "update")
                if self._flushing.candidates():
                    self._try(DENORMALS, self._time_flushing, "update with dead units")
                return self._report()
        except BaseException:
            self.chosen = None
            self.switch(True)
            raise
        self.chosen = None

    def switch(self, on: bool) -> None:
        """Put the chosen options in place, or hand the model and optimizer back as they came."""
        self._on = on
        for name, option in self._options.items():
            option.switch(on and name in (self.chosen or ()))

    def explain(self, error: RuntimeError) -> None:
        """The trials saw only the branches of the model that one batch took."""
        if CHANNELS_LAST in (self.chosen or ()) and "view size" in str(error):
            error.add_note(
                "tune=True put the convolutions in channels_last, on which .view fails. Write "
                ".reshape there, or pass tune=False."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"chosen": self.chosen, "device": self._forward.device.type}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A choice that was made for another kind of device is made again."""
        self.chosen = state["chosen"] if state.get("device") == self._forward.device.type else None
        self.switch(True)

    def _try_on_the_model(self, batch: Any) -> bool:
        """False if the trials wait for a better batch. The step itself says what is wrong."""
        steps_left = self._updater.context.steps_left
        may_compile = (
            self._forward.device.type in _COMPILES_ON
            and steps_left is not None
            and not (self._forward.compiled or isinstance(self._pipeline, DataParallelPipeline))
            and not any(map(is_compile_wrapper, self._pipeline.modules()))
        )
        may_compile_step = self._may_compile_step()
        has_convolutions = bool(self._layout.weights())
        if not (has_convolutions or may_compile or may_compile_step):
            return True
        with self._keeping_weights():
            try:
                trial = _on_all(lambda: Trial(self._updater, first_batch(batch)))
                usual = _on_all(lambda: _finite(trial.outcome()))
            except _RejectedError as reason:
                self._bad_batches += 1
                self.verdicts["the trials of the model"] = str(reason)
                return self._bad_batches >= _MOST_BAD_BATCHES or NOT_SAFE in str(reason)
            if has_convolutions:
                self._try(CHANNELS_LAST, lambda: self._time(CHANNELS_LAST, trial, usual))
            if may_compile_step:
                self._consider_whole_step(trial)
            elif may_compile:
                passes = (steps_left or 0) * self._forward.count_micro_batches(batch)
                if max(ranks.all_gather(trial.seconds() * passes)) < _SECONDS_THAT_REPAY_COMPILING:
                    self.verdicts[COMPILE] = "the run is too short to repay it"
                else:
                    self._try(COMPILE, lambda: self._time(COMPILE, trial, usual))
        return True

    def _may_compile_step(self) -> bool:
        whole_step = self._whole_step
        if not whole_step or whole_step.is_asked_for or self._updater.context.steps_left is None:
            return False
        return whole_step.is_possible()

    def _consider_whole_step(self, trial: Trial) -> None:
        """It cannot be timed before it is compiled, and that is a few steps later."""
        assert self._whole_step
        assert self.chosen is not None
        seconds = trial.seconds() * (self._updater.context.steps_left or 0)
        cost = _COMPILE_SECONDS + _COMPILE_SECONDS_EACH * len(self._updater.parameters())
        if seconds * _SAVED_SHARE < cost:
            self.verdicts[WHOLE_STEP] = "the run is too short to repay it"
            return
        self.verdicts[WHOLE_STEP] = "the run is long enough to repay it"
        self.chosen.append(WHOLE_STEP)
        # A loop in the model, as a GRU's, gives far more operators than its parameters suggest.
        self._whole_step.most_operators = seconds * _SAVED_SHARE / _LEAST_SECONDS_EACH_OPERATOR
        self._whole_step.judge = functools.partial(_judge, trial, self._forward.device)

    @contextmanager
    def _keeping_weights(self) -> Iterator[None]:
        """A forward pass can change weights too, as `Embedding(max_norm=...)` does."""
        guard = StateGuard(self._pipeline)
        guard.copy_parameters()
        try:
            yield
        finally:
            self.switch(False)  # The guard puts the weights back in their own layout.
            guard.saved.restore()
        self.switch(True)

    def _try(self, name: str, times: Callable[[], tuple[float, float]], what: str = "pass") -> None:
        assert self.chosen is not None
        try:
            before, after = times()
            self.verdicts[name] = f"{before / after:.2f} times as fast for each {what}"
            if before / after >= _LEAST_SPEED_UP:
                self.chosen.append(name)
        except _RejectedError as reason:
            self.verdicts[name] = str(reason)
        self.switch(True)

    def _time(self, name: str, trial: Trial, usual: Outcome) -> tuple[float, float]:
        option = self._options[name]
        narrow = any(parameter.itemsize < 4 for parameter in self._pipeline.parameters())
        # Convolutions on a GPU round to TF32, and rounding flips a few ReLUs and maxima.
        tolerance = 0.1 if narrow or self._forward.precision != "fp32" else 0.02

        def check() -> None:
            option.switch(True)
            _require_agreement(usual.agrees_with(trial.outcome(), tolerance))

        def seconds(on: bool) -> float:
            option.switch(on)
            return trial.seconds()

        _on_all(check)
        return best_times(lambda: seconds(False), lambda: seconds(True))

    def _time_fusing(self) -> tuple[float, float]:
        if any(getattr(module, "sparse", False) is True for module in self._pipeline.modules()):
            raise _RejectedError("it takes no sparse gradients")
        times = list(map(_time_fused_kernel, self._fusing.candidates()))
        return sum(usual for usual, _ in times), sum(fused for _, fused in times)

    def _time_flushing(self) -> tuple[float, float]:
        """Denormals take hundreds of steps to appear, so the trial plants them."""
        optimizer, fused = self._flushing.candidates()[0], FUSED in (self.chosen or ())
        usual, flushed = _on_all(
            lambda: [ProxyOptimizer(optimizer, fused=fused).idle(x) for x in (_DENORMAL, 0.0)]
        )
        return best_times(usual.seconds, flushed.seconds)

    def _report(self) -> None:
        if self._updater.context.quiet or not ranks.is_main():
            return
        lines = [
            f"Tuning {'chose' if name in (self.chosen or ()) else 'left out'} {name}: {verdict}."
            for name, verdict in self.verdicts.items()
        ]
        print("\n".join(lines) or "Tuning found no option for this model and optimizer.")


def _judge(trial: Trial, device: torch.device, compiled_pass: Callable[[], object]) -> str | None:
    """Why the compiled step is not worth keeping. Its update is never the slower one."""
    usual, compiled = best_times(trial.seconds, lambda: timed(compiled_pass, device))
    return f"it was only {usual / compiled:.2f} times as fast" if compiled > usual else None


def _time_fused_kernel(optimizer: Any) -> tuple[float, float]:
    usual, fused = _on_all(lambda: [ProxyOptimizer(optimizer, fused=f) for f in (False, True)])
    times = best_times(usual.seconds, fused.seconds)
    _on_all(lambda: _require_agreement(usual.agrees_with(fused)))
    return times


def _on_all(work: Callable[[], Any]) -> Any:
    """`work()`, which is rejected on every rank if it fails on any."""
    result = failure = None
    try:
        result = work()
    except _RejectedError as reason:
        failure = str(reason)
    except UncheckableError as reason:
        failure = printable(str(reason)).rstrip(".")
    except Exception as error:
        failure = failed(error)
    if failure := ranks.first_of_all(failure):
        raise _RejectedError(failure)
    return result


def _require_agreement(agrees: bool) -> None:
    if not agrees:
        raise _RejectedError("its results differ")


def _finite(outcome: Outcome) -> Outcome:
    if not math.isfinite(outcome.loss.item()):
        raise _RejectedError("the loss is NaN or inf")
    return outcome
