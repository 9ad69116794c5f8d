"""An exponential moving average of the weights."""

import copy
import functools
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stoker._compat.tensors import each_in_place, is_sharded
from stoker._errors import InvalidStateError, InvalidTypeError, InvalidValueError
from stoker._loop.triggers import SimpleExtension
from stoker._parallel.shard_model import sharded_copy
from stoker._utils.devices import device_of
from stoker._utils.modules import load_plain_state_dict, plain_state_dict, unwrap
from stoker._utils.shards import has_shards, laid_out_like, local_part, reshard


class EMA(SimpleExtension):
    """Keeps an exponential moving average of the weights.

    After each update, `average = decay * average + (1 - decay) * weights`. Buffers are copied.

    Args:
        decay: A number from 0 to 1. You can ramp it with `Schedule`.
        model: The module to average, by default the algorithm's model. Pass it if you need `module`
            before the loop is built.
        **triggers: When to fire, as described under `SimpleExtension`.

    Example:
        ```python
        ema = EMA(0.999, model)
        fit(..., extensions=[ema, Validation(valid, "ema", model=ema.module)])
        ```
    """

    stage = "measure"
    default_triggers: ClassVar[dict[str, Any]] = {"after_batch": True}
    leads_stage = True
    uses_rng = per_process_state = _logs_custom_keys = False

    def __init__(self, decay: float, model: nn.Module | None = None, **triggers: Any) -> None:
        if not isinstance(model, nn.Module | None) or isinstance(decay, nn.Module):
            raise InvalidTypeError("EMA(decay, model) takes a number, then an nn.Module.")
        if not 0 <= decay <= 1:
            raise InvalidValueError(f"decay must be from 0 to 1, such as 0.999, not {decay!r}.")
        super().__init__(**triggers)
        self.decay = decay
        self._model = model
        self._module: nn.Module | None = None
        self._followed: nn.Module | None = None
        self._averages: list[Tensor] = []
        self._updates = 0
        self._is_sharded = False
        self._layout: list[tuple[str, Any]] = []
        self._parameters: list[Tensor] = []  # Those of the model that the averages follow.

    @property
    def module(self) -> nn.Module:
        """A copy of the model that holds the average, in eval mode and without gradients."""
        if self._module is None:
            self._module = _frozen_copy(self._source())
            self._is_sharded = has_shards([self._module])
            named = dict(self._source().named_parameters())
            self._layout, self._parameters = _layout(named), list(named.values())
        return self._module

    def before_training(self) -> None:
        self._follow_layout()
        if has_shards([self.module]) != has_shards([self._source()]):
            raise InvalidStateError(
                f"{self.name} copied the model before it was sharded. Use ema.module only after."
            )
        if not self._is_sharded:
            self.module.to(device_of(self._source()))
        if not self._updates:  # The weights may have been loaded or shared since the copy was made.
            self._take(plain_state_dict(self._source()))

    def after_epoch(self) -> None:
        self._follow_layout()  # What a validation scores must not depend on a checkpoint's timing.

    def after_training(self) -> None:
        self.after_epoch()

    def do(self, which_callback: str, *args: Any) -> None:
        source, module = self._source(), self.module
        self._follow_layout()
        if which_callback == "after_batch" and self.main_loop.progress.step_was_skipped:
            return
        if not self._averages:  # The model was lazy.
            self._take(plain_state_dict(source))
        with torch.no_grad():
            pairs = list(zip(self._averages, self._parameters, strict=True))
            if self._is_sharded:
                pairs = [(local_part(mean), local_part(new)) for mean, new in pairs]
            floats = [(mean, new.to(mean.dtype)) for mean, new in pairs if mean.is_floating_point()]
            if floats:
                means, news = map(list, zip(*floats, strict=True))
                each_in_place("lerp_", means, news, 1 - self.decay)
            for own, mean in zip(module.parameters(), self._averages, strict=True):
                if own is not mean:
                    own.copy_(mean)
            for name, buffer in source.named_buffers():
                _set_buffer(module, name, buffer)
        self._updates += 1

    def state_dict(self) -> dict[str, Any]:
        with suppress(InvalidStateError):  # The next update raises it; the run is still saved.
            self._follow_layout()
        module = plain_state_dict(self.module)
        # A frozen half-precision weight needs no float32 copy, as loading widens it exactly.
        averages = [
            own if mean is not own and not new.requires_grad and _equal(mean, own) else mean
            for own, mean, new in zip(
                self.module.parameters(), self._averages, self._parameters, strict=False
            )
        ]
        return {"module": module, "averages": averages, "updates": self._updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._follow_layout(restart=True)
        self._take(state["module"])
        for mean, saved in zip(self._averages, state["averages"], strict=False):
            mean.detach().copy_(laid_out_like(saved, mean))
        self._updates = state["updates"]

    def _follow_layout(self, *, restart: bool = False) -> None:
        """Pruning and parametrizations rename parameters, and add buffers and hooks."""
        if self._module is None:
            return
        module, source = self._module, self._source()
        if self._is_sharded:
            reshard([module, source])
        named = dict(source.named_parameters())
        if (layout := _layout(named)) != self._layout:
            means = self._averages_for(named) if self._updates and not restart else None
            fresh = _frozen_copy(source)
            # The object stays the same, because a `Validation` may hold it.
            module.__class__, module.__dict__ = type(fresh), vars(fresh)
            self._take(plain_state_dict(source))
            for own, mean, kept in zip(
                module.parameters(), self._averages, means or (), strict=False
            ):
                mean.detach().copy_(kept)
                own.detach().copy_(kept)
        self._layout, self._parameters = layout, list(named.values())

    def _averages_for(self, named: Mapping[str, Tensor]) -> list[Tensor]:
        by_name = dict(zip((name for name, _ in self._layout), self._averages, strict=True))
        by_identity = dict(zip(self._parameters, self._averages, strict=True))
        means = []
        for name, parameter in named.items():
            mean = by_identity.get(parameter, by_name.get(name))
            if mean is None or mean.shape != parameter.shape:
                raise InvalidStateError(
                    f"{self.name} has no average for {name!r}: that parameter is new, or has "
                    "changed its shape. Change the model before the first step, or start a new "
                    "EMA in a new fit. Pruning with masks, as torch.nn.utils.prune does it, works."
                )
            means.append(mean)
        return means

    def _take(self, weights: Mapping[str, Any]) -> None:
        if not any(map(nn.parameter.is_lazy, weights.values())):
            load_plain_state_dict(self.module, weights)
            self._averages = list(map(_precise, self.module.parameters()))

    def _on_attach(self) -> None:
        """A second fit of the same model continues with its average; another model gets its own."""
        followed, self._followed = self._followed, self._source()
        if followed is not None and followed is not self._followed:
            self._module, self._averages, self._updates = None, [], 0

    def _source(self) -> nn.Module:
        if self._model is None and self._main_loop is None:
            raise InvalidStateError(
                "This EMA does not know its model yet. To use ema.module before the loop is "
                "built, pass the model: EMA(decay, model)."
            )
        return unwrap(self.main_loop.algorithm.model if self._model is None else self._model)


def _layout(named: Mapping[str, Tensor]) -> list[tuple[str, Any]]:
    return [(n, None if nn.parameter.is_lazy(x) else x.shape) for n, x in named.items()]


def _frozen_copy(model: nn.Module) -> nn.Module:
    if has_shards([model]):
        return sharded_copy(model).eval().requires_grad_(False)
    # What a forward pass has computed, as the old `weight_norm` does, cannot be deep-copied.
    attributes = [value for module in model.modules() for value in vars(module).values()]
    computed = [value for value in attributes if isinstance(value, Tensor) and value.grad_fn]
    with torch.no_grad():  # A scripted module clones its parameters.
        frozen = copy.deepcopy(model, {id(x): x.detach().clone() for x in computed}).eval()
    for parameter in frozen.parameters():
        parameter.requires_grad = False
    return frozen


def _equal(first: Tensor, second: Tensor) -> bool:
    """Shards count as different, because the ranks would have to ask each other."""
    return not is_sharded(first) and bool((first == second).all())


def _set_buffer(root: nn.Module, name: str, value: Tensor) -> None:
    *path, key = name.split(".")
    owner = functools.reduce(getattr, path, root)
    own = getattr(owner, key)
    if own is not None and own.shape == value.shape:
        own.copy_(value)
    else:
        setattr(owner, key, value.clone())


def _precise(parameter: Tensor) -> Tensor:
    """Half precision would round a slow average's steps away."""
    is_half = parameter.is_floating_point() and parameter.itemsize < 4
    return parameter.float() if is_half else parameter
