"""A loss that cannot teach: it gets the wrong operands, rewards the wrong thing, or is flat."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from stoker._probing.refusals import UncheckableError
from stoker._run.findings import Finding
from stoker.doctor._causes.objective import operands, optimum, reading
from stoker.doctor._causes.objective.reading import Problem, Term
from stoker.doctor._evidence import DRY_RUN, Evidence
from stoker.doctor._loss_graph import Node
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._trace import Trace

_BATCHES = 4  # One batch may meet a margin, or hold nothing to learn from.
_FLAT_FIX = (
    "Look in the loss for a clamp, threshold or mask that leaves nothing, a factor of zero, a "
    "softmax over one value, or a prediction that is compared with itself."
)
_FLAT_MODEL_FIX = (
    "Look for outputs that start in a flat part of a last ReLU, clamp or sigmoid, and for a mask "
    "or a factor of zero that hides all inputs from the model."
)


def degenerate_loss(patient: TracedPatient) -> Finding | None:
    trace = patient.trace
    if any(comparison.problem for comparison in trace.comparisons):
        return None  # That is `bad-targets`.
    problem = next(_problems(patient, trace, patient.batch), None)
    if problem and _on_other_batches(patient, partial(_recurs, patient, problem)) is not None:
        where = reading.layer_name(problem.node)
        return finding("degenerate-loss", problem.message, problem.fix, where=where)
    if not _is_flat(trace):
        return None
    if (others := _on_other_batches(patient, lambda x: _is_flat(patient.dry_run(x)))) is None:
        return None
    message = (
        f"The gradient of every parameter is exactly zero, at a loss of {trace.losses[0]:.3g}, "
        f"on {f'all {others + 1} batches that were' if others else 'the batch that was'} tried. "
        "Such steps teach the model nothing."
    )
    fix = _FLAT_FIX
    if any(map(_responds, reading.losses_of(trace))):
        message += " The loss does change when the last layers' outputs are given other values."
        fix = _FLAT_MODEL_FIX
    return finding("degenerate-loss", message, fix, "warning" if others else "note")


def _responds(loss: Node) -> bool:
    outputs = loss.outputs()
    first, second = (loss.evaluate({x: size * x.noise() for x in outputs}) for size in (1, -3))
    return not torch.allclose(first, second)


def _on_other_batches(patient: TracedPatient, holds: Callable[[Any], bool]) -> int | None:
    """On how many more batches it holds; `None` if one disproves it."""
    count = 0
    with contextlib.suppress(UncheckableError):  # As with a stream, one batch must do.
        for batch in patient.batches(_BATCHES)[1:]:
            if not holds(batch):
                return None
            count += 1
    return count


def _recurs(patient: TracedPatient, problem: Problem, batch: Any) -> bool:
    found = _problems(patient, patient.dry_run(batch, backward=False), batch)
    return any(other.fix == problem.fix for other in found)


def gone_flat(patient: TracedPatient, evidence: Evidence) -> Finding | None:
    """The outputs have run into a clamp or a saturated activation, and cannot come back."""
    for batch in evidence.batches(patient, _BATCHES):
        evidence.budget.spend(DRY_RUN)
        trace = patient.dry_run(batch)
        if not _is_flat(trace) or not trace.losses[0]:
            return None
    losses = reading.losses_of(trace)
    path = " and ".join(str(term) for loss in losses[-1:] for term in reading.terms_of(loss))
    return finding(
        "degenerate-loss",
        f"The loss is stuck at {trace.losses[0]:.3g}, and the gradient of every parameter is now "
        f"exactly zero: the outputs have run into a flat part of {path or 'the loss'}.",
        "Remove a last ReLU or clamp, and compute the loss from logits, as `BCEWithLogitsLoss` "
        "does. If the outputs grew suddenly, lower the learning rate.",
        where=reading.layer_name(losses[-1]) if losses else None,
    )


def _is_flat(trace: Trace) -> bool:
    sizes = [gradient.rms for gradient in trace.gradients.values() if gradient]
    return bool(sizes and trace.losses) and not any(sizes)


def _problems(patient: TracedPatient, trace: Trace, batch: object) -> Iterator[Problem]:
    yield from operands.wrong_operands(trace, batch)
    for loss in filter(reading.is_small, reading.losses_of(trace)[-1:]):
        terms = [term for term in reading.terms_of(loss) if term.node.learns and term.factor]
        yield from _constant_terms(terms)
        if not patient.index.is_adversarial:
            yield from optimum.wrong_optimum(loss, terms, batch)


def _constant_terms(terms: list[Term]) -> Iterator[Problem]:
    for term in terms:
        single = next(filter(_is_over_one_value, term.node.ancestry()), None)
        if single and not _responds(term.node):
            yield Problem(
                f"`{single.name}` runs over a dimension of size 1 in {tuple(single.shape)}, so "
                f"{term} is the same whatever the model gives, and has no gradient.",
                "Take the softmax over the classes. For a single score, use a sigmoid.",
                single,
            )


def _is_over_one_value(node: Node) -> bool:
    dim = node.argument(1, "dim") if node.name in reading.SOFTMAXES else None
    return isinstance(dim, int) and bool(node.shape) and node.shape[dim] == 1
