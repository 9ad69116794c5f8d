"""What a pass does with the gathered copies that FSDP2 puts in the place of its shards."""

import functools
from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from stoker._compat.fsdp import Unit, own_class
from stoker._compat.tensors import write_count
from stoker._errors import InvalidStateError, InvalidValueError, warn
from stoker._parallel.passes import is_in_own_pass

OUTSIDE_ITS_MODULE = (
    "The loss reads a sharded parameter outside its module's forward, where FSDP2 does not add up "
    "the ranks' gradients. Compute that term in the module's forward. For an L2 penalty, use the "
    "optimizer's weight_decay."
)


class GatheredWeights:
    """Notes which parameters get a gradient on this rank, and what FSDP2 would lose in silence.

    Args:
        has_slices: the ranks work on different data, so their gradients differ.
    """

    def __init__(self, units: Sequence[Unit], *, has_slices: bool) -> None:
        self._units, self._has_slices = units, has_slices
        self._trainable: set[Tensor] = set()
        self._writes: dict[Tensor, int] = {}  # It has the parameters whose copies are watched.
        self._used: set[Tensor] = set()
        self._accumulators: list[Node] = []  # Autograd keeps them only as long as a graph.
        self._has_warned = False

    def begin_step(self) -> None:
        self._used.clear()
        for unit in self._units:
            if new := [p for p in unit.parameters if p.requires_grad and p not in self._trainable]:
                self._trainable.update(new)
                unit.update_dtypes()
                for parameter in new if self._has_slices else ():
                    # A hook on the parameter itself would count as a change to the user's model.
                    self._accumulators.append(node := get_gradient_edge(parameter).node)
                    node.register_prehook(_refuse_gradient)

    def before_backward(self) -> None:
        for unit in self._units:
            for parameter, copy in zip(unit.parameters, unit.gathered(), strict=True):
                if copy is None or not copy.requires_grad:
                    continue
                if parameter not in self._writes:
                    self._writes[parameter] = write_count(copy)
                    note = functools.partial(_note_use, self._used, parameter)
                    copy.register_post_accumulate_grad_hook(note)
                elif self._writes[parameter] != write_count(copy) and not self._has_warned:
                    self._has_warned = True
                    warn(
                        f"A gathered weight of a {_name(unit)} was changed in place, as by an "
                        "Embedding's max_norm. The change does not reach the shards, and is lost. "
                        "Make it between steps, in an extension."
                    )

    def used_among(self, trainable: Sequence[Tensor]) -> list[bool]:
        """After the step's last backward pass."""
        if any(parameter.grad is None for parameter in self._used.intersection(trainable)):
            raise InvalidStateError(
                "FSDP2 has not reduced the gradients, so nothing would train. That happens when "
                "a sharded module's output is changed in place, as in `logits /= 2`, or after "
                "set_requires_gradient_sync(False). Write `logits = logits / 2`, or leave that out."
            )
        return [p in self._used if p in self._writes else p.grad is not None for p in trainable]

    def require_reduced(self, users: Mapping[Tensor, float]) -> None:
        """`users` counts the ranks that have used each parameter."""
        for unit in self._units:
            missed = [p for p in unit.parameters if users.get(p) and p not in self._used]
            if missed and self._used.isdisjoint(unit.parameters):
                raise InvalidStateError(
                    f"Other ranks have used parameters of a {_name(unit)} that this one has not, "
                    "so FSDP2 has mixed up their messages. All ranks must run the same sharded "
                    "blocks: in shard_model's blocks=, list only modules that every rank runs."
                )


def _name(unit: Unit) -> str:
    return own_class(unit.modules[0]).__name__


def _refuse_gradient(_: object) -> None:
    """FSDP2 assigns a shard's gradient, so autograd comes here only by another way."""
    if is_in_own_pass():
        raise InvalidValueError(OUTSIDE_ITS_MODULE)


def _note_use(used: set[Tensor], parameter: Tensor, _: Tensor) -> None:
    used.add(parameter)
