"""Keeping extensions' random numbers apart from training's."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from stoker._parallel import ranks
from stoker._run.progress import Progress
from stoker._utils import rng, trees
from stoker._utils.devices import CPU, device_of
from stoker._utils.rng import RandomState

_DEVICE = "device"
_CUDNN_DEVICES = {"cuda"}


class RngIsolation:
    """Gives each callback a seed of its own. Its state is training's random state.

    Attributes:
        seed: callbacks' seeds follow from it, the step and a label, so a resume draws the same.
        generators: the data's own, which are part of training's state too.
        renews_each_step: whether `renew` must be called before each step.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.seed = 0
        self.generators: Sequence[Any] = ()
        self._set_aside: RandomState | None = None
        self._device = CPU
        self.renews_each_step = False

    def use(self, device: torch.device, modules: Iterable[nn.Module]) -> None:
        """Before a run: these modules train, and the model is on `device`."""
        self._device = device
        parts = (part for module in modules for part in module.modules())
        self.renews_each_step = any(map(_keeps_dropout_state, parts))

    def renew(self) -> None:
        """Make cuDNN's RNN dropout follow from the GPU's generator.

        It has a state of its own, which cannot be saved, and which is drawn anew after any write
        to that generator. Without a write at each step, extensions would change the weights.
        """
        rng.restore(rng.torch_state())

    def seed_run(self, data_rank: int) -> None:
        """For a new run: derive `seed`, and make the ranks with other data draw other numbers."""
        # The seed is read off the random state, because drawing one would move that state.
        origin = ranks.run_on_main(lambda: trees.fingerprint(rng.torch_state()["torch"]))
        self.seed = rng.derive_seed(origin)
        if data_rank:
            rng.reseed(rng.derive_seed(origin, data_rank))

    @contextmanager
    def isolated(self, name: str, label: str) -> Iterator[None]:
        outer, state = self._set_aside, rng.capture(self.generators)
        self._set_aside = outer or state
        moment = f"{name} {label} {self._progress.step}"
        try:
            rng.reseed(zlib.crc32(moment.encode(errors="replace"), self.seed % 2**32))
            yield
        finally:
            rng.restore(state, self.generators)
            self._set_aside = outer

    def state_dict(self) -> RandomState:
        """The state that training continues from, even while an extension has the generators."""
        state = self._set_aside or rng.capture(self.generators)
        return state | {_DEVICE: str(self._device)} if str(self._device) in state else state

    def load_state_dict(self, state: RandomState) -> None:
        """A run that has moved to another GPU takes its generator along."""
        if (then := state.get(_DEVICE, "")).startswith(f"{self._device.type}:"):
            state = state | {str(self._device): state[then]}
        rng.restore(state, self.generators)


def _keeps_dropout_state(module: nn.Module) -> bool:
    drops = isinstance(module, nn.RNNBase) and module.num_layers > 1 and module.dropout > 0
    return drops and device_of(module).type in _CUDNN_DEVICES
