"""A term that is added to the loss, but gives no gradient."""

import math
from collections.abc import Iterator

from stoker._run.findings import Finding
from stoker.doctor._causes.objective import reading
from stoker.doctor._causes.objective.reading import Term
from stoker.doctor._loss_graph import Cut, Node
from stoker.doctor._loss_recorder import SUMS
from stoker.doctor._patient import TracedPatient, finding

_CUTTING = {"detach", "data", "tensor", "as_tensor", "argmax", "max", "gt", "ge", "lt", "le", "eq"}
_CUTTING |= {"long", "int", "bool", "to"}
_ROUND_DIGITS = 3  # A weight that a person wrote has no more digits than this.


def detached_term(patient: TracedPatient) -> Finding | None:
    trace = patient.trace
    for loss in reading.losses_of(trace):
        for term, how in (*_cut_terms(loss), *_numbers_added(loss, trace.graph.numbers)):
            return finding(
                "detached-term",
                f"One term of the loss has no gradient: {term}, now {term.value:.3g}, {how}. It "
                "shows in the logged loss, and trains nothing.",
                "Compute it from the model's output with torch's differentiable functions: without "
                "`.detach()`, `.data`, `.item()`, `torch.tensor(...)`, `torch.no_grad()`, `argmax` "
                "or a threshold. Detach only a teacher or a target.",
                where=reading.layer_name(term.node),
            )
    return None


def _cut_terms(loss: Node) -> Iterator[tuple[Term, str]]:
    terms = list(reading.terms_of(loss))
    suspects = [x for x in terms if x.node.cut and x.factor and abs(x.value) > 0]
    if not suspects or not loss.learns:
        return
    live = {node for term in terms if term.node.learns for node in term.node.ancestry()}
    # What another term uses as its target, its baseline or its shift was cut on purpose.
    meant = {node.cut for node in live}
    for term in suspects:
        cuts = [x for x in term.node.ancestry() if x.cut and x.cut.order == x.order]
        if term.node.cut and not any(x.cut in meant or _swaps(x, live) for x in cuts):
            yield term, _how(term.node.cut)


def _swaps(cut: Node, live: set[Node]) -> bool:
    """`soft + (hard - soft).detach()` and `x - x.detach()` change a value, not its gradient."""
    if not cut.inputs or len(cut.shape) > 1:
        return False
    inner = cut.inputs[0]
    return any(x in live and x.call for x in (inner, *(inner.inputs * (inner.name == "sub"))))


def _how(cut: Cut) -> str:
    if cut.name == "grad":
        return "comes from `autograd.grad` without `create_graph=True`"
    if cut.name in _CUTTING:
        return f"is cut off from the model by `{cut.name}`"
    return f"loses its gradient at `{cut.name}`, as it would under `torch.no_grad()`"


def _numbers_added(loss: Node, numbers: list[Node]) -> Iterator[tuple[Term, str]]:
    """Terms that left the graph, and came back as a constant."""
    numbers = [x for x in numbers if (x.learns or x.cut) and abs(x.mean) > 0]
    nodes = loss.ancestry() if numbers else []
    for node in nodes:
        if node.name not in SUMS or node.shape.numel() != 1 or len(node.inputs) != 1:
            continue
        added = reading.number_in(node.argument(1)) or reading.number_in(node.argument(0))
        if not added or not math.isfinite(added) or _is_round(added):
            continue
        for taken in numbers:
            if taken.order < node.order and taken not in nodes and _is_round(added / taken.mean):
                yield Term(taken, added / taken.mean, added), "is added as a plain number"


def _is_round(number: float) -> bool:
    return math.isclose(number, float(f"{number:.{_ROUND_DIGITS}g}"), rel_tol=3e-7)
