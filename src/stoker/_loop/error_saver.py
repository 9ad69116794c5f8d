"""Saving the finished steps after an error in a callback, and repeating that callback later."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from stoker._algorithms.base import Algorithm
from stoker._errors import RunFolderError
from stoker._loop.dispatcher import BETWEEN_STEPS, Dispatcher, Failure, is_built_in, only_reports
from stoker._loop.roll_call import RollCall
from stoker._loop.witness import Witness
from stoker._media.base import with_references
from stoker._parallel import ranks
from stoker._run.writer import RunWriter


class SaveCalls(NamedTuple):
    """The loop's two halves of a save, and where its newest checkpoint is."""

    flush: Callable[[], None]
    save: Callable[[], None]
    last_saved_step: int | None


class ErrorSaver:
    """For one call of `run()`. Its state is this rank's unfinished callbacks."""

    def __init__(
        self,
        algorithm: Algorithm,
        dispatcher: Dispatcher,
        writer: RunWriter,
        roll_call: RollCall | None,
    ) -> None:
        self._algorithm, self._dispatcher = algorithm, dispatcher
        self._writer, self._progress, self._roll_call = writer, writer.progress, roll_call
        self._unfinished: list[Any] = []  # Each is a callback, its arguments, and who is done.
        self._done_at_end: dict[int, list[str]] = {}
        self._attributes_at_start: dict[str, dict[str, Any]] = {}

    def state_dict(self) -> dict[str, Any]:
        if not self._unfinished:
            return {}
        return {"unfinished": self._unfinished, "was_skipped": self._progress.step_was_skipped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._unfinished = list(state.get("unfinished", ()))
        self._progress.step_was_skipped = state.get("was_skipped", False)

    def begin(self) -> None:
        """Before the first step of a run that has a `Checkpoint`."""
        named = self._dispatcher.named
        self._attributes_at_start = {name: dict(vars(each)) for name, each in named.items()}
        self._dispatcher.witness = Witness(self._algorithm, self._progress.status)

    def finish_callbacks(self) -> None:
        """Run the callbacks that the checkpoint's run did not finish."""
        while self._unfinished:
            callback, args, done = self._unfinished.pop(0)
            if callback == "after_training":  # The limit may have been raised since.
                self._done_at_end = {self._progress.step: done}
            elif callback == "on_row":
                row = self._writer.files.values(args[1])
                self._dispatcher.call(callback, args[0], row, done=done)
            else:
                self._dispatcher.call(callback, *args, done=done)

    def done_with_after_training(self) -> list[str]:
        return self._done_at_end.get(self._progress.step, [])

    def save_after(self, error: Exception, calls: SaveCalls, *, in_step: bool) -> Exception:
        """Save what is sound, and say so in a note. The result is the error to raise."""
        step, is_folders = self._progress.step, isinstance(error, RunFolderError)
        if not (self._dispatcher.witness and step):
            return error
        try:
            has_news = is_folders or step > (calls.last_saved_step or 0)
            if has_news and not in_step and self._save_if_whole(error, calls):
                error.add_note(
                    f"Stoker saved step {step}. Once the cause is fixed, the same command resumes "
                    "from there."
                )
            elif is_folders and self._has_lost_history():
                self._rescue_weights(calls)
        except Exception as failure:
            if is_folders and isinstance(failure, RunFolderError):
                return failure
            error.add_note(f"Stoker then tried to save step {step}: {failure}")
        return error

    def _rescue_weights(self, calls: SaveCalls) -> None:
        """Nothing can be published in the folder, so the save goes elsewhere, and raises."""
        try:
            with ranks.local_only():
                calls.save()
        except RunFolderError as error:
            error.add_note(
                "That state is from amid a step or a callback: it may not resume exactly."
            )
            raise

    def _save_if_whole(self, error: Exception, calls: SaveCalls) -> bool:
        dispatcher, step = self._dispatcher, self._progress.step
        failures = [failure for failure in dispatcher.failures if failure.error is error]
        # Any other error may have come from a read, which leaves the data and generators half way.
        if not (failures or isinstance(error, RunFolderError)):
            return False
        if any(failure.callback not in BETWEEN_STEPS for failure in failures):
            return False
        obstacle = next(filter(None, map(self._obstacle, failures)), None)
        place = str([step, *((failure.callback, failure.name) for failure in failures)])
        if not obstacle and self._roll_call and not self._roll_call.all_meet(place):
            obstacle = "not all ranks have failed at the same place"
        if obstacle:
            if not isinstance(error, RunFolderError):  # Its weights may yet be saved elsewhere.
                error.add_note(f"Stoker did not save step {step}: {obstacle}.")
            return False
        # An extension that is rolled back must get no more rows before the save.
        dispatcher.holds_rows = any(
            failure.callback == "on_row"
            or (failure.testimony and failure.name in dispatcher.listeners("on_row"))
            for failure in failures
        )
        with suppress(RunFolderError):  # The save meets it too, and then finds another place.
            calls.flush()
        with ExitStack() as stack:
            for failure in failures:
                if failure.testimony:
                    stack.enter_context(failure.testimony.rolled_back())
            stack.enter_context(self._owing(failures))
            calls.save()
        return True

    def _has_lost_history(self) -> bool:
        try:
            self._writer.commit(wait=False)
        except RunFolderError:
            return True
        return False

    def _obstacle(self, failure: Failure) -> str | None:
        """Why a resume from here might not be exact."""
        named, name = self._dispatcher.named, failure.name
        if name and not only_reports(named[name]):
            if not failure.testimony:
                return f"{name} may have failed half way through a change"
            if damage := failure.testimony.find_damage(self._algorithm):
                return f"{name} had changed {damage} when it failed"
        if failure.callback != "after_batch":
            return None
        for other in self._dispatcher.listeners("after_batch"):
            if other in failure.done:
                continue
            if self._carries_over_step(other):
                return f"{other} has yet to finish what it began in before_batch"
            if not (is_built_in(named[other]) or _is_plain(failure.args)):
                return f"{other} has yet to get the batch, which a checkpoint cannot hold"
        return None

    def _carries_over_step(self, name: str) -> bool:
        dispatcher = self._dispatcher
        if dispatcher.hooked_steps.get(name) == self._progress.step:
            return True
        extension, at_start = dispatcher.named[name], self._attributes_at_start[name]
        if is_built_in(extension) or name not in dispatcher.listeners("before_batch"):
            return False
        # A new process would lack these attributes.
        return any(
            value is not None and at_start.get(key, getattr(type(extension), key, None)) is None
            for key, value in vars(extension).items()
        )

    @contextmanager
    def _owing(self, failures: list[Failure]) -> Iterator[None]:
        calls: list[Any] = [
            [callback, args if callback == "on_row" or _is_plain(args) else [None], done]
            for callback, args, done in (failure[:3] for failure in failures)
            if callback != "on_interrupt"
        ]
        rows = [call for call in calls if call[0] == "on_row"]
        rows += [["on_row", row, []] for row in self._dispatcher.waiting_rows]
        # The current row is open again after a resume, and is delivered in its turn.
        self._unfinished = [
            [callback, (step, with_references(row)), done]
            for callback, (step, row), done in rows
            if step < self._progress.step
        ]
        self._unfinished += [call for call in calls if call[0] != "on_row"]
        try:
            yield
        finally:
            self._unfinished = []


def _is_plain(value: Any) -> bool:
    """Whether a checkpoint gives it back as it is."""
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if type(value) is np.ndarray:
        return value.dtype.kind in "biufc"
    return type(value) in (Tensor, str, bytes, int, float, bool, type(None))
