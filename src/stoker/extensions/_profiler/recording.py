"""Recording steps. Each has a profiler of its own, so that nothing between two is recorded."""

import json
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function

from stoker._algorithms.base import Algorithm
from stoker._algorithms.updater import Updater
from stoker._probing.sandbox import in_sandbox
from stoker.extensions._module_hooks import Unsaved, layer_names, opaque_modules
from stoker.extensions._profiler.events import MODULE, STEP, Totals


class Recording:
    """The sums and the trace of the steps so far."""

    def __init__(self, device: torch.device, *, keeps_trace: bool) -> None:
        self._device, self._keeps_trace = device, keeps_trace
        self._totals = Totals(is_cuda=device.type == "cuda")
        self._profiler: profile | None = None
        self._trace: dict[str, Any] = {}
        self._trace_error: str | None = None

    @property
    def steps(self) -> int:
        return self._totals.steps

    def start(self) -> None:
        on_device = [ProfilerActivity.CUDA] if self._device.type == "cuda" else []
        # There is one cycle, but without `acc_events` some versions warn that others are dropped.
        profiler = profile(activities=[ProfilerActivity.CPU, *on_device], acc_events=True)
        profiler.start()
        self._profiler = profiler

    @contextmanager
    def step(self, algorithm: Algorithm) -> Iterator[None]:
        with ExitStack() as hooks:
            for module, name in _eager_layers(algorithm).items():
                _mark_calls(module, name, hooks)
            with record_function(STEP):
                yield

    def stop(self) -> profile | None:
        """On CUDA, torch first waits for the GPU."""
        profiler, self._profiler = self._profiler, None
        if profiler:
            profiler.stop()
        return profiler

    def finish_step(self, read_seconds: float) -> None:
        profiler = self.stop()
        assert profiler
        self._totals.add_step(profiler.events(), read_seconds)
        if self._keeps_trace:
            try:
                self._add_to_trace(profiler)
            except (OSError, RuntimeError, ValueError) as error:  # The disk may be full.
                self._trace_error = f"torch's export failed with {error!r}"

    def summary(self) -> dict[str, Any]:
        return {"device": str(self._device)} | self._totals.summary()

    def trace(self) -> str:
        if self._trace_error:
            raise OSError(self._trace_error)
        return json.dumps(self._trace, separators=(",", ":"))

    def _add_to_trace(self, profiler: profile) -> None:
        with tempfile.TemporaryDirectory(prefix="stoker-") as folder:
            profiler.export_chrome_trace(str(file := Path(folder, "trace.json")))
            trace = json.loads(file.read_text(encoding="utf-8"))
        del trace["traceName"]  # It is the temporary file's path.
        for event in trace["traceEvents"]:
            if event["ph"] in ("s", "f"):  # Each profiler numbers the trace's arrows anew.
                event["id"] += self.steps << 32
        if self._trace:
            self._trace["traceEvents"] += trace["traceEvents"]
        else:
            self._trace = trace


def _eager_layers(algorithm: Algorithm) -> dict[nn.Module, str]:
    """Hooks would make compiled code compile again, or fall back."""
    opaque = list(opaque_modules(algorithm).values())
    for updater in algorithm.find_parts(Updater).values():
        if getattr(updater, "is_compiled", False):
            opaque.append(updater.forward.pipeline)
    inside = {part for module in opaque for part in module.modules()}
    return {
        layer: name for layer, name in layer_names(algorithm.model).items() if layer not in inside
    }


def _mark_calls(module: nn.Module, name: str, hooks: ExitStack) -> None:
    label = MODULE + re.sub(r'["\\\x00-\x1f]', "_", name)  # torch does not escape these in JSON.
    ranges: dict[int, list[record_function]] = {}  # Replicas on several GPUs run in threads.
    is_hooked = True

    def enter(*_: Any) -> None:
        if not torch.compiler.is_compiling() and is_hooked and not in_sandbox():
            ranges.setdefault(threading.get_ident(), []).append(record_function(label).__enter__())

    def leave(*_: Any) -> None:
        if not torch.compiler.is_compiling() and (own := ranges.get(threading.get_ident())):
            own.pop().__exit__(None, None, None)

    @hooks.callback
    def disable() -> None:
        nonlocal is_hooked
        is_hooked = False  # A copy of the model that was made meanwhile keeps the hooks.

    hooks.enter_context(module.register_forward_pre_hook(Unsaved(enter), prepend=True))
    hooks.enter_context(module.register_forward_hook(Unsaved(leave), always_call=True))
