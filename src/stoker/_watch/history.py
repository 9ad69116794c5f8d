"""A watched run's history: in the folder on the rank that writes, and in memory on the others."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from stoker._algorithms.base import Algorithm
from stoker._errors import StokerError
from stoker._loop.extension import TrainingExtension
from stoker._loop.recorder import Recorder
from stoker._mirror.mirror import Mirror
from stoker._remote.address import Address
from stoker._remote.copies import RemoteReader
from stoker._resume.setup import describe_machine
from stoker._run.environment import describe_start
from stoker._run.reader import RunReader
from stoker._run.stored import FolderReader
from stoker._run.writer import LiveReader, RunWriter
from stoker._utils.modules import module_types
from stoker._watch import resuming
from stoker._watch.marks import Marks
from stoker._watch.step_rows import is_writing_rank


class WatchedHistory:
    def __init__(
        self,
        folder: Path | None,
        address: Address | None,
        config: dict[str, Any],
        algorithm: Algorithm,
    ) -> None:
        self._folder, self._address, self._algorithm = folder, address, algorithm
        self.mirror: Mirror | None = None
        self.writer = RunWriter(folder, config)
        self.writes = True
        self._marks: Marks | None = None

    def open(self, recorder: Recorder, profile: dict[str, Any], start_step: int | None) -> None:
        """Take the folder, and go back to the step that the user's loop is at.

        A refusal changes nothing in the folder.
        """
        writer, self.writes = self.writer, is_writing_rank()
        if not (self._folder and self.writes):
            self._follow(recorder, start_step)
            return
        if self._address:
            self.mirror = Mirror(self._address, writer)
        writer.open()
        stored: RunReader = FolderReader(self._folder)
        status, settings = writer.stored_entry("status"), resuming.describe_parts(self._algorithm)
        step = resuming.choose_step(stored, status, Marks(stored, self._algorithm), start_step)
        if step:
            resuming.require_same_model(stored, settings)
            settings = stored.entry("settings", settings)
            writer.config = writer.config or stored.config()
            profile.update(stored.entry("profile", {}))
        resuming.warn_of_restart(stored, status, step)
        marks = self._marks = Marks(stored, self._algorithm)
        resuming.rewind(stored, writer, recorder, step)
        marks.rewind(writer, step)
        writer.set_entry("config", writer.config)
        writer.set_entry("settings", settings)
        writer.set_entry("modules", module_types(self._algorithm.model))

    def begin(self) -> None:
        self.writer.add_start(describe_start(describe_machine(self._algorithm.model)))
        if self._marks:
            self.writer.commit()
            self.writer.commit_in_background(open_rows=True)
        if self.mirror:
            self.mirror.begin()

    def close(self) -> None:
        try:
            if self.mirror:
                self.mirror.close(wait=True)
        finally:
            self.writer.close()

    def mark(self, extensions: Mapping[str, TrainingExtension]) -> None:
        if self._marks and self.writer.progress.step:
            self._marks.add(self.writer, extensions)

    def note_checkpoint(self) -> None:
        if self._marks and self.writer.progress.step:
            self._marks.has_checkpoint = True

    def is_marked(self) -> bool:
        """Whether the current step has a mark."""
        return bool(self._marks and self._marks.has_mark(self.writer.progress.step))

    def note_count(self, *, wait: bool) -> None:
        if self._marks:
            self._marks.note_count(self.writer, wait=wait)

    def restore(self, extensions: Mapping[str, TrainingExtension]) -> None:
        if self._marks:
            self._marks.restore(extensions)

    def _follow(self, recorder: Recorder, step: int | None) -> None:
        """A rank that does not write counts as the one that does, if it can see the folder."""
        writer, stored = self.writer, LiveReader(RunWriter())
        with suppress(StokerError):  # The writing rank reports it.
            if self._folder:
                copy = self._address and RemoteReader(self._address).run_dir
                folder = FolderReader(copy or self._folder)
                marks = Marks(folder, self._algorithm)
                step = resuming.choose_step(folder, folder.entry("status"), marks, step)
                stored = folder if step else stored  # type: ignore[assignment]
        resuming.rewind(stored, writer, recorder, step or 0)
