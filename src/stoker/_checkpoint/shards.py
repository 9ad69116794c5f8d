"""The sharded tensors of a checkpoint: which rank writes which part, and reading any part back.

The files have the layout of `torch.distributed.checkpoint`'s safetensors writer. That writer is not
used, because it first builds each file in memory.
"""

import collections
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stoker._errors import InvalidStateError, RunFolderError
from stoker._parallel import ranks
from stoker._utils.shards import Box, box_of, filled_like, layout_of, local_part


def file_name(rank: int) -> str:
    return f"shard-{rank:05}.safetensors"


def share_out(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The index of all ranks' shards, and those that this rank writes. All ranks call it.

    Of several ranks that hold the same shard, the first writes it.
    """
    kinds = {name: (x.shape, layout_of(x)) for name, x in tensors.items()}
    # Working out a box is slow, and a model's blocks repeat a few kinds of tensor.
    boxes = {kind: box_of(tensors[name]) for kind, name in {k: n for n, k in kinds.items()}.items()}
    own = {name: (boxes[kind], *kind, str(tensors[name].dtype)) for name, kind in kinds.items()}
    index: dict[str, Any] = {}
    writers: dict[str, dict[Box, int]] = collections.defaultdict(dict)
    for rank, described in enumerate(ranks.all_gather(own)):
        for name, (box, shape, layout, dtype) in described.items():
            index.setdefault(name, {"shape": list(shape), "dtype": dtype[6:], "layout": layout})
            if math.prod(box.sizes):
                writers[name].setdefault(box, rank)
    for name, entry in index.items():
        entry["parts"] = [[rank, *map(list, box)] for box, rank in writers[name].items()]
        if sum(math.prod(box.sizes) for box in writers[name]) != math.prod(entry["shape"]):
            raise InvalidStateError(
                f"Cannot save {name}: it is sharded, and not all ranks have given their shards."
            )
    mine = [name for name, (box, *_) in own.items() if writers[name].get(box) == ranks.rank()]
    return index, {name: local_part(tensors[name]) for name in mine}


def file_metadata(index: Mapping[str, Any], rank: int) -> dict[str, str]:
    """What `torch.distributed.checkpoint.HuggingFaceStorageReader` needs of that rank's file."""
    offsets = {
        name: {"saved_offsets": start}
        for name, entry in index.items()
        for writer, start, _ in entry["parts"]
        if writer == rank
    }
    return {"DCP_SHARDING_INFO": json.dumps(offsets), "DCP_VERSION": "1.0"}


def read_part(file: Path, name: str, part: tuple[slice, ...]) -> Tensor:
    """The file is opened each time, so that what has been read does not stay in memory."""
    try:
        with safe_open(file, "pt") as opened:
            return opened.get_slice(name)[part] if part else opened.get_tensor(name)
    except (OSError, SafetensorError) as error:
        raise RunFolderError(f"Cannot read {name} from {file}: {error}") from error


class ShardReader:
    """Reads the tensors of one checkpoint's index."""

    def __init__(self, folder: Path, index: Mapping[str, Any]) -> None:
        self._folder, self.index = folder, index

    def read(self, name: str, templates: Iterable[Tensor] = ()) -> Tensor:
        """It is sharded like a template of its shape, or whole if there is none."""
        entry = self.index[name]
        alike = [each for each in templates if list(each.shape) == entry["shape"]]
        same = (each for each in alike if layout_of(each) == entry["layout"])
        if not isinstance(dtype := vars(torch).get(entry["dtype"]), torch.dtype):
            raise ValueError(f"unknown dtype {entry['dtype']!r}")
        whole = torch.empty((), device="cpu").expand(entry["shape"])
        template = next(same, alike[0] if alike else whole)
        boxes = [Box(start, sizes) for _, start, sizes in entry["parts"]]
        files = [self._folder / file_name(rank) for rank, _, _ in entry["parts"]]
        return filled_like(template, dtype, boxes, lambda n, part: read_part(files[n], name, part))
