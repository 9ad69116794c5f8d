"""Recording a `LossGraph` while a step runs."""

import functools
import weakref
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stoker._compat.dispatch import without_function_modes, without_interception
from stoker._diagnostics.diagnostic import Diagnostic, Mean, leaves_of
from stoker.doctor._loss_graph import Call, Cut, LossGraph, Node

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell")
WEIGHT_LAYERS = ("linear", "conv", "matmul", "addmm", "mm", "einsum", "multi_head", *RECURRENT)
SUMS = {"add": 1, "sub": -1, "subtract": -1}  # Each has its second operand's sign.
_LAYERS = (*WEIGHT_LAYERS, "embedding", "bilinear")
# These keep state or draw random numbers, so running them again would give something else.
_UNREPEATABLE = {"batch_norm", "instance_norm", "layer_norm", "group_norm", "rms_norm", "grad"}
_UNREPEATABLE |= {"scaled_dot_product_attention", "gumbel_softmax", "bernoulli", "multinomial"}
_UNREPEATABLE |= {"normal", "uniform", "exponential", "poisson", "rrelu", "binomial", "random"}
_UNREPEATABLE |= {"standard_gamma", "sample_dirichlet", "cauchy", "log_normal", "geometric"}
_OWN_MODULES = ("torch._C", "torch._tensor", "torch.functional", "torch.nn.functional")
_PROPERTIES = ("T", "mT", "data", "real", "imag")
_TAKE_A_FORM = ("to", "type_as", "expand_as", "view_as", "reshape_as")
_TAKE_A_NUMBER = ("item", "__float__", "numpy", "tolist", "data")
_LONGEST_TERM, _MAX_LOSSES, _MAX_NUMBERS = 4096, 3, 16


class LossRecorder(TorchFunctionMode):
    """Follows each tensor that depends on a parameter. Its own failure never ends the step.

    Args:
        optimized: the parameters that an optimizer holds.
        places: the names of the modules that are running; the caller keeps it up to date.
        keep: also keep the tensors, with their autograd graph.
    """

    def __init__(
        self,
        graph: LossGraph,
        names: Mapping[Tensor, str],
        optimized: Container[Tensor],
        places: list[str],
        *,
        keep: bool = False,
    ) -> None:
        super().__init__()
        self.graph, self._names, self._optimized = graph, names, optimized
        self._places, self._keep, self._count = places, keep, 0
        self._nodes: dict[int, tuple[weakref.ref[Tensor], Node]] = {}

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._nodes.clear()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            if name not in _PROPERTIES:
                return func(*args, **kwargs)
        operands = self._quietly(self._before, name, args, kwargs)
        result = func(*args, **kwargs)
        if operands:
            self._quietly(self._after, name, Call(func, args, kwargs, None), operands, result)
        return result

    def note_diagnostics(self, diagnostics: Any) -> None:
        if type(diagnostics) is Diagnostic:  # Others are computed later.
            for group, name, leaf in leaves_of(diagnostics):
                value = leaf.value if isinstance(leaf, Mean) else leaf
                if node := self._quietly(self.node_of, value):
                    self.graph.metrics[f"{group}/{name}"] = node

    def node_of(self, tensor: Tensor) -> Node | None:
        _, node = self._nodes.get(id(tensor), (None, None))
        # The result of an `autograd.Function` is made without a gradient, and given one later.
        if node and (node.learns or not hasattr(tensor.grad_fn, "apply")):
            return node
        if tensor in self._names or isinstance(tensor, nn.Parameter):
            node = self._add(tensor, "parameter")
            node.weight, node.tensor, node.of_weights = self._names.get(tensor), tensor, True
            node.learns = tensor.requires_grad and tensor in self._optimized
        elif tensor.grad_fn and not tensor.is_nested:  # An `autograd.Function` or a script made it.
            node = self._add(tensor, "unseen")
            node.learns = True
        return node

    def _quietly(self, work: Any, *args: Any) -> Any:
        if self.graph.error:
            return None
        try:
            with without_function_modes():
                return work(*args)
        except Exception as error:
            self.graph.error = f"recording the loss failed with {type(error).__name__}: {error}"
            return None

    def _before(self, name: str, args: Any, kwargs: dict[str, Any]) -> dict[int, Node] | None:
        """The nodes among a call's operands, by their tensor's id."""
        if name.endswith("_like") or name.startswith("new_") or name == "requires_grad_":
            return None
        tensors = operands_of(args[:1], {}) if name in _TAKE_A_FORM else operands_of(args, kwargs)
        nodes = {id(x): node for x in tensors if (node := self.node_of(x))}
        if name == "backward":
            self.graph.losses += [node for node in nodes.values() if node.shape.numel() == 1][:1]
            del self.graph.losses[:-_MAX_LOSSES]
            return None
        if name == "stack" or name in _TAKE_A_NUMBER or _plain(name) in SUMS:
            for tensor in tensors:
                node = nodes.get(id(tensor))
                if node and node.call and len(node.shape) < 2 and node.dtype.is_floating_point:
                    self._note_value(node, tensor, is_taken=name in _TAKE_A_NUMBER)
        return nodes

    def _note_value(self, node: Node, tensor: Tensor, *, is_taken: bool) -> None:
        if 0 < tensor.numel() <= _LONGEST_TERM and type(tensor) is Tensor:
            with without_interception():
                node.mean = (tensor.detach().mean() if tensor.ndim else tensor).item()
            if is_taken and tensor.numel() == 1 and len(self.graph.numbers) < _MAX_NUMBERS:
                self.graph.numbers.append(node)

    def _after(self, name: str, call: Call, nodes: dict[int, Node], result: Any) -> None:
        name, inputs = _plain(name), list(nodes.values())
        result = call.args[0] if name == "setitem" else result
        results: Iterable[Any] = (
            enumerate(result) if isinstance(result, tuple) else [(None, result)]
        )
        for index, tensor in results:
            if not isinstance(tensor, Tensor) or tensor.is_nested:
                continue
            if id(tensor) in nodes and nodes[id(tensor)].name == "parameter":
                continue  # A parameter stays one, whatever is written to it.
            node = self._add(tensor, name)
            could_learn = any(x.learns for x in inputs)
            node.learns = could_learn and tensor.grad_fn is not None
            if not node.learns:
                cuts = (x.cut for x in inputs if x.cut)
                node.cut = Cut(node.order, name) if could_learn else max(cuts, default=None)
            self._link(node, call._replace(result=index), nodes)

    def _link(self, node: Node, call: Call, nodes: dict[int, Node]) -> None:
        inputs, tensors = list(nodes.values()), operands_of(call.args, call.kwargs)
        matrices = [x for x in inputs if x.of_weights and len(x.shape) > 1]
        is_layer = node.name.startswith(_LAYERS) and 0 < len(matrices) < len(tensors)
        if is_layer or not _is_repeatable(node.name, call):
            node.weight = next((x.weight for x in matrices or inputs if x.weight), None)
            return
        kwargs = {key: _replaced(value, nodes) for key, value in call.kwargs.items()}
        node.call = call._replace(args=_replaced(call.args, nodes), kwargs=kwargs)
        node.inputs, node.of_weights = inputs, all(x.of_weights for x in inputs)
        node.weight = next((x.weight for x in inputs if x.weight), None)
        if node.name not in _TAKE_A_FORM:
            node.constants = [x for x in tensors if id(x) not in nodes]

    def _add(self, tensor: Tensor, name: str) -> Node:
        self._count += 1
        place = self._places[-1] if self._places else None
        node = Node(name, place, self._count, tensor.shape, tensor.dtype, tensor.device)
        node.tensor = tensor if self._keep else None
        # A node goes with its tensor, or its constants would stay in memory through the step.
        forget = functools.partial(self._nodes.pop, id(tensor))
        self._nodes[id(tensor)] = (weakref.ref(tensor, forget), node)
        return node


def operands_of(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def dropout_setting(args: Any, kwargs: dict[str, Any]) -> tuple[float, bool]:
    """The rate of a call of any dropout function, and whether it runs as in training."""
    rate = kwargs.get("p", args[1] if len(args) > 1 else 0.5)
    return rate, kwargs.get("training", kwargs.get("train", args[2] if len(args) > 2 else True))


def _is_repeatable(name: str, call: Call) -> bool:
    if (
        name in _UNREPEATABLE
        or call.kwargs.get("out") is not None
        or name.startswith("fractional_")
    ):
        return False
    if "dropout" in name:
        return not all(dropout_setting(call.args, call.kwargs))
    # Anything else that a mode sees, such as a collective or a custom operator, may have effects.
    module = getattr(call.function, "__module__", None) or "torch"
    return module == "torch" or module.startswith(_OWN_MODULES)


@functools.cache
def _plain(name: str) -> str:
    """`add` for `add_`, `__add__`, `__radd__` and `__iadd__`."""
    bare = name.strip("_")
    if name.startswith("__") and bare[1:] in ("add", "mul", "sub", "truediv", "pow"):
        bare = bare if bare in ("rsub", "rtruediv", "rpow") else bare[1:]
    return "div" if bare == "truediv" else bare


def _replaced(value: Any, nodes: dict[int, Node]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, nodes) for item in value)
    return nodes.get(id(value), value)
