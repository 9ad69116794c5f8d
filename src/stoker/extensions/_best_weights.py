"""Copies of weights that wait on the host, for the score that they earned."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from stoker._algorithms.base import Algorithm
from stoker._loop.extension import TrainingExtension, by_name
from stoker._utils.modules import parameters_and_buffers, plain_name


def on_host(state: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: x.detach().to("cpu", copy=True) if isinstance(x, Tensor) else copy.deepcopy(x)
        for name, x in state.items()
    }


def modules_by_extension(extensions: Iterable[TrainingExtension]) -> dict[str, nn.Module]:
    """Each extension's `module`, under the name that the extension has in a checkpoint."""
    modules = {name: getattr(each, "module", None) for name, each in by_name(extensions).items()}
    return {name: module for name, module in modules.items() if isinstance(module, nn.Module)}


def tensors_beside_model(algorithm: Algorithm) -> dict[str, Tensor]:
    """What else the algorithm learns, such as an evaluator's temperature."""
    names: dict[Tensor, str] = {}
    for path, module in algorithm.find_parts(nn.Module).items():
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            names.setdefault(tensor, f"{path}.{plain_name(module, name)}")
    for path, optimizer in algorithm.find_parts(Optimizer).items():
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        for index, parameter in enumerate(parameters):
            names.setdefault(parameter, f"{path}[{index}]")
    own = set(parameters_and_buffers([algorithm.model]))
    return {name: x for x, name in names.items() if x not in own and not nn.parameter.is_lazy(x)}
