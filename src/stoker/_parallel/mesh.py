"""How a sharded model lies over the ranks, and the set-ups that cannot work."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stoker._compat.fsdp import units_of
from stoker._compat.tensors import is_flat_shard, is_sharded
from stoker._errors import InvalidStateError, InvalidValueError, warn
from stoker._parallel import ranks
from stoker._utils.meta import allocated_tensors, missing_weights, no_weights_error
from stoker._utils.modules import parameters_and_buffers
from stoker._utils.shards import box_of, local_part

ALL_RANKS = "the model is sharded, so all ranks must run each of its passes together."
_COMPARED_VALUES = 16


def data_ranks(modules: Sequence[nn.Module]) -> list[int]:
    """This rank, and those that hold the other slices of its batches.

    FSDP2's mesh shares out the data. Along any other dimension, ranks work on the same slice.
    """
    units = [unit for module in modules for unit in units_of(module)]
    groups = {tuple(sorted(unit.mesh.mesh.flatten().tolist())) for unit in units}
    if len(groups) > 1:
        raise InvalidValueError(
            "The model's parts are sharded over different sets of ranks, so Stoker cannot tell "
            "how to split the batches. Give every call of fully_shard the same mesh."
        )
    if any(unit.divisor is not None for unit in units):
        raise InvalidValueError(
            "Stoker weighs each rank's gradients itself. Leave out set_gradient_divide_factor."
        )
    group = list(groups.pop()) if groups else [dist.get_rank()]
    reduced = {parameter for unit in units for parameter in unit.parameters}
    for tensor in filter(is_sharded, parameters_and_buffers(modules)):
        _require_usable(tensor, len(group), tensor in reduced)
    return group


def _require_usable(tensor: Any, data_size: int, is_reduced: bool) -> None:
    mesh = tensor.device_mesh
    if not tensor.is_meta and tensor.device.type != mesh.device_type:
        raise InvalidValueError(
            "Stoker cannot train with FSDP2's CPU offloading. Leave out offload_policy."
        )
    is_alone = data_size == 1 and mesh.size() == dist.get_world_size()
    if tensor.requires_grad and not (is_reduced or is_alone):
        raise InvalidValueError(
            "The model has tensor-parallel parameters that FSDP2 does not manage, so nothing would "
            "add up their gradients over the rest of the mesh. After parallelize_module, call "
            "fully_shard(model, mesh=mesh['dp']) with the mesh's data dimension."
        )


def refuse_old_fsdp(modules: Iterable[nn.Module]) -> None:
    if any(map(is_flat_shard, parameters_and_buffers(modules))):
        raise InvalidValueError(
            "The model is wrapped in FullyShardedDataParallel, the first FSDP. Use "
            "stoker.shard_model(model), or torch.distributed.fsdp.fully_shard."
        )


def require_weights(modules: Sequence[nn.Module]) -> None:
    """All ranks call it."""
    if names := ranks.first_of_all(missing_weights(modules)):
        raise no_weights_error(names)
    if ranks.world_size() > 1:
        _warn_of_equal_shards(allocated_tensors(modules))


def _warn_of_equal_shards(named: Mapping[str, Tensor]) -> None:
    """On a CPU each rank draws its shard from its own generator, and all are seeded alike."""
    own = {}
    for name, tensor in named.items():
        first = local_part(tensor).detach().flatten()[:_COMPARED_VALUES]
        if is_sharded(tensor) and first.is_cpu and len(set(values := first.tolist())) > 2:
            own[name] = (box_of(tensor), values)
    main, *others = ranks.all_gather(own)
    equal = [
        name
        for name, (box, values) in main.items()
        if any(name in each and each[name][0] != box and each[name][1] == values for each in others)
    ]
    if equal and ranks.is_main():
        warn(
            f"The shards of {equal[0]!r} repeat each other, because the ranks have drawn them from "
            "one seed. On CPUs, call torch.manual_seed with a different seed for each shard "
            "before you initialize the weights, or build the model on the CPU and then shard it."
        )


def count_holders(tensor: Any) -> int:
    """How many ranks hold the same values of it as this one."""
    if not is_sharded(tensor):
        return dist.get_world_size()
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return dist.get_world_size() // math.prod(n for n, how in sizes if not how.is_replicate())


def differing_copies(named: Mapping[str, Tensor]) -> tuple[int, int, list[str]] | None:
    """Two ranks that should hold the same values, and the names that differ. All ranks call it."""
    own = {(name, box_of(x)): _checksum(local_part(x)) for name, x in named.items()}
    first: dict[Any, tuple[int, int]] = {}
    for rank, checksums in enumerate(ranks.all_gather(own)):
        differing = collections.defaultdict(list)
        for key, checksum in checksums.items():
            holder, expected = first.setdefault(key, (rank, checksum))
            if checksum != expected:
                differing[holder].append(key[0])
        for holder, names in differing.items():
            return holder, rank, names
    return None


def _checksum(parameter: Tensor) -> int:
    """A sum of the bits, which no order of adding can change."""
    bits = parameter.detach().reshape(-1).contiguous()
    kind = torch.int32 if bits.itemsize % 4 == 0 else torch.uint8
    return int(bits.view(kind).sum(dtype=torch.int32)) if bits.numel() else 0


def require_all_ranks() -> None:
    if ranks.is_alone():
        raise InvalidStateError(
            f"One rank cannot do this alone: {ALL_RANKS} Leave out local=True, or the extension's "
            "main_process_only."
        )
