"""An optimizer's fused kernel."""

import functools
from typing import Any, cast

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from stoker._algorithms.denormals import momenta_of
from stoker._algorithms.optimizers import align_state, parameters_of
from stoker._algorithms.tuning.benchmark import agree, timed
from stoker._compat.optim import has_faulty_fused_kernel

_FUSABLE = (optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad)  # A subclass may step otherwise.
_SAMPLE_ELEMENTS = 2**22


class Fusing:
    """The fused kernels of all those optimizers that have one."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._each = {optimizer: _FusedKernel(optimizer) for optimizer in optimizers}

    def candidates(self) -> list[Optimizer]:
        return [optimizer for optimizer, kernel in self._each.items() if kernel.applies()]

    def switch(self, on: bool) -> None:
        for kernel in self._each.values():
            kernel.switch(on)

    def guard(self) -> None:
        for kernel in self._each.values():
            kernel.guard()


class _FusedKernel:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._on = False

    def applies(self) -> bool:
        """Whether the optimizer has such a kernel, and its user has left the choice open."""
        if type(self._optimizer) not in _FUSABLE or has_faulty_fused_kernel(self._optimizer):
            return False
        return all(
            group.get("fused", False) is None
            and group.get("foreach") is None
            and not group.get("differentiable")
            for group in self._optimizer.param_groups
        )

    def switch(self, on: bool) -> None:
        if on == self._on or (on and not self.applies()):
            return
        self._on = on
        for group in self._optimizer.param_groups:
            group["fused"] = on or None
            for parameter in group["params"]:
                # Fused kernels count their steps on the device, the others on the host.
                if "step" in (state := self._optimizer.state.get(parameter, {})):
                    place = parameter.device if on or group.get("capturable") else "cpu"
                    state["step"] = state["step"].to(place)
        align_state(self._optimizer)

    def guard(self) -> None:
        """Before each step: a group whose gradients the kernel cannot take steps the usual way."""
        if self._on:
            for group in self._optimizer.param_groups:
                group["fused"] = self._suits(group) or None

    def _suits(self, group: dict[str, Any]) -> bool:
        stepping = [parameter for parameter in group["params"] if parameter.grad is not None]
        for parameter in stepping:
            gradient = parameter.grad
            if gradient.is_sparse or not gradient.is_floating_point():
                return False
            if gradient.stride() != parameter.stride():
                if torch.empty_like(parameter).stride() != parameter.stride():
                    return False  # The parameter is a view with gaps.
                parameter.grad = torch.empty_like(parameter).copy_(gradient)
        if group.get("momentum"):  # Fused SGD starts the momentum of all parameters at once.
            state = self._optimizer.state
            return len({state.get(p, {}).get("momentum_buffer") is None for p in stepping}) < 2
        return True


class ProxyOptimizer:
    """An optimizer like the user's, on stand-ins of at most `_SAMPLE_ELEMENTS` in all."""

    def __init__(self, optimizer: Optimizer, *, fused: bool) -> None:
        trained = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
        share = min(1.0, _SAMPLE_ELEMENTS / max(1, sum(tensor.numel() for tensor in trained)))
        generator = torch.Generator().manual_seed(0)

        def proxy(parameter: Tensor) -> Tensor:
            size = max(1, int(parameter.numel() * share))
            values = torch.rand(size, generator=generator, device="cpu").add_(0.5).to(parameter)
            weight = values * 1e-3
            weight.grad = values
            return weight

        groups = [
            {name: value for name, value in group.items() if name != "param_names"}
            | {"params": [proxy(p) for p in group["params"] if p.requires_grad]}
            | {"fused": fused or None, "lr": 1e-3}  # A warm-up may start at 0.
            for group in optimizer.param_groups
        ]
        self._optimizer = type(optimizer)(groups, lr=1e-3, fused=fused or None)  # type: ignore[call-arg]
        self.weights = parameters_of(self._optimizer)
        self.seconds = functools.partial(timed, self._optimizer.step, self.weights[0].device)
        self._optimizer.step()  # The first step creates the state, and is not timed.

    def idle(self, momentum: float) -> "ProxyOptimizer":
        """Take the gradient from half of the weights, as dead units do, and set their momentum."""
        for weight in self.weights:
            cast(Tensor, weight.grad)[::2] = 0
        for tensor in momenta_of(self._optimizer):
            tensor[::2] = momentum
        return self

    def agrees_with(self, other: "ProxyOptimizer") -> bool:
        tolerance = 1e-4 if min(tensor.itemsize for tensor in self.weights) >= 4 else 5e-2
        return agree(self.weights, other.weights, tolerance)
