"""What the main loop trains: anything that can learn from a batch."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stoker._algorithms.hooks import HookHandle
from stoker._algorithms.optimizers import load_optimizer_state, parameters_of, require_sharded_state
from stoker._algorithms.schedule_free import at_evaluation_point, schedule_free
from stoker._algorithms.updater import GradientHook, NonFiniteHook, Updater
from stoker._compat.modules import child_table
from stoker._diagnostics.diagnostic import Weight
from stoker._errors import InvalidTypeError
from stoker._reachable.kinds import HoldsState
from stoker._utils import modules, trees
from stoker._utils.stateful import has_state, warn_of_lost_state
from stoker.evaluation._pipeline import split_batch

T = TypeVar("T")


@HoldsState.register
class Algorithm(ABC):
    """The base class of training algorithms. Subclass it if one `GradientDescent` is not enough.

    Checkpoints hold, by attribute name, every attribute that has a `state_dict`, every parameter
    and every `torch.Generator`. That includes those inside lists, dicts and nested algorithms. To
    save anything else, extend `state_dict` and `load_state_dict`.

    Attributes:
        model: The module that Stoker monitors and exports. Unless you set it, it is the algorithm's
            only module, or a `ModuleDict` of its modules by attribute name.

    Example:
        ```python
        class GAN(Algorithm):
            def __init__(self, critic, generator):  # Two GradientDescents.
                self.critic, self.generator = critic, generator

            def process_batch(self, batch):
                critic_loss, _, _ = self.critic.process_batch(batch)
                loss, _, fakes = self.generator.process_batch(batch)
                return loss, {"loss": {"critic": critic_loss}}, fakes
        ```
    """

    model: nn.Module

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.state_dict is nn.Module.state_dict:  # type: ignore[comparison-overlap]
            raise InvalidTypeError(
                f"{cls.__name__} would be saved as a module, without its optimizers. List "
                "Algorithm before nn.Module among its bases."
            )

    @abstractmethod
    def process_batch(self, batch: Any) -> tuple[Tensor, Any, Any]:
        """Train on one `batch`, and return `(loss, diagnostics, output)`."""

    def evaluate_batch(self, batch: Any) -> tuple[Tensor, Any, Any]:
        """Return `(loss, diagnostics, output)` for `batch`, without training.

        Validation calls this method inside `evaluating()`.
        """
        raise InvalidTypeError(
            f"{type(self).__name__} cannot be validated: it has no evaluate_batch(batch). "
            "Add that method, or give Validation a model and an evaluator."
        )

    def weight(self, batch: Any) -> Weight:
        """Return what the loss on `batch` is a mean over: by default, the number of examples."""
        return trees.count_examples(batch)

    def evaluating(self) -> AbstractContextManager[None]:
        """Return a context manager for eval mode without gradients.

        On exit, each submodule gets its own mode back. Inside it, the weights of a schedule-free
        optimizer are at their evaluation point.
        """
        return _evaluating(self)

    def find_parts(self, kind: type[T]) -> dict[str, T]:
        """Return the algorithm's modules, optimizers or other parts, by their dotted paths.

        Nested algorithms are searched too. The algorithm itself has the path `""`.

        Args:
            kind: The class of the parts to find, such as `torch.optim.Optimizer`.
        """
        found: dict[str, T] = {"": self} if isinstance(self, kind) else {}
        for name, part in _parts_in(self._attributes_by_key()):
            inner = part.find_parts(kind) if isinstance(part, Algorithm) else {"": part}
            for path, item in inner.items():
                if isinstance(item, kind) and all(item is not seen for seen in found.values()):
                    found[f"{name}.{path}".rstrip(".")] = item
        return found

    def register_gradient_hook(self, hook: GradientHook) -> HookHandle:
        """Call `hook({parameter: gradient})` before each optimizer's update.

        The gradients are unscaled. In a `GradientDescent`, they are those of the whole batch,
        before clipping. Random numbers that the hook draws come from training's random state.

        Returns:
            A handle. Remove the hook with `handle.remove()`, or use the handle in a `with` block.
        """
        handle, updaters = HookHandle(), self.find_parts(Updater).values()
        for updater in updaters:
            handle.add(updater.gradient_hooks, hook)
        for optimizer in self.find_parts(Optimizer).values():
            if all(optimizer not in updater.optimizers for updater in updaters):
                handle.add_to_optimizer(optimizer, hook)
        return handle

    def register_nonfinite_hook(self, hook: NonFiniteHook) -> HookHandle:
        """Call `hook(error)` for each update that is undone because of NaN or inf.

        The hook gets the `NonFiniteError`, whether or not that error is then raised.

        Returns:
            A handle. Remove the hook with `handle.remove()`, or use the handle in a `with` block.
        """
        handle = HookHandle()
        for updater in self.find_parts(Updater).values():
            handle.add(updater.nonfinite_hooks, hook)
        return handle

    def state_dict(self) -> dict[str, Any]:
        """Return the state of each part, by attribute name."""
        return {name: _state_of(part) for name, part in self._saved_parts()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load `state` into each part. Missing or unexpected state causes a warning."""
        for name, part in self._saved_parts():
            if name in state:
                _load_into(part, state[name])
        if not _extends_loading(self):
            warn_of_lost_state(type(self).__name__, self, state)

    def _attributes_by_key(self) -> dict[str, Any]:
        return vars(self)

    def _saved_parts(self) -> Iterator[tuple[str, Any]]:
        """The attributes with state, then what optimizers train outside the modules."""
        parts = [
            pair
            for pair in _parts_in(self._attributes_by_key())
            if not isinstance(pair[1], Updater)
        ]
        yield from parts
        held = {p for module in self.find_parts(nn.Module).values() for p in module.parameters()}
        for name, part in parts:
            if isinstance(part, Optimizer):
                for index, parameter in enumerate(parameters_of(part)):
                    if parameter not in held:
                        yield f"{name}.parameter.{index}", parameter

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if isinstance(self, nn.Module) and (name != "model" or name in child_table(self)):
                return nn.Module.__getattr__(self, name)
            if name != "model":
                return object.__getattribute__(self, name)
            models = {
                path.replace(".", "_"): part.model if isinstance(part, Algorithm) else part
                for path, part in _parts_in(vars(self))
                if isinstance(part, Algorithm | nn.Module)
            }
            if len(models) == 1:
                return next(iter(models.values()))
            return vars(self).setdefault("_joint_model", _JointModel()).of(models)


class _JointModel:
    """Gives the same `ModuleDict` for as long as its members are the same, and is not saved."""

    def __init__(self) -> None:
        self._holder = nn.ModuleDict()

    def of(self, models: dict[str, nn.Module]) -> nn.ModuleDict:
        if child_table(self._holder) != models:
            self._holder = nn.ModuleDict()
            child_table(self._holder).update(models)  # The usual way refuses names such as "train".
        return self._holder


def updater_of(algorithm: Algorithm) -> Updater | None:
    """The update that the algorithm makes itself, and not through an algorithm within it."""
    return next((u for path, u in algorithm.find_parts(Updater).items() if "." not in path), None)


def schedule_free_of(algorithm: Algorithm) -> list[Any]:
    return schedule_free(algorithm.find_parts(object).values())


@contextmanager
def _evaluating(algorithm: Algorithm) -> Iterator[None]:
    with (
        modules.evaluating(algorithm.find_parts(nn.Module).values()),
        at_evaluation_point(schedule_free_of(algorithm)),
    ):
        yield


def splitter_of(algorithm: Algorithm) -> Callable[[Any, int], list[Any]]:
    updater = updater_of(algorithm)
    return functools.partial(split_batch, updater.forward.pipeline) if updater else trees.split


def compiled_pipelines(algorithm: Algorithm) -> list[tuple[nn.Module, nn.Module]]:
    """Each module that runs in a pipeline's place because it is compiled, with that pipeline."""
    passes = [updater.forward for updater in algorithm.find_parts(Updater).values()]
    return [(forward.compiled, forward.pipeline) for forward in passes if forward.compiled]


def load_algorithm(algorithm: Algorithm, state: Any) -> None:
    """Only after a subclass's own `load_state_dict` has ended is it clear what was left over."""
    algorithm.load_state_dict(state)
    if _extends_loading(algorithm):
        warn_of_lost_state(type(algorithm).__name__, algorithm, state)


def _extends_loading(algorithm: Algorithm) -> bool:
    return type(algorithm).load_state_dict is not Algorithm.load_state_dict


def _parts_in(attributes: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in attributes.items():
        if isinstance(value, nn.Parameter | torch.Generator | Updater) or has_state(value):
            if not isinstance(value, type):
                yield f"{prefix}{name}", value
        elif isinstance(value, list | tuple | dict):
            items = value if isinstance(value, dict) else dict(enumerate(value))
            yield from _parts_in(items, f"{prefix}{name}.")


def _state_of(part: Any) -> Any:
    if isinstance(part, nn.Module):
        return modules.plain_state_dict(part)
    if isinstance(part, torch.Generator):
        return part.get_state()
    if isinstance(part, Optimizer):
        require_sharded_state(part)
    return part.detach() if isinstance(part, Tensor) else part.state_dict()


def _load_into(part: Any, state: Any) -> None:
    if isinstance(part, nn.Module):
        modules.load_plain_state_dict(part, state)
    elif isinstance(part, Optimizer):
        load_optimizer_state(part, state)
    elif isinstance(part, torch.Generator):
        part.set_state(state)
    elif isinstance(part, Tensor):
        part.detach().copy_(state)
    elif isinstance(part, Algorithm):
        load_algorithm(part, state)
    else:
        part.load_state_dict(state)
