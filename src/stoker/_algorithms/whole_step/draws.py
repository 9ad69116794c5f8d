"""Noticing that a pass rewinds or seeds torch's generator, which leaves no operator in a graph."""

from typing import Any

import torch

from stoker._compat.dispatch import argument_named

_STRIDE = 2**40 + 1  # No user's seed is so far from the run's.


class DrawWatch:
    """Traced operators draw nothing, so it gives the generator a new seed in place of each draw.

    Use it within a sandbox. The CPU's generator stands for all, as those who set one set it too.
    """

    def __init__(self) -> None:
        self._was_set = False
        self._seed = torch.default_generator.initial_seed()
        self._advance()

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Attention has this tag without dropout too.
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        if is_random and argument_named("dropout_p", operator, args, kwargs) != 0:
            self._advance()
        return operator(*args, **kwargs)

    def was_set(self) -> bool:
        return self._was_set or torch.default_generator.initial_seed() != self._seed

    def _advance(self) -> None:
        self._was_set = self.was_set()
        self._seed = (self._seed + _STRIDE) % 2**63
        torch.default_generator.manual_seed(self._seed)
