"""The private attributes in which libraries keep their own books."""

import functools
from typing import Any

from torch import nn

_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_post_accumulate_grad_hooks",
    "_optimizer_step_pre_hooks",
    "_optimizer_step_post_hooks",
)
LOADER_POSITION = "next_iter_state"  # torchdata keeps a loaded state here until the next pass.


@functools.cache
def module_books() -> frozenset[str]:
    """What `nn.Module` itself keeps on every module."""
    return frozenset({*vars(nn.Module()), "_compiled_call_impl"} - {"training"})


def chosen_rows(dataset: Any) -> Any:
    """The rows of its table that a Hugging Face dataset uses, unless that is all of them."""
    is_theirs = type(dataset).__module__.startswith("datasets.")
    indices = getattr(dataset, "_indices", None) if is_theirs else None
    return None if indices is None else indices.column(0).to_numpy()


def batches_given(iterator: Any) -> int | None:
    """How far a loader's iterator is; `None` for any other iterator."""
    return getattr(iterator, "_num_yielded", None)


def is_shuffle_buffer(part: Any) -> bool:
    """The `state_dict` of a Hugging Face stream leaves out what such a buffer holds."""
    kind = type(part)
    return kind.__module__.startswith("datasets.") and "BufferShuffled" in kind.__name__


def is_hook_table(name: Any) -> bool:
    """Whether it names one of the dicts in which a module or an optimizer keeps its hooks."""
    return type(name) is str and name in _HOOK_TABLES
