"""Logging throughput, and what the run takes of the machine."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from stoker._algorithms.batch_group import batches_in
from stoker._errors import import_extra, require_count, warn
from stoker._loop.extension import is_watched
from stoker._loop.triggers import SimpleExtension
from stoker._parallel.mesh import data_ranks
from stoker._utils.devices import devices_of
from stoker._utils.shards import has_shards
from stoker._utils.trees import count_examples

_GB = 2**30


class _Clocks(NamedTuple):
    """Seconds, of which only differences mean anything."""

    wall: float
    own_cpu: float
    host_busy: float
    host_idle: float


class SystemMonitor(SimpleExtension):
    """Logs throughput, host memory and CPU use, and the device's memory and utilization.

    The keys start with `system/`. By default it fires every 10 seconds and at the end, and rates
    are means since it last fired. It needs the `system` extra.

    Args:
        batch_size: The number of examples per step, over all ranks. By default the examples are
            counted, which is not possible under `watch`.
        **triggers: When to fire, as described under `SimpleExtension`.
    """

    stage = "measure"
    main_process_only = True
    default_triggers: ClassVar[dict[str, Any]] = {"every_n_seconds": 10, "after_training": True}
    uses_rng = per_process_state = _logs_custom_keys = False

    def __init__(self, *, batch_size: int | None = None, **triggers: Any) -> None:
        super().__init__(**triggers)
        _psutil()
        self._batch_size = None if batch_size is None else require_count("batch_size", batch_size)
        self._steps = self._examples = 0
        self._clocks: _Clocks | None = None
        self._failed: set[str] = set()

    def before_training(self) -> None:
        self._measure("the CPU's use", self._cpu_and_rates)

    def on_resumption(self) -> None:
        self._measure("the CPU's use", self._cpu_and_rates)  # Loading does not count as training.

    def after_batch(self, batch: Any) -> None:
        self._steps += 1
        if not self._batch_size:
            self._examples += sum(count_examples(x) for x in batches_in(batch) if x is not None)

    def do(self, which_callback: str, *args: Any) -> None:
        if which_callback == "after_training" and not self._steps:
            return  # Running a finished run again must leave its last row alone.
        values = self._measure("the CPU's use", self._cpu_and_rates)
        values |= self._measure("the host's memory", _host_memory)
        devices = [x for x in devices_of(self.main_loop.algorithm.model) if x.type != "cpu"]
        if devices:
            values |= self._measure("the device's memory", lambda: _device_memory(devices))
            values |= self._measure("the device's use", lambda: _device_use(devices))
        self.main_loop.log.current_row.update({f"system/{key}": x for key, x in values.items()})

    def _measure(self, what: str, read: Callable[[], dict[str, float]]) -> dict[str, float]:
        try:
            return read()
        except Exception as error:
            if what not in self._failed:
                self._failed.add(what)
                warn(f"{self.name} cannot measure {what}, and leaves it out: {error!r}")
            return {}

    def _cpu_and_rates(self) -> dict[str, float]:
        """Since the last call."""
        before, steps, examples = self._clocks, self._steps, self._examples
        self._clocks, self._steps, self._examples = None, 0, 0
        self._clocks = _read_clocks()
        if not (before and steps):
            return {}
        spent = _Clocks(*(max(0, b - a) for a, b in zip(before, self._clocks, strict=True)))
        values = {
            "steps_per_second": steps / spent.wall,
            "cpu_percent": 100 * spent.own_cpu / spent.wall,
        }
        if self._batch_size:
            values["examples_per_second"] = steps * self._batch_size / spent.wall
        elif not is_watched(self.main_loop):
            slices = _count_slices(self.main_loop.algorithm.model)
            values["examples_per_second"] = examples * slices / spent.wall
        if ticks := spent.host_busy + spent.host_idle:
            values["host_cpu_percent"] = 100 * spent.host_busy / ticks
        return values


def _count_slices(model: nn.Module) -> int:
    """Of each batch. Under tensor parallelism, several ranks share one."""
    if not (dist.is_available() and dist.is_initialized()):
        return 1
    return len(data_ranks([model])) if has_shards([model]) else dist.get_world_size()


def _psutil() -> Any:
    return import_extra("psutil", "system", "SystemMonitor")


def _sum_over_processes(read: Callable[[Any], float]) -> float:
    """Over this process and all below it, such as the loader's workers."""
    psutil = _psutil()
    total = read(own := psutil.Process())
    for child in own.children(recursive=True):
        with suppress(psutil.Error):  # It may have ended just now.
            total += read(child)
    return total


def _read_clocks() -> _Clocks:
    # The four times include those of ended children, as workers last only for an epoch.
    own = _sum_over_processes(lambda process: sum(process.cpu_times()[:4]))
    host = _psutil().cpu_times()
    idle = host.idle + getattr(host, "iowait", 0)
    guests = getattr(host, "guest", 0) + getattr(host, "guest_nice", 0)  # They are in `user` too.
    return _Clocks(time.perf_counter(), own, sum(host) - guests - idle, idle)


def _host_memory() -> dict[str, float]:
    psutil = _psutil()

    def used(process: Any) -> float:
        # Forked workers share most of their pages, which RSS would count once for each.
        return process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss

    return {
        "memory_gb": _sum_over_processes(used) / _GB,
        "host_memory_percent": psutil.virtual_memory().percent,
    }


def _device_memory(devices: list[torch.device]) -> dict[str, float]:
    """The peak is never reset, as the script may be reading it too."""
    readers = {
        "device_memory_gb": torch.accelerator.memory_allocated,
        "device_peak_memory_gb": torch.accelerator.max_memory_allocated,
        "device_reserved_memory_gb": torch.accelerator.memory_reserved,
    }
    return {key: sum(map(read, devices)) / _GB for key, read in readers.items()}


def _device_use(devices: list[torch.device]) -> dict[str, float]:
    if not (gpus := [device for device in devices if device.type == "cuda"]):
        return {}
    import_extra("pynvml", "system", "A GPU's utilization")
    return {"device_percent": sum(map(torch.cuda.utilization, gpus)) / len(gpus)}
