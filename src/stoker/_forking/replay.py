"""`replay`: one step of a stored run, ready to be taken again by hand."""

import math
import tempfile
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from stoker._algorithms.base import Algorithm, schedule_free_of
from stoker._algorithms.batch_group import BatchGroup, batches_in
from stoker._algorithms.rates import scale_rates
from stoker._algorithms.schedule_free import begin_training
from stoker._algorithms.updater import Updater
from stoker._compat import modules
from stoker._errors import (
    InvalidStateError,
    InvalidTypeError,
    InvalidValueError,
    require_count,
    warn,
)
from stoker._forking.parent import Parent
from stoker._forking.plan import LOSS, Plan, make_plan
from stoker._forking.repetition import Arrived, Repetition
from stoker._loop.controls import controls_of
from stoker._loop.main_loop import MainLoop
from stoker._parallel import ranks
from stoker._probing.sandbox import Sandbox
from stoker._utils import rng, trees

_ROUNDING = 1e-3


class _Replay(Repetition):
    batch: Any
    rate_scale: float
    random_state: rng.RandomState

    def _adopt(self, undo: ExitStack) -> None:
        super()._adopt(ExitStack())  # The step that is left to take needs the run's settings too.

    def _before_next_update(self, batch: Any) -> None:
        self.batch, self.random_state = batch, rng.capture()
        self.rate_scale = self._step_runner.rate_scale
        raise Arrived


def replay(loop: MainLoop, step: int) -> Any:
    """Restore a stored run to just before one of its steps, and return that step's batch.

    Stoker loads the nearest earlier checkpoint and repeats the steps from there. It never writes to
    the run's folder.

    Args:
        loop: A loop from `make_loop`, built as it was for the run. It does not need to have run.
        step: The step, counted from 1 as in the log. It may be the step at which the run failed.

    Raises:
        ResumeError: The repeated steps do not match the run's history.

    Example:
        ```python
        batch = stoker.replay(loop, 1201)
        loss, diagnostics, output = loop.algorithm.process_batch(batch)  # As in step 1201.
        ```
    """
    if not isinstance(loop, MainLoop):
        raise InvalidTypeError(
            f"replay takes a loop first, not a {type(loop).__name__}. Make one with "
            "stoker.make_loop(algorithm, train, ..., run_dir=...), with the arguments of fit."
        )
    step, place = require_count("step", step), controls_of(loop).persistence.place
    if place is None:
        raise InvalidValueError("replay reads a stored run: give make_loop that run's run_dir.")
    if controls_of(loop).is_running:
        raise InvalidStateError("This loop is running. Call replay after run() has ended.")
    ranks.join()
    with ExitStack() as stack:

        def plan_it() -> Plan:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stoker-")))
            parent = Parent(place, scratch / "parent")
            return make_plan(parent, step - 1, f"replay step {step} of {place}", scratch / "run")

        repetition = _Replay(loop, plan := ranks.run_on_main(plan_it))
        repetition.repeat(str(place))
    # The caller takes the step, outside the loop that would have scaled its rates.
    scale_rates(loop.algorithm.find_parts(Optimizer).values(), repetition.rate_scale)
    begin_training(schedule_free_of(loop.algorithm))
    rng.restore(repetition.random_state)
    if plan.first == plan.step:  # No repeated step has shown that this script is the run's.
        _check_step(loop.algorithm, repetition.batch, plan)
    return repetition.batch


def _check_step(algorithm: Algorithm, batch: Any, plan: Plan) -> None:
    """It only warns, as a checkpoint's next step is the one to try changed code on."""
    old, new = plan.rows.get(plan.step + 1, {}).get(LOSS), None
    # The sandbox runs eagerly and on one rank, which would give another loss.
    is_compiled = any(
        each.is_compiled or each.forward.compiled for each in algorithm.find_parts(Updater).values()
    ) or any(map(modules.is_compiled, algorithm.model.modules()))
    if old is not None and ranks.world_size() == 1 and not is_compiled:
        with suppress(Exception), warnings.catch_warnings(action="ignore"), torch.enable_grad():
            copied = [trees.clone(each) for each in batches_in(batch)]
            with Sandbox(algorithm, weights=True).run():
                own = BatchGroup(copied) if isinstance(batch, BatchGroup) else copied[0]
                new = float(algorithm.process_batch(own)[0])
    if old is not None and new is not None:
        if not (math.isclose(old, new, rel_tol=_ROUNDING) or (math.isnan(old) and math.isnan(new))):
            warn(
                f"The loss of step {plan.step + 1} was {old:.6g}, and is now {new:.6g}, so this is "
                "not the run's step. Look for changed code, data or seeds, or a used-up iterator."
            )
    elif not plan.source and ranks.is_main():
        warn(
            "The run has no state from before its first step, so the model is as this script has "
            "built it. Seed the script as the run's was, and compare the loss with the logged one."
        )
