"""Every resume checks itself: against the steps that it repeats, and the state that it lacks."""

import ctypes
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker._errors import warn
from stoker._parallel import ranks
from stoker._resume.hidden_state import LostState
from stoker._run.findings import Finding
from stoker._run.reader import LAST_STEP, RunReader
from stoker._run.writer import LiveReader, Row, RunWriter
from stoker._utils import trees
from stoker._utils.devices import is_dense

_ENTRY = "recent_steps"
_COMPARED = {"batch/loss": "loss", "batch/lr": "learning rate"}
_MOST_COMPARED, _MOST_LISTED = 10_000, 5
# A fault in the data mostly shows at once, so later batches are only sampled.
_ALL_AT_FIRST, _THEN_EVERY, _MOST_BATCHES = 32, 16, 512
_FIRST_TENSORS, _WINDOW = 3, 1024
# Kernels that add in another order each time change a loss by less than this share.
_ROUNDING, _ROUNDING_ON_A_GPU = 2e-6, 1e-2


class RecentSteps:
    """Notes beside the history what a resume needs to judge the steps past the checkpoint."""

    def __init__(self, writer: RunWriter, setup: int) -> None:
        self._writer, self._setup = writer, setup
        self._batches: dict[int, int] = {}
        self._since: int | None = None
        self._is_written = False

    def note(self, step: int, batch: Any, saved_step: int, begun_step: int) -> None:
        """While the checkpoint of `begun_step` is written, a resume may be from either one."""
        if saved_step != self._since:
            self._since = saved_step
            self._batches = {n: mark for n, mark in self._batches.items() if n > saved_step}
        is_first = step - begun_step <= _ALL_AT_FIRST
        has_room = len(self._batches) < _MOST_BATCHES + is_first * _ALL_AT_FIRST
        if has_room and (is_first or not step % _THEN_EVERY):
            self._batches[step], self._is_written = fingerprint(batch), False

    def write(self) -> None:
        """Call it after a flush: of several ranks, only the rows before one are merged."""
        merged = self._writer.progress.step if ranks.world_size() > 1 else None
        if merged is not None or not self._is_written:
            batches = [number for pair in self._batches.items() for number in pair]
            entry = {"setup": self._setup, "merged": merged, "batches": batches}
            self._writer.set_entry(_ENTRY, entry)
            self._is_written = True


class EarlierSteps(NamedTuple):
    """What the history holds past a checkpoint, and what it was made with."""

    rows: dict[int, dict[str, float]]
    batches: dict[int, int]
    setup: int | None
    start: dict[str, Any]


def last_merged_step(reader: RunReader) -> int:
    """Of a run with several ranks, later rows may hold the main one's values alone."""
    if (reader.starts() or [{}])[-1].get("processes", 1) == 1:
        return LAST_STEP
    return reader.entry(_ENTRY, {}).get("merged") or 0


def earlier_steps(writer: RunWriter, step: int) -> EarlierSteps:
    """Call it before the history is rewound."""
    entry, reader = writer.stored_entry(_ENTRY) or {}, LiveReader(writer)
    start = (reader.starts() or [{}])[-1]
    last = min(step + _MOST_COMPARED, last_merged_step(reader))
    rows: dict[int, dict[str, float]] = {}
    for key in _COMPARED:
        for number, value in reader.points(key, step + 1, last):
            rows.setdefault(number, {})[key] = value
    numbers = entry.get("batches", [])
    batches = dict(zip(numbers[::2], numbers[1::2], strict=True))
    return EarlierSteps(rows, batches, entry.get("setup"), start)


@dataclass
class ResumeCheck:
    """Gathers the evidence on one resume, and gives the verdict.

    Attributes:
        step: that of the checkpoint.
        doubts: reasons why nothing can be promised.
        changes: the settings that differ, which may explain a difference.
    """

    writer: RunWriter
    step: int
    earlier: EarlierSteps
    on_cpu: bool
    quiet: bool
    doubts: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    _repeated: int = 0
    _difference: tuple[int, str] | None = None
    _same_batch: int = 0  # The batches up to this step were the same.
    _other_batch: int | None = None

    def compare_batch(self, step: int, batch: Any) -> None:
        if step in self.earlier.batches and self._other_batch is None:
            if fingerprint(batch) == self.earlier.batches[step]:
                self._same_batch = step
            else:
                self._other_batch = step

    def compare_row(self, step: int, row: Row) -> None:
        before = self.earlier.rows.pop(step, {})
        self._repeated += bool(before)
        for key, old in before.items():
            new: Any = row.get(key, old)
            if self._difference or new == old or (math.isnan(new) and math.isnan(old)):
                continue
            is_same_data = self._other_batch is None or self._other_batch > step
            if key == "batch/loss" and is_same_data and self._may_be_rounding(step, old, new):
                self.earlier.rows.clear()  # From here on the two runs drift apart.
                self.doubts.append(
                    f"Step {step} differs from before by rounding, as with kernels that are not "
                    "deterministic."
                )
            else:
                self._difference = (step, f"its {_COMPARED[key]} was {old:.9g}, and is {new:.9g}")

    def is_waiting(self) -> bool:
        """Whether repeated steps are still to come, and could tell more."""
        return bool(self.earlier.rows) and not self._difference

    def give_verdict(self, lost: list[LostState]) -> None:
        """`lost` is what any rank has lost."""
        faults = list(dict.fromkeys(each.text for each in lost if each.certain))
        unclear = list(dict.fromkeys(each.text for each in lost if not each.certain))
        if self._difference:
            step, what = self._difference
            found = f"Step {step} is not as it was before the run stopped: {what}."
            causes = faults + unclear + [f"This has changed: {x}." for x in self.changes]
            self.report_difference([found, *self._blame(step, bool(causes)), *causes], step)
        elif faults:
            self.report_difference(faults, self.step + 1)
        elif doubts := [*self.doubts, *unclear][:_MOST_LISTED]:
            self._report("unchecked", f"could not be checked. {' '.join(doubts)}")
        else:
            steps = f", and so are the steps that it repeated ({self._repeated})"
            self._report(
                "exact", f"is exact: the state is as saved{steps if self._repeated else ''}."
            )

    def report_difference(self, sentences: list[str], step: int) -> None:
        if (more := len(sentences) - _MOST_LISTED - 2) > 0:
            sentences = [*sentences[:-more], f"There are {more} more."]
        message = f"The run is not resumed exactly from step {self.step}. {' '.join(sentences)}"
        fix = "Training continues, but differs from an uninterrupted run. Fix the cause."
        self.writer.progress.status["resume_check"] = "differs"
        self.writer.add_finding(Finding("inexact-resume", "warning", None, step, message, fix))
        if ranks.is_main():
            warn(message)

    def _report(self, verdict: str, line: str) -> None:
        self.writer.progress.status["resume_check"] = verdict
        if ranks.is_main() and not self.quiet:
            print(f"The resume from step {self.step} {line}", flush=True)

    def _blame(self, step: int, has_cause: bool) -> list[str]:
        if self._other_batch is not None and self._same_batch < step:
            hint = " Seed whatever it draws from, or give it a `state_dict`."
            return [f"The data gave another batch.{'' if has_cause else hint}"]
        if self._same_batch < step or ranks.world_size() > 1:
            return []
        hint = " Look for unseeded random numbers, changed code, or state outside Python objects."
        where = "The batch is the same, so the cause is in the model, its loss or its update."
        return [where + ("" if has_cause else hint)]

    def _may_be_rounding(self, step: int, old: float, new: float) -> bool:
        if self.on_cpu:
            return math.isclose(old, new, rel_tol=_ROUNDING)
        if torch.are_deterministic_algorithms_enabled():
            return False
        # The first forward pass starts from the same weights, and later ones need not.
        return step > self.step + 1 or math.isclose(old, new, rel_tol=_ROUNDING_ON_A_GPU)


def fingerprint(batch: Any) -> int:
    """A checksum of parts of the batch's first tensors. It never waits for a device."""
    checksum, left = 0, _FIRST_TENSORS
    is_flat = type(batch) in (list, tuple) and batch and type(batch[0]) is Tensor
    for leaf in batch if is_flat else trees.leaves(batch):
        if type(leaf) is str:
            checksum = zlib.crc32(leaf.encode(errors="replace"), checksum)
        elif type(leaf) is np.ndarray and not leaf.dtype.hasobject:
            checksum = zlib.crc32(leaf.flat[:: leaf.size // _WINDOW | 1].tobytes(), checksum)
        elif is_dense(leaf) and leaf.is_cpu and leaf.numel():
            whole = leaf if leaf.is_contiguous() else leaf[0].contiguous()
            start, size = whole.data_ptr(), whole.nbytes
            for offset in (0, size // 3, 2 * size // 3) if size > _WINDOW else (0,):
                window = ctypes.string_at(start + offset, min(_WINDOW, size - offset))
                checksum = zlib.crc32(window, checksum)
        else:
            continue
        if not (left := left - 1):
            break
    return checksum


def is_same_machine(start: Mapping[str, Any], machine: Mapping[str, Any]) -> bool:
    """Whether one of the history's starts was on a machine like this, as far as it says."""
    recorded = {**start, "torch": start.get("versions", {}).get("torch")}
    return all(recorded.get(name, value) == value for name, value in machine.items())
