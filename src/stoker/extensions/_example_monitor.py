"""Each training example's loss over the epochs."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker._algorithms.step_losses import from_deferred
from stoker._data.examples import Indices, UnknownExamplesError, indices_of
from stoker._diagnostics.deferred import Deferred
from stoker._errors import InvalidValueError, warn
from stoker._log.log import writer_of
from stoker._loop.controls import controls_of
from stoker._loop.extension import TrainingExtension, is_watched
from stoker._loop.step_examples import StepExamples
from stoker._parallel import ranks
from stoker._run.examples import MAX_EXAMPLES, to_entries
from stoker._utils import trees
from stoker.evaluation._example_losses import ExampleLosses, Unreduced

_PERIOD = 128  # So many steps wait on the device, as small operations cost more than their work.
# Writing the history takes time for each example, so within an epoch it waits for so many steps.
_LEAST_STEPS, _EXAMPLES_PER_STEP = 1024, 256
_HOW_TO_REPORT = (
    "The step does not give each example's loss. Have the evaluator, or your own process_batch, "
    "report it in the batch's order, as in `return each.mean(), {'loss': {'per_example': each}}, "
    "output`. Under ModelLoss, have the model return {'loss': each.mean(), 'per_example': each}, "
    "or use LanguageModeling or Classification."
)
_Part = Unreduced | ExampleLosses  # This is one micro-batch's.


class ExampleMonitor(TrainingExtension):
    """Tracks each training example's mean loss over the epochs, by its index in the dataset.

    The monitor reads the outputs of the training steps, so it runs no extra passes. Mislabeled and
    corrupt examples come first in `log.hardest_examples(n)` and in `stoker show`.

    Args:
        name: The extension's name, by default that of its class.

    Example:
        ```python
        log = fit(algorithm, loader, epochs=5, extensions=[ExampleMonitor()])
        indices, losses = log.hardest_examples(100)
        ```
    """

    stage = "measure"
    leads_stage = True
    uses_rng = _logs_custom_keys = False
    _loader: Any = None

    def __init__(self, *, name: str | None = None) -> None:
        super().__init__(name)
        self._forget()

    def _on_attach(self) -> None:
        if is_watched(self.main_loop):
            raise self._refusal("Under watch, your own loop draws the indices. Train with fit.")
        self._forget()

    def _forget(self) -> None:
        self._totals: NDArray[Any] = np.zeros(0, np.float32)
        self._counts: NDArray[Any] = np.zeros(0, np.uint32)
        self._classes: NDArray[Any] | None = None  # The last label and the last prediction.
        self._waiting: list[tuple[int, list[Any], list[Any]]] = []  # Steps, keys and parts.
        # Arrays of steps, indices, losses and any classes, which the other ranks have yet to get.
        self._unshared: list[list[NDArray[Any]]] = []
        self._is_shared = True  # After a load, only the main rank has the table.

    def before_training(self) -> None:
        loop = self.main_loop
        if sum(isinstance(each, ExampleMonitor) for each in loop.extensions) > 1:
            raise self._refusal("The run has two, and keeps one table of examples. Remove one.")
        examples = controls_of(loop).examples
        try:
            size = examples.origin().size
        except UnknownExamplesError as error:
            raise self._refusal(str(error)) from None
        if not examples.is_same_on_all_ranks:
            raise self._refusal(
                "With shard=False, an index may mean another example on each rank. Give all ranks "
                "the same loader and leave shard out, or use a DistributedSampler."
            )
        if size > MAX_EXAMPLES:
            raise self._refusal(f"The history holds the losses of at most {MAX_EXAMPLES:,}.")
        self._size, self._loader = size, loop.data
        self._fit_table()
        examples.losses.is_wanted = True
        self._is_proven = self._has_warned = False

    def on_resumption(self) -> None:
        self._publish()  # The history has dropped any losses from after the checkpoint.

    def after_batch(self, batch: Any) -> None:
        loop, problem = self.main_loop, None
        progress, examples = loop.progress, controls_of(loop).examples
        if progress.step_was_skipped:
            pass
        elif self._is_proven and (plain := examples.at_little_cost()):
            self._waiting.append((progress.step, *plain))
        else:
            try:
                if examples.has_any():
                    self._take(examples, progress.step)
            except UnknownExamplesError as error:
                problem = str(error)
            if not self._is_proven:
                self._judge_first_step(problem)
            if problem:
                self._leave_out(progress.step, problem)
        if progress.step % _PERIOD == 0:
            steps = max(_LEAST_STEPS, len(self._totals) // _EXAMPLES_PER_STEP)
            if progress.step % steps < _PERIOD:
                self._publish()
            else:
                self._add_up()

    def after_epoch(self) -> None:
        self._publish()

    def after_training(self) -> None:
        self._publish()

    def on_interrupt(self) -> None:
        self._publish()

    def close(self) -> None:
        self._read_waiting()
        self._loader = None

    def state_dict(self) -> dict[str, Any]:
        self._read_waiting()
        table = [self._totals, self._counts, self._classes] if ranks.is_main() else None
        return {"table": table, "rank": ranks.rank(), "unshared": list(self._unshared)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._waiting = []
        # A rank that is new gets the main one's state, which must not count twice.
        self._unshared = list(state["unshared"]) if state["rank"] == ranks.rank() else []
        if state["table"] is not None:
            self._totals, self._counts, self._classes = map(_copied, state["table"])
        self._is_shared = False

    def _fit_table(self) -> None:
        if (size := self._size) != len(self._totals):
            if self._counts.any() and ranks.is_main():
                warn(f"{self.name} starts afresh, because the dataset has another length.")
            self._forget()
            self._totals, self._counts = np.zeros(size, np.float32), np.zeros(size, np.uint32)

    def _take(self, examples: StepExamples, step: int) -> None:
        """It runs in every step, so it leaves all that it can to `_read_waiting`."""
        if (parts := examples.losses.parts()) is None:
            raise UnknownExamplesError(_HOW_TO_REPORT)
        rows = 0
        for place, part in enumerate(parts):
            if type(part) is Unreduced and part.can_wait:
                rows += part.tensors[0].shape[0]
            else:
                parts[place] = own = _own_losses(part)
                rows += len(own.losses)
        keys = examples.keys(rows)
        if not self._is_proven:
            self._indices_of(keys)
        self._waiting.append((step, keys, parts))

    def _indices_of(self, keys: list[Any]) -> Indices:
        indices = indices_of(self._loader, keys)
        if indices.max() >= len(self._totals):
            raise UnknownExamplesError(
                "An index is beyond the length that the dataset had when the run started."
            )
        return indices

    def _leave_out(self, step: int, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"{self.name} leaves out step {step}, and any like it. {problem}")

    def _judge_first_step(self, problem: str | None) -> None:
        """All ranks refuse together. Once there are losses, a run is never ended for this."""
        self._is_proven = True
        verdicts = ranks.all_gather((problem, bool(self._unshared) or bool(self._counts.any())))
        first = next((problem for problem, _ in verdicts if problem), None)
        if first and not any(has_losses for _, has_losses in verdicts):
            raise self._refusal(first)

    def _read_waiting(self) -> None:
        if not self._waiting:
            return
        (steps, keys, parts), self._waiting = zip(*self._waiting, strict=True), []
        steps_of_rows = np.repeat(steps, list(map(len, keys)))
        each = (from_deferred(x) if type(x) is Deferred else x for x in itertools.chain(*parts))
        losses, *classes = _on_host(each)
        try:
            indices = self._indices_of(list(itertools.chain(*keys)))
        except UnknownExamplesError:  # Only the steps at fault are left out.
            indices = np.concatenate(list(map(self._indices_or_none, steps, keys)))
            losses[indices < 0] = math.nan
        self._unshared.append([steps_of_rows, indices, losses, *classes])

    def _indices_or_none(self, step: int, keys: list[Any]) -> Indices:
        try:
            return self._indices_of(keys)
        except UnknownExamplesError as error:
            self._leave_out(step, str(error))
            return np.full(len(keys), -1)

    def _add_up(self) -> None:
        """In the order of steps and ranks, so that no sum depends on when this is done."""
        if not self._is_shared:
            table = ranks.run_on_main(lambda: (self._totals, self._counts, self._classes))
            (self._totals, self._counts, self._classes), self._is_shared = table, True
            self._fit_table()
        self._read_waiting()
        blocks = list(itertools.chain(*ranks.all_gather(self._unshared)))
        self._unshared = []
        if not blocks:
            return
        steps, *columns = map(np.concatenate, zip(*blocks, strict=False))
        order = np.argsort(steps, kind="stable")
        order = order[np.isfinite(columns[1][order])]
        indices, losses, *classes = (column[order] for column in columns)
        np.add.at(self._totals, indices, losses)
        np.add.at(self._counts, indices, np.uint32(1))
        if classes:
            if self._classes is None:
                self._classes = np.zeros((2, len(self._totals)), np.uint8)
            if (top := np.max(classes, initial=0)) > np.iinfo(self._classes.dtype).max:
                self._classes = self._classes.astype(np.min_scalar_type(top))
            for row, values in zip(self._classes, classes, strict=True):
                row[indices] = values

    def _publish(self) -> None:
        self._add_up()
        means = np.full_like(self._totals, math.nan)
        np.divide(self._totals, self._counts, out=means, where=self._counts > 0)
        writer = writer_of(self.main_loop.log)
        with writer.lock:
            for name, value in to_entries(writer.progress.step, means, self._classes).items():
                writer.set_entry(name, value)

    def _refusal(self, reason: str) -> InvalidValueError:
        return InvalidValueError(f"{self.name} cannot follow this run's examples. {reason}")


def _own_losses(part: _Part) -> ExampleLosses:
    losses = part.result() if isinstance(part, Unreduced) else part
    if losses.losses.ndim != 1:
        raise UnknownExamplesError(
            f"loss/per_example has the shape {tuple(losses.losses.shape)}. Make it one number for "
            "each example, as with .flatten(1).mean(1)."
        )
    return trees.map_tensors(torch.clone, losses)  # A loader or an evaluator may reuse its tensors.


def _on_host(parts: Iterable[_Part]) -> list[NDArray[Any]]:
    """The losses of all their rows, then the labels and the predictions if all have those."""
    results: list[Any] = []
    for _, group in itertools.groupby(parts, key=_form):
        first, *_ = alike = list[Any](group)
        if isinstance(first, Unreduced):
            tensors = map(torch.cat, zip(*(part.tensors for part in alike), strict=True))
            alike = [first._replace(tensors=tuple(tensors)).result()]
        results += alike
    columns = (x for x in zip(*results, strict=True) if all(each is not None for each in x))
    losses, *classes = map(torch.cat, columns)
    return [each.cpu().numpy() for each in (losses.float(), *classes)]


def _form(part: _Part) -> tuple[Any, ...]:
    """Parts of one form can be joined."""
    if isinstance(part, Unreduced):
        return part.reduce, part.tensors[0].shape[1:], part.tensors[0].dtype
    return ()


def _copied(array: NDArray[Any] | None) -> Any:
    return None if array is None else array.copy()
