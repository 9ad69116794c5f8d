"""The group of processes that `torchrun` starts. With one process, everything here is trivial."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from stoker._basics.devices import choose_device
from stoker._history.errors import InvalidStateError, StokerError

T = TypeVar("T")

_alone = False
_host_groups: dict[Any, Any] = {}


def join() -> None:
    """Join the group that the environment describes, unless the script already has."""
    if _alone or not dist.is_available():
        return
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if torch.cuda.is_available():
            torch.cuda.set_device(choose_device("cuda"))
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(_leave)
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", os.environ.get("SLURM_NTASKS", 1)))
    in_task = "SLURM_PROCID" in os.environ and "WORLD_SIZE" not in os.environ
    if in_task and tasks > 1 and not dist.is_initialized():
        raise InvalidStateError(
            f"SLURM started {tasks} tasks, but they form no process group, so each would train "
            "alone. Start the script with `srun torchrun ...`, one task a machine. If the tasks "
            "are meant to be separate runs, set WORLD_SIZE=1."
        )


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def count() -> int:
    return (
        dist.get_world_size() if not _alone and dist.is_available() and dist.is_initialized() else 1
    )


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def is_main() -> bool:
    return rank() == 0


@contextmanager
def alone() -> Iterator[None]:
    """Act as the only process: for work that the others do not take part in."""
    global _alone
    before, _alone = _alone, True
    try:
        yield
    finally:
        _alone = before


def _host_group() -> Any:
    """A group for small messages, which must not wait for a GPU's queue."""
    if "gloo" in dist.get_backend():
        return None
    if dist.group.WORLD not in _host_groups:
        _host_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _host_groups[dist.group.WORLD]


def gather(value: T) -> list[T]:
    """Every process's value, on every process."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value, group=_host_group())
    return values


def from_main(work: Callable[[], T]) -> T:
    """Do `work` on the main process; all get its result, or its Stoker error."""
    if count() == 1:
        return work()
    outcome: list[Any] = [None, None]
    if is_main():
        try:
            with alone():
                outcome[0] = work()
        except StokerError as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, src=0, group=_host_group())
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def largest(numbers: Sequence[float]) -> list[float]:
    """The maximum of each number over the processes."""
    tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_host_group())
    return tensor.tolist()


def start_sum(number: float) -> Callable[[], float]:
    """Begin to add up a number over the processes; the result waits for the sum."""
    tensor = torch.tensor(number, dtype=torch.float64, device="cpu")
    work = dist.all_reduce(tensor, group=_host_group(), async_op=True)

    def total() -> float:
        work.wait()
        return tensor.item()

    return total


@torch.no_grad()
def copy_from_main(tensors: Sequence[Tensor]) -> None:
    """Overwrite the tensors with the main process's, in few messages of bounded size."""
    if count() > 1 and tensors:
        dist._broadcast_coalesced(dist.group.WORLD, [t.detach() for t in tensors], 2**27, 0)  # type: ignore[attr-defined, arg-type]
