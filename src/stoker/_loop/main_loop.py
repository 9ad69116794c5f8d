"""The loop: batches go to the algorithm, its values to the log, and extensions act in between."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from typing import Any

from torch import nn

from stoker._algorithms.base import Algorithm, splitter_of
from stoker._algorithms.batch_group import BatchGroup
from stoker._algorithms.step_runner import StepRunner
from stoker._data.sharding import SHARD_CHOICES, BatchShard
from stoker._data.source import END, ReadOptions, count_batches
from stoker._data.stream import DataStream, require_batches
from stoker._errors import (
    InvalidStateError,
    InvalidTypeError,
    InvalidValueError,
    NonFiniteError,
    require_choice,
    require_count,
    warn,
)
from stoker._log.log import Log
from stoker._loop.controls import Controls
from stoker._loop.dispatcher import Dispatcher, checked_extensions
from stoker._loop.extension import STAGES, TrainingExtension
from stoker._loop.persistence import FolderPersistence, Persistence
from stoker._loop.preparation import prepare_ranks
from stoker._loop.recorder import Recorder
from stoker._loop.rng_isolation import RngIsolation
from stoker._loop.roll_call import RollCall
from stoker._loop.signals import Signals
from stoker._loop.state import LoopParts
from stoker._loop.step_examples import StepExamples
from stoker._loop.stop_consensus import StopConsensus
from stoker._loop.stopwatch import Stopwatch, new_profile
from stoker._loop.watchdog import Watchdog
from stoker._parallel import ranks
from stoker._parallel.mesh import require_weights
from stoker._remote.address import Address, locate
from stoker._resume.policy import RESUME_CHOICES, choose_folder
from stoker._run.values import to_config
from stoker._run.writer import RunWriter
from stoker._utils.devices import CPU
from stoker._utils.modules import fewest_examples
from stoker._utils.output import surviving_dead_output


class MainLoop:
    """The training loop: it feeds `data` to `algorithm`, epoch after epoch.

    `MainLoop` adds no extensions of its own. `make_loop` and `fit` add the usual ones.

    Args:
        algorithm: What to train, such as a `GradientDescent`.
        data: The training data, as any iterable of batches.
        extensions: The `TrainingExtension`s (callbacks) to run.
        run_dir: The folder for the history and the checkpoints, or an address such as
            `s3://bucket/run`. Without it, the log is kept in memory.
        config: Your hyperparameters, as a dict, a dataclass or an `argparse.Namespace`. They are
            recorded with the run.
        resume: What to do if `run_dir` already holds a run. `"auto"` resumes it if the settings are
            the same, and `"override"` resumes it even if they differ. `"never"` raises
            `ResumeError`. `"new"` starts a run under the next free name, such as `runs/a-2`, which
            you can read from `log.run_dir`.
        shard: How to split the data across ranks. `"auto"` gives each rank a slice of every batch.
            `False` says that each rank already reads its own data. `True` says that a stream is the
            same on all ranks, so that its batches can be sliced.
        quiet: If true, the loop and the doctor print only warnings.

    Attributes:
        log: The run's `Log`.
        progress: Where the run is. Read `step`, `epoch`, `total_steps` (`None` if unknown),
            `step_was_skipped`, and `seconds`, the running time, which is the same on all ranks.

    Example:
        ```python
        loop = MainLoop(algorithm, train_loader, [Printing()])
        log = loop.run(epochs=5)
        ```
    """

    _data_stream: DataStream  # It is made by the first run(), and keeps its position for the next.

    def __init__(
        self,
        algorithm: Algorithm,
        data: Iterable[Any],
        extensions: Iterable[TrainingExtension] = (),
        *,
        run_dir: str | os.PathLike[str] | None = None,
        config: Any = None,
        resume: str = "auto",
        shard: str | bool = "auto",
        quiet: bool = False,
    ) -> None:
        if not isinstance(algorithm, Algorithm):
            raise InvalidTypeError(
                f"The first argument must be an Algorithm, not a {type(algorithm).__name__}. Give "
                "the model a loss and an optimizer: GradientDescent(Pipeline(model, evaluator), "
                "optimizer)."
            )
        require_batches(data, "training data")
        require_choice("resume", resume, RESUME_CHOICES)
        require_choice("shard", shard, SHARD_CHOICES)
        self.algorithm, self._data, self.shard, self.quiet = algorithm, data, shard, quiet
        self.extensions = checked_extensions(extensions)
        place = None if run_dir is None else locate(run_dir)
        config = to_config(config)  # It comes second, so that it loses the address's login.
        folder, address = (None, None) if place is None else choose_folder(place, resume)
        writer = self._run_writer = RunWriter(folder, config)
        self.log, self.progress = Log(writer=writer), writer.progress
        self._profile = new_profile()
        self._stopwatch = Stopwatch(self._profile, CPU)
        self._recorder = Recorder(writer)
        self._isolation = RngIsolation(self.progress)
        self._dispatcher = Dispatcher(self._isolation, self._profile)
        parts = LoopParts(writer, self._recorder, self._isolation, self._dispatcher, self._profile)
        self._persistence = self._make_persistence(parts, address, resume)
        self._watchdog = Watchdog(writer)
        self._signals = Signals(self._watchdog, writer)
        self._controls = Controls(self._persistence, self._recorder)
        self._attach_extensions()

    def run(self, epochs: int | None = None, steps: int | None = None) -> Log:
        """Train until the run reaches a limit, or until something stops it.

        The limits are totals that include earlier calls and resumes. To train further, call `run`
        again with a higher limit.

        Args:
            epochs: The total number of epochs, or `None` for no such limit.
            steps: The total number of steps, or `None` for no such limit.

        Returns:
            The run's `Log`.
        """
        epochs = None if epochs is None else require_count("epochs", epochs, least=0)
        steps = None if steps is None else require_count("steps", steps, least=0)
        started = time.perf_counter()
        with surviving_dead_output(), self._set_up(), self._signals.catching():
            try:
                self._start_or_resume(epochs, steps)
                self._profile["initialization"] += time.perf_counter() - started
                while not self._has_ended:
                    self._train()
            except BaseException as error:
                if (to_raise := self._fail(error)) is not error:
                    raise to_raise from error
                del to_raise  # This frame is in its traceback, and that cycle would keep the model.
                raise
            self._persistence.finish_uploads()
        self._signals.raise_if_received()
        return self.log

    # What extensions use.

    @property
    def data(self) -> Iterable[Any]:
        """The training data. It can be replaced between two calls of `run()`."""
        return self._data

    @data.setter
    def data(self, data: Iterable[Any]) -> None:
        if self._controls.is_running and data is not self._data:
            raise InvalidStateError(
                "main_loop.data cannot be replaced during run(), because a resume would continue "
                "with the original data. Pass one iterable whose set_epoch(epoch) chooses what it "
                "reads, or set loop.data between two calls of run()."
            )
        self._data = data

    @property
    def status(self) -> dict[str, Any]:
        """Short for `log.status`."""
        return self.log.status

    @property
    def profile(self) -> dict[str, Any]:
        """Seconds spent on `initialization`, `read_data`, `training` and each of the `extensions`.

        On CUDA, reading this property waits for the GPU.
        """
        self._stopwatch.settle()
        return self._profile

    @profile.setter
    def profile(self, profile: Mapping[str, Any]) -> None:
        self._profile.update(profile)

    def request_stop(self, reason: str = "A stop was requested") -> None:
        """End the run before its next batch.

        A stopped run stays stopped when it is resumed, unless you pass `resume="override"`.

        Args:
            reason: The text to print, and to record in `log.status["stop_reason"]`.
        """
        self.status["stop_reason"] = self.status["stop_reason"] or str(reason) or "Stopped"

    def around_next_step(
        self, manager: AbstractContextManager[Any], *, only_reads: bool = False
    ) -> None:
        """Run the next call of `process_batch` inside a context manager.

        Use it to set hooks for one training step. Callbacks, such as validation, run outside the
        context manager.

        Args:
            manager: The context manager to enter.
            only_reads: A promise that its hooks change nothing. A compiled step then stays
                compiled, and the hooks see an extra eager pass over the same batch.
        """
        self._require_running("around_next_step")
        self._dispatcher.note_hook(self.progress.step + 1)
        self._step_runner.around_next_step(manager, only_reads)

    def running_means(self) -> dict[str, float]:
        """Return the `train/*` means so far.

        They lag by up to half a second, so reading them never waits for the GPU.
        """
        return self._recorder.means()

    def flush(self) -> None:
        """Pass all finished rows of the log to `on_row` now. Call it on all ranks."""
        self._require_running("flush", on_all_ranks=True)
        self._flush()

    def save_checkpoint(self, keep: int | None = None) -> None:
        """Save a checkpoint once all extensions have finished the current step.

        Call it on all ranks. The loop needs a `run_dir`.

        Args:
            keep: Delete all but this many of the newest checkpoints, and the best one. `None`
                deletes nothing.
        """
        self._require_running("save_checkpoint", on_all_ranks=True)
        if self.log.run_dir is None:
            raise InvalidValueError("A checkpoint needs a folder to be saved in: pass run_dir=...")
        self._persistence.request_save(None if keep is None else require_count("keep", keep))

    # A run's life, in order.

    def _start_or_resume(self, epochs: int | None, steps: int | None) -> None:
        status, persistence = self.status, self._persistence
        resumes = status["state"] != "new" and self.progress.step > 0
        if status["stop_reason"] and status["state"] == "finished":
            warn(
                f"This run was stopped ({status['stop_reason']}), so nothing will train. To "
                "continue, first set log.status['stop_reason'] = None."
            )
        batches, group = count_batches(self.data), self._step_runner.accumulate
        self.progress.start(epochs, steps, batches and -(-batches // group))
        self._dispatcher.call("before_training")
        self._step_runner.begin_training()
        # The checkpoint comes second, so that it overrides what before_training has reset.
        if persistence.restore():
            resumes = True
            self._parallelism.share_random_state()  # The saved ranks may have had other peers.
        require_weights([self.algorithm.model])
        persistence.begin_uploads()
        if resumes:
            self._dispatcher.call("on_resumption")
        self._watchdog.begin_training()
        self._step_runner.note_start()
        persistence.begin(resumes=resumes)

    def _train(self) -> None:
        """Train to the run's end, unless an extension asks there for a rollback."""
        try:
            while self._should_continue():
                self._run_epoch()
        except Exception:
            if not self._is_in_abandoned_step():
                raise
            self._dispatcher.failures.clear()
            return
        if self._agreed_signal:
            self._interrupt()
        else:
            self._finish()

    def _should_continue(self) -> bool:
        """Between two steps: the one place where a run stops, and where ranks agree on it."""
        progress, status, persistence = self.progress, self.progress.status, self._persistence
        if persistence.rewinder.is_due:
            self._roll_back()
        if persistence.request:
            persistence.save()
        signal, reason = self._signals.received, status["stop_reason"]
        if self._consensus:
            vote = self._consensus.vote(progress.step, signal, reason, progress.elapsed())
            signal, reason, progress.seconds = vote
            status["stop_reason"] = reason or status["stop_reason"]
        self._agreed_signal = signal
        if not signal and self._recorder.is_flush_due():
            self._flush()
            persistence.poll()
        return not (signal or reason or progress.has_reached_limit())

    def _run_epoch(self) -> None:
        if self.progress.begin_epoch():
            self._dispatcher.call("before_epoch")
        stream, group = self._data_stream, self._step_runner.accumulate
        while self._should_continue() and self.status["epoch_started"]:  # A rollback may unset it.
            self._stopwatch.start_reading()
            if group == 1:
                batch, is_padding = stream.next(self.progress.epochs_done), stream.is_padding
            else:
                batch, is_padding = stream.next_group(self.progress.epochs_done, group)
            self._stopwatch.end_reading()
            if batch is END:
                return self._end_epoch()
            self._run_step(batch if group == 1 else BatchGroup(batch), is_padding)

    def _run_step(self, batch: Any, is_padding: bool) -> None:
        progress, persistence = self.progress, self._persistence
        persistence.is_mid_step = True
        if persistence.note_batch:
            persistence.note_batch(batch)
        self._dispatcher.call("before_batch", batch)
        if self._isolation.renews_each_step:
            self._isolation.renew()
        self._stopwatch.start_training()
        result = self._step_runner.step(batch, is_padding)
        if result is None:
            self._recorder.add_skipped(progress.step + 1)
        elif not is_padding:
            self._recorder.add(progress.step + 1, result)
        self._stopwatch.end_training()
        progress.count_step(skipped=result is None or result.skipped)
        if not self._consensus:
            progress.seconds = progress.elapsed()
        persistence.is_mid_step = False
        del result  # Its diagnostics may be large, and extensions may need the memory.
        self._dispatcher.call("after_batch", batch)

    def _end_epoch(self) -> None:
        self._run_writer.end_epoch()
        self._recorder.write_means(reset=True)
        with self._dispatcher.leading_up_to("after_epoch"):
            self._flush()
        self._dispatcher.call("after_epoch")

    def _roll_back(self) -> None:
        persistence = self._persistence
        self._flush()
        persistence.request, persistence.is_mid_step = None, True
        self._data_stream.source.stop_workers()
        then = persistence.rewinder.go_back()
        self._recorder.reset(distributed=self._consensus is not None)
        self._step_runner.forget_next_step()
        self._step_runner.note_start()
        persistence.resumption = "rollback"
        self._dispatcher.call("on_resumption")
        then()
        persistence.is_mid_step = False
        persistence.error_saver.finish_callbacks()

    def _finish(self) -> None:
        persistence, rewinder = self._persistence, self._persistence.rewinder
        # A run that stops on an epoch's last batch has finished that epoch.
        if self._data_stream.is_exhausted(self.progress.epochs_done):
            self._data_stream.next(self.progress.epochs_done)
            self._end_epoch()
        self._recorder.write_means(reset=False)
        self._flush(concluding=True)
        done = persistence.error_saver.done_with_after_training()
        for stage in STAGES[:-1]:
            if not rewinder.is_due:
                self._dispatcher.call("after_training", stages=[stage], done=done)
        if rewinder.is_due:
            return
        with self._dispatcher.leading_up_to("after_training", STAGES[-1:]):
            self._flush(final=True)  # The last checkpoint must hold what on_row has seen.
        self._dispatcher.call("after_training", stages=STAGES[-1:])
        persistence.save()
        persistence.wait_for_save()
        self._has_ended = True  # Extensions may now leave a state that a resume must not get.
        self._step_runner.end_training()
        self._dispatcher.call("after_last_checkpoint")
        # The address must not say "finished" before it has the checkpoint.
        persistence.wait_for_uploads()
        self._end("finished")

    def _interrupt(self) -> None:
        self.status["state"] = "interrupted"
        self._flush(concluding=True)
        self._dispatcher.call("on_interrupt")
        self._persistence.save()
        self._persistence.wait_for_save()
        self._end("interrupted")
        self._signals.received = self._agreed_signal

    def _fail(self, error: BaseException) -> BaseException:
        """The result is the error to raise: a failed save may know more about a lost folder."""
        if isinstance(error, Exception):
            error = self._persistence.save_after(error)
        # Ranks can merge their last rows only after an error that all of them raise.
        if not self._consensus or (isinstance(error, NonFiniteError) and error.updater):
            with suppress(Exception):  # The error that is on its way out matters more.
                self._flush()
        with ranks.local_only():  # The other ranks may be anywhere.
            if isinstance(error, Exception):
                for _, other in self._dispatcher.call_each("on_error", error):
                    warn(f"on_error itself raised {other!r}, while handling {error!r}.")
                self.status["error"] = f"{type(error).__name__}: {error}"
            with suppress(Exception):
                self._end(
                    "failed" if isinstance(error, Exception) else "interrupted", in_order=False
                )
        return error

    def _end(self, state: str, *, in_order: bool = True) -> None:
        self.status["state"], self._has_ended = state, True
        self._step_runner.end_training()
        self._persistence.end(in_order=in_order)
        try:
            self._data_stream.close(keep_position=in_order)
        finally:
            self._run_writer.set_entry("profile", self._profile)
            self._run_writer.commit(wait=in_order)

    def _flush(self, *, final: bool = False, concluding: bool = False) -> None:
        self._run_writer.set_entry("profile", self.profile)
        rows = list(self._recorder.flush(final=final))
        self._dispatcher.waiting_rows += rows
        self._persistence.note_rows(rows)
        self._dispatcher.deliver_rows()
        self._persistence.check_resume(concluding=concluding)

    def _is_in_abandoned_step(self) -> bool:
        """Rows come late, and an error must not count if an earlier flush would have spared it."""
        if self._consensus:  # The other ranks may be anywhere.
            return False
        if self._persistence.is_mid_step:
            with suppress(Exception):
                self._flush()
        return self._persistence.rewinder.is_due

    # Setting up and tearing down.

    def _make_persistence(
        self, parts: LoopParts, address: Address | None, resume: str
    ) -> Persistence:
        """Forks and replays bring their own."""
        if parts.writer.run_dir is None:
            return Persistence(parts)
        return FolderPersistence(parts, address, resume, self.quiet)

    @contextmanager
    def _set_up(self) -> Iterator[None]:
        """Make what one call of `run()` needs, and release it however that call ends."""
        algorithm, persistence, controls = self.algorithm, self._persistence, self._controls
        if controls.is_running:
            raise InvalidStateError("This loop is already running. Call run() after it has ended.")
        self._parallelism, modules, device = prepare_ranks(algorithm)
        stream = self._open_data(modules)
        self._consensus = StopConsensus() if ranks.world_size() > 1 else None
        roll_call = RollCall() if self._consensus else None
        self._stopwatch, self._has_ended = Stopwatch(self._profile, device), False
        self._recorder.reset(distributed=self._consensus is not None)
        self._isolation.use(device, modules)
        self._isolation.generators = stream.source.generators
        self._attach_extensions()
        if self.status["state"] == "new":
            self._isolation.seed_run(self._parallelism.data_rank)
        with ExitStack() as release:
            release.callback(self._detach)
            release.enter_context(persistence.attached(algorithm, stream, self._flush, roll_call))
            release.callback(stream.close)
            release.callback(self._close_extensions)
            release.callback(persistence.stop_writing)
            release.enter_context(self._watchdog.watching(roll_call))
            runner = release.enter_context(
                closing(StepRunner(algorithm, self.progress, self.quiet))
            )
            self._step_runner = controls.step_runner = runner
            controls.examples = StepExamples(algorithm, stream, runner.losses)
            if runner.tunes:
                stream.tune(device, runner.accumulate, [algorithm, *self.extensions])
            controls.is_running = True
            persistence.open()
            yield

    def _open_data(self, modules: list[nn.Module]) -> DataStream:
        if not hasattr(self, "_data_stream") or self._data_stream.data is not self.data:
            split, resumable = splitter_of(self.algorithm), self.log.run_dir is not None
            shard = BatchShard(split, self._parallelism, fewest_examples(modules))
            options = ReadOptions(True, resumable=resumable, quiet=self.quiet)
            self._data_stream = DataStream(self.data, self.shard, shard, options)
        return self._data_stream

    def _attach_extensions(self) -> None:
        extensions = checked_extensions(self.extensions)
        for extension in extensions:
            extension.main_loop = self
        self._dispatcher.attach(extensions)

    def _close_extensions(self) -> None:
        started, self._has_ended = self._has_ended, True
        for name, error in self._dispatcher.call_each("close"):
            warn(f"{name}.close raised {error!r}.")
        if started:  # A folder that refused this run must stay as it was.
            with suppress(Exception):  # The commit in `_end` has met the same error.
                self._run_writer.commit(wait=False)

    def _detach(self) -> None:
        """Dropping the loop must free the model's memory at once, so no cycle may stay."""
        self._controls.is_running = False
        self._dispatcher.reset()
        record = {"log": self.log, "status": self.status, "progress": self.progress}
        record |= {"profile": self._profile, "shard": self.shard, "quiet": self.quiet}
        self._dispatcher.detach(record, {"algorithm": self.algorithm, "data": self.data})
        self._data_stream.epoch_state = None
        del self._parallelism

    def _require_running(self, method: str, *, on_all_ranks: bool = False) -> None:
        if not self._controls.is_running or self._has_ended:
            raise InvalidStateError(
                f"{method} works only during run(), from before_training to after_training."
            )
        if on_all_ranks and self._consensus and ranks.world_size() == 1:
            raise InvalidStateError(
                f"All ranks must call {method} together, so it cannot be called in on_error or "
                "from an extension that is main_process_only."
            )
