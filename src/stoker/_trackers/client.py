"""What a tracker's client must do. It runs only in the process that `process.py` starts."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

Rows = list[tuple[int, dict[str, Any]]]


class RunInfo(NamedTuple):
    """The run, as a tracker needs to know it.

    Attributes:
        id: it is the same after a resume, and another in a fork.
        origin: for a fork, its parent's `run` and the `step`.
    """

    id: str
    name: str | None
    config: dict[str, Any]
    origin: dict[str, Any] | None
    script: str | None
    commit: str | None


class Client(ABC):
    """A call that raises is made again later, by a new client in a new process.

    Attributes:
        refusals: what the tracker did not take, and will not be given again.
    """

    def __init__(self) -> None:
        self.refusals: list[str] = []

    @abstractmethod
    def open(self, run: RunInfo, options: dict[str, Any]) -> str:
        """Find or make the tracker's run. The result tells it from all others."""

    def lacks_from(self) -> int | None:
        """After `open`: a step from which the tracker has no rows, whatever it has been sent."""
        return None

    @abstractmethod
    def log(self, rows: Rows) -> None:
        """Steps may come again, with other values."""

    @abstractmethod
    def set_findings(self, findings: list[dict[str, Any]]) -> None:
        """They replace the earlier ones."""

    @abstractmethod
    def close(self, state: str) -> None:
        """`state` is `finished`, `failed` or `interrupted`."""

    @contextmanager
    def optional(self, what: str) -> Iterator[None]:
        """One bad file, or a store for files that is not set up, must not hold back the numbers."""
        try:
            yield
        except Exception as error:
            self.refusals.append(f"{what} ({type(error).__name__}: {error})")
