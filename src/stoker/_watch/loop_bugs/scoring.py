"""Validation in training mode on plain tensors, where no loader shows that it begins."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from stoker._compat.loops import loss_kernels
from stoker._utils.modules import plain_name
from stoker._watch.loop_bugs.base import Check, Loop, is_due
from stoker._watch.loop_bugs.events import before_forward
from stoker._watch.loop_bugs.modes import USE_EVAL_MODE, minds_its_mode
from stoker._watch.parts import parameter_ids
from stoker._watch.patches import LoopThread, intercepting
from stoker._watch.sites import user_site

_RARE = 3  # So many steps lie between two counts of right answers that are not for the step's log.


class Scoring(Check):
    """One layer is hooked, to see stretches of forward passes without gradients in training mode.

    Teachers, rollouts and samples make such passes too. Only validation then takes a loss without
    a gradient or counts right answers, on more than the batch that was just trained on.
    """

    codes = ("validation-in-train-mode",)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._patches = ExitStack()
        self._thread = LoopThread()
        self._name, self._layer = "", loop.model
        self._training_input: Any = None
        self._unscored_input: Any = None
        self._in_stretch = self._is_rare = False
        self._stretches = self._stretch_step = self._scores = 0

    def on_attach(self, stack: ExitStack) -> None:
        trained = parameter_ids(self.loop.optimizers)
        # Of the layers that follow a trained one, the first: a frozen teacher's do not count.
        is_trained = False
        for name, module in self.loop.model.named_modules():
            if own := list(module.parameters(recurse=False)):
                is_trained = id(own[0]) in trained and own[0].requires_grad
            if is_trained and minds_its_mode(module) and module is not self.loop.model:
                self._name, self._layer = plain_name(self.loop.model, name), module
                stack.enter_context(before_forward(module, self._on_forward))
                stack.callback(self._patches.close)
                return

    def _on_forward(self, args: Any, _: Any) -> None:
        shape = getattr(args[0], "shape", None) if args else None
        if torch.is_grad_enabled():
            self._training_input = shape
            if self._in_stretch and self._thread.is_current():
                self._in_stretch = False
                self._patches.close()
        elif self._layer.training and self.loop.model.training and self._thread.is_current():
            self._unscored_input = shape
            if not self._in_stretch:
                self._begin_stretch()

    def _begin_stretch(self) -> None:
        self._in_stretch, self._scores = True, 0
        self._stretches += 1
        self._is_rare = self.loop.steps - self._stretch_step >= _RARE
        self._stretch_step = self.loop.steps
        if is_due(self._stretches) and self._training_input is not None:
            for owner, name in loss_kernels():
                self._patches.enter_context(intercepting(owner, name, self._loss))
            for name in ("__eq__", "eq") if self._is_rare else ():
                self._patches.enter_context(intercepting(Tensor, name, self._compare))

    def _loss(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        loss = original(*args, **kwargs)
        if isinstance(loss, Tensor) and not loss.dim() and not loss.requires_grad:
            self._count_score()
        return loss

    def _compare(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and all(isinstance(one, Tensor) and one.dim() for one in args):
            predicted, right = args
            if predicted.shape == right.shape and predicted.numel() == len(predicted) > 1:
                self._count_score()
        return original(*args, **kwargs)

    def _count_score(self) -> None:
        shape, self._unscored_input = self._unscored_input, None
        if shape is None:
            return
        self._scores += 1
        if shape != self._training_input or (self._scores > 2 and self._is_rare):
            self.report(
                "validation-in-train-mode",
                "The model is scored without gradients, but in training mode. "
                f"`{self._name or 'forward'}` acts as in training, so the scores are off, and any "
                "BatchNorm learns from that data.",
                USE_EVAL_MODE,
                user_site(),
            )
