"""A copy of the log for TensorBoard."""

import errno
import io
import os
import re
import textwrap
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stoker._errors import InvalidValueError, RunFolderError, import_extra, warn
from stoker._log.history import reader_of
from stoker._loop.extension import TrainingExtension, is_watched
from stoker._media.base import Media
from stoker._remote.address import SCHEME
from stoker._run.folder import folder_path, shown
from stoker._run.matrices import with_matrices
from stoker._run.media_files import LostMediaError
from stoker.extensions._tensorboard_media import to_summary

_BUCKETS = 64
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class TensorBoard(TrainingExtension):
    """Writes every row of the log, its media and the monitors' histograms as TensorBoard events.

    On a resume, the event files are truncated to the checkpoint, so that no step appears twice.

    Args:
        log_dir: A local folder for the events, by default `<run_dir>/tensorboard`.
        name: The extension's name, by default that of its class.
    """

    stage = "show"
    main_process_only = True
    uses_rng = per_process_state = _logs_custom_keys = False
    _resets_state = True

    def __init__(
        self, log_dir: str | os.PathLike[str] | None = None, *, name: str | None = None
    ) -> None:
        super().__init__(name)
        import_extra("tensorboard", "tensorboard", "The TensorBoard extension")
        self._log_dir = None if log_dir is None else folder_path(log_dir)
        if scheme := re.match(f"({SCHEME}:)//", str(log_dir)):
            warn(
                f"TensorBoard's log_dir is always local, so its events go into a folder named "
                f"{scheme[1]!r}. Leave it out, and they are uploaded with the run_dir."
            )
        self._file: Any = None
        self._unwritten = io.BytesIO()  # Events wait here for as long as the disk refuses them.
        self._has_written = self._is_failing = False
        self._sizes: dict[str, int] = {}  # So many bytes of each file are this run's history.
        self._histograms: list[dict[str, Any]] = []  # They wait for their row.

    def before_training(self) -> None:
        if self._log_dir is None and self.main_loop.log.run_dir is None:
            raise InvalidValueError(
                "TensorBoard needs a folder: pass log_dir to it, or pass run_dir to fit."
            )

    def on_resumption(self) -> None:
        if is_watched(self.main_loop):  # The user's checkpoint does not hold the files' sizes.
            step = self.main_loop.progress.step
            self._sizes = {file.name: _size_before(file, step) for file in self._files()}
        self._cut_back()

    def on_row(self, step: int, row: dict[str, Any]) -> None:
        values = []
        for key, value in with_matrices(row).items():
            try:
                values.append(_to_value(key, value))
            except LostMediaError as error:  # A resume reads its first row's files back.
                warn(f"TensorBoard does not get {key!r} of step {step}. {error}")
        if self._file is not None and not os.path.exists(self._file.name):
            self._close_file()
            self._unwritten = io.BytesIO()
            if not self._has_lost_folder():
                warn(
                    f"TensorBoard's events in {self._folder()} were deleted or moved. It gets a "
                    f"new file from step {step} on; the run's history still has every value."
                )
        if self._file is None and not self._unwritten.tell():
            self._begin(step)
        self._write(step, summary={"value": values})
        while self._histograms and self._histograms[0]["step"] <= step:
            waiting = self._histograms.pop(0)
            self._write(waiting["step"], summary={"value": [waiting["value"]]})
        self._flush()

    def state_dict(self) -> dict[str, Any]:
        self._measure()
        return {"sizes": self._sizes, "histograms": self._histograms}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._close_file()  # In mid-run, the file is about to be cut back.
        self._unwritten = io.BytesIO()
        self._sizes, self._histograms = dict(state["sizes"]), list(state["histograms"])

    def add_histogram(self, tag: str, values: Tensor) -> None:
        """Add a histogram at the current step. It is written together with that step's row.

        Args:
            tag: Its name in TensorBoard.
            values: A tensor of any shape. NaN and inf are left out.
        """
        values = values.detach().flatten().float()
        if not (finite := values.isfinite()).all():
            values = values[finite]
        if not values.numel():
            return
        low, high = (bound.item() for bound in values.aminmax())
        buckets = _BUCKETS if high > low else 1
        histogram = {
            "min": low,
            "max": high,
            "num": values.numel(),
            "sum": values.sum().item(),
            "sum_squares": values.dot(values).item(),
            "bucket_limit": torch.linspace(low, high, buckets + 1)[1:].tolist(),
            "bucket": values.cpu().histc(buckets, low, high).tolist(),
        }
        value = {"tag": tag, "histo": histogram}
        self._histograms.append({"step": self.main_loop.progress.step, "value": value})

    def _folder(self) -> Path:
        return self._log_dir or self.main_loop.log.run_dir / "tensorboard"  # type: ignore[operator]

    def _suffix(self) -> str:
        """Marks this run's files, so that others in a shared `log_dir` are never touched."""
        run_dir = self.main_loop.log.run_dir
        if self._log_dir is None or run_dir is None:
            return ".stoker"
        return f".stoker-{zlib.crc32(os.fsencode(shown(run_dir))):08x}"

    def _files(self) -> list[Path]:
        return list(self._folder().glob(f"events.out.tfevents.*{self._suffix()}"))

    def _has_lost_folder(self) -> bool:
        """Then the files of this name, in a shared `log_dir` too, may be a new run's."""
        return reader_of(self.main_loop.log).has_lost_folder()

    def _begin(self, first_step: int) -> None:
        """Not a SummaryWriter: its thread hides a full disk, and its files may sort wrongly."""
        from tensorboard.compat.proto.event_pb2 import SessionLog

        self._write(0, file_version="brain.Event:2")
        # This is for a TensorBoard that is running, and has read what was cut.
        self._write(first_step, session_log={"status": SessionLog.START})

    def _write(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(wall_time=time.time(), step=step, **content)
        RecordWriter(self._unwritten).write(event.SerializeToString())

    def _flush(self) -> None:
        done = 0
        try:
            if self._file is None:
                if self._has_lost_folder():
                    self._unwritten = io.BytesIO()
                    return
                self._cut_back()
                self._folder().mkdir(parents=True, exist_ok=True)
                name = f"events.out.tfevents.{time.time_ns():020}{self._suffix()}"
                self._file = (self._folder() / name).open("xb", buffering=0)
            while done < self._unwritten.tell():
                done += self._file.write(self._unwritten.getbuffer()[done:])
            self._has_written, self._is_failing = True, False
        except OSError as error:
            self._report(error)
        finally:
            if done:
                self._unwritten = io.BytesIO(self._unwritten.getvalue()[done:])
                self._unwritten.seek(0, os.SEEK_END)

    def _report(self, error: OSError) -> None:
        problem = f"Cannot write TensorBoard's events to {self._folder()}: {error.strerror}."
        if not self._has_written and error.errno not in _DISK_IS_FULL:
            raise RunFolderError(f"{problem} Choose a writable folder as log_dir.") from error
        if not self._is_failing:
            self._is_failing = True
            warn(f"{problem} They wait in memory. If the disk is full, free some space.")

    def _cut_back(self) -> None:
        if self.main_loop.log.run_dir is None or self._has_lost_folder():
            return
        for file in self._files():
            if file.name not in self._sizes:
                file.unlink()
            elif file.stat().st_size > self._sizes[file.name]:
                os.truncate(file, self._sizes[file.name])

    def _measure(self) -> None:
        if self._file is not None:
            try:
                os.fsync(self._file.fileno())  # The checkpoint will count on these bytes.
            except OSError as error:
                self._report(error)
            size = self._file.tell() + self._unwritten.tell()
            self._sizes = self._sizes | {Path(self._file.name).name: size}

    def _close_file(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.close()
            self._file = None

    def close(self) -> None:
        try:
            if self._unwritten.tell() and self._is_failing:
                self._flush()
            if self._unwritten.tell() and self._is_failing:
                warn(f"The last events are missing in {self._folder()}; the history has them.")
            self._measure()
        finally:
            self._close_file()
            self._unwritten, self._is_failing = io.BytesIO(), False


def _size_before(file: Path, step: int) -> int:
    """How many bytes hold whole events of earlier steps."""
    from tensorboard.compat.proto.event_pb2 import Event

    size, whole = 0, file.stat().st_size
    with file.open("rb") as events:
        # A record is its length in 8 bytes, a checksum of 4, the event, and another checksum.
        while size + 16 + (length := int.from_bytes(events.read(12)[:8], "little")) <= whole:
            if not length or Event.FromString(events.read(length + 4)[:length]).step >= step:
                break
            size += 16 + length
    return size


def _to_value(key: str, value: Any) -> dict[str, Any]:
    if isinstance(value, Media):
        return to_summary(key, value)
    if not isinstance(value, str):
        return {"tag": key, "simple_value": value}
    # Indented, or it would be read as Markdown.
    text = textwrap.indent("\n".join(value.splitlines()), "    ", lambda _: True)
    shape = {"dim": [{"size": 1}]}
    return {
        "tag": f"{key}/text_summary",
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {"dtype": "DT_STRING", "string_val": [text.encode()], "tensor_shape": shape},
    }
