"""The run-state interface as the loop sees it: resuming, saving, rolling back and uploading."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from stoker._algorithms.base import Algorithm
from stoker._checkpoint.checkpointer import Checkpointer
from stoker._checkpoint.cost import SaveOptions
from stoker._checkpoint.run_state import Entry, RunState
from stoker._data.stream import DataStream
from stoker._errors import warn
from stoker._loop.early_checks import refuse_watched_run, warn_of_unsavable_state
from stoker._loop.error_saver import ErrorSaver, SaveCalls
from stoker._loop.rewinder import Rewinder
from stoker._loop.roll_call import RollCall
from stoker._loop.state import LoopParts, run_state
from stoker._mirror.uploads import Uploads
from stoker._parallel import ranks
from stoker._remote.address import Address
from stoker._resume.resumer import Resumer, RunObjects
from stoker._resume.settings import optimizers_and_schedulers, tracking_settings
from stoker._run.writer import Row


class SaveRequest(NamedTuple):
    """A save that is due after the current step.

    Attributes:
        keep: how many of the newest checkpoints stay; `None` for all.
        best: the `key`, `mode`, `value` and `step` of the best score. `{}` says that there is
            none, and `None` that it has not changed.
    """

    keep: int | None = None
    best: Mapping[str, Any] | None = None


class Persistence:
    """Keeps a run's state. This base class serves a run without a folder, and saves to memory.

    Within `attached`, each `run()` calls `open`, `restore`, `begin` and finally `end`. All ranks
    make the same calls.

    Attributes:
        place: the run's folder, or its address with the login that was given.
        request: the loop calls `save` for it between two steps.
        is_mid_step: the state is not consistent now, so an error must save nothing.
        note_batch: if set, it gets each batch before the extensions do.
        resumption: what the latest `on_resumption` was called for.
        error_saver: during a run, it has the callbacks that a failed run left unfinished.
    """

    place: Path | Address | None = None
    note_batch: Callable[[Any], None] | None = None
    resumption: Literal["resume", "fork", "rollback"] = "resume"

    def __init__(self, parts: LoopParts, rewinder: Rewinder | None = None) -> None:
        self._parts, self._progress = parts, parts.writer.progress
        self.rewinder = rewinder or Rewinder(parts)
        self.request: SaveRequest | None = None
        self.is_mid_step = False

    @contextmanager
    def attached(
        self,
        algorithm: Algorithm,
        stream: DataStream,
        flush: Callable[[], None],
        roll_call: RollCall | None,
    ) -> Iterator[None]:
        """Around one call of `run()`. `flush` passes the finished rows to the extensions."""
        parts = self._parts
        self._algorithm, self._stream, self._flush = algorithm, stream, flush
        self.error_saver = ErrorSaver(algorithm, parts.dispatcher, parts.writer, roll_call)
        self.is_mid_step, self.resumption = False, "resume"
        with ExitStack() as release:
            release.callback(self._detach)
            release.enter_context(tracking_settings(self.optimizers))
            release.callback(parts.recorder.reset, distributed=False)
            release.callback(parts.writer.close)
            self._prepare(release)
            yield

    def open(self) -> None:
        """Before `before_training`: lock the folder, and load the log and the weights."""
        self.rewinder.open(self._run_state)

    def restore(self) -> bool:
        """After `before_training`: load the whole checkpoint. False if there is none."""
        return False

    def begin_uploads(self) -> None:
        """The run has been accepted, so its address may be written to."""

    def begin(self, *, resumes: bool) -> None:
        """Just before the first step."""

    def configure(self, options: SaveOptions) -> None:
        """Set how checkpoints are written."""

    def request_save(self, keep: int | None = None, best: Mapping[str, Any] | None = None) -> None:
        if best is None and self.request:
            best = self.request.best
        self.request = SaveRequest(keep, best)

    def save(self) -> None:
        """Carry out the request, if there is one. A state that is about to be dropped is not."""
        request, self.request = self.request, None
        if request and not self.rewinder.is_due:
            if self.is_mid_step:
                warn("A checkpoint from the middle of a step will not resume exactly.")
            self._flush()
            if not self.rewinder.is_due:  # An extension may have seen a blow-up in those rows.
                self._write(request)

    def save_after(self, error: Exception) -> Exception:
        """Save the finished steps if the state is sound. The result is the error to raise."""
        return error

    def note_rows(self, rows: list[tuple[int, Row]]) -> None:
        """These rows are finished, and are about to go to the extensions."""

    def check_resume(self, *, concluding: bool) -> None:
        """Judge whether the resume was exact. `concluding` says that no more steps will come."""

    def poll(self) -> None:
        """Report on background saves and uploads, without waiting."""

    def wait_for_save(self) -> None:
        """Wait for a checkpoint that is being written in the background."""

    def wait_for_uploads(self) -> None:
        """Wait until the address has all that the local folder has, or an outage lasts too long."""

    def finish_uploads(self) -> None:
        """Wait for the uploads, and raise unless they have succeeded."""

    def end(self, *, in_order: bool) -> None:
        """Training is over. After an end `in_order`, the next `run()` need not load anything."""

    def stop_writing(self) -> None:
        """However the run has ended, wait until nothing writes a checkpoint."""

    def objects(self) -> RunObjects:
        return RunObjects(self._algorithm, self._parts.dispatcher.named, self._stream)

    def optimizers(self) -> dict[str, Any]:
        """The run's optimizers and schedulers, by name."""
        return optimizers_and_schedulers(self._algorithm, self._parts.dispatcher.named)

    def _prepare(self, release: ExitStack) -> None:
        """Make the folder ready to be opened."""

    def _write(self, request: SaveRequest) -> None:
        self.rewinder.keep_snapshot()

    def _run_state(self) -> RunState:
        return run_state(self._algorithm, self._stream, self._parts, self.error_saver, self._more())

    def _more(self) -> list[Entry]:
        return []

    def _detach(self) -> None:
        """`_flush` is the loop's, and a cycle would keep a finished run's model in memory."""
        self.rewinder.close()
        self.request = None
        del self._algorithm, self._stream, self._flush, self.error_saver


class FolderPersistence(Persistence):
    """Saves checkpoints in the run's folder and resumes from them. An address gets a copy."""

    _resumer_class: ClassVar[type[Resumer]] = Resumer

    def __init__(self, parts: LoopParts, address: Address | None, resume: str, quiet: bool) -> None:
        writer = parts.writer
        assert writer.run_dir is not None
        self._folder, self.place = writer.run_dir, address or writer.run_dir
        self._uploads = Uploads(address, writer)
        self.checkpointer = Checkpointer(self._folder, writer, quiet)
        self.checkpointer.upload = self._uploads.note_checkpoint if address else None
        self._resumer = self._resumer_class(self._folder, writer, self.checkpointer, resume, quiet)
        self.note_batch = self._resumer.note_batch
        super().__init__(parts, Rewinder(parts, self.checkpointer, self._resumer, self._uploads))

    def open(self) -> None:
        super().open()
        self._is_saving = False
        self._resumer.open(self._run_state(), self.objects())

    def restore(self) -> bool:
        self.resumption = "fork" if self._resumer.begins_fork else "resume"
        return self._resumer.restore(self._run_state(), self.objects())

    def begin_uploads(self) -> None:
        self._uploads.begin()

    def begin(self, *, resumes: bool) -> None:
        self.checkpointer.note_start(self._algorithm)
        if self._expects_saves():
            self.error_saver.begin()
            if not resumes:
                with self._parts.isolation.isolated("Checkpoint", "check"):
                    warn_of_unsavable_state(self._algorithm, self._parts.dispatcher.active())
                    self.checkpointer.save_start(self._run_state())
        self.error_saver.finish_callbacks()

    def configure(self, options: SaveOptions) -> None:
        self.checkpointer.options = options

    def save_after(self, error: Exception) -> Exception:
        if self._is_saving:  # The save itself has failed.
            return error
        calls = SaveCalls(self._flush, self._save_unfinished, self.checkpointer.last_saved_step)
        return self.error_saver.save_after(error, calls, in_step=self.is_mid_step)

    def note_rows(self, rows: list[tuple[int, Row]]) -> None:
        for step, row in rows:
            self._resumer.note_row(step, row)

    def check_resume(self, *, concluding: bool) -> None:
        self._resumer.after_flush(concluding=concluding)

    def poll(self) -> None:
        self.checkpointer.settle(wait=False)
        self._uploads.report()

    def wait_for_save(self) -> None:
        self.checkpointer.settle(wait=True)

    def wait_for_uploads(self) -> None:
        self._uploads.wait()

    def finish_uploads(self) -> None:
        self._uploads.finish()

    def end(self, *, in_order: bool) -> None:
        self._resumer.end(in_order=in_order)

    def stop_writing(self) -> None:
        self.checkpointer.close()
        if self.request:
            warn("The run failed before the checkpoint that an extension asked for was saved.")

    def _prepare(self, release: ExitStack) -> None:
        release.enter_context(self._uploads.mirroring())  # This fills an address's cache.
        ranks.run_on_main(lambda: refuse_watched_run(self._folder))

    def _expects_saves(self) -> bool:
        return any(each.stage == "save" for each in self._parts.dispatcher.named.values())

    def _write(self, request: SaveRequest) -> None:
        self._is_saving = True
        with self._parts.isolation.isolated("Checkpoint", "save"):  # A `state_dict` may draw.
            self.checkpointer.save(self._run_state(), *request)
        self._is_saving = False

    def _save_unfinished(self) -> None:
        """It drops no older checkpoint, and is never the run's final one."""
        request, self.request = self.request or SaveRequest(), None
        recorder = self._parts.recorder
        self._progress.status["state"] = "failed"
        recorder.delivered = min(recorder.delivered, self._progress.step - 1)
        if not self.rewinder.is_due:
            self._write(request._replace(keep=None))

    def _more(self) -> list[Entry]:
        return self._resumer.entries()
