"""How far the run is."""

import sys
import time
from typing import Any

from stoker._loop.extension import TrainingExtension
from stoker._text import format_duration, format_number
from stoker.extensions._displays import Display, Line, PipeDisplay, open_display
from stoker.extensions._printing import Printing


class ProgressBar(TrainingExtension):
    """Shows the epoch, step, percentage, elapsed time, ETA and the epoch's mean loss so far.

    The length of the data comes from `len`, from `num_batches`, or from `num_examples` and
    `batch_size`. Without a length, the bar only counts steps. It updates live in terminals and
    notebooks, and prints a few plain lines into a pipe.
    """

    stage = "show"
    main_process_only = True
    uses_rng = _logs_custom_keys = False

    _display: Display | None = None
    _due = 0.0
    _first: tuple[int, float] = (0, 0.0)  # This process took over at that step and time.
    _loss: float | None = None

    def before_batch(self, batch: Any) -> None:
        if self._display is None:
            self._display = open_display(sys.stdout)
            self._first = (self.main_loop.progress.step, time.monotonic())
            self._due = self._first[1] + self._display.first_wait

    def after_batch(self, batch: Any) -> None:
        if self._display and (now := time.monotonic()) >= self._due:
            self._display.show(*self._describe())
            self._due = now + self._display.wait(now - self._first[1])

    def after_epoch(self) -> None:
        self._loss = self.main_loop.log.current_row.get("train/loss", self._loss)
        if isinstance(self._display, PipeDisplay) and self._has_table():
            # The table's line has just said where the run is.
            self._due = time.monotonic() + self._display.wait(time.monotonic() - self._first[1])

    def after_training(self) -> None:
        self._close_display(self._describe() if self._display and not self._has_table() else None)

    def close(self) -> None:
        self._close_display()

    def _close_display(self, last: Line | None = None) -> None:
        if self._display:
            self._display.close(last)
            self._display = None

    def _has_table(self) -> bool:
        return any(isinstance(other, Printing) for other in self.main_loop.extensions)

    def _describe(self) -> Line:
        """What goes before the bar, how full it is, and what goes after."""
        loop, progress = self.main_loop, self.main_loop.progress
        step, epoch, epochs = progress.step, progress.epoch, loop.status["limit_epochs"]
        origin, end = 0, progress.total_steps
        if epochs is None and end is None:  # Without a limit, the bar shows the epoch.
            origin = step - loop.status["batches_in_epoch"]
            end = progress.batches_per_epoch and origin + progress.batches_per_epoch
        before = f"epoch {epoch}{f'/{epochs}' if epochs else ''}  "
        before += f"step {step}{f'/{end}' if end else ''}"
        after = [format_duration(loop.progress.elapsed())]
        share = (step - origin) / (end - origin) if end and end > origin else None
        if end and share is not None:
            pace = (time.monotonic() - self._first[1]) / max(1, step - self._first[0])
            eta = format_duration(pace * (end - step))
            after = [f"{int(100 * share):3}%", *after, f"ETA {eta}"]
        self._loss = loop.running_means().get("train/loss", self._loss)
        if self._loss is not None:
            after.append(f"loss {format_number(self._loss)}")
        return before, share, "  ".join(after)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_display": None}
