"""The loop: batches go to the algorithm, its values to the log, and extensions act in between."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn

from stoker._algorithms.base import Algorithm, splitter_of
from stoker._algorithms.batch_group import BatchGroup
from stoker._algorithms.placement import modules_of
from stoker._algorithms.step_runner import (
    StepRunner,
    require_own_accumulation,
    require_reduced_gradients,
    syncs_batch_norm,
)
from stoker._checkpoint.checkpointer import Checkpointer
from stoker._checkpoint.cost import SaveOptions
from stoker._checkpoint.run_state import RunState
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
from stoker._loop.dispatcher import Dispatcher, checked_extensions
from stoker._loop.early_checks import refuse_watched_run, warn_of_unsavable_state
from stoker._loop.extension import STAGES, TrainingExtension
from stoker._loop.recorder import Recorder
from stoker._loop.recovery import Recovery, Saver
from stoker._loop.rewinder import Rewinder
from stoker._loop.rng_isolation import RngIsolation
from stoker._loop.roll_call import RollCall
from stoker._loop.signals import Signals
from stoker._loop.state import LoopState, run_state
from stoker._loop.step_examples import StepExamples
from stoker._loop.stop_consensus import StopConsensus
from stoker._loop.stopwatch import Stopwatch, new_profile
from stoker._loop.watchdog import Watchdog
from stoker._mirror.uploads import Uploads
from stoker._parallel import ranks
from stoker._parallel.choosing import choose_parallelism
from stoker._parallel.mesh import require_weights
from stoker._remote.address import Address, locate
from stoker._resume.policy import RESUME_CHOICES, choose_folder
from stoker._resume.resumer import Resumer, RunObjects
from stoker._resume.settings import optimizers_and_schedulers, tracking_settings
from stoker._run.values import to_config
from stoker._run.writer import RunWriter
from stoker._utils.devices import CPU, device_of
from stoker._utils.modules import fewest_examples
from stoker._utils.output import surviving_dead_output


class MainLoop:
    """Feeds `data` to `algorithm`, epoch after epoch. It adds no extension of its own.

    Args:
        algorithm: what learns, such as a `GradientDescent`.
        data: any iterable of batches.
        extensions: `TrainingExtension`s.
        run_dir: the folder for history and checkpoints, or an address such as `s3://bucket/run`.
            Without one, the log is in memory.
        config: your settings, as a dict, dataclass or `argparse.Namespace`; they are recorded.
        resume: `"auto"` continues the folder's run if the settings are the same, `"override"`
            also if they are not, and `"never"` refuses a folder that holds a run. `"new"` then
            takes the next free name, such as `runs/a-2`: see `log.run_dir`.
        shard: with several processes, `"auto"` gives each a slice of every batch; `False` says
            that the data is already cut; `True` says that a stream is the same on all of them.
        quiet: the loop and the doctor print nothing but warnings.

    Attributes:
        log: the run's record.
        progress: where the run is. Read its `step`, `epoch`, `total_steps` (`None` if unknown),
            `step_was_skipped`, and `seconds` of running time, on which all ranks agree.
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
                f"The first argument is an Algorithm, not a {type(algorithm).__name__}. Give the "
                "model a loss and an optimizer: "
                "GradientDescent(Pipeline(model, evaluator), optimizer)."
            )
        require_batches(data, "training data")
        require_choice("resume", resume, RESUME_CHOICES)
        require_choice("shard", shard, SHARD_CHOICES)
        self.algorithm, self._data, self.shard, self.quiet = algorithm, data, shard, quiet
        self.extensions = checked_extensions(extensions)
        place = None if run_dir is None else locate(run_dir)
        config = to_config(config)  # It comes second, so that it loses the address's login.
        folder, address = (None, None) if place is None else choose_folder(place, resume)
        self._place = address or folder
        self._run_writer = RunWriter(folder, config)
        self._uploads = Uploads(address, self._run_writer)
        self.log = Log(writer=self._run_writer)
        self.progress = self._run_writer.progress
        self._profile = new_profile()
        self._stopwatch = Stopwatch(self._profile, CPU)
        self._recorder = Recorder(self._run_writer)
        self._isolation = RngIsolation(self.progress)
        self._dispatcher = Dispatcher(self._isolation, self._profile)
        self._checkpointer = self._resumer = None
        if folder:
            self._checkpointer = Checkpointer(folder, self._run_writer, quiet)
            self._checkpointer.upload = self._uploads.note_checkpoint if address else None
            self._resumer = Resumer(folder, self._run_writer, self._checkpointer, resume, quiet)
        self._rewinder = Rewinder(self._run_writer, self._checkpointer, self._uploads)
        self._watchdog = Watchdog(self._run_writer)
        self._signals = Signals(self._watchdog, self._run_writer)
        self._running = self._in_step = self._in_save = False
        self._save_request: tuple[int | None, Mapping[str, Any] | None] | None = None
        self._attach_extensions()

    @property
    def data(self) -> Iterable[Any]:
        """The training data. It can be replaced between two calls of `run()`."""
        return self._data

    @data.setter
    def data(self, data: Iterable[Any]) -> None:
        if self._running and data is not self._data:
            raise InvalidStateError(
                "main_loop.data cannot be replaced during run(), because a resume would go on with "
                "the first data. Pass one iterable whose set_epoch(epoch) chooses what it reads, "
                "or set loop.data between two calls of run()."
            )
        self._data = data

    @property
    def status(self) -> dict[str, Any]:
        """Short for `log.status`."""
        return self.log.status

    @property
    def profile(self) -> dict[str, Any]:
        """Seconds spent on `initialization`, `read_data`, `training` and each of the `extensions`.

        On CUDA, reading it waits for the GPU.
        """
        self._stopwatch.settle()
        return self._profile

    @profile.setter
    def profile(self, profile: Mapping[str, Any]) -> None:
        self._profile.update(profile)

    def run(self, epochs: int | None = None, steps: int | None = None) -> Log:
        """Train until the run has done `epochs` or `steps` in all, or something stops it.

        Call it again with a higher limit to go on.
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
                raise
            self._uploads.finish()
        self._signals.raise_if_received()
        return self.log

    def request_stop(self, reason: str = "A stop was requested") -> None:
        """End the run before its next batch. It stays stopped unless `resume="override"`."""
        self.status["stop_reason"] = self.status["stop_reason"] or str(reason) or "Stopped"

    def around_next_step(
        self, manager: AbstractContextManager[Any], *, only_reads: bool = False
    ) -> None:
        """Enter a context manager around the next `process_batch`, and around no callback.

        With `only_reads`, its hooks change nothing. A compiled step then stays compiled, and they
        see an eager pass of the same batch.
        """
        self._require_running("around_next_step")
        self._dispatcher.note_hook(self.progress.step + 1)
        self._step_runner.around_next_step(manager, only_reads)

    def running_means(self) -> dict[str, float]:
        """The `train/*` means so far. They lag by up to half a second, and cost no wait."""
        return self._recorder.means()

    def log_means(self) -> None:
        """Put the `train/*` means into the current row, and start new ones. All ranks call it."""
        self._require_running("log_means", on_all_ranks=True)
        self._recorder.write_means(reset=True)

    def flush(self) -> None:
        """Pass all finished rows to `on_row` now. All ranks call it."""
        self._require_running("flush", on_all_ranks=True)
        self._flush()

    def save_checkpoint(
        self,
        keep: int | None = None,
        best: Mapping[str, Any] | None = None,
        *,
        at_once: bool = False,
    ) -> None:
        """Save the run, as soon as all extensions are done with this step. All ranks call it.

        Args:
            keep: drop all but so many of the newest checkpoints, and the best one.
            best: the `key`, `mode`, `value` and `step` of the best score, or `{}` if there is none.
                By default it stays as it was.
            at_once: take the state before returning. Only in the stage `"save"` is it whole.
        """
        self._require_running("save_checkpoint", on_all_ranks=True)
        if not self._checkpointer:
            raise InvalidValueError("A checkpoint needs a folder to be saved in: pass run_dir=...")
        if best is None and self._save_request:
            best = self._save_request[1]
        self._save_request = (None if keep is None else require_count("keep", keep), best)
        if at_once:
            if self._in_step:
                warn("A checkpoint from the middle of a step will not resume exactly.")
            self._save()

    def configure_checkpoints(
        self, *, background: bool = False, trainable_only: bool = False
    ) -> None:
        """Before `run()`: how all checkpoints are written. `Checkpoint` passes its options here."""
        if self._checkpointer:
            self._checkpointer.options = SaveOptions(background, trainable_only)

    @contextmanager
    def _set_up(self) -> Iterator[None]:
        """Make what one call of `run()` needs, and release it however that call ends."""
        if self._running:
            raise InvalidStateError("This loop is already running. Call run() after it has ended.")
        algorithm = self.algorithm
        require_own_accumulation(algorithm)
        ranks.join()
        modules = list(algorithm.find_parts(nn.Module).values())
        with_evaluators = (each for module in modules for each in modules_of(module))
        parallelism = choose_parallelism(with_evaluators, syncs_batch_norm(algorithm))
        self._parallelism = parallelism
        if parallelism.data_size > 1:
            require_reduced_gradients(algorithm, modules)
        ranks.require_own_gpu(device := device_of(algorithm.model))
        parallelism.prepare(modules)
        self._isolation.use(device, modules)
        if not hasattr(self, "_data_stream") or self._data_stream.data is not self.data:
            shard = BatchShard(splitter_of(algorithm), parallelism, fewest_examples(modules))
            options = ReadOptions(True, resumable=bool(self._checkpointer), quiet=self.quiet)
            self._data_stream = DataStream(self.data, self.shard, shard, options)
        self._consensus = StopConsensus() if ranks.world_size() > 1 else None
        roll_call = RollCall() if self._consensus else None
        self._recovery = Recovery(algorithm, self._dispatcher, self._run_writer, roll_call)
        self._stopwatch = Stopwatch(self._profile, device)
        self._recorder.reset(distributed=self._consensus is not None)
        self._isolation.generators = self._data_stream.source.generators
        self._attach_extensions()
        if self.status["state"] == "new":
            self._isolation.seed_run(parallelism.data_rank)
        with ExitStack() as release:
            release.callback(setattr, self, "_running", False)
            release.callback(self._break_cycles)
            release.callback(self._dispatcher.reset)
            release.callback(self._rewinder.close)
            release.enter_context(tracking_settings(self._optimizers))
            release.callback(self._recorder.reset, distributed=False)
            release.callback(self._run_writer.close)
            release.enter_context(self._uploads.mirroring())
            if folder := self.log.run_dir:  # A cache has only now been filled.
                release.enter_context(self._preparing(folder))
            release.callback(self._data_stream.close)
            release.callback(self._close_extensions)
            if self._checkpointer:
                release.callback(self._checkpointer.close)
            release.enter_context(self._watchdog.watching(roll_call))
            self._step_runner = StepRunner(algorithm, self.progress, self.quiet)
            release.callback(self._step_runner.close)
            losses = self._step_runner.losses
            self._step_examples = StepExamples(algorithm, self._data_stream, losses)
            if self._step_runner.tunes:
                readers = [algorithm, *self.extensions]
                self._data_stream.tune(device, self._step_runner.accumulate, readers)
            self._running, self._in_step, self._in_save, self._has_ended = True, False, False, False
            self._rewinder.open(self._run_state, self._isolation, self._resumer)
            if self._resumer:
                self._resumer.open(self._run_state(), self._objects())
            yield

    @contextmanager
    def _preparing(self, folder: Path) -> Iterator[None]:
        """Around all that touches the run's folder."""
        ranks.run_on_main(lambda: refuse_watched_run(folder))
        yield

    def _start_or_resume(self, epochs: int | None, steps: int | None) -> None:
        status = self.status
        resumes = status["state"] != "new" and self.progress.step > 0
        if status["stop_reason"] and status["state"] == "finished":
            warn(
                f"This run was stopped ({status['stop_reason']}), so nothing will train. To go on, "
                "first set log.status['stop_reason'] = None."
            )
        batches, group = count_batches(self.data), self._step_runner.accumulate
        self.progress.start(epochs, steps, batches and -(-batches // group))
        self._before_training()
        self._step_runner.begin_training()
        # The checkpoint comes second, so that it overrides what before_training has reset.
        if self._resumer and self._resumer.restore(self._run_state(), self._objects()):
            resumes = True
            self._parallelism.share_random_state()  # The saved ranks may have had other peers.
        require_weights([self.algorithm.model])
        self._uploads.begin()
        if resumes:
            self._dispatcher.call("on_resumption")
        if self._checkpointer:
            self._checkpointer.note_start(self.algorithm)
        self._watchdog.begin_training()
        if self._checkpointer and any(each.stage == "save" for each in self.extensions):
            self._recovery.begin()
            if not resumes:
                with self._isolation.isolated("Checkpoint", "check"):
                    warn_of_unsavable_state(self.algorithm, self._dispatcher.active())
                    self._save_start()
        self._step_runner.note_start()
        self._recovery.make_up()

    def _before_training(self) -> None:
        self._dispatcher.call("before_training")

    def _save_start(self) -> None:
        assert self._checkpointer
        self._checkpointer.save_start(self._run_state())

    def _train(self) -> None:
        """To the run's end, unless an extension asks there to go back."""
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

    def _is_in_abandoned_step(self) -> bool:
        """Rows come late, and an error must not count if an earlier flush would have spared it."""
        if self._consensus:  # The other ranks may be anywhere.
            return False
        if self._in_step:
            with suppress(Exception):
                self._flush()
        return self._rewinder.is_due

    def _should_continue(self) -> bool:
        """Between two steps: the one place where a run stops, and where ranks agree on it."""
        progress, status = self.progress, self.progress.status
        if self._rewinder.is_due:
            self._go_back()
        if self._rewinder.wants_snapshot:
            self._flush()
            self._rewinder.keep_snapshot()
        if self._save_request:
            self._save()
        signal, reason = self._signals.received, status["stop_reason"]
        if self._consensus:
            vote = self._consensus.vote(progress.step, signal, reason, progress.elapsed())
            signal, reason, progress.seconds = vote
            status["stop_reason"] = reason or status["stop_reason"]
        self._agreed_signal = signal
        if not signal and self._recorder.is_flush_due():
            self._flush()
            self._settle_checkpoint(wait=False)
            self._uploads.report()
        return not (signal or reason or progress.has_reached_limit())

    def _run_epoch(self) -> None:
        if self.progress.begin_epoch():
            self._dispatcher.call("before_epoch")
        stream, group = self._data_stream, self._step_runner.accumulate
        while self._should_continue() and self.status["epoch_started"]:  # It may have gone back.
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
        progress = self.progress
        self._in_step = True
        if self._resumer:
            self._resumer.note_batch(batch)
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
        self._in_step = False
        del result  # Its diagnostics may be large, and extensions may need the memory.
        self._dispatcher.call("after_batch", batch)

    def _end_epoch(self) -> None:
        self._run_writer.end_epoch()
        self._recorder.write_means(reset=True)
        with self._dispatcher.leading_up_to("after_epoch"):
            self._flush()
        self._dispatcher.call("after_epoch")

    def _go_back(self) -> None:
        self._flush()
        self._save_request = None
        self._in_step = True  # The state is not whole meanwhile, so an error must save nothing.
        self._data_stream.source.stop_workers()
        then = self._rewinder.go_back()
        self._recorder.reset(distributed=self._consensus is not None)
        self._step_runner.forget_next_step()
        self._step_runner.note_start()
        self._dispatcher.call("on_resumption")
        then()
        self._in_step = False
        self._recovery.make_up()

    def _finish(self) -> None:
        # A run that stops on an epoch's last batch has finished that epoch.
        if self._data_stream.is_exhausted(self.progress.epochs_done):
            self._data_stream.next(self.progress.epochs_done)
            self._end_epoch()
        self._recorder.write_means(reset=False)
        self._flush(concluding=True)
        done = self._recovery.done_with_after_training()
        for stage in STAGES[:-1]:
            if not self._rewinder.is_due:
                self._dispatcher.call("after_training", stages=[stage], done=done)
        if self._rewinder.is_due:
            return
        with self._dispatcher.leading_up_to("after_training", STAGES[-1:]):
            self._flush(final=True)  # The last checkpoint must hold what on_row has seen.
        self._dispatcher.call("after_training", stages=STAGES[-1:])
        self._save()
        self._settle_checkpoint(wait=True)
        self._has_ended = True  # Extensions may now leave a state that a resume must not get.
        self._step_runner.end_training()
        self._dispatcher.call("after_last_checkpoint")
        self._uploads.wait()  # The address must not say "finished" before it has the checkpoint.
        self._end("finished")

    def _interrupt(self) -> None:
        self.status["state"] = "interrupted"
        self._flush(concluding=True)
        self._dispatcher.call("on_interrupt")
        self._save()
        self._settle_checkpoint(wait=True)
        self._end("interrupted")
        self._signals.received = self._agreed_signal

    def _fail(self, error: BaseException) -> BaseException:
        """The result is the error to raise: a failed save may know more about a lost folder."""
        if isinstance(error, Exception) and self._checkpointer and not self._in_save:
            saver = Saver(self._flush, self._save_unfinished, self._checkpointer.last_saved_step)
            error = self._recovery.save_after(error, saver, in_step=self._in_step)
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
        if self._resumer:
            self._resumer.end(in_order=in_order)
        try:
            self._data_stream.close(keep_position=in_order)
        finally:
            self._run_writer.set_entry("profile", self._profile)
            self._run_writer.commit(wait=in_order)

    def _close_extensions(self) -> None:
        started, self._has_ended = self._has_ended, True
        for name, error in self._dispatcher.call_each("close"):
            warn(f"{name}.close raised {error!r}.")
        if self._save_request:
            self._save_request = None
            warn("The run failed before the checkpoint that an extension asked for was saved.")
        if started:  # A folder that refused this run must stay as it was.
            with suppress(Exception):  # The commit in `_end` has met the same error.
                self._run_writer.commit(wait=False)

    def _save(self) -> None:
        request, self._save_request = self._save_request, None
        if request and not self._rewinder.is_due:
            self._flush()
            self._write_checkpoint(*request)

    def _save_unfinished(self) -> None:
        """It drops no older checkpoint, and is never the run's final one."""
        request, self._save_request = self._save_request, None
        self.status["state"] = "failed"
        self._recorder.delivered = min(self._recorder.delivered, self.progress.step - 1)
        self._write_checkpoint(None, request[1] if request else None)

    def _write_checkpoint(self, keep: int | None, best: Mapping[str, Any] | None) -> None:
        assert self._checkpointer
        if self._rewinder.is_due:  # The flush before the save has led to that.
            return
        self._in_save = True
        with self._isolation.isolated("Checkpoint", "save"):  # A `state_dict` may draw.
            self._checkpointer.save(self._run_state(), keep, best)
        self._in_save = False

    def _settle_checkpoint(self, *, wait: bool) -> None:
        if self._checkpointer:
            self._checkpointer.settle(wait=wait)

    def _flush(self, *, final: bool = False, concluding: bool = False) -> None:
        self._run_writer.set_entry("profile", self.profile)
        for step, row in self._recorder.flush(final=final):
            if self._resumer:
                self._resumer.note_row(step, row)
            self._dispatcher.waiting_rows.append((step, row))
        self._dispatcher.deliver_rows()
        if self._resumer:
            self._resumer.after_flush(concluding=concluding)

    def _attach_extensions(self) -> None:
        extensions = checked_extensions(self.extensions)
        for extension in extensions:
            extension.main_loop = self
        self._dispatcher.attach(extensions)

    def _break_cycles(self) -> None:
        """Dropping the loop must free the model's memory at once."""
        record = {"log": self.log, "status": self.status, "progress": self.progress}
        parts = {"algorithm": self.algorithm, "data": self.data}
        self._dispatcher.detach(
            record | {"profile": self._profile, "shard": self.shard, "quiet": self.quiet}, parts
        )
        self._data_stream.epoch_state = None
        del self._recovery, self._parallelism

    def _optimizers(self) -> dict[str, Any]:
        return optimizers_and_schedulers(self.algorithm, self._dispatcher.named)

    def _run_state(self) -> RunState:
        parts = (self._run_writer, self._recorder, self._isolation, self._profile)
        loop = LoopState(*parts, self._dispatcher.named, self._recovery)
        more = self._resumer.entries() if self._resumer else []
        return run_state(self.algorithm, self._dispatcher.active(), self._data_stream, loop, more)

    def _objects(self) -> RunObjects:
        return RunObjects(self.algorithm, self._dispatcher.named, self._data_stream)

    def _require_running(self, method: str, *, on_all_ranks: bool = False) -> None:
        if not self._running or self._has_ended:
            raise InvalidStateError(
                f"{method} works only during run(), from before_training to after_training."
            )
        if on_all_ranks and self._consensus and ranks.world_size() == 1:
            raise InvalidStateError(
                f"All ranks must call {method} together, so it cannot be called in on_error or "
                "from an extension that is main_process_only."
            )


def rewinder_of(loop: MainLoop) -> Rewinder:
    """It stays out of the public class, because its methods are not public."""
    return loop._rewinder  # noqa: SLF001


def step_runner_of(loop: MainLoop) -> StepRunner:
    return loop._step_runner  # noqa: SLF001


def is_running(loop: MainLoop) -> bool:
    return loop._running  # noqa: SLF001


def place_of(loop: MainLoop) -> Path | Address | None:
    """The run's folder, or its address with the login that was given."""
    return loop._place  # noqa: SLF001
