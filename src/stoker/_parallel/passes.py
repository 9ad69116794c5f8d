"""Hooks that keep the passes through a sharded model safe: all ranks, and the same blocks.

FSDP2's messages do not say which block they belong to. Ranks that run different ones wait for
ever, or put their shards of different blocks together as if they were one.
"""

import functools
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from stoker._compat.fsdp import is_fsdp
from stoker._compat.tensors import is_sharded
from stoker._errors import InvalidStateError
from stoker._parallel import ranks
from stoker._parallel.mesh import require_all_ranks

# A message before each block is too slow for a whole run, and most such models show it at once.
_CAREFUL_PASSES = 8
_END = b"end"
_open: list[None] = []  # It has an item while Stoker itself runs passes.


class BlockOrder:
    """Compares the ranks' blocks after each forward pass, and at first before each block."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self._blocks = blocks
        self._passes = self._digest = 0

    @contextmanager
    def watched(self) -> Iterator[None]:
        """All ranks enter it, and call `end_pass` after each forward pass."""
        self._digest = 0
        with ExitStack() as undo:
            _open.append(None)
            undo.callback(_open.pop)
            for index, block in enumerate(self._blocks):
                note = functools.partial(_untraced_note(), self, index)
                undo.enter_context(block.register_forward_pre_hook(note, prepend=True))
            yield

    def note(self, index: int, *_: Any) -> None:
        self._digest = zlib.crc32(str(index).encode() + b" ", self._digest)
        if self._passes < _CAREFUL_PASSES:
            self._compare(self._digest)

    def end_pass(self) -> None:
        digest, self._digest = zlib.crc32(_END, self._digest), 0
        self._passes += 1
        if self._blocks:
            self._compare(digest)

    def _compare(self, digest: int) -> None:
        if sum(ranks.all_reduce_max([digest, -digest])):
            raise InvalidStateError(
                "The ranks have run different blocks of the sharded model, or in another order, "
                "so FSDP2 would mix up their weights. All ranks must run the same sharded blocks: "
                "in shard_model's blocks=, list only modules that every rank runs. Experts and "
                "heads that the data chooses belong within a block, and layers must not be "
                "dropped at random."
            )


@functools.cache
def _untraced_note() -> Any:
    """It is made late, because that imports the compiler."""
    return torch.compiler.disable(BlockOrder.note)


def is_in_own_pass() -> bool:
    return bool(_open)


def guard(module: nn.Module) -> None:
    """Make the passes safe that the user's own code runs from now on, as in an extension."""
    if is_fsdp(module) or any(map(is_sharded, module.parameters(recurse=False))):
        if not vars(module).get("_stoker_guarded"):
            vars(module)["_stoker_guarded"] = True
            module.register_forward_pre_hook(_refuse_alone, prepend=True)
            module.register_forward_hook(_put_shards_back)
    else:
        for child in module.children():
            guard(child)


def _refuse_alone(*_: Any) -> None:
    """One rank would wait for the others for ever."""
    if not torch.compiler.is_compiling():
        require_all_ranks()


def _put_shards_back(module: Any, *_: Any) -> None:
    """FSDP2 leaves a gathered copy in the root's parameters, and a change to that would be lost."""
    if not (torch.compiler.is_compiling() or _open or torch.is_grad_enabled()) and is_fsdp(module):
        module.reshard()
