"""Taking an algorithm through the steps of one run."""

from contextlib import AbstractContextManager, ExitStack
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stoker._algorithms.base import Algorithm, schedule_free_of, updater_of
from stoker._algorithms.gradient_descent import GradientDescent
from stoker._algorithms.rates import scaled_in_steps
from stoker._algorithms.schedule_free import begin_training, end_training
from stoker._algorithms.step import StepContext, StepResult
from stoker._algorithms.step_losses import StepLosses
from stoker._algorithms.tuning.tuner import Tuner
from stoker._algorithms.updater import Updater
from stoker._algorithms.whole_step.runner import WholeStep, observed
from stoker._diagnostics.deferred import OnHost, is_unread
from stoker._diagnostics.diagnostic import Weight, checked_weight
from stoker._run.progress import Progress
from stoker.evaluation import Pipeline
from stoker.evaluation._pipeline import checked_result

SKIPPED = "skipped"
_STOCK_STEP = GradientDescent.process_batch
_SKIPPED_STEPS = attrgetter("skipped_steps")


class StepRunner:
    """Gives the algorithm's updates their context, and reads each step's values off it.

    Attributes:
        accumulate: how many loader batches each step takes.
        losses: what the current step has shown of each example's loss.
        skips: the algorithm does not get the next batch. The step counts, as a skipped one.
        rate_scale: it multiplies the next step's learning rates. Schedulers do not see that.
    """

    def __init__(self, algorithm: Algorithm, progress: Progress, quiet: bool) -> None:
        self._algorithm, self._progress = algorithm, progress
        self._source = f"{type(algorithm).__name__}.process_batch"
        self._context = StepContext(is_starting=True, quiet=quiet)
        # A subclass of either may weigh a batch otherwise than its evaluator does.
        plain = type(algorithm) is GradientDescent and type(algorithm.pipeline) is Pipeline
        self._plain = getattr(algorithm, "pipeline", None) if plain else None
        self._own_updater = updater_of(algorithm)
        self.accumulate = self._own_updater.accumulate if self._own_updater else 1
        pipeline = self._own_updater.forward.pipeline if self._own_updater else None
        self.losses = self._context.losses = StepLosses(pipeline)
        self.skips, self.rate_scale = False, 1.0
        self._schedule_free: list[Any] = []
        self._around_next: list[AbstractContextManager[Any]] = []
        self._observers: list[AbstractContextManager[Any]] = []
        self._whole_steps = algorithm.find_parts(WholeStep).values()
        self._rates = optimizers_by_rate_key(algorithm)
        updaters = algorithm.find_parts(Updater)
        self._updaters = list(updaters.values())
        for path, updater in updaters.items():
            updater.context, updater.name = self._context, path.rpartition(".")[0]
        self._tuners = algorithm.find_parts(Tuner).values()
        for tuner in self._tuners:
            tuner.switch(True)

    @property
    def tunes(self) -> bool:
        """Whether the algorithm, or a part of it, asks for tuning."""
        return bool(self._tuners)

    def begin_training(self) -> None:
        """Put schedule-free optimizers into train mode."""
        self._schedule_free = schedule_free_of(self._algorithm)
        begin_training(self._schedule_free)

    def end_training(self) -> None:
        """Leave the weights that are meant for use. No checkpoint may follow."""
        optimizers, self._schedule_free = self._schedule_free, []
        end_training(optimizers)

    def note_start(self) -> None:
        """The run's state is now that of its checkpoint, or of its first step."""
        for whole_step in self._whole_steps:
            whole_step.note_start()

    def forget_next_step(self) -> None:
        """Its managers are entered all the same, as they may have hooks to remove."""
        self.skips, self.rate_scale = False, 1.0
        with ExitStack() as stack:
            self._enter_managers(stack)

    def around_next_step(self, manager: AbstractContextManager[Any], only_reads: bool) -> None:
        if only_reads and self._whole_steps:
            self._observers.append(manager)
        else:
            self._around_next.append(manager)

    def step(self, batch: Any, is_padding: bool) -> StepResult | None:
        """`None` if it `skips` the batch."""
        context = self._context
        context.step, context.is_padding = self._progress.step + 1, is_padding
        context.applied.clear()
        self.losses.begin(batch, is_padding)
        if context.is_starting:
            total = self._progress.total_steps
            context.is_starting = False
            context.steps_left = None if total is None else total - self._progress.step
        if self.skips:
            self.forget_next_step()
            return None
        scalars, skipped_before = self._learning_rates(), self._count_skipped()
        context.rate_scale, self.rate_scale = self.rate_scale, 1.0
        if context.rate_scale != 1:
            scalars = {key: rate * context.rate_scale for key, rate in scalars.items()}
            own = [each for updater in self._updaters for each in updater.optimizers]
            by_hand = {each for each in self._rates.values() if each not in own}
            if by_hand:
                self._around_next.append(scaled_in_steps(by_hand, context.rate_scale))
        loss, diagnostic, _ = checked_result(self._process(batch), self._source)
        self.losses.end(loss, diagnostic)
        if skipped := self._count_skipped() > skipped_before:
            scalars[SKIPPED] = 1
        weight = 0.0 if is_padding else self._weight(batch, diagnostic)
        return StepResult(loss, diagnostic, weight, scalars, skipped)

    def close(self) -> None:
        """Code that runs after training may count on the model's own memory layout."""
        self.losses.begin(None)
        for updater in self._updaters:
            updater.context, updater.name = StepContext(), None
        for tuner in self._tuners:
            tuner.switch(False)
        self.forget_next_step()

    def _enter_managers(self, stack: ExitStack) -> None:
        while self._around_next:
            stack.enter_context(self._around_next.pop(0))
        if self._observers:
            observers, self._observers = self._observers, []
            stack.enter_context(observed(self._whole_steps, observers))

    def _process(self, batch: Any) -> Any:
        if self._around_next or self._observers:
            with ExitStack() as stack:
                self._enter_managers(stack)
                return self._process(batch)
        process = self._algorithm.process_batch  # An extension may wrap it, to read the output.
        self._context.drops_output = getattr(process, "__func__", None) is _STOCK_STEP
        try:
            return process(batch)
        except RuntimeError as error:
            for tuner in self._tuners:
                tuner.explain(error)
            raise
        finally:
            self._context.drops_output = False

    def _weight(self, batch: Any, diagnostic: Any) -> Weight | None:
        """Counting a batch's targets at once would add a twentieth to a tiny model's step."""
        if type(diagnostic) is OnHost:
            return diagnostic.numbers["loss"][1]
        if self._plain and is_unread(diagnostic) and diagnostic.weigher is self._plain.evaluator:
            return None
        if (updater := self._own_updater) is None:
            return checked_weight(self._algorithm.weight(batch))
        if self._plain and updater.last_weight is not None:
            return updater.last_weight
        return updater.weigh(batch, self._algorithm.weight)

    def _learning_rates(self) -> dict[str, Any]:
        rates: dict[str, Any] = {}
        for key, optimizer in self._rates.items():
            rate = optimizer.param_groups[0].get("lr")
            if isinstance(rate, Tensor):
                rates[key] = rate.detach().clone().reshape(())
            elif rate is not None:
                rates[key] = float(rate)
        return rates

    def _count_skipped(self) -> int:
        """The counters are read, because a subclass may skip a batch by raising its own."""
        return sum(map(_SKIPPED_STEPS, self._updaters))


def optimizers_by_rate_key(algorithm: Algorithm) -> dict[str, Any]:
    """Each optimizer by the key under `batch/` of its first group's learning rate."""
    parts = algorithm.find_parts(object)
    wrappers = schedule_free_of(algorithm)  # They need not be an `Optimizer`.
    optimizers: dict[str, Any] = algorithm.find_parts(Optimizer) or {
        name: part for name, part in parts.items() if any(part is each for each in wrappers)
    }
    keys = dict(zip(["lr"], optimizers.values(), strict=False))
    if len(optimizers) > 1:
        keys |= {f"lr/{n.removesuffix('.optimizer')}": o for n, o in optimizers.items()}
    return keys
