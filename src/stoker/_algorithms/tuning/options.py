"""The options that change how the model runs."""

from typing import Protocol

import torch
from torch import nn, optim
from torch.optim import Optimizer

from stoker._algorithms.closures import needs_closure
from stoker._algorithms.compiling import CompiledPipeline
from stoker._algorithms.denormals import FLUSH_PERIOD, flush_denormals
from stoker._algorithms.forward import ForwardPass
from stoker._algorithms.optimizers import align_state, parameters_of
from stoker._algorithms.updater import Updater
from stoker._compat.modules import is_convolution, parameter_table
from stoker.evaluation import Pipeline

_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


class Option(Protocol):
    def switch(self, on: bool) -> None: ...


class ChannelsLast:
    """Only the convolutions' weights change: their outputs then follow, whatever the input is."""

    def __init__(self, pipeline: Pipeline, optimizers: list[Optimizer]) -> None:
        self._pipeline = pipeline
        # LBFGS flattens the gradients with `.view`, which fails in another layout.
        self._optimizers = [each for each in optimizers if not needs_closure(each)]
        self._changed: list[nn.Parameter] = []

    def weights(self) -> list[nn.Parameter]:
        """Not those that another optimizer trains, as its state would keep the old strides."""
        own = {weight for optimizer in self._optimizers for weight in parameters_of(optimizer)}
        return [
            weight
            for module in self._pipeline.modules()
            if is_convolution(module)
            for weight in module.parameters()
            if weight.ndim in _LAYOUTS and weight.is_contiguous()
            if weight in own or not weight.requires_grad
        ]

    def switch(self, on: bool) -> None:
        if on:
            self._changed = self._changed or self.weights()
        for weight in self._changed:
            layout = _LAYOUTS[weight.ndim] if on else torch.contiguous_format
            weight.data = weight.data.clone(memory_format=layout)
            if weight.grad is not None:
                weight.grad = weight.grad.clone(memory_format=layout)
        for module in self._pipeline.modules():
            # Compiled code in torch 2.11 checks strides again only if this dict has been written.
            if self._changed and isinstance(parameters := parameter_table(module), dict):
                own = dict(parameters)
                parameters.clear()
                parameters.update(own)
        self._changed = self._changed if on else []
        for optimizer in self._optimizers:
            align_state(optimizer)


class Flushing:
    """Now and then, sets the negligible parts of the optimizers' momentum to zero."""

    def __init__(self, updater: Updater) -> None:
        self._updater, self._on = updater, False

    def candidates(self) -> list[Optimizer]:
        if self._updater.forward.device.type != "cpu":
            return []
        return [
            optimizer
            for optimizer in self._updater.optimizers
            if type(optimizer) in (optim.Adam, optim.AdamW)
            or (type(optimizer) is optim.SGD and optimizer.param_groups[0]["momentum"])
        ]

    def switch(self, on: bool) -> None:
        self._on = on

    def before_step(self) -> None:
        if self._on and not self._updater.context.step % FLUSH_PERIOD:
            flush_denormals(self.candidates())


class Compilation:
    def __init__(self, forward: ForwardPass) -> None:
        self._forward, self._usual = forward, forward.compiled
        self._compiled: CompiledPipeline | None = None

    def switch(self, on: bool) -> None:
        if on and self._compiled is None:
            self._compiled = CompiledPipeline(self._forward.pipeline)
        self._forward.compiled = self._compiled if on else self._usual
