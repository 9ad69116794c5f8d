"""How many workers this machine has room for, and whether they can start."""

import ast
import inspect
import multiprocessing
import os
import pickle
import sys
import traceback
import types
from contextlib import suppress
from typing import Any

from stoker._reachable.digests import ARRAYS
from stoker._reachable.kinds import is_a
from stoker._text import in_one_line

_MOST_WORKERS = 16
_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")


def most_workers() -> int:
    """One for each core that is this rank's share of the machine."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return max(1, min(_MOST_WORKERS, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def start_method() -> str:
    """Asking in the usual way would fix it, and a later `set_start_method` would fail."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


def why_not_spawned(*parts: Any) -> str | None:
    """Why a worker that is not forked could not be sent these. Its start could hang on that."""
    main = sys.modules["__main__"]
    # Workers import a script, but neither a notebook nor a package's `__main__`.
    is_imported = hasattr(main, "__file__") and not (
        main.__spec__ and main.__spec__.name.endswith("__main__")
    )
    guard = _guard_around_this_call(main) if is_imported else None
    if is_imported and guard is None:
        return 'each worker would run the script again, for want of `if __name__ == "__main__":`'
    with open(os.devnull, "wb") as nowhere:
        pickler = _DryPickler(nowhere)
        try:
            pickler.dump(parts)
        except Exception as error:
            return f"workers are spawned, and the dataset cannot be pickled ({in_one_line(error)})"
    missing = pickler.of_main
    if guard:
        definitions = (n for n in ast.walk(guard) if isinstance(n, ast.ClassDef | ast.FunctionDef))
        missing = missing & {node.name for node in definitions}
    return f"workers are spawned, and could not import `{min(missing)}`" if missing else None


def _guard_around_this_call(main: types.ModuleType) -> ast.AST | None:
    """A script without workers has had no need of one."""
    frames = traceback.walk_stack(inspect.currentframe())
    outermost = [line for frame, line in frames if frame.f_globals is vars(main)][-1:]
    with suppress(OSError, SyntaxError, TypeError):
        for node in ast.parse(inspect.getsource(main)).body:
            is_guard = isinstance(node, ast.If) and ast.unparse(node.test) in _GUARDS
            if is_guard and any(node.lineno <= n <= (node.end_lineno or 0) for n in outermost):
                return node
    return None


class _DryPickler(pickle.Pickler):
    """Leaves out the arrays, and notes the names of the script's own classes and functions."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.of_main: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if is_a(value, (type, types.FunctionType)) and value.__module__ == "__main__":
            self.of_main.add(value.__name__)
        return (tuple, ()) if is_a(value, ARRAYS) else NotImplemented
