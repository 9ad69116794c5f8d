"""A batch's parts by name, and the file that keeps them."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from stoker._data.examples import Indices
from stoker._parallel import ranks
from stoker._reports.atomic_write import replacing
from stoker._run.values import to_plain


def named_parts(node: Any, name: str = "batch") -> Iterator[tuple[str, Any]]:
    """Each leaf, under the expression that gets it, such as `batch['image']`."""
    if isinstance(node, Mapping):
        children = {f"{name}[{key!r}]": child for key, child in node.items()}
    elif hasattr(node, "_fields"):
        children = {f"{name}.{field}": getattr(node, field) for field in node._fields}
    elif isinstance(node, tuple | list) and not all(isinstance(x, str | int | float) for x in node):
        children = {f"{name}[{index}]": child for index, child in enumerate(node)}
    elif dataclasses.is_dataclass(node):
        children = {f"{name}.{f.name}": getattr(node, f.name) for f in dataclasses.fields(node)}
    elif hasattr(node, "to") and not isinstance(node, Tensor):  # It is the user's batch class.
        fields = node.to_dict() if hasattr(node, "to_dict") else vars(node)
        children = {f"{name}.{field}": child for field, child in fields.items()}
    else:
        yield name, node
        return
    for path, child in children.items():
        yield from named_parts(child, path)


def encode(batch: Any, indices: Indices | None, extras: Mapping[str, Tensor]) -> bytes:
    """Tensors go into a safetensors file, other values into its metadata."""
    tensors, values = dict(extras), {}
    if indices is not None:
        tensors["indices"] = torch.tensor(indices)
    for name, part in named_parts(batch):
        if isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
            part = torch.from_numpy(part.copy())
        if not isinstance(part, Tensor):
            values[name] = to_plain(part)
        elif part.is_nested:
            tensors |= {f"{name}[{index}]": row for index, row in enumerate(part.unbind())}
        elif part.layout != torch.strided:
            part = part.to_sparse_coo().coalesce()
            tensors |= {f"{name}.indices()": part.indices(), f"{name}.values()": part.values()}
            values[f"{name}.shape"] = list(part.shape)
        else:
            tensors[name] = torch.view_as_real(part.resolve_conj()) if part.is_complex() else part
    copies = {name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}
    return safetensors.torch.save(copies, {"values": json.dumps(values)})


def save(content: bytes, folder: Path, step: int) -> Path:
    suffix = f"-process-{ranks.rank()}" if ranks.world_size() > 1 else ""
    file = folder / f"step-{step:08}{suffix}.safetensors"
    with replacing(file) as scratch:
        scratch.write_bytes(content)
    return file
