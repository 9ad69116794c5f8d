"""All codes, checks, symptoms and experiments, and which code explains which."""

from stoker.doctor._causes import (
    conventions,
    examples,
    loops,
    objective,
    optimization,
    paths,
    validation,
)
from stoker.doctor._causes.family import STALL, UPSET
from stoker.doctor._checks import (
    data,
    gradient_flow,
    leakage,
    losses,
    parameters,
    scans,
    schedules,
    trial_runs,
)
from stoker.doctor._evidence import Experiment, Symptom
from stoker.doctor._patient import BuiltInCheck

QUICK: dict[str, BuiltInCheck] = {
    "not-optimized": parameters.not_optimized,
    "unregistered-parameter": parameters.unregistered_parameter,
    "no-gradient": parameters.no_gradient,
    "bad-targets": losses.bad_targets,
    "bad-inputs": data.bad_inputs,
    "double-activation": losses.double_activation,
    "loss-broadcast": losses.loss_broadcast,
    "initial-loss": losses.initial_loss,
    "eval-mode": leakage.eval_mode,
    "batch-mixing": leakage.batch_mixing,
    "future-leak": leakage.future_leak,
    "symmetric-init": gradient_flow.symmetric_init,
    "vanishing-gradients": gradient_flow.vanishing_gradients,
    "exploding-gradients": gradient_flow.exploding_gradients,
    "dead-units": gradient_flow.dead_units,
    "unshuffled-data": data.unshuffled_data,
    "preprocessing-mismatch": data.preprocessing_mismatch,
    "bad-schedule": schedules.bad_schedule,
}
THOROUGH: dict[str, BuiltInCheck] = {
    "validation-leak": scans.validation_leak,
    "duplicate-batches": scans.duplicate_batches,
    "cannot-fit": trial_runs.cannot_fit,
    "lr-too-high, lr-too-low": trial_runs.learning_rate,
}
UNCHECKED = "could-not-check"
# Each code, with the codes that it explains.
CODES: dict[str, tuple[str, ...]] = {
    "unregistered-parameter": ("eval-mode", "no-gradient", *STALL),
    "not-optimized": ("no-gradient", *STALL),
    "bad-targets": ("no-gradient", "initial-loss", "vanishing-gradients", UNCHECKED, *UPSET),
    "bad-inputs": ("initial-loss", "vanishing-gradients", "exploding-gradients", *UPSET),
    "double-activation": ("initial-loss", *STALL),
    "loss-broadcast": ("initial-loss", *STALL),
    # Where examples meet, any change to the batch moves any output.
    "batch-mixing": ("future-leak", "mixed-axes", "padding-leak", "order-ignored", *STALL),
    "future-leak": (),
    "eval-mode": (),
    "symmetric-init": ("vanishing-gradients", "initial-loss", "dead-units", *STALL),
    "no-gradient": ("vanishing-gradients", *STALL),
    "exploding-gradients": ("initial-loss", *UPSET),
    "unshuffled-data": ("loss-spike", "diverging", "not-learning", "overfitting"),
    "preprocessing-mismatch": ("overfitting",),
    "bad-schedule": ("lost-updates", "lr-too-low", "not-learning"),
    "validation-leak": (),
    "duplicate-batches": (),
    "lr-too-high": ("loss-spike", "diverging", "dead-units", "input-ignored", *STALL),
    "dead-units": ("vanishing-gradients", *STALL),
    "vanishing-gradients": STALL,
    "initial-loss": (),
    "cannot-fit": ("not-learning", "lr-too-low"),
    "lr-too-low": ("not-learning",),
    "lost-updates": ("not-learning",),
    "diverging": ("loss-spike", "not-learning", "overfitting"),
    "nonfinite-forward": (),
    "nonfinite-backward": (),
    "loss-spike": (),
    "not-learning": (),
    "overfitting": (),
    "data-starved": (),
    "replica-drift": (),
    UNCHECKED: (),
}
CODES |= loops.CODES

SYMPTOMS: dict[str, Symptom] = {}
EXPERIMENTS: dict[str, dict[str, Experiment]] = {}
# A symptom's experiments run in this order. A higher rate would hide many a fault, so it is last.
for _module in (conventions, objective, paths, examples, validation, optimization):
    assert CODES.keys().isdisjoint(_module.FAMILY.codes), "One family would replace another's."
    assert QUICK.keys().isdisjoint(_module.FAMILY.checks), "One family would replace another's."
    CODES |= _module.FAMILY.codes
    QUICK |= _module.FAMILY.checks
    SYMPTOMS |= _module.FAMILY.symptoms
    for _symptom, _experiments in _module.FAMILY.experiments.items():
        EXPERIMENTS.setdefault(_symptom, {}).update(_experiments)


def explains(cause: str, symptom: str) -> bool:
    return symptom in CODES.get(cause, ())
