"""Which changes are worth a fork, and what to say of the one that wins."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from stoker._run.findings import Finding
from stoker.doctor import _initial_weights as initial_weights
from stoker.doctor._causes.conventions.models import library_model
from stoker.doctor._causes.objective.collapse import collapsed_outputs
from stoker.doctor._causes.optimization import frozen, settings, symptoms
from stoker.doctor._causes.optimization.trials import Trials
from stoker.doctor._checks.losses import supervised
from stoker.doctor._checks.schedules import highest_rate
from stoker.doctor._evidence import Evidence
from stoker.doctor._forks import has_rates, updater_to_fork
from stoker.doctor._module_names import listed
from stoker.doctor._patient import TracedPatient, finding

_GOOD_PACE = 0.03  # A weight matrix that moves by this share in a step learns fast, and safely.
# A rate is worth raising by the first factor. It is a fault at the second, and at any of them if
# the model's loss is still this share of a blind model's.
_WORTH_RAISING, _FAR_TOO_LOW, _WHOLLY_BLIND = 10, 300, 0.997
_COLLAPSED = 0.97  # At this share of a blind model's loss, the weights may be past saving.
_DECAYED, _KILLED_EARLY = 0.3, 0.5  # A share of the peak rate, and one of the steps so far.
_USUAL_RATE, _ADAM_RATE, _LOWER_RATES = 1e-3, 1e-2, 2
_MOSTLY_FROZEN, _THAWED_GAIN = 0.5, 0.25
_WELL_BELOW, _AT_BEST = 0.25, 0.99  # These are shares of the first loss, and of the best.

Attempt = Callable[[Trials], Finding | None]


def try_changes(patient: TracedPatient, evidence: Evidence) -> Finding | None:
    """A higher or lower rate is tried last, as it makes up for many a wrong setting."""
    if evidence.need_not_fall() or not (rate := _own_rate(patient, evidence)) >= 0:
        # A negative cosine that rests at its floor looks like a policy's loss, which need not fall.
        is_at_floor = evidence.curve.level < _AT_BEST * evidence.curve.best < 0
        return collapsed_outputs(patient, evidence) if is_at_floor else None
    blind_share = symptoms.share_of_blind_loss(patient)
    attempts: list[Attempt] = []
    if _is_killed(evidence):
        attempts.append(functools.partial(_restore_rate, evidence))
    elif suspects := settings.suspects(patient, updater_to_fork(patient), rate):
        attempts.append(functools.partial(_reset_settings, suspects))
    weights = frozen.frozen_weights(patient)
    is_random = bool(weights and frozen.never_trained(patient, weights))
    is_blind = not blind_share < symptoms.BLIND
    if is_random or (is_blind and _share_frozen(patient, weights) > _MOSTLY_FROZEN):
        attempts.append(functools.partial(_thaw, patient, weights))
    has_moved = not evidence.initial or initial_weights.have_moved(patient.index, evidence.initial)
    signs = (symptoms.diverging, symptoms.large_steps)
    is_hot = has_moved and any(sign(patient, evidence) for sign in signs)
    has_collapsed = has_moved and not blind_share < _COLLAPSED
    is_damaged = bool(evidence.initial) and (is_hot or has_collapsed)
    collapse = collapsed_outputs(patient, evidence) if is_blind else None
    trials = Trials(patient, evidence, rate, len(attempts) + 1, anew=is_damaged)
    attempts.append(functools.partial(_judge_rate, patient, evidence, blind_share, is_hot))
    found = next(filter(None, (attempt(trials) for attempt in attempts)), None)
    # A wrong setting can collapse the outputs too, so the loss is blamed only if none is found.
    return found if found and found.severity != "note" else collapse or found


def _own_rate(patient: TracedPatient, evidence: Evidence) -> float:
    """The rate at which the run did its training, and not the last of a schedule; NaN if none."""
    updater = updater_to_fork(patient)
    if not has_rates(updater):
        return math.nan
    now, peak = highest_rate(updater.optimizer), evidence.rates.peak
    return peak if now < _DECAYED * peak and not _is_killed(evidence) else now


def _is_killed(evidence: Evidence) -> bool:
    return evidence.rates.peak > 0 and evidence.rates.last_alive < _KILLED_EARLY * evidence.step


def _restore_rate(evidence: Evidence, trials: Trials) -> Finding | None:
    peak, step = evidence.rates.peak, evidence.rates.last_alive
    if not trials.wins(outcome := trials.run(peak)):
        return None
    return finding(
        "bad-schedule",
        f"The learning rate has fallen from {peak:.2g} to next to nothing, soon after step {step}. "
        + trials.describe(f"at {trials.rate:.2g}", f"at {peak:.2g}", outcome),
        "Decay the learning rate later. Check that a schedule which counts epochs is not stepped "
        "at each batch, and that one which waits for a plateau has the right `mode` and enough "
        "patience.",
    )


def _reset_settings(found: list[settings.Suspect], trials: Trials) -> Finding | None:
    if not trials.wins(outcome := trials.run(edit=functools.partial(settings.as_usual, found))):
        return None
    own = " and ".join(dict.fromkeys(suspect.own_text for suspect in found))
    usual = " and ".join(dict.fromkeys(suspect.usual_text for suspect in found))
    return finding(
        "optimizer-setting",
        f"The model is kept from learning by {own}. "
        + trials.describe("with the run's settings", f"with {usual}", outcome),
        f"Train with {usual}, and move away from that only in small steps.",
    )


def _share_frozen(patient: TracedPatient, weights: dict[str, Tensor]) -> float:
    count = sum(map(Tensor.numel, weights.values()))
    return count / sum(map(Tensor.numel, patient.model.parameters())) if count else 0.0


def _thaw(patient: TracedPatient, weights: dict[str, Tensor], trials: Trials) -> Finding | None:
    outcome = trials.run(edit=functools.partial(frozen.thawed, list(weights.values())))
    if not trials.wins(outcome, _THAWED_GAIN):
        return None
    if layers := frozen.never_trained(patient, weights):
        seen = f"The frozen weights of {listed(layers)} still look randomly initialized,"
        seen += " so they were never trained or loaded."
        fix = "Load the pretrained weights and check for missing keys, or do not freeze them."
    else:
        seen = f"{int(100 * _share_frozen(patient, weights))}% of the model's weights are frozen "
        seen += f"({listed(list(weights))}), and the rest cannot learn the task."
        fix = "Freeze fewer layers, and add the unfrozen parameters to the optimizer."
    # If a frozen part gives the targets, training it lowers the loss without any learning.
    has_given_targets = bool(supervised(patient.forward_trace, patient.batch))
    return finding(
        "frozen-weights",
        f"{seen} {trials.describe('with them frozen', 'with them trained too', outcome)}",
        fix,
        "warning" if has_given_targets else "note",
        where=layers[0] if layers else None,
    )


def _judge_rate(
    patient: TracedPatient, evidence: Evidence, blind_share: float, is_hot: bool, trials: Trials
) -> Finding | None:
    if not (found := _change_rate(patient, blind_share, is_hot, trials)):
        return None
    curve = evidence.curve
    has_learnt = 0 <= curve.level < _WELL_BELOW * curve.first and not blind_share > symptoms.LEARNT
    # Nearly any converged run gains a little from a lower rate.
    if found.code == "lr-too-high" and has_learnt and not symptoms.diverging(patient, evidence):
        message = found.message.replace("is too high", "could now be lower")
        return finding(
            found.code, message, "Decay the learning rate towards the end of training.", "note"
        )
    if found.code == "lr-too-low" and _began_untrained(patient, evidence):
        seen = "All norm weights began at 1, so no pretrained weights had been loaded."
        fix = "To fine-tune, build the model with `from_pretrained`, and not from its config."
        return finding(found.code, f"{found.message} {seen}", f"{fix} Otherwise: {found.fix}")
    return found


def _began_untrained(patient: TracedPatient, evidence: Evidence) -> bool:
    """A rate for fine-tuning is far too low for a library's model that was never loaded."""
    if not (model := library_model(patient)):
        return False
    norms = [x for x in model.module.modules() if type(x).__name__.endswith("Norm")]
    weights = [x.weight for x in norms if isinstance(getattr(x, "weight", None), nn.Parameter)]
    names = [patient.index.parameter_names[weight] for weight in weights]
    return bool(names) and all(tuple(evidence.initial.get(name, ())) == (1, 0) for name in names)


def _change_rate(
    patient: TracedPatient, blind_share: float, is_hot: bool, trials: Trials
) -> Finding | None:
    pace, rate = trials.control.pace, trials.rate
    if not rate:
        return _raise_rate(trials, [_USUAL_RATE, 100 * _USUAL_RATE], is_fault=True)
    if not pace:
        return None  # No gradient comes, and no rate can mend that.
    factor = _GOOD_PACE / pace
    if not factor >= _WORTH_RAISING or is_hot:
        factor = min(0.1, factor) if factor > 0 else 0.01
        return _lower_rate(trials, _rounded(rate * factor))
    is_fault = factor >= _FAR_TOO_LOW or blind_share > _WHOLLY_BLIND
    rates = [_rounded(rate * factor), _rounded(rate * factor / 10)]
    if not (is_fault and isinstance(updater_to_fork(patient).optimizer, torch.optim.SGD)):
        return _raise_rate(trials, rates, is_fault=is_fault)
    found = _raise_rate(trials, rates[:1], is_fault=True) if trials.can_afford(2) else None
    return found or _try_adam(patient, trials)


def _lower_rate(trials: Trials, rate: float) -> Finding | None:
    for _ in range(_LOWER_RATES):
        if not trials.can_afford(1):
            break
        if trials.wins(outcome := trials.run(rate)):
            results = trials.describe(f"at {trials.rate:.2g}", f"at {rate:.2g}", outcome)
            fix = f"Start again with a learning rate of {rate:.2g}."
            return finding("lr-too-high", f"The learning rate is too high. {results}", fix)
        # A control that blew up overstates its pace, so the first guess may have been too low.
        higher = rate * _GOOD_PACE / outcome.pace if outcome.pace else math.inf
        rate = _rounded(higher if 3 * rate < higher < trials.rate / 3 else rate / 10)
    return None


def _raise_rate(trials: Trials, rates: list[float], *, is_fault: bool) -> Finding | None:
    for rate in rates:
        if trials.can_afford(1) and trials.wins(outcome := trials.run(rate)):
            results = trials.describe(f"at {trials.rate:.2g}", f"at {rate:.2g}", outcome)
            verdict = "is far too low" if is_fault else "could be higher"
            message = f"The learning rate {verdict}. {results}"
            fix = f"Try a learning rate of {rate:.2g}."
            return finding("lr-too-low", message, fix, "warning" if is_fault else "note")
    return None


def _try_adam(patient: TracedPatient, trials: Trials) -> Finding | None:
    """Where the layers' gradients differ by orders, no one rate of SGD suits them all."""
    is_sparse = any(getattr(module, "sparse", None) is True for module in patient.model.modules())
    if is_sparse or not trials.can_afford(1):  # Adam takes no sparse gradients.
        return None
    trainable = [p for p in updater_to_fork(patient).parameters() if p.requires_grad]
    outcome = trials.run(_ADAM_RATE, optimizer=torch.optim.Adam(trainable))
    if not trials.wins(outcome):
        return None
    own, changed = f"with SGD at {trials.rate:.2g}", f"with Adam at {_ADAM_RATE}"
    message = f"The steps of SGD are far too small. {trials.describe(own, changed, outcome)}"
    return finding("lr-too-low", message, f"Try Adam at {_ADAM_RATE}.")


def _rounded(rate: float) -> float:
    """To the nearest of 1, 3, 10, 30 and so on."""
    half_decades = round(2 * math.log10(rate))
    return float(f"{3 if half_decades % 2 else 1}e{half_decades // 2}")
