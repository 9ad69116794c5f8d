"""What a check is given."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from stoker._algorithms.base import Algorithm, splitter_of, updater_of
from stoker._algorithms.batch_group import first_batch
from stoker._algorithms.out_of_memory import is_out_of_memory
from stoker._algorithms.updater import Updater
from stoker._errors import require_count
from stoker._probing.refusals import NOT_SAFE, UncheckableError
from stoker._probing.sandbox import Sandbox
from stoker._probing.state_guard import StateGuard
from stoker._run.findings import Finding, Severity
from stoker._utils import trees
from stoker.doctor._dry_run import trace_step
from stoker.doctor._model_index import ModelIndex
from stoker.doctor._sampling import peek
from stoker.doctor._trace import Trace

UNREAD: Any = object()
_BATCHES_PAST_NONE = 4


class Patient:
    """The training set-up that the doctor passes to your own checks.

    A check is a function that takes a `Patient`, and returns or yields `Finding`s. Pass it in the
    `checks` argument of `examine` or `Doctor`. A check may run the model, add hooks and even
    train: Stoker restores the weights, gradients, optimizers and random state afterwards. If a
    check raises an exception, it is reported as "could not check".

    Attributes:
        algorithm: The algorithm that is being examined.
        model: The algorithm's model.
        steps: The planned number of training steps, or `None` if it is not known.

    Example:
        ```python
        def huge_weights(patient):
            for name, weight in patient.model.named_parameters():
                if weight.abs().max() > 100:
                    yield Finding("huge-weights", "warning", name, 0, "Above 100.", "Rescale it.")


        print(stoker.examine(algorithm, train_loader, checks=[huge_weights]))
        ```
    """

    def __init__(self, traced: "TracedPatient") -> None:
        self._traced = traced
        self.algorithm: Algorithm = traced.algorithm
        self.model: nn.Module = traced.model
        self.steps: int | None = traced.steps

    @functools.cached_property
    def batch(self) -> Any:
        """A copy of one training batch, as the data loader yields it."""
        return trees.clone(self._traced.batch)

    def batches(self, count: int) -> list[Any]:
        """Read several training batches, without changing the order in which the run gets them.

        Args:
            count: The largest number of batches to read.

        Returns:
            Copies of up to `count` batches. If reading ahead could change the run, as with a
            stream, the list holds only one batch.
        """
        return list(map(trees.clone, self._traced.batches(require_count("count", count))))

    @property
    def valid(self) -> Any:
        """The validation data, or `None` if there is none.

        `watch` finds the validation data only when your loop first validates. A check that has
        read this attribute then runs a second time.
        """
        data = self._traced.valid
        # The sandbox restores tensors, but it does not know the containers of a list's batches.
        return trees.map_tensors(lambda x: x, data) if type(data) in (list, tuple) else data

    @property
    def optimizers(self) -> list[Any]:
        """All optimizers that the algorithm uses."""
        return list(self._traced.optimizers)


class TracedPatient:
    """What the built-in checks are given. Users' own checks get a `Patient`.

    Attributes:
        train: the training data. Do not read it while `data_in_use`, as an epoch is under way.
        schedulers: each learning-rate scheduler, with how often it will step, or `None`.
        index: the names that findings use, as in `index.parameter_names[weight]`.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        train: Any,
        valid: Any = None,
        steps: int | None = None,
        batch: Any = UNREAD,
        *,
        schedulers: Iterable[tuple[Any, int | None]] = (),
        observed: Trace | None = None,
    ) -> None:
        self._observed = observed
        self.algorithm, self.steps = algorithm, steps
        self.index = ModelIndex(algorithm)
        self.model = self.index.model
        self.train, self._valid, self.validation_requests = train, valid, 0
        self._batch, self.data_in_use = first_batch(batch), batch is not UNREAD
        self._parts = 1
        per_step = [updater.schedulers for updater in algorithm.find_parts(Updater).values()]
        self.schedulers = [(scheduler, steps) for several in per_step for scheduler in several]
        self.schedulers += schedulers
        # The loader's batch is sharded among the ranks, and a rank has room only for its shard.
        size, world_size = getattr(train, "batch_size", None), int(os.environ.get("WORLD_SIZE", 1))
        self._rows = max(2, size // world_size) if size else None

    @property
    def valid(self) -> Any:
        """If `watch` finds the validation data later, a check that asked is made again."""
        self.validation_requests += 1
        return self._valid

    @property
    def batch(self) -> Any:
        if self._batch is UNREAD:
            batches = peek(self.train, 1, rows=self._rows)
            if not batches:
                raise UncheckableError("the training data is empty.")
            self._batch = batches[0]
        if self._batch is None:
            self._batch = next(iter(self._peek(_BATCHES_PAST_NONE)), None)
        return self._batch

    @property
    def optimizers(self) -> list[Any]:
        """All that the algorithm can reach, also through closures."""
        return self._sandbox.guard.optimizers

    @property
    def trace(self) -> Trace:
        """What a dry run of `batch` did. If that failed, the check is reported as not made."""
        if isinstance(error := self.partial_trace.error, UncheckableError):
            raise UncheckableError(str(error))
        if error:
            raise UncheckableError(f"a trial step raised {type(error).__name__}: {error}")
        return self.partial_trace

    @property
    def partial_trace(self) -> Trace:
        """`trace`, as far as the step came, with its `error`."""
        trace = self._observed or self._first_dry_run
        if str(trace.error).startswith(NOT_SAFE):
            raise UncheckableError(str(trace.error))
        return trace

    @functools.cached_property
    def forward_trace(self) -> Trace:
        """`partial_trace`, without a backward pass."""
        return self._observed or self.dry_run(self.batch, backward=False)

    def batches(self, count: int) -> list[Any]:
        """Up to so many training batches; only `batch`, if reading more could change the run."""
        return self._peek(count) or [self.batch]

    def dry_run(self, batch: Any, *, backward: bool = True) -> Trace:
        """Trace one step on `batch`, without its update."""
        updater = updater_of(self.algorithm)
        while True:
            part = self.part_that_fits(batch)
            with self.sandbox() as guard:
                trace = trace_step(self.algorithm, self.index, guard, part, backward=backward)
            may_shrink = updater and updater.sizer and is_out_of_memory(trace.error)
            if not may_shrink or self._parts >= trees.count_examples(batch):
                return trace
            del trace
            self._parts *= 2

    def part_that_fits(self, batch: Any) -> Any:
        """All of it, unless `micro_batch_size` is `"auto"` and a dry run has run out of memory."""
        return splitter_of(self.algorithm)(batch, self._parts)[0] if self._parts > 1 else batch

    def _peek(self, count: int) -> list[Any]:
        try:
            batches = peek(self.train, count, rows=self._rows, in_use=self.data_in_use)
        except UncheckableError:
            return []
        return [batch for batch in batches if batch is not None]

    @contextlib.contextmanager
    def sandbox(self, *, weights: bool = False) -> Iterator[StateGuard]:
        """A block that runs eagerly, on this rank and from a fixed seed, and is undone afterwards.

        Args:
            weights: copy the weights first, in case they are written by other means than torch's.
        """
        sandbox = self._sandbox  # It must see the state before any block has changed it.
        if weights:
            sandbox = Sandbox(self.algorithm, weights=True)
        if any(map(nn.parameter.is_lazy, self.index.parameter_names)):
            reason = "the model has lazy layers, which a first pass would initialize."
            raise UncheckableError(reason)
        with warnings.catch_warnings(action="ignore"), torch.enable_grad(), sandbox.run(seed=0):
            yield sandbox.guard

    @functools.cached_property
    def _first_dry_run(self) -> Trace:
        try:
            return self.dry_run(self.batch)
        except UncheckableError as error:
            if not str(error).startswith(NOT_SAFE):
                raise
            return Trace(error=error)  # Each check would otherwise try again.

    @functools.cached_property
    def _sandbox(self) -> Sandbox:
        return Sandbox(self.algorithm)


Check = Callable[[Patient], Iterable[Finding] | Finding | None]
BuiltInCheck = Callable[[TracedPatient], Iterable[Finding] | Finding | None]


def finding(
    code: str,
    message: str,
    fix: str,
    severity: Severity = "warning",
    *,
    where: str | None = None,
    step: int = 0,
) -> Finding:
    """During a run, a `step` of 0 is later replaced by the current one."""
    return Finding(code, severity, where or None, step, message[:1].upper() + message[1:], fix)
