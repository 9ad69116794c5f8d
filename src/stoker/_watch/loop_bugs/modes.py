"""Training in eval mode, and validating in training mode."""

import functools
import posixpath
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from stoker._algorithms.optimizers import parameters_of
from stoker._compat.modules import is_batch_norm
from stoker._probing.sandbox import in_sandbox
from stoker._utils.modules import plain_name
from stoker._watch.loop_bugs.base import Check, Loop
from stoker._watch.loop_bugs.events import before_forward
from stoker._watch.loop_bugs.passes import Pass, Passes
from stoker._watch.sites import Site, user_site
from stoker.doctor._module_names import listed

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_HOOKED_LAYERS = 4
USE_EVAL_MODE = "Call `model.eval()` before validating, and `model.train()` after it."


class Modes(Check):
    """Layers are hooked only in a pass that may validate and that begins in training mode."""

    codes = ("eval-mode", "validation-in-train-mode")

    def __init__(self, loop: Loop, passes: Passes) -> None:
        super().__init__(loop)
        self._passes = passes
        self._hooks = ExitStack()
        self._suspect: Pass | None = None
        self._ran_in_training_mode: list[str] = []
        self._eval_site: Site | None = None
        self._modes_seen: set[str] = set()  # These were in training mode since the last update.
        self._ever_training: set[str] = set()
        self._has_backward = False

    @functools.cached_property
    def _layers(self) -> dict[str, nn.Module]:
        modules = self.loop.model.named_modules()
        return {name: module for name, module in modules if minds_its_mode(module)}

    @functools.cached_property
    def _owners(self) -> dict[int, tuple[str, nn.Module]]:
        """By an optimizer's first parameter, the smallest module that holds all that it updates."""
        model, owners = self.loop.model, {}
        named = model.named_parameters()
        paths = {id(p): posixpath.dirname(name.replace(".", "/")) for name, p in named}
        for optimizer in self.loop.optimizers:
            parameters = parameters_of(optimizer)
            if own := [paths[id(p)] for p in parameters if id(p) in paths]:
                name = posixpath.commonpath(own).replace("/", ".")
                owners[id(parameters[0])] = (name, model.get_submodule(name))
        return owners

    def on_eval(self, module: nn.Module) -> None:
        if module.training:
            self._eval_site = user_site()

    def before_backward(self, loss: Tensor | None) -> None:
        self._judge_pass()
        self._has_backward = True
        if self._layers:
            for name, owner in self._owners.values():
                if any(module.training for module in owner.modules()):
                    self._modes_seen.add(name)

    def after_update(self, optimizer: Optimizer) -> None:
        found = self._layers and self._owners.get(id(parameters_of(optimizer)[0]))
        if not (found and self._has_backward):
            return
        name, owner = found
        self._ever_training |= self._modes_seen
        # From the first step on, it is for the doctor's first examination to judge.
        is_left = name in self._ever_training and name not in self._modes_seen
        self._modes_seen.discard(name)
        self._has_backward = False
        if self.has_streak(name, is_left):
            inside = set(owner.modules())
            if off := [name for name, layer in self._layers.items() if layer in inside]:
                self.report(
                    "eval-mode",
                    "Training began in training mode, but continues in eval mode after a call of "
                    f"`eval()`: {self._listed(off)} will act as at test time.",
                    "Call `model.train()` after validating, or at the start of each epoch.",
                    self._eval_site or self.loop.site,
                    where=plain_name(self.loop.model, name),
                )

    def on_pass(self, loader: DataLoader[Any], iterator: Any) -> None:
        self._judge_pass()
        if not self.loop.updates or self._passes.is_trained_on(loader):
            return
        # A model that is partly in eval mode keeps its dropout on purpose.
        active = [name for name, layer in self._layers.items() if layer.training]
        if active and self.loop.model.training:
            self._suspect = self._passes.latest
            # Compiled code calls no layer's hook, so the whole model stands in for them.
            hooked = {"": self.loop.model} | {n: self._layers[n] for n in active[:_HOOKED_LAYERS]}
            for name, module in hooked.items():
                action = functools.partial(self._on_forward, [name] if name else active)
                self._hooks.enter_context(before_forward(module, action))

    def on_exhausted(self, iterator: Any) -> None:
        if self._suspect and self._suspect.is_over:
            self._judge_pass()

    def on_window_end(self) -> None:
        self._judge_pass()

    def conclude(self) -> None:
        self._judge_pass()

    def _on_forward(self, names: list[str], *_: Any) -> None:
        if in_sandbox() or not self._suspect or self._suspect.is_over:
            return
        if self.loop.model.training and not self._ran_in_training_mode:
            self._ran_in_training_mode = [name for name in names if self._layers[name].training]

    def _judge_pass(self) -> None:
        suspect, ran = self._suspect, self._ran_in_training_mode
        self._suspect, self._ran_in_training_mode = None, []
        self._hooks.close()
        if suspect and ran and suspect.is_over and not suspect.is_trained_on:
            self.report(
                "validation-in-train-mode",
                "The model ran in training mode through a pass over a loader that it does not "
                f"train on. {self._listed(ran)} acted as in training, so the scores are off, and "
                "any BatchNorm has learned from that data.",
                USE_EVAL_MODE,
                suspect.site,
            )

    def _listed(self, names: list[str]) -> str:
        return listed([plain_name(self.loop.model, name) or "forward" for name in names])


def minds_its_mode(module: nn.Module) -> bool:
    if isinstance(module, _DROPOUTS):
        return module.p > 0
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
        return module.dropout > 0
    if is_batch_norm(module):
        return bool(module.track_running_stats)
    # A `forward` with `F.dropout(x, p, self.training)` names both.
    code = getattr(vars(type(module)).get("forward"), "__code__", None)
    if code is None or not {"dropout", "training"} <= set(code.co_names):
        return False
    settings = [value for name, value in vars(module).items() if "drop" in name]
    rates = [value for value in settings if type(value) in (int, float)]
    has_layer = any(isinstance(child, _DROPOUTS) for child in module.children())
    return not has_layer and (not rates or any(rates))
