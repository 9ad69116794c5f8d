"""Saving a checkpoint elsewhere, when its own folder is lost or cannot take it."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from stoker._checkpoint.store import SHARDS, CheckpointStore, Snapshot
from stoker._errors import RunFolderError
from stoker._run.schema import HISTORY_FILE
from stoker._run.writer import LiveReader, RunWriter


class Rescue:
    """Makes a run folder beside the lost one, or else in the folder for temporary files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._place: Path | None = None

    def save(self, snapshot: Snapshot, writer: RunWriter, error: RunFolderError) -> None:
        """The outcome is added to `error`, which may be on its way out already."""
        outcome = "The weights could not be saved elsewhere either."
        if SHARDS in snapshot.state:
            outcome = "One rank cannot save a sharded model elsewhere."
        elif place := self._write(snapshot):
            outcome = (
                f"The checkpoint of step {snapshot.manifest['step']} is saved in {place} instead, "
                "where load_weights() reads it."
            )
            with suppress(OSError):
                (place / HISTORY_FILE).write_bytes(writer.image())
                outcome += " To train on, make that folder the run_dir."
                if lost := writer.files.copy(LiveReader(writer).media_files(), place):
                    outcome += f" Of its media files, {len(lost):,} are lost."
        problem = str(error).partition("\n")[0]  # An earlier outcome may follow it.
        error.args = (f"{problem}\n{outcome}",)

    def _write(self, snapshot: Snapshot) -> Path | None:
        if self._place:  # A run that fails saves once more.
            with suppress(OSError):
                CheckpointStore(self._place).write(snapshot)
                return self._place
        for parent in (self._folder.parent, None):
            with suppress(OSError):
                place = Path(tempfile.mkdtemp(prefix=f"{self._folder.name}-rescued-", dir=parent))
                try:
                    CheckpointStore(place).write(snapshot)
                except RunFolderError:
                    shutil.rmtree(place, ignore_errors=True)
                    continue
                self._place = place
                return place
        return None
