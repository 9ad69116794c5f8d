"""Which checkpoints stay, in a folder and at an address."""

from collections.abc import Container, Iterable
from typing import NamedTuple


class Retention(NamedTuple):
    """The `newest` so many stay, and those whose step is in any of `kept`."""

    newest: int
    kept: tuple[Container[int], ...] = ()

    def unwanted(self, steps: Iterable[int]) -> set[int]:
        older = sorted(steps)[: -self.newest]
        return {step for step in older if not any(step in each for each in self.kept)}
