"""The modules and optimizers that a script has made, and the lines that made them."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from stoker._algorithms.optimizers import parameters_of
from stoker._compat.modules import parameter_table
from stoker._script.lines import site_of_making
from stoker._watch.parts import parameter_ids
from stoker._watch.patches import intercepting
from stoker._watch.sites import Site, user_site


class Inventory:
    """It keeps nothing alive.

    Attributes:
        on_optimizer: it gets each new optimizer.
    """

    def __init__(self) -> None:
        self._sites = WeakIdKeyDictionary()
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._retired = WeakIdKeyDictionary()
        self.on_optimizer: Callable[[Optimizer], None] = lambda _: None

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            # A module that is copied or loaded gets its state in place of `__init__`.
            for kind, name in [(nn.Module, "__init__"), (nn.Module, "__setstate__")]:
                stack.enter_context(intercepting(kind, name, self._make))
            for made in (Optimizer, DataLoader):
                stack.enter_context(intercepting(made, "__init__", self._make))
            yield

    def _make(self, original: Any, made: Any, /, *args: Any, **kwargs: Any) -> None:
        original(made, *args, **kwargs)
        if type(made).__module__.startswith("stoker."):  # The doctor wraps the model in these.
            return
        self._sites.setdefault(made, site_of_making(made))
        if isinstance(made, Optimizer):
            self._optimizers = [*(one for one in self._optimizers if one()), weakref.ref(made)]
            self.on_optimizer(made)

    def site_of(self, made: Any) -> Site | None:
        return None if made is None else self._sites.get(made)

    def forget(self, module: nn.Module) -> None:
        self._sites.pop(module, None)

    def retire(self, parts: Iterable[Any], stepped: list[Optimizer]) -> None:
        """The script has moved on to other models, unless it now comes back to an earlier one."""
        if any(optimizer in self._retired for optimizer in stepped):
            self._retired.clear()
        else:
            self._retired.update(dict.fromkeys(parts))

    def optimizers(self, stepped: Iterable[Optimizer] = ()) -> list[Optimizer]:
        """One for each set of parameters: one that has stepped, or else the newest."""
        chosen = list(stepped)
        alive = [optimizer for one in self._optimizers if (optimizer := one()) is not None]
        alive = [optimizer for optimizer in alive if optimizer not in self._retired]
        held = parameter_ids(chosen)
        for optimizer in reversed(alive):
            if held.isdisjoint(own := parameter_ids([optimizer])):
                chosen.append(optimizer)
                held |= own
        return sorted(chosen, key=lambda one: alive.index(one) if one in alive else len(alive))

    def models(self, optimizers: list[Optimizer]) -> list[nn.Module]:
        """The fewest outermost modules that hold all that is optimized or has a gradient."""
        modules = [made for made in self._sites if isinstance(made, nn.Module)]
        inner = {id(child) for module in modules for child in module.children()}
        roots = [module for module in modules if id(module) not in inner]
        held = {id(root): {id(p): p for p in root.parameters()} for root in roots}
        wanted = parameter_ids(optimizers)
        for root in roots:
            if root not in self._retired:
                wanted |= {key for key, p in held[id(root)].items() if p.grad is not None}
        chosen = set()
        while roots:
            best = max(roots, key=lambda x: (len(wanted & held[id(x)].keys()), -len(held[id(x)])))
            if wanted.isdisjoint(held[id(best)]):
                break
            chosen.add(id(best))
            wanted -= held[id(best)].keys()
        return [root for root in roots if id(root) in chosen]


def as_one_model(models: list[nn.Module], optimizers: list[Optimizer]) -> Any:
    """What `watch` takes. Several are named as in the script."""
    if len(models) == 1:
        return models[0]
    if not models:  # The script optimizes plain tensors.
        tensors = [p for optimizer in optimizers for p in parameters_of(optimizer)]
        holder = nn.Module()
        parameter_table(holder).update(_by_variable(tensors))
        return holder
    return _by_variable(models)


def _by_variable(objects: list[Any]) -> dict[str, Any]:
    names: dict[int, str] = {}
    frame, site = inspect.currentframe(), user_site()
    while frame:
        if site and frame.f_code.co_filename == site.file:
            names |= {id(value): name for name, value in reversed(frame.f_locals.items())}
        frame = frame.f_back
    named: dict[str, Any] = {}
    for index, one in enumerate(objects):
        name = names.get(id(one), type(one).__name__)
        named[f"{name}_{index}" if name in named else name] = one
    return named
