"""Getting an algorithm ready to train on this rank."""

import torch
from torch import nn

from stoker._algorithms.base import Algorithm
from stoker._algorithms.placement import modules_of
from stoker._algorithms.updater import Updater
from stoker._errors import InvalidTypeError, InvalidValueError, warn
from stoker._parallel import ranks
from stoker._parallel.base import Parallelism, ddp_wrappers
from stoker._parallel.choosing import choose_parallelism
from stoker._utils.devices import device_of
from stoker._utils.shards import has_shards


def prepare_ranks(algorithm: Algorithm) -> tuple[Parallelism, list[nn.Module], torch.device]:
    """Join the other ranks. The result also has the algorithm's modules and the model's device."""
    _require_own_accumulation(algorithm)
    ranks.join()
    modules = list(algorithm.find_parts(nn.Module).values())
    with_evaluators = (each for module in modules for each in modules_of(module))
    syncs_batch_norm = all(each.sync_batch_norm for each in algorithm.find_parts(Updater).values())
    parallelism = choose_parallelism(with_evaluators, syncs_batch_norm)
    if parallelism.data_size > 1:
        _require_reduced_gradients(algorithm, modules)
    ranks.require_own_gpu(device := device_of(algorithm.model))
    parallelism.prepare(modules)
    return parallelism, modules, device


def _require_own_accumulation(algorithm: Algorithm) -> None:
    for path, updater in algorithm.find_parts(Updater).items():
        if updater.accumulate > 1 and "." in path:
            raise InvalidValueError(
                f"`{path.rpartition('.')[0]}` has accumulate={updater.accumulate}, but the loop "
                f"gives {type(algorithm).__name__} one batch a step. Use larger batches, and "
                "micro_batch_size to split them into micro-batches: the update is the same."
            )


def _require_reduced_gradients(algorithm: Algorithm, modules: list[nn.Module]) -> None:
    if not modules or algorithm.find_parts(Updater):
        return
    if has_shards(modules):
        raise InvalidTypeError(
            f"{type(algorithm).__name__} has no GradientDescent, which a sharded model needs to "
            "weigh the ranks' slices and to keep their passes in step. Build it from those."
        )
    if not ddp_wrappers(modules):
        raise InvalidTypeError(
            f"{type(algorithm).__name__} has no GradientDescent, so each process would train a "
            "model of its own. Build it from GradientDescents, or wrap its model in "
            "DistributedDataParallel."
        )
    if ranks.is_main():
        warn(
            f"{type(algorithm).__name__} reduces its own gradients, and DistributedDataParallel "
            "weighs all processes the same. An update is the whole batch's only if the batch "
            "divides evenly among them."
        )
