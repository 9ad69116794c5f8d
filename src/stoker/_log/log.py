"""The log of a run that is being written."""

from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

from stoker._errors import InvalidTypeError, RunFolderError, warn
from stoker._log.history import History
from stoker._run.findings import Finding
from stoker._run.folder import shown
from stoker._run.writer import LiveReader, Row, RunWriter


class CurrentRow(MutableMapping[str, Any]):
    """The newest row. Its `batch/*` values stay on the device until somebody asks for them."""

    def __init__(self, writer: RunWriter) -> None:
        self._writer = writer

    def _values(self, key: str = "batch/") -> Row:
        if isinstance(key, str) and key.startswith("batch/"):
            self._writer.collect()
        return self._writer.row(self._writer.progress.step)

    def __getitem__(self, key: str) -> Any:
        return self._values(key)[key]

    def __contains__(self, key: Any) -> bool:
        return key in self._values(key)

    def __setitem__(self, key: str, value: Any) -> None:
        writer = self._writer
        writer.log(writer.progress.step, {key: value})
        if writer.progress.status["state"] not in ("new", "running") and not self._is_open():
            warn(
                f"The run has ended, so {key!r} is not saved in {writer.run_dir}. Add it with "
                f"stoker.annotate(run_dir, values={{{key!r}: ...}}), or log it from an "
                "extension's after_last_checkpoint()."
            )

    def _is_open(self) -> bool:
        """The last callbacks still write to the folder, after the state has changed."""
        try:
            self._writer.stored_entry("status")
        except RunFolderError:
            return False
        return True

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        self._writer.delete(self._writer.progress.step, key)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._values()))

    def __len__(self) -> int:
        return len(self._values())

    def __repr__(self) -> str:
        return repr(self._values())


class Log(History):
    """The record of a run, which `fit` returns and extensions write to.

    Write with `log.current_row[key] = value` or `log.status[name] = value`. Read it with the same
    methods as a run from `open_run`.

    Attributes:
        current_row: The values of the newest step, as a mutable mapping. Row *n* describes the run
            after *n* steps.
        run_dir: The run's folder, or `None` for a log in memory. For an address such as
            `s3://bucket/run`, it is the local cache.
    """

    def __init__(
        self,
        run_dir: Path | None = None,
        config: dict[str, Any] | None = None,
        *,
        writer: RunWriter | None = None,
    ) -> None:
        self._writer = writer or RunWriter(run_dir, config)
        super().__init__(LiveReader(self._writer))
        self.current_row = CurrentRow(self._writer)

    def add_finding(self, finding: Finding) -> None:
        """Record `finding` from an extension. It is shown wherever the doctor's findings are."""
        if not isinstance(finding, Finding):
            raise InvalidTypeError(f"add_finding takes a Finding, not a {type(finding).__name__}.")
        self._writer.add_finding(finding)

    def last(self, key: str) -> Any:
        """Return the newest value of `key`."""
        return self.current_row[key] if key in self.current_row else super().last(key)

    def __repr__(self) -> str:
        place = f"in {shown(self.run_dir)!r}" if self.run_dir else "in memory"
        return f"<Log {place}: {self.status['state']}, {self.status['iterations_done']} steps>"


def writer_of(log: Log) -> RunWriter:
    """For Stoker's own extensions, which keep entries that are no part of the status."""
    return log._writer  # noqa: SLF001
