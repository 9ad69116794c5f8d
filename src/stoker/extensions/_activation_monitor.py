"""Statistics of each module's output."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from stoker._compat.dispatch import backward_pass_id
from stoker._compat.modules import before_each_call, call_uncompiled
from stoker._loop.extension import is_watched
from stoker._probing.sandbox import Sandbox, in_sandbox
from stoker._utils import trees
from stoker._utils.devices import is_dense
from stoker._utils.modules import has_lazy_tensors, unwrap
from stoker.extensions._activation_statistics import ActivationStatistics
from stoker.extensions._module_hooks import Unsaved, layer_names, opaque_modules
from stoker.extensions._monitoring import Sample, StepMonitor

# They tell which dimension of a three-dimensional output holds the units.
_CHANNELS_FIRST = (nn.Conv1d, nn.ConvTranspose1d, nn.BatchNorm1d, nn.InstanceNorm1d, nn.GroupNorm)
_CHANNELS_LAST = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding, nn.RNNBase)


class ActivationMonitor(StepMonitor):
    """Logs statistics of each module's output in one step, by default the last of each epoch.

    The keys are `activations/<module>/{mean,std,dead,saturated}`. `dead` is the share of units that
    never fired in the batch. `saturated` is the share of values at the ends of the range of a
    bounded function such as tanh. If the run has a `TensorBoard` extension, that also gets
    histograms.

    Args:
        name: The extension's name, by default that of its class.
        **triggers: When to fire, as described under `SimpleExtension`.
    """

    _reads_weights = False

    def _watch_step(self, hooks: ExitStack) -> Callable[[], Sample]:
        algorithm = self.main_loop.algorithm
        outputs = _OutputHooks(algorithm.model, self._harmless, keep=bool(self._boards()))
        if is_watched(self.main_loop):
            outputs.leave_out_validation()
        hooks.callback(outputs.names.clear)  # A copy of the model made meanwhile keeps the hooks.
        opaque = opaque_modules(algorithm)
        inside = {part for eager in opaque.values() for part in eager.modules()}
        outputs.hook([module for module in outputs.names if module not in inside], hooks)
        for module, eager in opaque.items():
            outputs.shadow(module, eager, hooks)

        def finish() -> Sample:
            if not (outputs.statistics or self.main_loop.progress.step_was_skipped):
                self._warn_once(
                    "saw no module of the algorithm's model run. It cannot see into a compiled "
                    "function: compile the model instead."
                )
            values: dict[str, float] = {}
            histograms = {}
            for name, statistics in outputs.statistics.items():
                values |= {f"activations/{name}/{k}": v for k, v in statistics.summary().items()}
                if statistics.kept:
                    histograms[f"activations/{name}"] = torch.cat(statistics.kept)
            return values, histograms

        return finish


class _OutputHooks:
    """The hooks of one step, and what they have seen."""

    def __init__(self, model: nn.Module, harmless: Callable[[], Any], *, keep: bool) -> None:
        self._harmless = harmless
        self.names = layer_names(model)
        self.statistics: dict[str, ActivationStatistics] = {}
        self._keep = keep
        self._channels_first = False
        self._lock = threading.Lock()  # Replicas on several GPUs run in threads.
        self._is_validating: Callable[[nn.Module], bool] = lambda _: False

    def leave_out_validation(self) -> None:
        """A user's loop may validate between two steps, without gradients or in eval mode."""
        training = {module for module in self.names if module.training}
        self._is_validating = lambda module: (
            not torch.is_grad_enabled() or (module in training and not module.training)
        )

    def hook(self, modules: list[nn.Module], hooks: ExitStack, *, real: bool = True) -> None:
        for module in modules:
            # A replica calls the hook with itself, so the original is bound here.
            def see(_: Any, __: Any, output: Any, module: nn.Module = module) -> None:
                if torch.compiler.is_compiling() or (real and self._is_validating(module)):
                    return
                if _is_real_pass() == real:
                    self._see(module, output)

            hooks.enter_context(module.register_forward_hook(Unsaved(see)))

    def shadow(self, module: nn.Module, eager: nn.Module, hooks: ExitStack) -> None:
        """Before each call of `module`, dry-run `eager` with hooks that the call never sees."""
        parts = [part for part in eager.modules() if part in self.names]

        def dry_run(args: Any, kwargs: Any) -> None:
            # The real call must be the one that creates lazy layers.
            if not _is_real_pass() or has_lazy_tensors(eager) or self._is_validating(unwrap(eager)):
                return
            with self._harmless(), ExitStack() as inner:
                self.hook(parts, inner, real=False)
                with Sandbox(eager).run(), torch.no_grad():
                    args, kwargs = trees.map_tensors(Tensor.clone, (args, kwargs))
                    call_uncompiled(eager, *args, **kwargs)

        hooks.enter_context(before_each_call(module, dry_run))

    def _see(self, module: nn.Module, output: Any) -> None:
        if module not in self.names:
            return
        with self._harmless(), self._lock:
            if isinstance(module, _CHANNELS_FIRST + _CHANNELS_LAST):
                self._channels_first = isinstance(module, _CHANNELS_FIRST)
            leaves = (x.data if isinstance(x, PackedSequence) else x for x in trees.leaves(output))
            floats = (x for x in leaves if is_dense(x) and x.is_floating_point() and x.numel())
            if (tensor := next(floats, None)) is None:
                return
            name = self.names[module]
            if name not in self.statistics:
                self.statistics[name] = ActivationStatistics(module, keep=self._keep)
            is_image = tensor.ndim > 3 and not isinstance(module, _CHANNELS_LAST)
            self.statistics[name].add(tensor, channels_first=self._channels_first or is_image)


def _is_real_pass() -> bool:
    """Not a probe, nor the second pass that activation checkpointing makes during backward."""
    return not in_sandbox() and backward_pass_id() == -1
