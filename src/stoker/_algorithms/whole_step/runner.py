"""Which steps run compiled. That depends on the steps alone, so that a resume is exact."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from stoker._algorithms.denormals import FLUSH_PERIOD, flush_denormals
from stoker._algorithms.rates import scaled_rates
from stoker._algorithms.updater import Updater
from stoker._algorithms.whole_step import checks
from stoker._algorithms.whole_step.changes import Changes
from stoker._algorithms.whole_step.errors import UncapturableError
from stoker._algorithms.whole_step.observers import Observers
from stoker._algorithms.whole_step.program import Program
from stoker._algorithms.whole_step.shapes import BatchForms, flatten
from stoker._algorithms.whole_step.support import require_compilable, require_supported
from stoker._algorithms.whole_step.tracing import SideEffectError, Trace, trace_pass
from stoker._algorithms.whole_step.updates import updates_for
from stoker._compat.optim import is_profiler_running
from stoker._errors import warn
from stoker._parallel import ranks
from stoker._probing.sandbox import in_sandbox
from stoker._text import format_duration, in_one_line
from stoker._utils import rng, trees
from stoker.evaluation._evaluator import Result, check_on_host

_FIRST_CHECKS, _CHECK_PERIOD = 2, 2000


class WholeStep:
    """Takes a step with a compiled program, or leaves it to the eager update.

    Eager are the first steps, which make the optimizer's state; rare shapes; and a step that is
    not finite, so that its error is the usual one. After a Python value has changed, the step is
    traced again.

    Attributes:
        is_asked_for: by the user. Otherwise it is off until tuning switches it on.
        reason: why the rest of the run is eager, if it is.
        judge: tuning's. It gets a compiled pass to time, and says why not to keep it.
        most_operators: tuning's. The run is too short to repay compiling more.
        observers: the monitors' hooks in this step, if there are any.
    """

    def __init__(self, updater: Updater, is_asked_for: bool) -> None:
        self._updater, self.is_asked_for = updater, is_asked_for
        self.reason: str | None = None
        self.judge: Callable[[Callable[[], object]], str | None] | None = None
        self.most_operators = math.inf
        self.observers: Observers | None = None
        self._forms, self._changes = BatchForms(), Changes(updater)
        self._programs: dict[Any, Program] = {}
        self._steps = self._checks_left = 0
        self._is_resumed = self._has_told_of_hooks = False
        self.switch(is_asked_for)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_programs": {}, "judge": None}

    def switch(self, on: bool) -> None:
        self._updater.is_compiled = (on or self.is_asked_for) and not self.reason

    def is_possible(self) -> bool:
        """As far as the set-up shows."""
        try:
            require_supported(self._updater)
        except UncapturableError:
            return False
        return True

    def run(self, batch: Any) -> Result | None:
        """Take the step on `batch`. `None` if it has done nothing, and an eager step is due."""
        forward, given = self._updater.forward, batch
        if not self._updater.is_compiled or batch is None or in_sandbox():
            return None
        if forward.device.type != "cpu":
            check_on_host(forward.pipeline.evaluator, forward.pipeline.model, batch)
            batch = trees.move(batch, forward.device)
        try:
            if self.observers is None:
                program, tensors = self._choose(batch)
            else:
                with self.observers.hidden():
                    program, tensors = self._choose(batch)
            return self._take_step(program, given, batch, tensors) if program else None
        except UncapturableError as error:
            reason = str(error)
        self.fall_back(reason)
        return None

    def fall_back(self, reason: str) -> None:
        if self._updater.is_compiled:
            self.reason, self.judge = reason, None
            self.switch(False)
            self.release()
            self._tell(f"fell back to eager steps, because {reason}.")

    def find_hooks(self) -> Observers:
        return Observers(self._updater)

    def note_start(self) -> None:
        """Whatever changes from now on would have changed in a run without a resume, too."""
        if self._updater.is_compiled and self._steps:
            self._changes.start_watching()

    def release(self) -> None:
        """Free the graphs, and all that they refer to."""
        self._programs = {}
        self._changes.stop_watching()

    def state_dict(self) -> dict[str, Any]:
        parts = {"forms": self._forms.state_dict(), "changes": self._changes.state_dict()}
        return {"reason": self.reason, "steps": self._steps, **parts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.release()
        self.reason, self._steps, self._is_resumed = state["reason"], state["steps"], True
        self._forms.load_state_dict(state["forms"])
        self._changes.load_state_dict(state["changes"])
        self.switch(self._updater.is_compiled)
        if self.reason and self.is_asked_for:
            self._tell(f"fell back to eager steps before this checkpoint, because {self.reason}.")

    def _choose(self, batch: Any) -> tuple[Program | None, list[Tensor]]:
        updater = self._updater
        if not self._steps:
            require_supported(updater)
        self._steps += 1
        if self._changes.look():
            self._programs = {}
        form, tensors = flatten(batch)
        key = (form, self._keeps_output())
        program = self._programs.get(key)
        if program is None and not self._forms.is_common(form, self._steps):
            return None, tensors
        if self._steps == 1 or not self._changes.has_settled or self._has_gradient_hooks():
            return None, tensors
        if program and program.failure:  # The eager step in its place has had no error.
            raise UncapturableError(f"its graph raised {program.failure}")
        if program and program.is_current():
            return program, tensors
        if program:
            self._programs = {}
            self._changes.count("an optimizer")
        with torch.profiler.record_function("stoker.compiling"):
            program = self._compile(batch, tensors)
        if program:
            self._programs[key], self._checks_left = program, _FIRST_CHECKS
        return program, tensors

    def _keeps_output(self) -> bool:
        context = self._updater.context
        return not context.drops_output or context.losses.is_wanted

    def _has_gradient_hooks(self) -> bool:
        if self._updater.gradient_hooks and not self._has_told_of_hooks:
            self._has_told_of_hooks = True
            self._tell("takes eager steps while a gradient hook is set, which may change them.")
        return bool(self._updater.gradient_hooks)

    def _compile(self, batch: Any, tensors: list[Tensor]) -> Program | None:
        """`None` if an eager step must first make some of the optimizer's state."""
        updater, started = self._updater, time.perf_counter()
        require_compilable(updater, tensors)
        self._say("Compiling the step: tracing it.")
        trace = self._trace(batch)
        if (updates := updates_for(updater.optimizers, set(trace.leaves))) is None:
            return None
        most, self.most_operators = self.most_operators, math.inf
        if (count := len(trace.graph.graph.nodes)) > most:
            raise UncapturableError(f"the run is too short to repay compiling {count:,} operators")
        self._say(f"Compiling the step: building {count:,} operators.")
        try:
            with rng.preserved():
                program = Program(trace, updates, updater, tensors)
        except Exception as error:
            raise UncapturableError(f"compiling it failed ({in_one_line(error)})") from error
        self._changes.stop_watching()  # The optimizer's counters may have moved to the device.
        self._changes.start_watching()
        self._say(f"Compiled the step in {format_duration(time.perf_counter() - started)}.")
        judge, self.judge = self.judge, None
        if judge:
            with program.taking_back():
                reason = judge(lambda: program.run_pass(tensors))
            if reason:
                raise UncapturableError(reason)
        return program

    def _trace(self, batch: Any) -> Trace:
        updater, is_resumed, self._is_resumed = self._updater, self._is_resumed, False
        updater.forward.pipeline.weight(batch)  # It may first have to measure the model.
        try:
            return trace_pass(updater.forward, batch, self._keeps_output())
        except SideEffectError:
            if not is_resumed:
                raise
        # The run's first, eager step had filled the model's caches, and this process has had none.
        with rng.preserved():
            updater.compute_gradients(batch)
        updater.take_back()
        return self._trace(batch)

    def _take_step(
        self, program: Program, given: Any, batch: Any, tensors: list[Tensor]
    ) -> Result | None:
        """`batch` is the `given` one, on the device."""
        updater = self._updater
        if self._checks_left or not self._steps % _CHECK_PERIOD:
            self._compare(program, batch, tensors)
        elif self.observers:
            checks.eager_pass(program, updater, batch)
        if (scale := updater.context.rate_scale) != 1 or is_profiler_running():
            with (
                scaled_rates(updater.optimizers, scale),
                torch.profiler.record_function("stoker.compiled_step"),
            ):
                result = program.step(tensors, updater.clip_norm)
        else:
            result = program.step(tensors, updater.clip_norm)
        if result:
            losses = updater.context.losses
            if losses.pipeline is updater.forward.pipeline and self._keeps_output():
                # An eager pass beside this one rounds otherwise, and a resume has it elsewhere.
                taken = [losses.take(losses.pipeline, batch, *result[1:])]
                losses.offer(losses.pipeline, given, taken, force=True)
            updater.gradient_norm = program.gradient_norm
            if not self._steps % FLUSH_PERIOD and updater.forward.device.type == "cpu":
                flush_denormals(updater.optimizers)
            updater.count_update()
        return result

    def _compare(self, program: Program, batch: Any, tensors: list[Tensor]) -> None:
        forward = self._updater.forward
        eager = checks.eager_pass(program, self._updater, batch)
        if compiled := checks.compiled_pass(program, tensors):
            sizes = [each.itemsize for each in program.trace.tensors if each.is_floating_point()]
            is_narrow = forward.precision != "fp32" or min(sizes) < 4
            # Convolutions on a GPU round to TF32.
            tolerance = 0.05 if is_narrow else 1e-4 if forward.device.type == "cpu" else 5e-3
            if difference := checks.difference(eager, compiled, tolerance):
                raise UncapturableError(f"{difference}. It may use a value from outside Python")
            self._checks_left = max(0, self._checks_left - 1)

    def _say(self, line: str) -> None:
        if not self._updater.context.quiet:
            print(line, flush=True)

    def _tell(self, what: str) -> None:
        if not ranks.is_main():
            return
        if self.is_asked_for:
            warn(f'compile="step" {what}')
        else:
            self._say(f'Tuning had chosen compile="step". It {what}')


@contextmanager
def observed(
    steps: Iterable[WholeStep], managers: Iterable[AbstractContextManager[Any]]
) -> Iterator[None]:
    """A step within `managers`, whose hooks only read."""
    observers = {step: step.find_hooks() for step in steps}
    with ExitStack() as stack:
        for manager in managers:
            stack.enter_context(manager)
        for step, own in observers.items():
            own.note_hooks()
            step.observers = own
            stack.callback(setattr, step, "observers", None)
        yield
