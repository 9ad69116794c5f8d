"""One term of the loss outweighs another, which then learns nothing."""

import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Adam, AdamW, RMSprop

from stoker._algorithms.forward import ForwardPass
from stoker._algorithms.optimizers import parameters_of
from stoker._diagnostics.diagnostic import Diagnostic
from stoker._probing.refusals import UncheckableError
from stoker._run.findings import Finding
from stoker._utils import trees
from stoker.doctor._causes.objective import reading
from stoker.doctor._causes.objective.reading import Term
from stoker.doctor._evidence import BACKWARD, FORWARD, Evidence
from stoker.doctor._forks import Fork, forked, micro_batches, updater_to_fork
from stoker.doctor._loss_graph import LossGraph, Node
from stoker.doctor._loss_recorder import LossRecorder
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._trace import Trace
from stoker.evaluation._evaluator import Result

_MIN_STEPS = 100  # Before that, a VAE's code is often still unused.
_PATIENT_STEPS = 800  # A term that is only outweighed may start to learn once the other has.
_HOPELESS_PRICE = 5  # This is a multiple of all that the starved term could gain.
_COLLAPSED_SHARE, _DROWNED_SHARE, _NEAR_SHUFFLED = 0.05, 0.01, 0.9
_BATCHES, _SCORED_BATCHES, _TRIAL_STEPS, _TRIAL_WEIGHT, _HELPED = 16, 4, 90, 0.001, 0.9
_MAX_TERMS = 12


class _Suspicion(NamedTuple):
    """The places of two terms among all `total`, which every batch must give in one order.

    Attributes:
        starved: the term that has targets, and may have learned nothing.
        winners: the terms that may be why.
        boost: what would make the starved term as large as the winner, if it is far smaller.
        price: what outputs of size 1 would add to the winner, if it is a collapsed penalty.
    """

    total: int
    starved: int
    winners: list[int]
    boost: float | None = None
    price: float | None = None


def lopsided(patient: TracedPatient, evidence: Evidence) -> str | None:
    if evidence.step < _MIN_STEPS or evidence.rates.is_warming_up or patient.index.is_adversarial:
        return None
    try:
        trace = patient.forward_trace
    except UncheckableError:
        return None  # The checks that need this trace say so.
    terms = [term for loss in trace.graph.losses[-1:] for term in _terms(loss)]
    if not (suspicion := _suspicion(terms, trace)):
        return None
    starved = terms[suspicion.starved].value
    is_hopeless = (suspicion.price or 0) > _HOPELESS_PRICE * starved
    if not (is_hopeless or evidence.is_last or evidence.step >= _PATIENT_STEPS):
        return None
    evidence.results["terms"] = suspicion
    winner = sum(terms[index].value for index in suspicion.winners)
    return f"one term of the loss is {winner:.2g}, and another stays at {starved:.2g}"


def _terms(loss: Node) -> list[Term]:
    return [term for term in reading.terms_of(loss) if term.node.learns]


def _suspicion(terms: list[Term], trace: Trace) -> _Suspicion | None:
    decays = [index for index, term in enumerate(terms) if term.node.of_weights]
    others = [(index, term) for index, term in enumerate(terms) if not term.node.of_weights]
    for index, term in others if len(terms) > 1 and len(others) <= _MAX_TERMS else ():
        addresses = {x.data_ptr() for x in reading.constants_of(term.node)}
        own = [x for x in trace.comparisons if x.target.data_ptr() in addresses]
        has_learnt = any(not x.loss > _NEAR_SHUFFLED * x.shuffled_loss for x in own)
        if has_learnt or not term.value > 0 or _is_penalty(term):
            continue
        for other, rival in others:
            if term.value < _DROWNED_SHARE * rival.value:
                return _Suspicion(len(terms), index, [other], boost=rival.value / term.value)
            if _is_penalty(rival) and rival.value < term.value and reading.is_small(rival.node):
                price = _price(rival)
                if rival.value < _COLLAPSED_SHARE * price and price > term.value:
                    return _Suspicion(len(terms), index, [other], price=price)
        if decays and own:
            return _Suspicion(len(terms), index, decays)
    return None


def _is_penalty(term: Term) -> bool:
    """Whether it pulls a layer's outputs toward a fixed point, whatever the targets are."""
    is_fixed = all(x.min() == x.max() for x in reading.constants_of(term.node))
    return is_fixed and all(x.learns for x in term.node.ancestry())


def _price(penalty: Term) -> float:
    """What outputs of size 1 add to it, even if they agree with one another."""
    outputs = penalty.node.outputs()
    noise = {x.shape: x.noise() for x in outputs}
    spread = penalty.score({x: noise[x.shape] for x in outputs})
    return float(spread - penalty.score({x: x.filled(0) for x in outputs}))


def unbalanced_loss(patient: TracedPatient, evidence: Evidence) -> Finding | None:
    """Train a copy with the terms weighted anew, and see whether the starved one then learns."""
    suspicion: _Suspicion = evidence.results["terms"]
    if updater_to_fork(patient).uses_closure:
        raise UncheckableError("a trial run needs one GradientDescent, without a closure.")
    batches = micro_batches(patient, evidence.batches(patient, _BATCHES))
    scored = batches[:_SCORED_BATCHES]
    evidence.budget.spend(len(scored) * FORWARD)
    with forked(patient) as fork:
        trial = _Trial(patient, fork, suspicion)
        before, shuffled = trial.score(scored)
        if not before > _NEAR_SHUFFLED * shuffled:
            return None
        starved, winner, size = trial.describe(scored[0])
        evidence.budget.spend(_TRIAL_STEPS * BACKWARD + len(scored) * FORWARD)
        trial.train(batches)
        after, _ = trial.score(scored)
    helped = after < _HELPED * before
    if not helped and suspicion.price is None:
        return None
    state, change = f"is {size:.3g}", f"the first term weighted by {_TRIAL_WEIGHT:g}"
    if suspicion.boost:
        change = f"it weighted by {suspicion.boost:.2g}"
    if price := suspicion.price:
        state = f"has collapsed to {size:.2g}, as outputs of size 1 would cost {price:.2g}"
    result = f"it fell to {after / before:.0%} of that"
    if not helped:
        result = f"it was still {after:.3g}, as a collapse is slow to undo"
    return finding(
        "unbalanced-loss",
        f"One term of the loss outweighs another: {winner} {state}. Meanwhile {starved} has "
        f"learned nothing: it is {before:.3g} with the right targets, and {shuffled:.3g} with "
        f"shuffled targets. After {_TRIAL_STEPS} trial steps with {change}, {result}.",
        "Lower or anneal the first term's weight, or standardize its targets. In a VAE, sum the "
        "reconstruction error over the pixels, as the KL term is summed over the latent "
        "dimensions.",
    )


class _WithLoss(ForwardPass):
    """The same pass, but another function gives its loss."""

    def __init__(self, forward: ForwardPass, loss_of: Callable[[Any], Tensor]) -> None:
        super().__init__(forward.pipeline, forward.device, forward.precision)
        self._loss_of = loss_of

    def __call__(self, batch: Any) -> Result:
        return self._loss_of(batch), Diagnostic(), None


class _Trial:
    """A fork's passes, in which each term of the loss is at hand."""

    def __init__(self, patient: TracedPatient, fork: Fork, suspicion: _Suspicion) -> None:
        self._names, self._fork = patient.index.parameter_names, fork
        self._plain = fork.updater.forward
        self._suspicion, self._optimized = suspicion, set(parameters_of(fork.updater.optimizer))

    def score(self, batches: list[Any]) -> tuple[float, float]:
        """The starved term, and the same with each output given to another example."""
        own, shuffled = [], []
        for batch in batches:
            term = self._forward(batch)[1][self._suspicion.starved]
            outputs = {x: _tensor(x).detach().to(x.filled(0)) for x in term.node.outputs()}
            rolled = {x: y.roll(1, 0) if y.ndim else y for x, y in outputs.items()}
            own.append(term.value)
            shuffled.append(term.value + float(term.score(rolled) - term.score(outputs)))
        return statistics.fmean(own), statistics.fmean(shuffled)

    def describe(self, batch: Any) -> tuple[str, str, float]:
        """The starved term, the winner, and the winner's value."""
        terms = self._forward(batch)[1]
        winners = [terms[index] for index in self._suspicion.winners]
        name = "the penalty on the weights" if winners[0].node.of_weights else str(winners[0])
        return str(terms[self._suspicion.starved]), name, sum(x.value for x in winners)

    def train(self, batches: list[Any]) -> None:
        updater = self._fork.updater
        for optimizer in updater.optimizers:
            if type(optimizer) in (Adam, AdamW, RMSprop):
                optimizer.state.clear()  # It remembers the winner's gradients for 1,000 steps.
        updater.forward, updater.clip_norm = _WithLoss(self._plain, self._reweighted_loss), None
        for step in range(_TRIAL_STEPS):
            self._fork.update(batches[step % len(batches)])

    def _reweighted_loss(self, batch: Any) -> Tensor:
        _, starved, winners, boost, _ = self._suspicion
        weights = {starved: boost} if boost else dict.fromkeys(winners, _TRIAL_WEIGHT)
        loss, terms = self._forward(batch)
        for index, weight in weights.items():
            node, factor, _ = terms[index]
            loss = loss + (weight - 1) * factor * _tensor(node).mean()
        return loss

    def _forward(self, batch: Any) -> tuple[Tensor, list[Term]]:
        recorder = LossRecorder(LossGraph(), self._names, self._optimized, [], keep=True)
        batch = trees.clone(batch)
        with recorder:
            loss = self._plain(batch)[0]
            node = recorder.node_of(loss)
        terms = _terms(node) if node else []
        if recorder.graph.error or len(terms) != self._suspicion.total:
            raise UncheckableError(recorder.graph.error or "the loss's terms change by batch.")
        return loss, terms


def _tensor(node: Node) -> Tensor:
    assert node.tensor is not None
    return node.tensor
