"""A copy of the log for TensorBoard."""

import os
import textwrap
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stoker._history.errors import InvalidValueError, import_extra
from stoker._history.folder import folder_path
from stoker._training.extension import TrainingExtension

_BUCKETS = 64


class TensorBoard(TrainingExtension):
    """Writes every row, and the monitors' histograms, as TensorBoard events.

    On a resume its files are cut back to the checkpoint, so no curve doubles back.

    Args:
        log_dir: by default `tensorboard` in the run's folder.
    """

    stage = "show"
    main_process_only = True

    def __init__(
        self, log_dir: str | os.PathLike[str] | None = None, *, name: str | None = None
    ) -> None:
        super().__init__(name)
        import_extra("tensorboard", "tensorboard", "The TensorBoard extension")
        self._log_dir = None if log_dir is None else folder_path(log_dir)
        self._writer: Any = None
        self._sizes: dict[str, int] = {}  # of its files, as far as they are this run's history
        self._histograms: list[dict[str, Any]] = []  # they wait for their row

    def before_training(self) -> None:
        if self._log_dir is None and self.main_loop.log.run_dir is None:
            raise InvalidValueError(
                "TensorBoard needs a folder: pass it log_dir, or fit a run_dir."
            )

    def on_resumption(self) -> None:
        self._cut_back()

    def on_row(self, step: int, row: dict[str, Any]) -> None:
        if self._writer is None:
            self._open(step)
        for key, value in row.items():
            if isinstance(value, str):  # indented, or it would be read as Markdown
                text = textwrap.indent("\n".join(value.splitlines()), "    ", lambda _: True)
                self._writer.add_text(key, text, step)
            else:
                self._writer.add_scalar(key, value, step)
        while self._histograms and self._histograms[0]["global_step"] <= step:
            self._writer.add_histogram_raw(**self._histograms.pop(0))

    def state_dict(self) -> dict[str, Any]:
        self._measure()
        return {"sizes": self._sizes, "histograms": self._histograms}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sizes, self._histograms = dict(state["sizes"]), list(state["histograms"])

    def _add_histogram(self, tag: str, values: Tensor) -> None:
        """A histogram of the finite values, at the current step."""
        values = values.detach().flatten().float()
        if not (finite := values.isfinite()).all():
            values = values[finite]
        if not values.numel():
            return
        low, high = (bound.item() for bound in values.aminmax())
        buckets = _BUCKETS if high > low else 1
        histogram = {
            "tag": tag,
            "min": low,
            "max": high,
            "num": values.numel(),
            "sum": values.sum().item(),
            "sum_squares": values.dot(values).item(),
            "bucket_limits": torch.linspace(low, high, buckets + 1)[1:].tolist(),
            "bucket_counts": values.cpu().histc(buckets, low, high).tolist(),
            "global_step": self.main_loop.log._step,
        }
        self._histograms.append(histogram)

    def _folder(self) -> Path:
        return self._log_dir or self.main_loop.log.run_dir / "tensorboard"  # type: ignore[operator]

    def _suffix(self) -> str:
        """Marks this run's files, so that others in a shared `log_dir` are never touched."""
        run_dir = self.main_loop.log.run_dir
        shared = self._log_dir is not None and run_dir is not None
        return f".stoker-{zlib.crc32(os.fsencode(run_dir)):08x}" if shared else ".stoker"  # type: ignore[arg-type]

    def _files(self) -> list[Path]:
        return list(self._folder().glob(f"events.out.tfevents.*{self._suffix()}"))

    def _open(self, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._cut_back()
        # purge_step is for a TensorBoard that is running, and has read what was cut.
        self._writer = SummaryWriter(
            str(self._folder()), purge_step=first_step, flush_secs=5, filename_suffix=self._suffix()
        )

    def _cut_back(self) -> None:
        for file in self._files() if self.main_loop.log.run_dir else ():
            if file.name not in self._sizes:
                file.unlink()
            elif file.stat().st_size > self._sizes[file.name]:
                os.truncate(file, self._sizes[file.name])

    def _measure(self) -> None:
        if self._writer is not None:
            self._writer.flush()
            self._sizes = {file.name: file.stat().st_size for file in self._files()}

    def _close(self) -> None:
        if self._writer is not None:
            self._measure()
            self._writer.close()
            self._writer = None
