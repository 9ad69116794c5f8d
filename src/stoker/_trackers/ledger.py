"""What a tracker has been sent. Trackers only append, so a repeated step must not be sent twice."""

import hashlib
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

# A record is a step, a group of its keys and their checksum, or a step and one of three marks.
_RECORD = struct.Struct("<qII")
_SENT_BEFORE, _WENT_BACK, _LOST = 0, 1, 4  # A group's number has the bit 2.
_SUFFIX = ".sent"

Record = tuple[int, int, int]


class Ledger:
    """An append-only file for one tracker run. If it is lost, rows are only sent again.

    Attributes:
        next_step: the tracker has all rows before it, as the history has them now.
    """

    def __init__(self, folder: Path, tracker_run: str) -> None:
        name = hashlib.sha256(tracker_run.encode()).hexdigest()[:16]
        self._file = folder / f"{name}{_SUFFIX}"
        self.next_step = 0
        for step, group, _ in self._records():
            if group == _SENT_BEFORE or (group in (_WENT_BACK, _LOST) and step < self.next_step):
                self.next_step = step
        self.go_back(self.next_step)

    def go_back(self, step: int) -> None:
        """The rows from `step` on may have changed."""
        self.next_step = min(self.next_step, step)
        self._ahead: dict[tuple[int, int], int] = {}
        for at, group, checksum in self._records():
            if group == _LOST:
                self._ahead = {key: x for key, x in self._ahead.items() if key[0] < at}
            elif at >= self.next_step:
                self._ahead[at, group] = checksum

    def forget(self, step: int) -> None:
        """The rows from `step` on have not arrived, so they are sent again even if unchanged."""
        _append(self._file, [(step, _LOST, 0)])
        self.go_back(step)

    def news(self, step: int, row: Mapping[str, Any]) -> tuple[dict[str, Any], list[Record]]:
        """The part of a row that the tracker lacks, and what to `note` once it has that.

        Keys are compared in groups, such as `batch/*`: a resume repeats those, but not `time/*`.
        """
        groups: dict[str, dict[str, Any]] = {}
        for key in sorted(row):
            groups.setdefault(key.partition("/")[0], {})[key] = row[key]
        new: dict[str, Any] = {}
        records = []
        for name, values in groups.items():
            group, checksum = zlib.crc32(name.encode()) | 2, zlib.crc32(repr(values).encode())
            if self._ahead.pop((step, group), None) != checksum:
                new |= values
                records.append((step, group, checksum))
        return new, records

    def note(self, records: Iterable[Record], next_step: int) -> None:
        self.next_step = next_step
        _append(self._file, [*records, (next_step, _SENT_BEFORE, 0)])

    def _records(self) -> Iterator[Record]:
        with suppress(OSError), self._file.open("rb") as file:
            while piece := file.read(4096 * _RECORD.size):
                yield from _RECORD.iter_unpack(piece[: len(piece) - len(piece) % _RECORD.size])


def note_going_back(folder: Path, step: int) -> None:
    """In every ledger, as a tracker that is down has not said which is its own."""
    for file in folder.glob(f"*{_SUFFIX}"):
        _append(file, [(step, _WENT_BACK, 0)])


def _append(file: Path, records: list[Record]) -> None:
    with suppress(OSError):  # The history reports a full disk, or a folder that is gone.
        file.parent.mkdir(exist_ok=True)
        with file.open("ab") as opened:
            if torn := opened.tell() % _RECORD.size:
                opened.truncate(opened.tell() - torn)
            opened.write(b"".join(_RECORD.pack(*record) for record in records))
