"""Another thread's stack, and what its frames say that other libraries are doing."""

import sys
import traceback
from types import FrameType

# Tracing, and lowering a graph. A backward graph is lowered later, without tracing.
COMPILER_MODULES = (
    "torch._dynamo.convert_frame",
    "torch._inductor.compile_fx",
    "stoker._compat.compiler",
)
_DEBUGGER_MODULES = ("bdb", "pdb", "pydevd")


def frames_of(thread_id: int) -> list[tuple[FrameType, int]]:
    """Each with its line number, outermost first."""
    frame = sys._current_frames().get(thread_id)
    return list(traceback.walk_stack(frame))[::-1] if frame else []


def is_compiling_or_debugging(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in (*COMPILER_MODULES, *_DEBUGGER_MODULES)
