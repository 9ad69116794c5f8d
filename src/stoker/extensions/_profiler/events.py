"""Adding up torch's events by part of the step, by module and by operator.

Nothing in Stoker's update is marked for this, so it holds for any algorithm and for a user's own
loop. Autograd numbers each operator that it records, and the backward node has the same number.
That tells which operators were the forward pass, and whose module a node's time is.
"""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.profiler import DeviceType

STEP, MODULE = "stoker.step", "module: "
_COMPILED_STEP, _COMPILING = "stoker.compiled_step", "stoker.compiling"
_NODE = "autograd::engine::evaluate_function"
_COMPILED_GRAPH = "## Call CompiledFxGraph"
_PARTS = ("data", "forward", "backward", "update", "compiled step", "compiling", "other")
# The part that each of these ranges is, by the start of its name.
_RANGES = {
    _NODE: "backward",
    "Optimizer.step#": "update",
    "enumerate(DataLoader)#": "data",
    _COMPILED_STEP: "compiled step",
    _COMPILING: "compiling",
}
_AFTER_BACKWARD = "after backward"
_ROWS_KEPT = 20


@dataclass
class _Time:
    """Microseconds on the host, and of the kernels that were launched meanwhile."""

    host: float = 0.0
    device: float = 0.0

    def add(self, event: Any) -> None:
        self.host += event.self_cpu_time_total
        self.device += event.self_device_time_total


class Totals:
    """Sums over steps. A module's or an operator's time leaves out that of those within it."""

    def __init__(self, *, is_cuda: bool) -> None:
        self.steps, self._is_cuda = 0, is_cuda
        self._parts: dict[str, _Time] = defaultdict(_Time)
        self._forward: dict[str, _Time] = defaultdict(_Time)
        self._backward: dict[str, _Time] = defaultdict(_Time)
        self._operators: dict[str, _Time] = defaultdict(_Time)
        self._calls: Counter[str] = Counter()

    def add_step(self, events: Iterable[Any], read_seconds: float) -> None:
        """`read_seconds` is the wait for the batch, which came before these events."""
        on_host = [e for e in events if e.device_type == DeviceType.CPU and not e.is_async]
        span = next(event.time_range for event in on_host if event.name == STEP)
        walk = _Walk()
        # On CUDA, the backward pass has a thread of its own, and so its nodes have no parent.
        for root in sorted((e for e in on_host if e.cpu_parent is None), key=_start):
            if span.start <= _start(root) <= span.end:
                walk.visit(root, None, None)
        starts, parts = zip(*_timeline(walk.marks, span.start), strict=True)
        for part, start, end in zip(parts, starts, [*starts[1:], span.end], strict=True):
            self._parts[part].host += end - start
        self._parts["data"].host += 1e6 * read_seconds
        for event, module, within in walk.visited:
            part = parts[bisect.bisect_right(starts, _start(event)) - 1]
            self._parts[part].device += event.self_device_time_total
            if module is not None:
                (self._backward if within == "backward" else self._forward)[module].add(event)
            if name := _operator(event):
                self._operators[name].add(event)
                self._calls[name] += _is_own_call(event)
        self.steps += 1

    def summary(self) -> dict[str, Any]:
        """In seconds a step. On CUDA, rows are ranked and passes are given by the GPU's time."""
        scale = 1e-6 / self.steps

        def row(name: str, *times: _Time) -> dict[str, Any]:
            device = scale * sum(time.device for time in times) if self._is_cuda else None
            host = scale * sum(time.host for time in times)
            return {"name": name, "seconds": host, "device_seconds": device}

        key = "device_seconds" if self._is_cuda else "seconds"
        modules = []
        for name, forward in self._forward.items():
            passes = {"forward_seconds": forward, "backward_seconds": self._backward[name]}
            each = {field: row(name, time)[key] for field, time in passes.items()}
            modules.append(row(name, *passes.values()) | each)
        operators = [
            row(name, time) | {"calls": self._calls[name] / self.steps}
            for name, time in self._operators.items()
        ]
        return {
            "parts": [row(name, self._parts[name]) for name in _PARTS if name in self._parts],
            "modules": sorted(modules, key=lambda row: -row[key])[:_ROWS_KEPT],
            "operators": sorted(operators, key=lambda row: -row[key])[:_ROWS_KEPT],
        }


class _Walk:
    """One step's events in order.

    Attributes:
        visited: each event, with its module and the part whose range it is in.
        marks: times at which a part is known to begin.
    """

    def __init__(self) -> None:
        self.visited: list[tuple[Any, str | None, str | None]] = []
        self.marks: list[tuple[float, str]] = []
        self._origins: dict[tuple[int, int], tuple[Any, str | None, str | None]] = {}

    def visit(self, event: Any, module: str | None, within: str | None) -> None:
        part = next((part for name, part in _RANGES.items() if event.name.startswith(name)), None)
        # Only an optimizer's range holds other parts: those of its closure.
        begins = part if within in (None, "update") else None
        if begins:
            self.marks.append((_start(event), begins))
        if part == "backward":
            module = self._module_of_node(event)
        elif event.name.startswith(MODULE):
            module = event.name.removeprefix(MODULE)
            self._mark_forward(event, within)
        elif event.sequence_nr >= 0 and not event.fwd_thread:
            # Operators that record no node do not use up their number, so the last one made it.
            self._origins[event.thread, event.sequence_nr] = (event, module, within)
        self.visited.append((event, module, begins or within))
        # The operators that are traced and compiled are no work of the step's.
        for child in () if part == "compiling" else event.cpu_children:
            self.visit(child, module, begins or within)
        if begins:
            following = within or (_AFTER_BACKWARD if begins == "backward" else "other")
            self.marks.append((event.time_range.end, following))

    def _module_of_node(self, node: Any) -> str | None:
        if not (origin := self._origins.get((node.fwd_thread, node.sequence_nr))):
            return None
        operator, module, within = origin
        self._mark_forward(operator, within)
        return module

    def _mark_forward(self, event: Any, within: str | None) -> None:
        if within in (None, "update"):
            self.marks.append((_start(event), "forward"))


def _timeline(marks: list[tuple[float, str]], start: float) -> Iterator[tuple[float, str]]:
    """When each part begins. The time after a backward node belongs to what it leads to."""
    ordered = sorted([(start, "other"), *marks], key=lambda mark: mark[0])
    following = [*(part for _, part in ordered[1:]), "update"]
    for (time, part), then in zip(ordered, following, strict=True):
        if part == _AFTER_BACKWARD:
            yield time, "update" if then == "update" else "backward"
        else:
            yield time, part


def _operator(event: Any) -> str | None:
    if event.name.startswith((_COMPILED_STEP, _COMPILED_GRAPH)):
        return "compiled kernels"  # Inductor's own kernels have no events on a CPU.
    is_range = event.is_user_annotation or event.name.startswith(_NODE)
    return None if is_range else event.name


def _is_own_call(event: Any) -> bool:
    """A compiled step and the graph that it calls are one call."""
    graphs = (child.name.startswith(_COMPILED_GRAPH) for child in event.cpu_children)
    return event.name != _COMPILED_STEP or not any(graphs)


def _start(event: Any) -> float:
    return event.time_range.start
