"""The script's losses: that of each update, the line that computes it, and that of validation."""

import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from stoker._compat.loops import (
    loss_kernels,
    mean_loss_kernels,
    skipping_frames,
    with_mean_reduction,
)
from stoker._watch.patches import intercepting
from stoker._watch.sites import Site, user_site


class Losses:
    """Validation's loss is taken only if training's is one of torch's own, and nothing more.

    Attributes:
        site: the line of the last of torch's losses that was computed with a graph.
        dataset: the dataset that the model is being evaluated on, if a loader gives it.
    """

    def __init__(self) -> None:
        self.site: Site | None = None
        self.dataset: Any = None
        self._parts: list[Tensor] = []
        self._kernels: tuple[str, ...] = ()
        self._patches: ExitStack | None = None
        self._scores: dict[int, list[tuple[float, int]]] = {}
        self._trained_on: set[int] = set()
        self._validated_on: int | None = None

    def listen(self) -> None:
        """See torch's losses, up to the next backward pass."""
        if self._patches is None:
            self._patches = ExitStack()
            for owner, name in loss_kernels():
                see = functools.partial(self._see, name)
                self._patches.enter_context(intercepting(owner, name, see))
            if hasattr(torch.jit, "script"):  # Torch 2.16 no longer has it.
                self._patches.enter_context(intercepting(torch.jit, "script", self._script))

    def stop_listening(self) -> None:
        if self._patches is not None:
            self._patches.close()
            self._patches = None

    def add(self, loss: Tensor | None) -> None:
        """Take a loss that is given to `backward`."""
        self.stop_listening()
        if self.dataset is not None and id(self.dataset) not in self._scores:
            self._trained_on.add(id(self.dataset))
        self.dataset = None
        if loss is not None:
            self._kernels = mean_loss_kernels(loss.grad_fn)
            self._parts.append(loss.detach().reshape(()).clone())

    def take(self) -> float | None:
        """The sum since the last call."""
        parts, self._parts = self._parts, []
        return sum(map(float, parts)) if parts else None

    def is_trained_on(self, dataset: Any) -> bool:
        return id(dataset) in self._trained_on

    def take_validation(self) -> float | None:
        """The mean on the first data that was ever evaluated and is not trained on."""
        scores, self._scores = self._scores, {}
        if self._validated_on is None:
            self._validated_on = next((key for key in scores if key not in self._trained_on), None)
        if self._validated_on not in scores:
            return None
        own = scores[self._validated_on]
        return sum(loss * weight for loss, weight in own) / sum(weight for _, weight in own)

    def _script(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """TorchScript would not know torch's losses while they are patched."""
        self.stop_listening()
        return original(*args, **skipping_frames(kwargs, 2))  # This one and the patch's.

    def _see(self, name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        loss = original(*args, **kwargs)
        if torch.is_grad_enabled() and loss.requires_grad:
            self.site = user_site()
        elif name in self._kernels and args and args[0].numel():
            mean = float(original(*with_mean_reduction(args), **kwargs))
            self._scores.setdefault(id(self.dataset), []).append((mean, args[0].numel()))
        return loss
