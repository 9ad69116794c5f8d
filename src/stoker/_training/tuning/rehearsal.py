"""Forward and backward passes that leave no trace."""

import contextlib
import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from stoker._basics import modules, randomness, trees
from stoker._training.extension import is_built_in
from stoker._training.runner import Runner
from stoker._training.tuning.race import agree, timed
from stoker.evaluation import Pipeline
from stoker.evaluation._parts import cut

_CONTAINERS = (list, deque, set, dict, OrderedDict, defaultdict, Counter)  # others may be frozen
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


@dataclass
class Outcome:
    loss: Tensor
    gradients: list[Tensor]
    drew: bool  # random numbers, which another layout or a compiler deals out differently
    evaluated: list[Tensor]

    def agrees_with(self, other: "Outcome", tolerance: float) -> bool:
        if self.drew:
            same = bool(self.evaluated) and bool(other.loss.isfinite())
        else:
            same = agree([self.loss], [other.loss], tolerance)
            same = same and agree(self.gradients, other.gradients, tolerance)
        return same and agree(self.evaluated, other.evaluated, tolerance)


class Rehearsal:
    """Runs one batch, or its heaviest micro-batch, again and again from the same start."""

    def __init__(self, pipeline: Pipeline, runner: Runner, batch: Any) -> None:
        self._pipeline, self._runner = pipeline, runner
        # A model that is compiled anyway is not compiled twice more for a look at its eval mode.
        self._scorer = runner if runner.pipeline is pipeline else replace(runner, pipeline=pipeline)
        pieces, weights = cut(pipeline, batch, runner.count_parts(batch))
        self._batch = pieces[weights.index(max(weights))]

    def seconds(self) -> float:
        with _undone(self._pipeline):
            batch = self._fresh_batch()
            return timed(lambda: self._runner.forward(batch)[0].backward(), self._runner.device)

    def outcome(self) -> Outcome:
        with _undone(self._pipeline):
            before = randomness.torch_state()
            loss = self._runner.forward(self._fresh_batch())[0]
            loss.backward()
            after = randomness.torch_state()
            drew = not all(randomness.is_same(before[name], after[name]) for name in before)
            gradients = [
                p.grad.to_dense().cpu() for p in self._pipeline.parameters() if p.grad is not None
            ]
        return Outcome(loss.detach(), gradients, drew, self._evaluated())

    def _evaluated(self) -> list[Tensor]:
        # Some evaluators work only in training. A failure in only one layout shows as disagreement.
        with _undone(self._pipeline), contextlib.suppress(Exception):
            with modules.evaluating([self._pipeline]):
                loss, _, output = self._scorer.forward(self._fresh_batch())
            tensors = [one for one in trees.leaves((loss, output)) if isinstance(one, Tensor)]
            return [t.nan_to_num(0, 0, 0).cpu() for t in tensors if t.is_floating_point()]
        return []

    def _fresh_batch(self) -> Any:
        """A model may write into its input."""
        return trees.map_tensors(lambda tensor: tensor.detach().clone(), self._batch)


def weights_kept(pipeline: Pipeline) -> contextlib.AbstractContextManager[None]:
    """A forward pass can change weights too, as `Embedding(max_norm=...)` does."""
    return _values_kept(list(_reached(pipeline).parameters()))


def _reached(pipeline: Pipeline) -> nn.Module:
    """The pipeline, and what its evaluator holds, such as a teacher or a running metric."""
    held = getattr(pipeline.evaluator, "__dict__", {}).values()
    return nn.ModuleList([pipeline, *(one for one in held if isinstance(one, nn.Module))])


@contextlib.contextmanager
def _values_kept(tensors: list[Tensor]) -> Iterator[None]:
    copies = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, saved in zip(tensors, copies, strict=True):
            if tensor.shape != saved.shape:
                tensor.data = saved.to(tensor.device)
            elif tensor.is_sparse or not torch.equal(tensor.detach().cpu(), saved):
                tensor.data.copy_(saved)


@contextlib.contextmanager
def _undone(pipeline: Pipeline) -> Iterator[None]:
    """Afterwards gradients, buffers, attributes and generators are as they were."""
    reached = _reached(pipeline)
    holders = [*reached.modules(), pipeline.evaluator]
    attributes = [vars(holder) for holder in holders if hasattr(holder, "__dict__")]
    values = [value for own in attributes for value in own.values()]
    containers = [one for one in values if type(one) in _CONTAINERS] + attributes
    contents = [copy.copy(container) for container in containers]
    gradients = [(parameter, parameter.grad) for parameter in reached.parameters()]
    generators = [value for value in values if isinstance(value, torch.Generator)]
    plain = [value for value in values if type(value) is Tensor]
    with _values_kept([*reached.buffers(), *plain]), randomness.preserved(generators, seed=0):
        try:
            for parameter, _ in gradients:
                parameter.grad = None
            for module in reached.modules():
                _hide_from_monitors(module)
            yield
        finally:
            for container, content in zip(containers, contents, strict=True):
                container.clear()
                (getattr(container, "update", None) or container.extend)(content)
            for parameter, gradient in gradients:
                parameter.grad = gradient


def _hide_from_monitors(module: nn.Module) -> None:
    if is_built_in(module._compiled_call_impl):
        module._compiled_call_impl = None
    for hooks in (getattr(module, name) for name in _HOOKS):
        for key, hook in list(hooks.items()):
            if is_built_in(getattr(hook, "func", hook)):
                del hooks[key]
