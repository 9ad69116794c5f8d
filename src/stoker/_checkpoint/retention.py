"""Which checkpoints stay, in a folder and at an address."""

from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

# It gives the earliest step that the run may yet go back to, if there is one.
Horizon = Callable[[], int | None]
NEEDS = "needs"  # Under this key, a manifest lists the checkpoints that a way back may start from.


def no_horizon() -> None:
    return None


class Retention(NamedTuple):
    """The `newest` so many stay, and those whose step is in any of `kept`."""

    newest: int
    kept: tuple[Container[int], ...] = ()

    def unwanted(self, steps: Iterable[int]) -> set[int]:
        older = sorted(steps)[: -self.newest]
        return {step for step in older if not any(step in each for each in self.kept)}
