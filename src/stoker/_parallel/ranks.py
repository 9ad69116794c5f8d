"""The group of processes that `torchrun` starts. With one process, everything here is trivial."""

import atexit
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy

from stoker._compat.tensors import broadcast_tensors, is_sharded
from stoker._errors import InvalidStateError, StokerError, warn
from stoker._utils.devices import choose_device

T = TypeVar("T")

_PATIENCE_SECONDS = 20.0
_local_only: list[None] = []  # It has an item for each open block, as those of threads may overlap.
_has_joined = False
_host_groups: dict[Any, Any] = {}


def join() -> None:
    """Before training: join the group that the environment describes, unless the script has."""
    if _local_only or not dist.is_available():
        return
    _connect()
    # SLURM_NTASKS will not do: a batch script has it too, and runs once.
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    # `srun --pty bash` sets the second of these.
    meant = "WORLD_SIZE" in os.environ or "SLURM_PTY_PORT" in os.environ
    if tasks > 1 and not meant and not dist.is_initialized():
        raise InvalidStateError(
            f"SLURM started {tasks} tasks, but they form no process group, so each would train "
            "alone. Start the script with `srun torchrun ...`, one task a machine. If the tasks "
            "are meant to be separate runs, set WORLD_SIZE=1."
        )


def own_gpu_instead_of(device: torch.device) -> torch.device:
    """A script for one GPU says `model.to("cuda")`, which is GPU 0 on all ranks."""
    is_default = device == torch.device("cuda", 0) and "LOCAL_RANK" in os.environ
    return choose_device("cuda") if is_default and _is_launched() else device


def make_current(device: torch.device) -> None:
    """Make `"cuda"` mean this rank's GPU, in the user's code too."""
    if device.type == "cuda" and _is_launched():
        torch.cuda.set_device(device)


def require_own_gpu(device: torch.device) -> None:
    """All ranks call it before NCCL's first message, which would fail on a shared GPU."""
    if world_size() == 1 or "nccl" not in dist.get_backend_config():
        return
    make_current(device)
    is_gpu = device.type == "cuda"
    gpu = str(torch.cuda.get_device_properties(device).uuid) if is_gpu else None
    places = all_gather((socket.gethostname(), gpu))
    for place in places:
        if place[1] and len(sharers := [n for n, p in enumerate(places) if p == place]) > 1:
            raise InvalidStateError(
                f"The ranks {sharers} have their models on the same GPU of {place[0]}, and each "
                "needs its own. Start no more processes on a machine than it has GPUs, and leave "
                "the model's device to GradientDescent, or use cuda:$LOCAL_RANK."
            )


def meet(function: str) -> None:
    """Wait until all ranks have called `function`, which scripts often call on one only."""
    if _local_only or not dist.is_available() or (_has_joined and not dist.is_initialized()):
        return
    if not dist.is_initialized() and not _is_launched():
        return
    advice = f"Call {function} on every process, or pass local=True to run it on this one alone."
    waiting = f"{function} is still waiting for the other processes. {advice}"
    reminder = threading.Timer(_PATIENCE_SECONDS, warn, [waiting])
    reminder.start()
    try:
        _connect()
        try:
            calls = all_gather(function)
        except RuntimeError as error:
            raise InvalidStateError(
                f"Another process ended without calling {function}. {advice}"
            ) from error
    finally:
        reminder.cancel()
    if any(not isinstance(call, str) or call != function for call in calls):
        raise InvalidStateError(f"Some processes called {function} and others did not. {advice}")


def _is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def _connect() -> None:
    global _has_joined
    if not dist.is_initialized() and _is_launched():
        gpus = torch.cuda.device_count()
        if gpus > int(os.environ.get("LOCAL_RANK", 0)):
            torch.cuda.set_device(choose_device("cuda"))
        store, own, size = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
        attempt = f"stoker/{_name_attempt(store, own, size)}"
        with _explaining_gloo():
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if gpus and dist.is_nccl_available() else "gloo",
                store=dist.PrefixStore(attempt, store),  # type: ignore[attr-defined]
                rank=own,
                world_size=size,
            )
        atexit.register(_leave)
    _has_joined = dist.is_initialized()


@contextmanager
def _explaining_gloo() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise InvalidStateError(
            "The ranks could not connect with Gloo, which Stoker uses for small messages, on GPUs "
            "too. Set GLOO_SOCKET_IFNAME to a network interface on which the machines reach each "
            f"other, such as eth0 or ib0. ({error})"
        ) from error


def _name_attempt(store: Any, own: int, size: int) -> int:
    """A number that these ranks share, and that no earlier ones had.

    `torchrun` keeps its store across restarts, with the dead processes' addresses in it, and its
    count of restarts differs between machines. So each process draws a ticket, and the main one
    answers every ticket with its own.
    """
    ticket = store.add("stoker/tickets", 1)
    if own:
        attempt = int(store.get(f"stoker/answers/{ticket}"))
        store.add(f"stoker/answered/{attempt}", 1)
        return attempt
    answered, deadline = 0, time.monotonic() + store.timeout.total_seconds()
    while (present := 1 + store.add(f"stoker/answered/{ticket}", 0)) < size:
        if time.monotonic() > deadline:
            raise InvalidStateError(f"Only {present} of {size} processes came. Read their output.")
        for _ in range(answered, store.add("stoker/tickets", 0)):
            answered += 1
            store.set(f"stoker/answers/{answered}", str(ticket))
        time.sleep(0.01)
    return ticket


def _leave() -> None:
    crashed = hasattr(sys, "last_value")  # After a crash, an orderly end could wait for ever.
    if dist.is_initialized() and not crashed:
        dist.destroy_process_group()


def world_size() -> int:
    return (
        dist.get_world_size()
        if not _local_only and dist.is_available() and dist.is_initialized()
        else 1
    )


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_alone() -> bool:
    """Whether there are other ranks, which take no part in the present work."""
    return bool(_local_only) and has_group() and dist.get_world_size() > 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def is_main() -> bool:
    return rank() == 0


@contextmanager
def local_only() -> Iterator[None]:
    """Act as the only rank: for work that the others do not take part in."""
    _local_only.append(None)
    try:
        yield
    finally:
        _local_only.pop()


def _host_group() -> Any:
    """A group for small messages, which must not wait for a GPU's queue."""
    if "gloo" in dist.get_backend():
        return None
    if dist.group.WORLD not in _host_groups:
        with _explaining_gloo():
            _host_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _host_groups[dist.group.WORLD]


def all_gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=_host_group())
    return values


def first_of_all(value: T) -> T | None:
    """The value of the lowest rank whose value is true, on every rank."""
    return next(filter(None, all_gather(value)), None)


def run_on_main(work: Callable[[], T]) -> T:
    """Do `work` on the main rank; all get its result, or its Stoker error."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None, None]
    if is_main():
        try:
            with local_only():
                outcome[0] = work()
        except StokerError as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, src=0, group=_host_group())
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def all_reduce_max(numbers: Sequence[float]) -> list[float]:
    """The maximum of each number over the ranks."""
    return start_all_reduce_max(numbers)()


def start_all_reduce_max(numbers: Sequence[float]) -> Callable[[], list[float]]:
    """`all_reduce_max` in the background; the result waits for it."""
    tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    work = dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_host_group(), async_op=True)

    def result() -> list[float]:
        work.wait()
        return tensor.tolist()

    return result


@torch.no_grad()
def broadcast_from_main(tensors: Sequence[Tensor]) -> None:
    """Overwrite the tensors with the main rank's, in few messages of bounded size."""
    whole = (t for t in tensors if not (is_lazy(t) or is_sharded(t)))
    dense = [t.detach() for t in whole if t.layout == torch.strided]
    if world_size() > 1 and dense:
        broadcast_tensors(dense)
