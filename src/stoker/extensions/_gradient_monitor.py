"""The size of each parameter's gradient and update."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stoker._algorithms.gradient_descent import GradientDescent
from stoker._algorithms.optimizers import parameters_of
from stoker._parallel import ranks
from stoker._parallel.mesh import count_holders
from stoker._utils.shards import local_part
from stoker.extensions._monitoring import Sample, StepMonitor


class GradientMonitor(StepMonitor):
    """Logs the gradient norms and update sizes of one step, by default the last of each epoch.

    `grads/<parameter>/norm` and `grads/total/norm` are unscaled, and measured before clipping.
    `updates/<parameter>/ratio` is the norm of the parameter's change, divided by the parameter's
    norm before the step. If the run has a `TensorBoard` extension, that also gets histograms of the
    gradients.

    Args:
        histograms: If true, also log `grads/<parameter>/histogram`, which the viewer draws over
            time.
        name: The extension's name, by default that of its class.
        **triggers: When to fire, as described under `SimpleExtension`.
    """

    def __init__(
        self, *, histograms: bool = False, name: str | None = None, **triggers: Any
    ) -> None:
        super().__init__(name=name, **triggers)
        self._logs_histograms = histograms

    def _watch_step(self, hooks: ExitStack) -> Callable[[], Sample]:
        algorithm = self.main_loop.algorithm
        draws = bool(self._boards()) or (self._logs_histograms and ranks.is_main())
        norms: dict[Tensor, float] = {}
        copies: dict[Tensor, Tensor] = {}

        def measure(gradients: Mapping[Tensor, Tensor]) -> None:
            with self._harmless():
                for parameter, gradient in gradients.items():
                    gradient = local_part(gradient)
                    values = gradient.coalesce().values() if gradient.is_sparse else gradient
                    norms[parameter] = _norm(values)
                    if draws:
                        copies[parameter] = values.detach().to("cpu", copy=True)

        hooks.enter_context(algorithm.register_gradient_hook(measure))
        optimizers = algorithm.find_parts(Optimizer).values()
        # An algorithm of the user's may unfreeze parameters within its step.
        held = {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
        if type(algorithm) is GradientDescent:
            held = set()
        before = {
            # This takes no memory from a GPU.
            parameter: local_part(parameter).detach().to("cpu", copy=True)
            for parameter in self._parameters().values()
            if parameter.requires_grad or parameter in held
        }

        def finish() -> Sample:
            parameters = self._parameters()
            if not (optimizers or norms):  # The algorithm updates its weights by hand.
                measure({p: p.grad for p in parameters.values() if p.grad is not None})
            sizes, changes = {}, {}
            for parameter in parameters.values():
                old = before.pop(parameter, None)
                if old is not None and (parameter.requires_grad or parameter in norms):
                    sizes[parameter] = _norm(old)
                    changes[parameter] = _norm(old.sub_(local_part(parameter).detach().cpu()))
            if self._is_sharded:
                for table in (norms, sizes, changes):
                    _join_shards(table)
            values = {"grads/total/norm": math.hypot(*norms.values())} if norms else {}
            for name, parameter in parameters.items():
                if parameter in norms:
                    values.setdefault(f"grads/{name}/norm", norms[parameter])
                if size := sizes.get(parameter):
                    values[f"updates/{name}/ratio"] = changes[parameter] / size
            return values, {f"grads/{n}": copies[p] for n, p in parameters.items() if p in copies}

        return finish


def _join_shards(norms: dict[Tensor, float]) -> None:
    """Turn the norms of this rank's shards into those of the whole tensors."""
    everyone = ranks.all_gather(list(norms.values()))
    for parameter, *parts in zip(list(norms), *everyone, strict=True):
        norms[parameter] = math.hypot(*parts) / math.sqrt(count_holders(parameter))


def _norm(tensor: Tensor) -> float:
    """In pieces, as one float32 sum of millions of squares drifts, and a float16 one overflows."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    pieces = tensor.detach().reshape(-1).split(1 << 18)
    norms = [torch.linalg.vector_norm(piece, dtype=dtype) for piece in pieces]
    return math.hypot(*torch.stack(norms).tolist())
