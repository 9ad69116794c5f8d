"""The user's models and optimizers, in the form that extensions expect."""

import functools
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from stoker._algorithms.base import Algorithm
from stoker._algorithms.optimizers import parameters_of
from stoker._compat.modules import child_table
from stoker._errors import InvalidStateError, InvalidTypeError
from stoker._probing.sandbox import in_sandbox


class UsersStep(Algorithm):
    """Holds what the user's loop trains. It cannot take a step itself."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        self.model = model if isinstance(model, nn.Module) else _joined(model)
        optimizers = {n: _innermost(x) for n, x in _named("optimizer", optimizer, Optimizer)}
        self.optimizer = optimizers if len(optimizers) > 1 else next(iter(optimizers.values()))

    def process_batch(self, batch: Any) -> tuple[Tensor, Any, Any]:
        raise InvalidStateError(
            "Under watch, only your own loop can take a step. Use fit() for an extension that "
            "calls process_batch."
        )


class LearningRates:
    """The rates that the updates used: by `run.step`, a scheduler may have set the next ones."""

    def __init__(self, algorithm: Algorithm, release: ExitStack) -> None:
        optimizers = algorithm.find_parts(Optimizer)
        self._by_key = {"lr": next(iter(optimizers.values()))}
        if len(optimizers) > 1:
            self._by_key |= {f"lr/{n.partition('.')[2]}": each for n, each in optimizers.items()}
        self._used: dict[str, Any] = {}
        for key, optimizer in self._by_key.items():
            hook = functools.partial(self._note, key)
            release.enter_context(optimizer.register_step_pre_hook(hook))

    def add_to(self, values: dict[str, Any]) -> None:
        """An optimizer that has not stepped since the last call gives its present rate."""
        for key, optimizer in self._by_key.items():
            rate = self._used.pop(key, None)
            rate = optimizer.param_groups[0].get("lr") if rate is None else rate
            if rate is not None and key not in values:
                values[key] = rate

    def _note(self, key: str, optimizer: Optimizer, *_: Any) -> None:
        if not in_sandbox():
            rate = optimizer.param_groups[0].get("lr")
            is_tensor = type(rate) is not float and isinstance(rate, Tensor)
            self._used[key] = rate.detach().clone() if is_tensor else rate  # type: ignore[union-attr]


def parameter_ids(optimizers: Iterable[Optimizer]) -> set[int]:
    return {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}


def _named(argument: str, given: Any, kind: type) -> list[tuple[str, Any]]:
    members = dict(enumerate(given)) if isinstance(given, list | tuple) else given
    members = members if isinstance(members, Mapping) else {0: given}
    wrong = [f"a {type(each).__name__}" for each in members.values() if not isinstance(each, kind)]
    if wrong or not members:
        raise InvalidTypeError(
            f"watch(model, optimizer) takes as {argument} a torch {kind.__name__}, or a list or "
            f"dict of them, but got {wrong[0] if wrong else 'none'}."
        )
    return [(str(name).replace(".", "_"), each) for name, each in members.items()]


def _joined(models: Any) -> nn.Module:
    holder = nn.ModuleDict()
    # The usual way refuses names such as "train".
    child_table(holder).update(_named("model", models, nn.Module))
    return holder


def _innermost(optimizer: Optimizer) -> Optimizer:
    """The wrappers of accelerate and Lightning take no hooks, and pass each step to this one."""
    inner = getattr(optimizer, "optimizer", None)
    is_wrapper = isinstance(inner, Optimizer) and inner is not optimizer
    return _innermost(inner) if is_wrapper else optimizer  # type: ignore[arg-type]
