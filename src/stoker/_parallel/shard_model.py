"""Applying FSDP2 to a model, and to copies of one."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stoker._compat.fsdp import copy_without_fsdp, is_fsdp, units_of
from stoker._compat.modules import is_batch_norm
from stoker._compat.tensors import is_sharded, is_view
from stoker._errors import InvalidTypeError, InvalidValueError, require_choice, require_count
from stoker._parallel import ranks
from stoker._utils.devices import CPU, choose_device
from stoker._utils.meta import allocate
from stoker._utils.modules import has_lazy_tensors, load_plain_state_dict, plain_state_dict
from stoker._utils.shards import has_shards, reshard

Model = TypeVar("Model", bound=nn.Module)
_Blocks = Iterable[nn.Module | type[nn.Module]] | type[nn.Module] | None


def shard_model(
    model: Model, blocks: _Blocks = None, replicas: int = 1, *, precision: str = "fp32"
) -> Model:
    """Shard a model across the ranks of `torchrun` with FSDP2, in place, and return it.

    Call it on every rank, before you build the optimizer. In a single process, the model is not
    sharded. For a model on the meta device, Stoker allocates the shards, and `load_weights` or a
    resume then fills them.

    Args:
        model: The module to shard.
        blocks: The submodules, or classes of submodules, whose weights are gathered one at a time.
            By default they are the repeated layers. Every rank must run each block in every forward
            pass.
        replicas: The number of copies of the model, each sharded over its share of the ranks
            (hybrid sharding).
        precision: `"bf16"` gathers the weights in bfloat16. Shards and gradients keep their dtype.

    Example:
        ```python
        model = shard_model(Transformer())
        optimizer = torch.optim.AdamW(model.parameters())
        ```
    """
    if not isinstance(model, nn.Module):
        raise InvalidTypeError(f"shard_model takes an nn.Module, not a {type(model).__name__}.")
    replicas = require_count("replicas", replicas)
    require_choice("precision", precision, ("fp32", "bf16"))
    chosen = _default_blocks(model) if blocks is None else _named_blocks(model, blocks)
    ranks.join()
    if (size := ranks.world_size()) == 1:
        allocate(model, choose_device("auto"))
        return model
    _require_shardable(model, size, replicas)
    _require_suitable_layers(model, chosen, precision)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    device = choose_device("cuda") if "nccl" in dist.get_backend_config() else CPU
    ranks.require_own_gpu(device)
    if replicas == 1:
        mesh = init_device_mesh(device.type, (size,), mesh_dim_names=("shard",))
    else:
        shape, names = (replicas, size // replicas), ("replicate", "shard")
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)
    policy = MixedPrecisionPolicy()
    if precision == "bf16":
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    scalars = {each for each in model.parameters() if not each.ndim}  # FSDP2 cannot cut these.
    modules: list[nn.Module] = [*chosen, model]
    for module in modules:
        _take_from_main(module, device)
        module.register_forward_hook(_without_view)
        fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=scalars)
    allocate(model, device)
    return model


def _require_shardable(model: nn.Module, size: int, replicas: int) -> None:
    if size % replicas:
        raise InvalidValueError(f"replicas={replicas} must divide the number of ranks, {size}.")
    if has_shards([model]):
        raise InvalidValueError("The model is sharded already, so it needs no shard_model.")
    if has_lazy_tensors(model):
        raise InvalidValueError(
            "A lazy module has no weights to shard yet. Run the model once, or give it its sizes."
        )
    own = [(x.shape, x.dtype, x.is_meta) for x in (*model.parameters(), *model.buffers())]
    if any(other != own for other in ranks.all_gather(own)):
        raise InvalidValueError(
            "The ranks have built different models. Build the same one on each. To spare memory, "
            "build it on the meta device on all of them, and then call load_weights."
        )
    if type(model).forward is nn.Module.forward:
        raise InvalidValueError(
            f"A {type(model).__name__} has no forward, in which FSDP2 would gather its weights. "
            "Call shard_model on each module that is called."
        )


def _require_suitable_layers(model: nn.Module, blocks: list[nn.Module], precision: str) -> None:
    """FSDP2 would fail on these only in the first step, and would not name the layer."""
    tied = set(blocks).difference(_untied(model, blocks))
    for name, layer in model.named_modules():
        if layer in tied:
            raise InvalidValueError(
                f"{name!r} shares a weight with another part of the model, so it cannot be "
                "gathered by itself. Leave it out of blocks."
            )
        trains = any(each.requires_grad for each in layer.parameters(recurse=False))
        if trains and isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            raise InvalidValueError(
                f"FSDP2 cannot reduce the sparse gradients of {name!r}. Pass it sparse=False."
            )
        has_statistics = is_batch_norm(layer) and layer.affine and layer.track_running_stats
        if has_statistics and precision == "bf16" and layer.weight.dtype != torch.bfloat16:
            raise InvalidValueError(
                f"The BatchNorm {name!r} cannot have bfloat16 weights beside its running "
                "statistics. Pass precision='bf16' only to GradientDescent, not to shard_model."
            )


def _take_from_main(module: nn.Module, device: torch.device) -> None:
    """One block at a time goes to the device, so that no GPU holds the whole model."""
    tensors = [x for x in (*module.parameters(), *module.buffers()) if not x.is_meta]
    for tensor in (whole := [x for x in tensors if not is_sharded(x)]):
        tensor.data = tensor.data.to(device)
    ranks.broadcast_from_main(whole)


def _without_view(module: nn.Module, args: Any, output: Any) -> Any:
    """A write in place to a view would drop the hook by which FSDP2 gathers for backward."""
    is_risky = isinstance(output, Tensor) and output.requires_grad and is_view(output)
    return output.clone() if is_risky else output


def _default_blocks(model: nn.Module) -> list[nn.Module]:
    """One that shares a weight with another part stays with the model's other weights.

    So does a BatchNorm, which could not be synchronized with the class that FSDP2 gives it.
    """
    return _untied(model, [x for x in _repeated_layers(model) if not is_batch_norm(x)])


def _untied(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    uses = collections.Counter(p for _, p in model.named_parameters(remove_duplicate=False))

    def is_separate(block: nn.Module) -> bool:
        own = collections.Counter(p for _, p in block.named_parameters(remove_duplicate=False))
        return all(uses[parameter] == count for parameter, count in own.items())

    return list(filter(is_separate, blocks))


def _repeated_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules with weights that have a sibling of their class in a container."""
    children = [x for x in module.children() if next(x.parameters(), None) is not None]
    is_container = isinstance(module, nn.ModuleList | nn.Sequential)
    counts = collections.Counter(map(type, children if is_container else ()))
    for child in children:
        if counts[type(child)] > 1 and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from _repeated_layers(child)


def _named_blocks(model: nn.Module, blocks: Any) -> list[nn.Module]:
    """Inner ones come first, as FSDP2 needs."""
    parts = [part for part in model.modules() if part is not model]
    is_several = isinstance(blocks, Iterable) and not isinstance(blocks, str)
    chosen: set[nn.Module] = set()
    for block in blocks if is_several else [blocks]:
        is_class = isinstance(block, type)
        found = [x for x in parts if (isinstance(x, block) if is_class else x is block)]
        if not found:
            what = block.__name__ if is_class else f"this {type(block).__name__}"
            raise InvalidValueError(
                f"blocks must list modules within the model, or their classes, and {what} is "
                "neither."
            )
        chosen.update(found)
    return [part for part in reversed(parts) if part in chosen]


def sharded_copy(model: nn.Module) -> nn.Module:
    """A deep copy that is sharded as the model is. No weight is gathered for it."""
    from torch.distributed.fsdp import fully_shard

    reshard([model])
    allocate(model, CPU)
    units = units_of(model)
    shards = {p: unit.mesh.ndim for unit in units for p in unit.parameters}
    blanks = {p: _before_fsdp(p, dimensions) for p, dimensions in shards.items()}
    memo: dict[int, Any] = {id(p): blank for p, blank in blanks.items()}
    copy = copy_without_fsdp(model, memo)
    placements = {blanks[p]: _fsdp_placement(p, dimensions) for p, dimensions in shards.items()}
    others = set(copy.parameters()) - placements.keys()
    calls = {unit.modules[0]: (unit.modules, unit) for unit in units}
    grouped = {module for unit in units for module in unit.modules}
    # A sharded module without weights of its own is still the root of those within it.
    calls |= {x: ([x], units[0]) for x in model.modules() if is_fsdp(x) and x not in grouped}
    order = {module: place for place, module in enumerate(model.modules())}
    for first in sorted(calls, key=order.__getitem__, reverse=True):
        modules, unit = calls[first]
        copies = [memo[id(module)] for module in modules]
        fully_shard(
            copies if copies[1:] else copies[0],
            mesh=unit.mesh,
            mp_policy=unit.precision,
            shard_placement_fn=placements.get,
            ignored_params=others,
        )
    allocate(copy, CPU)
    load_plain_state_dict(copy, plain_state_dict(model))
    return copy


def _before_fsdp(parameter: Any, dimensions: int) -> nn.Parameter:
    """It is on the meta device. FSDP2 has put its mesh's dimensions before any others."""
    from torch.distributed.tensor import distribute_tensor

    blank = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
    if (mesh := parameter.device_mesh).ndim > dimensions:
        rest, placements = mesh[mesh.mesh_dim_names[dimensions:]], parameter.placements[dimensions:]
        blank = distribute_tensor(blank, rest, placements, src_data_rank=None)
    return nn.Parameter(blank, parameter.requires_grad)


def _fsdp_placement(parameter: Any, dimensions: int) -> Any:
    from torch.distributed.tensor import Shard

    return Shard(getattr(parameter.placements[dimensions - 1], "dim", 0))
