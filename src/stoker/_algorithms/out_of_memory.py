"""`micro_batch_size="auto"`: whole batches, until one does not fit."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from stoker._algorithms.forward import ForwardPass
from stoker._compat.tensors import write_count
from stoker._errors import warn
from stoker._parallel import ranks
from stoker._utils import rng, trees
from stoker._utils.modules import fewest_examples

T = TypeVar("T")
_SIGNS = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")


class MicroBatchSizer:
    """Halves the forward pass's micro-batches when any rank runs out of memory."""

    def __init__(self, forward: ForwardPass) -> None:
        self._forward = forward

    def state_dict(self) -> dict[str, Any]:
        return {"size": self._forward.micro_batch_size}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._forward.micro_batch_size = state["size"]

    def run(
        self, batch: Any, attempt: Callable[[Any], T], undo: Callable[[], None], quiet: bool
    ) -> T:
        """Repeat `attempt` until it fits on all ranks. It must not wait for another rank."""
        random_state, writes = rng.capture(), _writes(batch)
        while True:
            result, failure = _attempted(attempt, batch)
            size = self._agreed_size(self._largest_part(batch) if failure else 0)
            if not size:
                return result
            del result
            undo()
            rng.restore(random_state)
            if size <= fewest_examples([self._forward.pipeline]):
                raise torch.OutOfMemoryError(
                    f"A micro-batch of size {size} does not fit, and cannot be cut further. Use "
                    "shorter examples, activation checkpointing, a lower precision or a smaller "
                    f"model. {failure or 'Another rank ran out of memory.'}"
                )
            if _writes(batch) != writes:
                warn(
                    "The pass that ran out of memory had changed its batch in place, so this step "
                    "is repeated on the changed values. Change a copy of the input, or give "
                    "micro_batch_size a number."
                )
            self._forward.micro_batch_size = (size + 1) // 2
            if self._forward.device.type == "cuda":
                torch.cuda.empty_cache()
            if ranks.is_main() and not quiet:
                print(f"Out of memory: continuing with micro_batch_size={(size + 1) // 2}.")

    def _largest_part(self, batch: Any) -> int:
        """If the batch cannot be cut as small as was asked, that size has failed all the same."""
        largest = max(map(trees.count_examples, self._forward.micro_batches(batch)[0]), default=1)
        return max(1, min(largest, self._forward.micro_batch_size or largest))

    def _agreed_size(self, failed: int) -> int:
        """The largest micro-batch that failed on any rank, or 0."""
        return int(ranks.all_reduce_max([failed])[0]) if ranks.world_size() > 1 else failed


def is_out_of_memory(error: BaseException | None) -> bool:
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or (isinstance(error, RuntimeError) and any(s in str(error) for s in _SIGNS))


def _writes(batch: Any) -> list[int]:
    return [write_count(x) for x in trees.leaves(batch) if isinstance(x, torch.Tensor)]


def _attempted(attempt: Callable[[Any], T], batch: Any) -> tuple[Any, str | None]:
    """Only the error's text is kept, because its traceback holds the failed pass's tensors."""
    try:
        return attempt(batch), None
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return None, f"{type(error).__name__}: {error}"
