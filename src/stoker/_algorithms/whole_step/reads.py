"""The values that a pass reads while it is traced, and that no guard could watch afterwards."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.overrides import TorchFunctionMode

from stoker._algorithms.whole_step.errors import UncapturableError
from stoker._compat import compiler
from stoker._compat.dispatch import dropped_arguments
from stoker._log.log import Log
from stoker._probing.refusals import ProbeThread
from stoker._probing.side_effects import replaced
from stoker._reachable.kinds import is_foundation
from stoker._run.progress import Progress

# These read a tensor's values without an operator, so a graph would keep today's for ever.
_READS = frozenset(
    {"tolist", "numpy", "item", "__array__", "__bool__", "__int__", "__float__", "__index__"}
    | {"__repr__", "__format__", "__contains__", "equal", "allclose", "is_nonzero"}
)


class CheckingReads(TorchFunctionMode):
    """Refuses reads of a tensor's values, and puts torch's own checks of them into the graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _READS:
            call = name.strip("_")
            raise UncapturableError(f"it reads a tensor's values with {call}(){where(None)}")
        if name == "_is_all_true":  # Distributions validate their arguments with it.
            compiler.assert_in_graph(args[0].all())
            return True
        if name == "one_hot":  # Traced, it is a comparison, and a bad label gives a row of zeros.
            result = func(*args, **(kwargs or {}))
            compiler.assert_in_graph(result.any(-1).all())
            return result
        return func(*args, **(kwargs or {}) | dropped_arguments(func))


@contextmanager
def refusing_the_run() -> Iterator[None]:
    """No guard looks into Stoker's own objects, and these two change at every step."""

    def refuse(*_: Any) -> None:
        raise UncapturableError(f"it reads the run's progress or its log{where(None)}")

    with (
        replaced(Progress, "__getattribute__", thread := ProbeThread(), refuse),
        replaced(Log, "__getattribute__", thread, refuse),
    ):
        yield


def where(trail: Any) -> str:
    """The innermost line, of a traceback or else of the stack, that is not torch's or Stoker's."""
    frames = list(traceback.walk_tb(trail))[::-1] if trail else traceback.walk_stack(None)
    for frame, line in frames:
        module = frame.f_globals.get("__name__")
        if module == f"{__package__}.tracing":
            break
        if module and not is_foundation(module) and not module.startswith("sympy"):
            return f", at {frame.f_code.co_filename}, line {line}"
    return ""
