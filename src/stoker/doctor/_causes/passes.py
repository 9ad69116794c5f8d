"""Real batches, and the passes over them that the experiments of all families make."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stoker._algorithms.base import Algorithm
from stoker._utils import rng, trees
from stoker.doctor._causes.roles import Roles, class_numbers, roles_of
from stoker.doctor._evidence import FORWARD, READ, Evidence
from stoker.doctor._forks import forked, micro_batches
from stoker.doctor._patient import TracedPatient
from stoker.doctor._sampling import draw, reachable_indices, tensors_of

_MAX_BATCHES, _MAX_VALUES, _TRIAL_STEP = 32, 2**25, 1.2
_SETTLED_STEP, _LATE_STEP = 200, 3200
# Under this key a detector tells an experiment that also serves other symptoms.
VALIDATION_IS_WORSE = "validation is worse"
# It runs in the sandbox before a pass, and may change the model.
Preparation = Callable[[contextlib.ExitStack], object]


def roles_in(patient: TracedPatient, evidence: Evidence) -> Roles | None:
    if "roles" not in evidence.results:
        has_pair = len(tensors_of(patient.batch)) > 1
        found = roles_of(patient.batch, patient.forward_trace) if has_pair else None
        evidence.results["roles"] = found
    roles: Roles | None = evidence.results["roles"]
    return roles


def sample(
    patient: TracedPatient,
    evidence: Evidence,
    examples: int,
    *,
    valid: bool = False,
    least: int = 0,
) -> list[Any]:
    """About so many training or validation examples, in batches no larger than training's."""
    data, rows = patient.valid if valid else patient.train, trees.count_examples(patient.batch)
    rows = min(rows, getattr(patient.train, "batch_size", None) or rows)
    values = sum(map(Tensor.numel, tensors_of(patient.batch)))
    count = max(min(math.ceil(examples / rows), _MAX_BATCHES), math.ceil(least / rows))
    count = max(1, min(count, _MAX_VALUES // max(1, values)))
    if valid and data is None:
        return []
    if not valid and reachable_indices(data) is None:
        return evidence.batches(patient, count)
    read, batches = evidence.results.get(key := f"sample, valid={valid}", (0, []))
    if count > read:
        evidence.budget.spend(count * READ)
        evidence.results[key] = _, batches = count, draw(data, count, rows)
    # Roles are places in a training batch, and say nothing of a batch that is laid out otherwise.
    layouts = {tuple(x.ndim for x in tensors_of(batch)) for batch in (patient.batch, *batches[:1])}
    return [] if valid and len(layouts) > 1 else list(batches[:count])


@contextlib.contextmanager
def scoring(patient: TracedPatient, *, training: bool = False) -> Iterator[contextlib.ExitStack]:
    """A sandbox without gradients, in eval mode or in the modes of training."""
    with patient.sandbox(), torch.no_grad(), contextlib.ExitStack() as stack:
        if not training:
            stack.enter_context(patient.algorithm.evaluating())
        elif not any(module.training for module in patient.model.modules()):
            patient.model.train()  # A loop of the user's may have just validated.
        yield stack


def losses_on(patient: TracedPatient, batches: Sequence[Any]) -> list[float]:
    """Call it within `scoring`. Each call draws the same random numbers."""
    rng.reseed(0)
    parts = (trees.clone(patient.part_that_fits(batch)) for batch in batches)
    return [_loss_on(patient, part) for part in parts]


def _loss_on(patient: TracedPatient, batch: Any) -> float:
    try:
        return float(patient.algorithm.evaluate_batch(batch)[0])
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
    with torch.enable_grad():  # The loss holds a derivative, as that of a differential equation.
        return float(patient.algorithm.evaluate_batch(batch)[0].detach())


def mean_loss(
    patient: TracedPatient,
    evidence: Evidence,
    batches: Sequence[Any],
    *,
    training: bool = False,
    prepare: Preparation = lambda _: None,
) -> float:
    evidence.budget.spend(len(batches) * FORWARD)
    with scoring(patient, training=training) as stack:
        prepare(stack)
        return statistics.fmean(losses_on(patient, batches))


def outputs_differ(patient: TracedPatient, *pair: Sequence[Any], training: bool = False) -> bool:
    """Whether the model itself gives other outputs for the second batches than for the first."""
    outputs: list[str] = []
    with scoring(patient, training=training) as stack:
        stack.enter_context(
            _seeing_outputs(patient, lambda x: outputs.append(trees.fingerprint(x)))
        )
        for batches in pair:
            losses_on(patient, batches)
    return outputs[: len(outputs) // 2] != outputs[len(outputs) // 2 :]


def _seeing_outputs(
    patient: TracedPatient, see: Callable[[Any], None]
) -> contextlib.AbstractContextManager[Any]:
    if isinstance(patient.model, torch.jit.ScriptModule):  # It takes no hooks.
        return contextlib.nullcontext()
    return patient.model.register_forward_hook(lambda _, __, output: see(output))


def can_score(patient: TracedPatient) -> bool:
    """A game has no one loss, and an algorithm of the user's need not have `evaluate_batch`."""
    own = type(patient.algorithm).evaluate_batch is not Algorithm.evaluate_batch
    return own and not patient.index.is_adversarial


def class_scores(
    patient: TracedPatient, evidence: Evidence, roles: Roles, batches: Sequence[Any]
) -> tuple[Tensor, Tensor] | None:
    """The model's score for each class, and the true class, of each example or pixel."""
    evidence.budget.spend(len(batches) * FORWARD)
    outputs: list[Any] = []
    pairs = []
    with scoring(patient) as stack:
        stack.enter_context(_seeing_outputs(patient, outputs.append))
        for batch in map(patient.part_that_fits, batches):
            if (labels := class_numbers(roles.targets(batch), roles.classes)) is None:
                return None
            outputs.append(patient.algorithm.evaluate_batch(trees.clone(batch))[2])
            found = (_as_scores(x, labels) for x in tensors_of(outputs) if x.is_floating_point())
            if (scores := next((x for x in found if x is not None), None)) is None:
                return None
            outputs.clear()
            step = 1 + 2 * (labels.numel() // 2**14)
            pairs.append((scores[::step].float().cpu(), labels.flatten()[::step].cpu()))
    scores, labels = map(torch.cat, zip(*pairs, strict=True))
    if scores.shape[1] == 1:
        is_probability = bool(((scores >= 0) & (scores <= 1)).all()) and _ends_squashed(patient)
        scores = scores.logit(1e-7) if is_probability else scores
        scores = torch.cat([torch.zeros_like(scores), scores], 1)
    counted = (labels >= 0) & (labels < scores.shape[1])
    return (scores[counted], labels[counted]) if counted.float().mean() > 0.5 else None


def _ends_squashed(patient: TracedPatient) -> bool:
    inside = [call.name for call in patient.forward_trace.functions if call.where is not None]
    return "sigmoid" in inside[-3:]


def _as_scores(output: Tensor, labels: Tensor) -> Tensor | None:
    if output.numel() == labels.numel():
        return output.reshape(-1, 1) if labels.max() <= 1 else None
    places = labels.squeeze(1).shape if labels.ndim > 1 else labels.shape
    if output.shape[:-1] == places:
        return output.flatten(0, -2)
    if output.shape[:1] + output.shape[2:] == places:
        return output.movedim(1, -1).flatten(0, -2)
    return None


def loss_after_training(
    patient: TracedPatient,
    evidence: Evidence,
    batches: Sequence[Any],
    scored: Sequence[Any],
    prepare: Preparation = lambda _: None,
) -> float:
    """The loss on `scored` after one step on each of `batches`. All is restored."""
    evidence.budget.spend(len(batches) * _TRIAL_STEP + len(scored) * FORWARD)
    batches, scored = micro_batches(patient, batches), micro_batches(patient, scored)
    with forked(patient) as fork, contextlib.ExitStack() as stack:
        prepare(stack)
        for batch in batches:
            fork.update(batch)
        with torch.no_grad():
            return statistics.fmean(losses_on(patient, scored))


def recent_loss(evidence: Evidence) -> float:
    return statistics.fmean(evidence.curve.baseline[-20:] or [math.nan])


def is_late(evidence: Evidence) -> bool:
    """What is still so by now will hardly fix itself."""
    return evidence.is_last or evidence.step >= _LATE_STEP


def is_settled(evidence: Evidence) -> bool:
    """It holds at one checkup of a run: at step 200, or at the last step of a shorter run."""
    is_due = evidence.step == _SETTLED_STEP or (evidence.is_last and evidence.step < _SETTLED_STEP)
    return is_due and bool(evidence.curve.means)


@contextlib.contextmanager
def changing_outputs(patient: TracedPatient, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Within it, the tensors that the model hands to the evaluator pass through `change`."""
    depth = 0

    def enter(*_: Any) -> None:
        nonlocal depth
        depth += 1

    def leave(module: nn.Module, inputs: Any, output: Any) -> Any:
        nonlocal depth
        depth -= 1
        scalars = [x for x in trees.leaves(output) if isinstance(x, Tensor) and not x.ndim]
        # A model that gives its own loss has already used its outputs.
        return None if depth or scalars else trees.map_tensors(change, output)

    with contextlib.ExitStack() as hooks:
        for module in patient.model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
        yield
