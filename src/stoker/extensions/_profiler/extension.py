"""Choosing the steps to profile, and keeping the result."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stoker._compat.optim import is_profiler_running
from stoker._errors import InvalidValueError, require_count, warn
from stoker._loop.extension import TrainingExtension
from stoker._run.folder import shown, write_whole
from stoker._run.schema import TRACES_FOLDER
from stoker._utils.devices import device_of
from stoker.extensions._profiler.recording import Recording

_WARM_UP_AFTER_RESUME = 5


class Profiler(TrainingExtension):
    """Runs `torch.profiler` over a few steps, once per run.

    `log.status["profiler"]` gets the time spent on data, forward, backward and update, and the
    slowest modules and operators. `stoker show` prints the same. A Chrome trace is written to
    `<run_dir>/traces`.

    Args:
        steps: How many steps to profile.
        after: How many warm-up steps come first.

    Example:
        ```python
        log = fit(algorithm, train, epochs=1, extensions=[Profiler()], run_dir="runs/a")
        log.status["profiler"]["parts"]
        ```
    """

    # It leads, so that it stops recording before a validation begins.
    stage, leads_stage = "measure", True
    main_process_only = True
    uses_rng = _logs_custom_keys = False

    def __init__(self, steps: int = 5, after: int = 10) -> None:
        super().__init__()
        self.steps = require_count("Profiler's steps", steps)
        self.after = require_count("Profiler's after", after)
        self._begins_after: int | None = None  # None once there is nothing more to record.
        self._recording: Recording | None = None
        self._read_seconds = 0.0

    def before_training(self) -> None:
        if sum(isinstance(each, Profiler) for each in self.main_loop.extensions) > 1:
            raise InvalidValueError("A run keeps one profile, so it takes only one Profiler.")
        if not self.main_loop.progress.step:
            self._plan()

    def on_resumption(self) -> None:
        self._plan()

    def before_batch(self, batch: Any) -> None:
        if self._begins_after is None or self.main_loop.progress.step < self._begins_after:
            return
        loop = self.main_loop
        if is_profiler_running():
            warn("Another torch.profiler is running, so Profiler stops. torch allows only one.")
            return self._conclude()
        self._recording = self._recording or Recording(
            device_of(loop.algorithm.model), keeps_trace=loop.log.run_dir is not None
        )
        with self._harmless():
            self._recording.start()
            loop.around_next_step(self._recording.step(loop.algorithm))

    def after_batch(self, batch: Any) -> None:
        if self._begins_after is None or self.main_loop.progress.step < self._begins_after:
            return
        if recording := self._recording:
            with self._harmless():
                recording.finish_step(self.main_loop.profile["read_data"] - self._read_seconds)
            if self._recording and recording.steps == self.steps:
                self._conclude()
        self._read_seconds = self.main_loop.profile["read_data"]

    def after_training(self) -> None:
        if self._begins_after is None:
            return
        step, done = self.main_loop.progress.step, self._recording.steps if self._recording else 0
        if done or not self.main_loop.log.status["profiler"]["steps"]:
            warn(
                f"The run ended at step {step}, so Profiler saw {done} of its {self.steps} steps, "
                f"which begin at step {self._begins_after + 1}. Train longer, or lower `after`."
            )
        self._conclude()

    def on_error(self, error: BaseException) -> None:
        self.close()  # The doctor's replay of the step must not be recorded.

    def close(self) -> None:
        recording, self._recording = self._recording, None
        if recording:
            recording.stop()

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        """A failure of torch's profiler must not cost the run."""
        try:
            with self._isolate_rng("torch.profiler"):  # Its first use imports modules.
                yield
        except Exception as error:
            warn(f"Profiler stops, because torch.profiler raised {error!r}. Training continues.")
            self._conclude()

    def _plan(self) -> None:
        """The status goes back with a checkpoint, so a profile that a kill took is made again."""
        progress, status = self.main_loop.progress, self.main_loop.log.status
        kept = status.get("profiler", {"steps": 0})
        if kept["steps"] >= self.steps and kept["first_step"] > self.after:
            self._begins_after = None
            return
        # A new process is cold again, but the window should still fit into the run.
        warm = progress.step + min(self.after, _WARM_UP_AFTER_RESUME)
        if progress.total_steps is not None:
            warm = min(warm, progress.total_steps - self.steps)
        self._begins_after = max(self.after, progress.step + 1, warm)
        if not kept["steps"]:
            status["profiler"] = {"first_step": self._begins_after + 1, "steps": 0}

    def _conclude(self) -> None:
        assert self._begins_after is not None
        recording, first = self._recording, self._begins_after + 1
        self._begins_after = None
        self.close()
        if recording and recording.steps:
            window = {"first_step": first, "steps": recording.steps}
            trace = self._save_trace(recording, first)
            self.main_loop.log.status["profiler"] = window | recording.summary() | {"trace": trace}

    def _save_trace(self, recording: Recording, first: int) -> str | None:
        if not (folder := self.main_loop.log.run_dir):
            return None
        name = f"{TRACES_FOLDER}/steps-{first}-{first + recording.steps - 1}.json"
        try:
            (folder / TRACES_FOLDER).mkdir(exist_ok=True)
            write_whole(folder / name, recording.trace())
        except OSError as error:
            warn(f"Profiler could not save {shown(folder / name)}: {error}. Its figures are kept.")
            return None
        return name
