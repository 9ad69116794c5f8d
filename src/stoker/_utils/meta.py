"""Giving memory to a model that was built on the meta device."""

import math
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from stoker._compat.modules import buffer_table, is_persistent_buffer, library_initialiser
from stoker._compat.tensors import write_count
from stoker._errors import InvalidStateError
from stoker._utils.devices import choose_device
from stoker._utils.shards import local_part

_allocated: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give memory to the tensors on the meta device. Each stays the same object.

    They hold NaN, so that `require_weights` can tell which ones nothing has loaded.
    """
    for module in model.modules():
        buffers = {k: x for k, x in buffer_table(module).items() if x is not None and x.is_meta}
        computed = [key for key in buffers if not is_persistent_buffer(module, key)]
        saved = [x for key, x in buffers.items() if key not in computed]
        for tensor in (*module.parameters(recurse=False), *saved):
            if tensor.is_meta:
                _allocated.add(module)
                mesh = getattr(tensor, "device_mesh", None)
                own = device if mesh is None else choose_device(mesh.device_type)
                torch.utils.swap_tensors(tensor, _blank(tensor, own))
        if computed:
            _allocated.add(module)
            _compute_buffers(model, module, computed, device)


def _blank(tensor: Tensor, device: torch.device) -> Tensor:
    blank = torch.empty_like(tensor, device=device, requires_grad=False)
    local_part(blank).fill_(math.nan if blank.is_floating_point() else 0)
    if isinstance(tensor, nn.Parameter):
        blank = nn.Parameter(blank, tensor.requires_grad)
    vars(blank).update(vars(tensor))
    return blank


def _compute_buffers(
    model: nn.Module, module: nn.Module, keys: list[str], device: torch.device
) -> None:
    """No checkpoint holds these. One that its module cannot compute again stays where it is."""
    table = buffer_table(module)
    before = {key: table[key] for key in keys}
    table.update(blanks := {key: _blank(old, device) for key, old in before.items()})
    writes = {key: write_count(blank) for key, blank in blanks.items()}
    # An initializer would also draw the module's weights, and hide that they were never loaded.
    if next(module.parameters(recurse=False), None) is None:
        with torch.no_grad():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]
            elif initialise := library_initialiser(model):
                initialise(module)
    for key, blank in blanks.items():
        if table[key] is blank and write_count(blank) == writes[key]:
            table[key] = before[key]


def allocated_tensors(modules: Iterable[nn.Module]) -> dict[str, Tensor]:
    """Those of the modules that were on the meta device, by name."""
    return {
        f"{path}.{key}".lstrip("."): x
        for root in (modules if _allocated else ())
        for path, module in root.named_modules()
        if module in _allocated
        for key, x in (*module.named_parameters(recurse=False), *module.named_buffers("", False))
    }


def missing_weights(modules: Iterable[nn.Module]) -> list[str]:
    """The names of the tensors that were on the meta device, and still have no values here."""
    return [
        name
        for root in modules
        for name, x in allocated_tensors([root]).items()
        if x.is_meta or ((own := local_part(x)).numel() and own.isnan().all())
    ]


def no_weights_error(names: list[str]) -> InvalidStateError:
    more = f" and {len(names) - 1} more have" if names[1:] else " has"
    return InvalidStateError(
        f"The model was built on the meta device, and {names[0]!r}{more} no values. Call "
        "load_weights(model, folder) after shard_model, or initialize the weights there, as with "
        "reset_parameters(). No file holds a buffer with persistent=False: assign it again."
    )
