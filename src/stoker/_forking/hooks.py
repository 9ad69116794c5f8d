"""A fork calls `before_training` twice, and the hooks that it adds must still act once."""

from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from stoker._algorithms.base import Algorithm
from stoker._algorithms.updater import Updater
from stoker._compat.internals import is_hook_table
from stoker._compat.modules import global_hook_tables
from stoker._compat.tensors import hook_tables


class Hook(NamedTuple):
    """`key` is the function itself if the table is a list."""

    table: Any
    key: Any
    function: Any


def hooks_since(before: dict[Any, Hook], algorithm: Algorithm) -> list[Hook]:
    """Those that were added, and left in place, since `hooks_of` gave `before`."""
    return [hook for name, hook in hooks_of(algorithm).items() if name not in before]


def remove_replaced(left: list[Hook], added: list[Hook]) -> None:
    """A hook that was added only the first time stays."""
    again = {(id(hook.table), _code(hook.function)) for hook in added}
    for table, key, function in left:
        if (id(table), _code(function)) in again and key in table:
            table.remove(key) if isinstance(table, list) else table.pop(key)


def hooks_of(algorithm: Algorithm) -> dict[Any, Hook]:
    modules = {part for each in algorithm.find_parts(nn.Module).values() for part in each.modules()}
    tables = global_hook_tables()
    for owner in (*modules, *algorithm.find_parts(Optimizer).values()):
        tables += [table for name, table in vars(owner).items() if is_hook_table(name)]
    for parameter in {each for module in modules for each in module.parameters(recurse=False)}:
        tables += hook_tables(parameter).values()
    found: dict[Any, Hook] = {
        (id(table), key): Hook(table, key, hook) for table in tables for key, hook in table.items()
    }
    for updater in algorithm.find_parts(Updater).values():
        for hooks in list[Any]((updater.gradient_hooks, updater.nonfinite_hooks)):
            for index, hook in enumerate(hooks):
                found[id(hooks), id(hook), hooks[:index].count(hook)] = Hook(hooks, hook, hook)
    return found


def _code(function: Any) -> Any:
    function = getattr(function, "func", function)  # This looks into a `partial`.
    return getattr(function, "__code__", type(function))
