"""What extensions get as `main_loop` under `watch`. The user's calls drive it."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NoReturn

from torch import nn

from stoker._algorithms.base import Algorithm
from stoker._errors import InvalidStateError, warn
from stoker._log.log import Log
from stoker._loop.dispatcher import Dispatcher
from stoker._loop.extension import TrainingExtension
from stoker._loop.recorder import Recorder
from stoker._loop.rng_isolation import RngIsolation
from stoker._loop.stopwatch import new_profile
from stoker._parallel import ranks
from stoker._run.writer import RunWriter
from stoker._utils.devices import device_of
from stoker._watch.history import WatchedHistory
from stoker._watch.parts import LearningRates
from stoker._watch.step_rows import StepRows
from stoker.extensions._scores import Decider


class WatchedLoop:
    """Has those of `MainLoop`'s attributes and methods that need no data and no checkpoint."""

    data = None

    def __init__(
        self,
        algorithm: Algorithm,
        extensions: Iterable[TrainingExtension],
        history: WatchedHistory,
        quiet: bool,
    ) -> None:
        self.algorithm, self.extensions, self.quiet = algorithm, list(extensions), quiet
        self._history = history
        self._writer: RunWriter = history.writer
        self.log = Log(writer=self._writer)
        self.progress, self.status = self._writer.progress, self._writer.progress.status
        self.profile = new_profile()
        self._recorder = Recorder(self._writer)
        self._isolation = RngIsolation(self.progress)
        self._dispatcher = Dispatcher(self._isolation, self.profile)
        self._release = ExitStack()
        self._around_next: list[AbstractContextManager[Any]] = []
        self._around: ExitStack | None = None
        self._left_at = 0.0  # That is when the user's code last took over.

    def open(self, steps: int | None, start_step: int | None) -> None:
        started = time.perf_counter()
        with ExitStack() as release:
            release.callback(self._history.close)
            self._history.open(self._recorder, self.profile, start_step)
            self._rates = LearningRates(self.algorithm, release)
            release.callback(self._detach)
            self._attach()
            self._rows = StepRows(self._writer, self._recorder)
            self._release = release.pop_all()
        try:
            self.progress.start(None, steps, None)
            self._dispatcher.call("before_training")
            if self.progress.step:
                self._history.restore(self._dispatcher.active())
                self._dispatcher.call("on_resumption")
            self._history.begin()
            self._flush_step, self._flush_seconds = self._recorder.next_flush()
            self._begin_epoch()
            self._dispatcher.call("before_batch", None)
            self.profile["initialization"] += time.perf_counter() - started
            self._enter_step()
            self._left_at = time.perf_counter()
        except BaseException as error:
            self.close(error)
            raise

    def step(self, values: dict[str, Any]) -> None:
        """The processor's caches are cold here, so that each call in it costs some microseconds."""
        progress, status, call = self.progress, self.status, self._dispatcher.call
        self.profile["training"] += time.perf_counter() - self._left_at
        self._rates.add_to(values)
        self._rows.add(step := status["iterations_done"] + 1, values)
        if self._around:
            self._leave_step(None)
        if not status["epoch_started"]:
            self._begin_epoch()
        progress.count_step(skipped=False)
        seconds = progress.seconds = progress.elapsed()
        call("after_batch", None)
        if step >= self._flush_step or seconds >= self._flush_seconds:
            self._flush(wait=False)
        call("before_batch", None)
        if self._around_next:
            self._enter_step()
        self._left_at = time.perf_counter()

    def record(self, values: Mapping[str, Any]) -> None:
        with self._between_steps():
            self._writer.log(self.progress.step, values)
            # No callback may come while this row is the current one.
            deciders = [x for x in self._dispatcher.active().values() if isinstance(x, Decider)]
            for decider in deciders:
                Decider.before_batch(decider, None)
            if deciders and self._history.is_marked():
                self._mark()

    def end_epoch(self) -> None:
        if not self.status["batches_in_epoch"]:  # A resume may repeat its checkpoint's last call.
            return
        with self._between_steps():
            self._rows.end_epoch()
            self._writer.end_epoch()
            self._flush(wait=True)
            self._dispatcher.call("after_epoch")
            self._mark()
            if not self.progress.has_reached_limit():
                self._begin_epoch()

    def commit(self) -> None:
        with self._between_steps():
            self._flush(wait=True)
            self._history.note_checkpoint()
            self._mark()
            self._writer.commit()
            if mirror := self._history.mirror:
                mirror.upload_soon()

    def close(self, error: BaseException | None) -> None:
        with self._release:
            try:
                if error is None:
                    self._finish()
            except BaseException as failure:
                error = failure
                raise
            finally:
                with ranks.local_only():  # The other ranks may be anywhere.
                    try:
                        if error is not None:
                            self._fail(error)
                    finally:
                        self._close_extensions()

    def request_stop(self, reason: str = "A stop was requested") -> None:
        """Set `run.should_stop`. Only the user's own loop can stop."""
        self.status["stop_reason"] = self.status["stop_reason"] or str(reason) or "Stopped"

    def around_next_step(
        self, manager: AbstractContextManager[Any], *, only_reads: bool = False
    ) -> None:
        """Enter a context manager around all of the user's code up to the next `run.step`."""
        self._around_next.append(manager)

    def running_means(self) -> dict[str, float]:
        return self._recorder.means()

    def flush(self) -> None:
        """Pass all finished rows to `on_row` now. One rank may call it alone."""
        self._flush(wait=True)

    def save_checkpoint(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidStateError(
            "watch cannot save a checkpoint, because it does not know your loop's state. Save "
            "your own, and pass start_step= when you resume from it; or train with fit()."
        )

    def _attach(self) -> None:
        model = self.algorithm.model
        self._isolation.use(device_of(model), self.algorithm.find_parts(nn.Module).values())
        if self._isolation.renews_each_step and self.extensions:
            warn(
                "cuDNN draws the dropout between RNN layers anew whenever an extension or the "
                "doctor has restored the GPU's random state, so the weights will differ from an "
                "unwatched run's as they would with another seed. doctor=False avoids that."
            )
        with ranks.local_only():
            self._isolation.seed_run(0)
        writes = self._history.writes
        here = [each for each in self.extensions if writes or not each.main_process_only]
        for extension in here:
            extension.main_loop = self  # type: ignore[assignment]
        self._dispatcher.attach(here)

    def _detach(self) -> None:
        """Dropping the run must free the model's memory at once."""
        names = ("log", "status", "progress", "profile", "quiet")
        record = {name: getattr(self, name) for name in names}
        self._dispatcher.detach(record, {"algorithm": self.algorithm})

    def _begin_epoch(self) -> None:
        if self.progress.begin_epoch():
            self._dispatcher.call("before_epoch")

    @contextmanager
    def _between_steps(self) -> Iterator[None]:
        self.profile["training"] += time.perf_counter() - self._left_at
        try:
            yield
            self._enter_step()
        finally:
            self._left_at = time.perf_counter()

    def _enter_step(self) -> None:
        while self._around_next:
            self._around = self._around or ExitStack()
            self._around.enter_context(self._around_next.pop(0))

    def _leave_step(self, error: BaseException | None) -> None:
        around, self._around = self._around, None
        if around:
            around.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]

    def _mark(self) -> None:
        # A `state_dict` may draw. Without extensions, the generators are not even set back.
        with self._isolation.isolated("watch", "mark") if self.extensions else nullcontext():
            self._history.mark(self._dispatcher.active())

    def _flush(self, *, wait: bool, final: bool = False) -> None:
        self._flush_step, self._flush_seconds = self._recorder.next_flush()
        self._writer.set_entry("profile", self.profile)
        self._history.note_count(wait=wait)
        self._dispatcher.waiting_rows += self._rows.flush(wait=wait, final=final)
        self._dispatcher.deliver_rows()
        if mirror := self._history.mirror:
            mirror.report()

    def _finish(self) -> None:
        self.profile["training"] += time.perf_counter() - self._left_at
        self._leave_step(None)
        self._rows.write_means(reset=False)
        self._rows.part_from_ranks()
        self._flush(wait=True)
        self._mark()
        self._dispatcher.call("after_training")
        self._flush(wait=True, final=True)
        self._dispatcher.call("after_last_checkpoint")
        self.status["state"] = "finished"
        self._writer.set_entry("profile", self.profile)
        self._writer.commit()
        if mirror := self._history.mirror:
            mirror.finish()

    def _fail(self, error: BaseException) -> None:
        has_failed = isinstance(error, Exception | SystemExit)
        text = f"{type(error).__name__}: {error}"
        # The error that is on its way out matters more than any of these.
        with suppress(Exception):
            self._leave_step(error)
        with suppress(Exception):
            self._rows.part_from_ranks(text)
        with suppress(Exception):
            self._flush(wait=True)
            self._mark()
        self.status.update(state="failed" if has_failed else "interrupted")
        self.status.update({"error": text} if has_failed else {})
        callback = ("on_error", error) if has_failed else ("on_interrupt",)
        for name, other in self._dispatcher.call_each(*callback):
            warn(f"{name}.{callback[0]} itself raised {other!r}, while handling {error!r}.")
        with suppress(Exception):
            self._flush(wait=True, final=True)

    def _close_extensions(self) -> None:
        with suppress(Exception):
            self._enter_step()  # A manager whose step never came may have hooks to remove.
            self._leave_step(None)
        for name, error in self._dispatcher.call_each("close"):
            warn(f"{name}.close raised {error!r}.")
        with suppress(Exception):
            self._writer.commit(wait=False)
