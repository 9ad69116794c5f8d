"""Recording one batch's forward and backward pass as a graph, and refusing what it would miss."""

import io
import operator
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from stoker._algorithms.forward import ForwardPass
from stoker._algorithms.whole_step.draws import DrawWatch
from stoker._algorithms.whole_step.errors import UncapturableError
from stoker._algorithms.whole_step.guards import Guard
from stoker._algorithms.whole_step.reads import CheckingReads, refusing_the_run, where
from stoker._algorithms.whole_step.texts import HiddenText, with_texts_hidden
from stoker._compat import compiler
from stoker._compat.dispatch import (
    allocates_results,
    forcing_eager,
    intercepting_operators,
    written_arguments,
)
from stoker._compat.tensors import hook_slots
from stoker._diagnostics.diagnostic import (
    Mean,
    checked_weight,
    leaves_of,
    mean_of,
    media_of,
    weight_of,
)
from stoker._probing.refusals import NOT_SAFE, UncheckableError
from stoker._probing.sandbox import Sandbox
from stoker._probing.survey import Survey
from stoker._reachable.generators import adapted
from stoker._text import in_one_line
from stoker._utils import rng, trees
from stoker._utils.devices import is_dense, storage_address, view_identity


class SideEffectError(UncapturableError):
    """The pass changes a Python value."""


@dataclass
class Trace:
    """One pass. Its graph takes `tensors` and then the batch's.

    The graph gives the loss, two numbers for each of `keys`, the gradients of `leaves`, and the
    tensors of `kept`.

    Attributes:
        tensors: the parameters, buffers and other tensors that the pass uses.
        written: the positions of those that it changes in place.
        keys: the name of each pair of a mean and its weight.
        kept: the diagnostics and the output, if something reads them, as a tree.
        draws: it uses torch's random numbers.
    """

    graph: fx.GraphModule = field(init=False)
    tensors: list[Tensor] = field(default_factory=list)
    written: list[int] = field(default_factory=list)
    leaves: list[Tensor] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    kept: Any = None
    draws: bool = False


def trace_pass(forward: ForwardPass, batch: Any, keeps_output: bool) -> Trace:
    """It changes nothing. An `UncapturableError` says what a graph would leave out."""
    sandbox, printed, trace = Sandbox(forward.pipeline), io.StringIO(), Trace()
    found = [place.value for place in sandbox.guard.tensors]
    trainable = [tensor for tensor in found if tensor.is_leaf and tensor.requires_grad]
    # An alias of its own for each, because one tensor may be both the input and the target.
    inputs = [leaf.detach() for leaf in trees.leaves(batch) if isinstance(leaf, Tensor)]

    def run(*tensors: Tensor) -> list[Tensor]:
        remaining = iter(tensors)
        with CheckingReads(), intercepting_operators(draws.run), refusing_the_run():
            own = trees.map_tensors(lambda _: next(remaining), with_texts_hidden(batch))
            return _run_pass(forward, own, trainable, trace, keeps_output)

    try:
        with sandbox.run(timed=True), forcing_eager(), redirect_stdout(printed):
            survey = Survey(forward.pipeline)
            guard, random_state = Guard(survey), _random_state(survey)
            draws = DrawWatch()
            trace.graph = compiler.trace(run, inputs)
            rewinds = draws.was_set()
            changed, drew = guard.what_changed(), _random_state(survey) != random_state
    except UncheckableError as error:
        raise UncapturableError(str(error).removeprefix(f"{NOT_SAFE}: ").rstrip(".")) from error
    except UncapturableError:
        raise
    except Exception as error:
        cause = "it reads a tensor's values" if compiler.reads_values(error) else None
        cause = cause or f"tracing it failed ({in_one_line(error)})"
        raise UncapturableError(cause + where(error.__traceback__)) from error
    if changed:
        raise SideEffectError(f"each step changes {changed}, which a graph would not do")
    if drew:
        raise UncapturableError(
            "it draws random numbers from Python or NumPy. Use torch's generators instead"
        )
    if rewinds:
        raise UncapturableError(
            "it seeds or rewinds torch's random numbers, as activation checkpointing does for "
            "dropout, and a graph would draw new ones"
        )
    if used := sandbox.guard.used:
        raise UncapturableError(f"it uses `{min(used)}`, whose changes cannot be seen")
    if printed.getvalue():
        raise UncapturableError("it prints, which a graph would not do")
    _lift_tensors(trace, found)
    _note_effects(trace)
    return trace


def _run_pass(
    forward: ForwardPass, batch: Any, trainable: list[Tensor], trace: Trace, keeps_output: bool
) -> list[Tensor]:
    loss, diagnostic, output = forward(batch)
    if media_of(diagnostic):
        raise UncapturableError("its diagnostics hold a media value")
    gradients = torch.autograd.grad(loss, trainable, allow_unused=True)
    reached = {leaf: g for leaf, g in zip(trainable, gradients, strict=True) if g is not None}
    if any(
        gradient.layout != torch.strided or gradient.is_complex() for gradient in reached.values()
    ):
        raise UncapturableError("a gradient is sparse or complex")
    if any(hook_slots(leaf)[1] for leaf in reached):
        raise UncapturableError("a parameter has a hook that runs after its gradient is set")
    loss, weight = loss.detach(), checked_weight(forward.pipeline.weight(batch))
    means = {"loss": (loss, weight)}
    leaves = leaves_of(diagnostic)
    for group, name, leaf in leaves:
        means[f"{group}/{name}"] = (mean_of(leaf), weight_of(group, leaf, weight))
    numbers = [_as_double(number, loss.device) for pair in means.values() for number in pair]
    trace.leaves, trace.keys, kept = list(reached), list(means), []
    if keeps_output:
        values = {(g, n): (x.value, x.weight) if isinstance(x, Mean) else x for g, n, x in leaves}
        trace.kept = trees.detach((values, output))
        kept = [leaf for leaf in trees.leaves(trace.kept) if isinstance(leaf, Tensor)]
        for leaf in trees.leaves(output):
            if type(leaf) is HiddenText:
                leaf.refuse()
            if hasattr(leaf, "__dict__") and not isinstance(leaf, Tensor):
                raise UncapturableError(f"its output holds a {type(leaf).__name__}")
    return [loss, *numbers, *reached.values(), *kept]


def _as_double(number: Any, device: torch.device) -> Tensor:
    if isinstance(number, Tensor):
        return number.to(device, torch.float64)
    return torch.full((), number, dtype=torch.float64, device=device)


def _random_state(survey: Survey) -> str:
    state = rng.capture()
    own = [adapted(each).get_state() for each in survey.generators]
    return repr([state["python"], state["numpy"], [x for x in own if not isinstance(x, Tensor)]])


def _lift_tensors(trace: Trace, found: list[Tensor]) -> None:
    """Make the graph's constants its first inputs, so that it reads their values of the moment."""
    module, graph = trace.graph, trace.graph.graph
    # `.data` is another object for the same memory.
    owners = {view_identity(tensor): tensor for tensor in found[::-1] if is_dense(tensor)}
    first, inputs = next(iter(graph.nodes)), dict[Tensor, fx.Node]()
    for node in graph.find_nodes(op="get_attr"):
        value = operator.attrgetter(str(node.target))(module)
        if not isinstance(value, Tensor) or not is_dense(value):
            raise UncapturableError(f"it uses a {type(value).__name__} that a graph cannot take")
        if all(value is not own for own in found):
            value = owners.get(view_identity(value), value)
        if value not in inputs:
            with graph.inserting_before(first):
                inputs[value] = graph.placeholder(f"tensor_{len(inputs)}")
        node.replace_all_uses_with(inputs[value])
        graph.erase_node(node)
    # A tensor that the pass has made from Python numbers is an input now, and needs a copy.
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.lift_fresh_copy.default):
        node.target = torch.ops.aten.clone.default
    graph.set_codegen(fx.graph.CodeGen())
    trace.graph, trace.tensors = fx.GraphModule({}, graph), list(inputs)


def _note_effects(trace: Trace) -> None:
    nodes, written = list(trace.graph.graph.nodes), set[fx.Node]()
    inputs = [node for node in nodes if node.op == "placeholder"]
    for node in nodes:
        value = node.meta.get("val")
        sizes = [size for x in trees.leaves(value) if isinstance(x, Tensor) for size in x.shape]
        if any(type(size) is not int for size in sizes):
            raise UncapturableError(f"the shape that {node.target} gives depends on the data")
        if not hasattr(node.target, "tags"):
            continue
        trace.draws |= torch.Tag.nondeterministic_seeded in node.target.tags  # type: ignore[union-attr]
        for index, name in written_arguments(node.target):
            argument = node.args[index] if index < len(node.args) else node.kwargs.get(name)
            written.update(_base_of(x) for x in trees.leaves(argument) if isinstance(x, fx.Node))
    trace.written = [index for index, node in enumerate(inputs) if node in written]
    if trace.written and trace.written[-1] >= len(trace.tensors):
        raise UncapturableError("it writes into its batch")
    addresses = list(map(storage_address, trace.tensors))
    if any(addresses.count(addresses[index]) > 1 for index in trace.written if addresses[index]):
        raise UncapturableError("it writes to a tensor that shares its memory with another")


def _base_of(node: Any) -> fx.Node:
    """The node whose memory this one is a view of."""

    def is_view(target: Any) -> bool:
        return hasattr(target, "tags") and not allocates_results(target)

    while is_view(node.target) or (
        node.target is operator.getitem and is_view(node.args[0].target)
    ):
        node = node.args[0]
    return node
