"""Learning a loop's step from its first few, and checking that the recording is true to it."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoker._algorithms.nonfinite import all_finite
from stoker._algorithms.optimizers import parameters_of
from stoker._compat.loops import keeping_write_counts
from stoker._compat.tensors import is_sharded, stored_values
from stoker._probing.refusals import UncheckableError
from stoker._probing.sandbox import Sandbox, in_sandbox
from stoker._utils import trees
from stoker._utils.devices import tensor_norms
from stoker._utils.modules import parameters_and_buffers
from stoker._watch.loader_calls import LoaderCalls
from stoker._watch.recording import linking
from stoker._watch.recording.linking import Recording
from stoker._watch.recording.loaders import LoaderWatch
from stoker._watch.recording.operations import Operation, Origin
from stoker._watch.recording.recorder import CallRecorder
from stoker._watch.recording.replay import BATCH, Replay, Slot

_FEWEST_STEPS, _MOST_STEPS, _MOST_IDLE_STEPS, _MOST_UPDATES = 4, 64, 8, 64
# A model's own state, such as a codebook, has moved on since the recorded pass.
_SAME_LOSS, _SIMILAR_LOSS = 1e-4, 0.25
_NO_BACKWARD = "the loop's first steps called no `backward` on one loss."
_SEVERAL_LOSSES = "the loop trains on several losses in turn, and only the first was recorded."


class StepLearner:
    """Records until each optimizer has stepped, and afterwards only to get a batch.

    A loop that begins with steps that do not train, as DQN does, is recorded from its first update.

    Args:
        on_first: it is called right after the first backward pass, if that could be recorded.
        on_nonfinite: it gets a recorded step whose loss or gradient is not finite.
        records_all: record every step, which is slow and waits for a GPU.

    Attributes:
        replay: the step. If it cannot stand for the loop's, its `obstacle` says why.
        batch: the latest that was asked for.
        loader: where the batches come from, if the step can start from there.
        has_several_losses: the first backward pass is not the only kind.
        has_moving_targets: the model or a copy of it computes the targets.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: list[Optimizer],
        loader_calls: LoaderCalls,
        on_first: Callable[[], None],
        on_nonfinite: Callable[[Recording], None],
        *,
        records_all: bool = False,
    ) -> None:
        self._model, self._optimizers, self._records_all = model, optimizers, records_all
        self._on_first, self._on_nonfinite = on_first, on_nonfinite
        self._loader_calls, self.loaders = loader_calls, LoaderWatch(model, loader_calls)
        self.replay = Replay([], Slot(BATCH, 0), 0, obstacle=_NO_BACKWARD)
        self.batch: Any = None
        self.loader: Any = None
        self._modes: dict[nn.Module, bool] = {}
        self.is_learning, self.is_scaled, self.has_several_losses = True, False, False
        self._recorder: CallRecorder | None = None
        self._recording, self._hooks = ExitStack(), ExitStack()
        self._from_tensors: Replay | None = None
        self._reads_loader, self._backwards = False, 0
        self._steps, self._updates, self._unstepped = 0, 0, list(optimizers)
        self._is_waiting = self.has_moving_targets = False
        self._accumulated: set[str] = set()
        self._later_obstacle: str | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        with self.loaders.attached(), self._hooks, self._recording:
            if obstacle := _obstacle(self._model):
                self.replay.obstacle, self.is_learning = obstacle, False
            else:
                for optimizer in self._optimizers:
                    self._hooks.enter_context(optimizer.register_step_post_hook(self._note_update))
                self._record()
            yield

    @contextmanager
    def as_recorded(self) -> Iterator[None]:
        """A block for probes.

        The loop may have left the model in eval mode, or hold a graph for a later backward pass.
        """
        is_changed = self._modes.get(self._model, self._model.training) != self._model.training
        now = {module: module.training for module in self._modes if is_changed}
        held = chain(parameters_and_buffers([self._model]), *map(parameters_of, self._optimizers))
        with (
            self._recorder.paused() if self._recorder else nullcontext(),
            keeping_write_counts(held),
        ):
            try:
                for module in now:
                    module.training = self._modes[module]
                yield
            finally:
                for module, mode in now.items():
                    module.training = mode

    def end_step(self) -> None:
        if self._is_waiting:
            return
        self._steps += 1
        is_known = self._backwards > 1 and not self._unstepped
        is_hidden = not self._backwards and self._updates >= _MOST_IDLE_STEPS
        if is_hidden or self._steps >= (_FEWEST_STEPS if is_known else _MOST_STEPS):
            self.finish()
        elif self._steps >= _MOST_IDLE_STEPS and not (self._backwards or self._updates):
            self._is_waiting = True
            self._recording.close()

    def finish(self) -> None:
        self.is_learning, self._from_tensors = False, None
        self._hooks.close()
        if not self._records_all:
            self._recording.close()
        self.replay.obstacle = self.replay.obstacle or self._later_obstacle

    def want_batch(self, wanted: bool) -> None:
        """Whether the next step's batch should become `batch`."""
        if self.is_learning or self.replay.obstacle or self._records_all:
            return
        if self._reads_loader:
            self.loaders.on_batch = self._keep_batch if wanted else None
        elif wanted and not self._recorder:
            self._record()
        elif self._recorder and not wanted:
            self._recording.close()

    def learn_from_failure(self, error: BaseException) -> None:
        """If a call has raised before the first backward pass, the step ends at that call."""
        raised, failed = (self._recorder and self._recorder.failed) or (0, None)
        self._recording.close()
        is_its_error = raised in (id(error), id(error.__context__))
        if failed and is_its_error and failed.uses_module and not self._backwards:
            self._on_backward(None, Origin(failed, 0))

    def _record(self) -> None:
        trained = (tensor for each in self._optimizers for tensor in parameters_of(each))
        recorder = self._recorder = CallRecorder(self._on_backward, trained)
        self._recording.callback(setattr, self, "_recorder", None)
        self._recording.callback(setattr, self.loaders, "on_batch", None)
        self._recording.callback(setattr, self._loader_calls, "around_loading", nullcontext)
        self.loaders.on_batch = recorder.note_fetch
        self._loader_calls.around_loading = recorder.paused
        self._recording.enter_context(recorder.recording())

    def _on_backward(self, loss: Tensor | None, origin: Origin | None) -> None:
        self._backwards += 1
        # The first forward pass may have come before the recording began.
        is_retry = self._backwards == 2 and self.replay.obstacle == linking.HIDDEN_GRAPH
        is_first = self._backwards == 1 or is_retry
        try:
            if self._recorder and self._recorder.error:
                raise self._recorder.error
            if origin is None or not isinstance(origin.source, Operation):
                raise UncheckableError(linking.HIDDEN_GRAPH)
            if is_first:
                self._learn(loss, origin)
            elif not self.replay.obstacle:
                self._compare(origin)
            spoilt = None if loss is None or self._is_finite(loss) else linking.from_tensors(origin)
        except Exception as error:
            is_known = isinstance(error, UncheckableError)
            reason = str(error) if is_known else f"recording the loop's step failed with {error!r}."
            if is_first:
                self.replay.obstacle = reason
            else:
                self._later_obstacle = self._later_obstacle or reason
        else:
            if is_first:
                self._on_first()
            if spoilt:
                spoilt.replay.draws_as_recorded = True
                self._on_nonfinite(spoilt)

    def _is_finite(self, loss: Tensor) -> bool:
        """A scaler's gradients are meant to overflow now and then."""
        gradients = [p.grad for p in self._model.parameters() if p.grad is not None]
        checked = [loss.detach(), *([] if self.is_scaled else map(stored_values, gradients))]
        return all_finite(tensor_norms(checked))

    def _learn(self, loss: Tensor | None, origin: Origin) -> None:
        self._modes = {module: module.training for module in self._model.modules()}
        self.is_scaled = bool(self._recorder and self._recorder.is_scaled)
        plain, loaded = linking.from_tensors(origin), linking.from_loader(origin)
        self.has_moving_targets = linking.has_moving_targets(origin)
        if loss is not None:
            real = loss.detach().sum().item()
            # The loader's batch passes through more of the loop, so it is the surer proof.
            replayed = self._loss_of(loaded) if loaded else math.nan
            if not _are_close(replayed, real, _SAME_LOSS):
                again = self._loss_of(plain, raises=True)
                if not _are_close(again, real, _SIMILAR_LOSS):
                    raise UncheckableError(
                        f"the loop's step could not be recorded: run again, it gives a loss of "
                        f"{again:.3g} and not {real:.3g}."
                    )
                loaded = loaded if _are_close(replayed, again, _SAME_LOSS) else None
        self._from_tensors, self._reads_loader = plain.replay, loaded is not None
        self.replay, self.batch, self.loader = loaded or plain
        self._accumulated.add(trees.fingerprint(plain.batch))

    def _loss_of(self, recording: Recording, *, raises: bool = False) -> float:
        replay = dataclasses.replace(recording.replay, draws_as_recorded=True)
        try:
            with self.as_recorded(), torch.enable_grad(), Sandbox(self._model, replay).run():
                return replay(self._model, trees.clone(recording.batch))[0].detach().sum().item()
        except Exception:
            if raises:
                raise
            return math.inf

    def _compare(self, origin: Origin) -> None:
        plain = linking.from_tensors(origin)
        if not self.is_learning:
            again = linking.from_loader(origin) if self._reads_loader else plain
            if again and linking.are_alike(self.replay, again.replay):
                self.batch = again.batch
            return
        assert self._from_tensors is not None
        replays = (self._from_tensors, plain.replay)
        is_first_update = len(self._unstepped) == len(self._optimizers)
        # Another loss before the first update may be the real one, as after an adversarial attack.
        describe = linking.functions_of if is_first_update else linking.trained_by
        if describe(replays[0]) != describe(replays[1]):
            self.has_several_losses, self._later_obstacle = True, _SEVERAL_LOSSES
            return
        if is_first_update:
            self._accumulated.add(trees.fingerprint(plain.batch))
        loaded = linking.from_loader(origin) if self._reads_loader else None
        if loaded and linking.are_alike(self.replay, loaded.replay):
            self.batch = loaded.batch
        elif plain.replay.examples != self.replay.examples:
            pass  # An epoch's short last batch changes the sizes in the calls.
        elif linking.are_alike(self._from_tensors, plain.replay):
            self.replay, self.batch, self.loader = self._from_tensors, plain.batch, None
            self._reads_loader = False
        else:
            reason = "the loop's steps differ by more than their batch's tensors."
            self._later_obstacle = self._later_obstacle or reason

    def _note_update(self, optimizer: Optimizer, *_: Any) -> None:
        if in_sandbox():
            return
        self._updates += 1
        if self._is_waiting:
            self._is_waiting, self._steps = False, 0
            self._record()
            return
        self._unstepped = [other for other in self._unstepped if other is not optimizer]
        if self._updates == _MOST_UPDATES and not self._records_all:
            self._recording.close()  # The loop calls `run.step` seldom, and recording is slow.

    @property
    def parts(self) -> int:
        """How many batches the first update was made of."""
        return max(1, len(self._accumulated))

    def _keep_batch(self, loader: Any, batch: Any) -> None:
        is_training = torch.is_grad_enabled() and self._model.training == self._modes[self._model]
        # A loop may make a new loader of the same data for each epoch.
        is_own = self.loader is None or getattr(loader, "dataset", None) is self.loader.dataset
        if is_training and is_own:
            self.batch = trees.clone(batch)  # The loop may change it in place.


def _obstacle(model: nn.Module) -> str | None:
    if any(map(is_sharded, parameters_and_buffers([model]))):
        return "the model is sharded, so one rank cannot run it alone."
    if any(getattr(module, "static_graph", None) is True for module in model.modules()):
        return "DDP's `static_graph` would count an extra pass as part of the step."
    return None


def _are_close(first: float, second: float, tolerance: float) -> bool:
    if math.isnan(first) and math.isnan(second):
        return True
    return math.isclose(first, second, rel_tol=tolerance, abs_tol=tolerance / 100)
