"""An algorithm's modules, parameters and optimizers, under the names that findings use."""

from torch import Tensor, nn
from torch.optim import Optimizer

from stoker._algorithms.base import Algorithm
from stoker._algorithms.updater import Updater
from stoker._utils.modules import plain_name
from stoker.doctor._module_names import join
from stoker.evaluation import Pipeline


class ModelIndex:
    """An algorithm's modules and parameters, under the names that findings use.

    Attributes:
        model: the algorithm's model.
        optimizers: those that the algorithm holds in its attributes.
        is_adversarial: it has several losses, which may be a game's scores and need not fall.
        module_names: each module's name. Outside `model`, it starts with the algorithm's attribute.
        parameter_names: each parameter's name, likewise.
        modules_by_name: the inverse of `module_names`. The name of `model` is `""`.
        names_in_model: the names of the modules and parameters that lie within `model`.
    """

    def __init__(self, algorithm: Algorithm) -> None:
        self.model = algorithm.model
        self.optimizers = list(algorithm.find_parts(Optimizer).values())
        shared = sum(len(each.optimizers) - 1 for each in algorithm.find_parts(Updater).values())
        self.is_adversarial = len(self.optimizers) - shared > 1
        self.module_names: dict[nn.Module, str] = {}
        self.parameter_names: dict[Tensor, str] = {}
        self._add("", self.model)
        self.names_in_model = {*self.module_names.values(), *self.parameter_names.values()} - {""}
        for path, module in algorithm.find_parts(nn.Module).items():
            self._add(path, module.model if isinstance(module, Pipeline) else module)
        self.modules_by_name = {name: module for module, name in self.module_names.items()}

    def _add(self, prefix: str, root: nn.Module) -> None:
        if root in self.module_names:
            return
        for path, module in root.named_modules():
            name = join(prefix, plain_name(root, path))
            self.module_names.setdefault(module, name)
            for attribute, parameter in module.named_parameters(recurse=False):
                self.parameter_names.setdefault(parameter, join(name, attribute))
