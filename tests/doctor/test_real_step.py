"""A traced step of the run is the untraced one, and tells what a dry run would."""

import ast
import copy
import inspect

import pytest
import torch
import toys
from torch import nn
from torch.nn import functional as F

from benchmarks.doctor import CASES
from stoker import fit, seed_everything
from stoker._compat.dispatch import CHANGED_BY_FUNCTION_MODES
from stoker._probing.refusals import NOT_SAFE, UncheckableError
from stoker.doctor import _measurements
from stoker.doctor._patient import TracedPatient


@pytest.fixture
def _no_extra_passes(monkeypatch):
    def refuse(*_, **__):
        raise UncheckableError(f"{NOT_SAFE}: the test forbids it.")

    monkeypatch.setattr(TracedPatient, "sandbox", refuse)


FROM_ONE_STEP = {"not-optimized", "unregistered-parameter", "no-gradient", "bad-targets"}
FROM_ONE_STEP |= {"bad-inputs", "double-activation", "loss-broadcast", "initial-loss"}
FROM_ONE_STEP |= {"symmetric-init", "vanishing-gradients", "exploding-gradients"}
FAULTS = [next(name for name, case in CASES.items() if case.code == code) for code in FROM_ONE_STEP]
HEALTHY = ["ema_teacher_inside_the_model", "gan_with_gradient_penalty", "fp16_with_its_scaler"]
HEALTHY += ["stock_encoder_and_decoder", "pairwise_ranking", "missing_values_filled_inside"]


@pytest.mark.usefixtures("_no_extra_passes")
@pytest.mark.parametrize("name", sorted(FAULTS) + HEALTHY)
def test_the_first_step_takes_the_place_of_a_dry_run(name):
    findings = CASES[name].findings()
    assert CASES[name].is_right(findings), findings
    assert not [one for one in findings if "failed with" in one.message]


@pytest.mark.usefixtures("_no_extra_passes")
def test_dead_units_in_one_step_are_a_note():
    findings = CASES["very_negative_bias"].findings()
    assert ("dead-units", "note") in [(one.code, one.severity) for one in findings]


def test_a_healthy_run_gets_no_extra_pass_after_its_first_step(monkeypatch):
    steps, sandbox = [], TracedPatient.sandbox

    def counted(patient, **options):
        steps.append(int(patient.model[1].num_batches_tracked))
        return sandbox(patient, **options)

    monkeypatch.setattr(TracedPatient, "sandbox", counted)
    fit(toys.descent(), toys.loader(400, 16, shuffle=True), steps=210, progress=False)
    assert set(steps) == {0}


def weighted_l1(model, batch):
    scores = model(batch[0])
    return F.l1_loss(scores, torch.ones_like(scores), weight=batch[0][:, :3].abs()), {}, None


def with_a_frozen_encoder():
    algorithm = with_an_encoder()
    algorithm.model[1].eval().requires_grad_(False)
    return algorithm


def with_an_encoder(evaluator=None):
    encoder = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    layers = nn.Unflatten(1, (1, 6)), encoder, nn.Flatten(), nn.Linear(6, 3)
    return toys.descent(nn.Sequential(*layers), evaluator)


def self_distilling(model, batch):
    with torch.no_grad():
        target = model.eval()(batch[0])
    return F.mse_loss(model.train()(batch[0]), target), {}, None


def with_a_compiled_loss():
    def counting(graph, inputs):
        graphs.append(graph)
        assert len(graphs) == 1
        return graph

    torch.compiler.reset()
    graphs, loss = [], torch.compile(lambda x, y: F.cross_entropy(x, y), backend=counting)
    return toys.descent(evaluator=lambda m, b: (loss(m(b[0]), b[1]), {}, None))


def with_per_example_losses():
    """The tracer cannot measure within `vmap`, and must not fail the step."""
    return toys.descent(
        evaluator=lambda m, b: (torch.vmap(F.cross_entropy)(m(b[0]), b[1]).mean(), {}, None)
    )


def with_a_fresh_target():
    def evaluate(model, batch):
        target = copy.deepcopy(model).eval()(batch[0]).detach().softmax(1)
        return F.cross_entropy(model(batch[0]), target.roll(1, 0)), {}, None

    return toys.descent(evaluator=evaluate)


SET_UPS = {
    "a copy of the model": with_a_fresh_target,
    "micro-batches": lambda: toys.descent(micro_batch_size=4, clip_norm=0.1, precision="bf16"),
    "weighted l1": lambda: toys.descent(evaluator=weighted_l1),
    "attention": with_an_encoder,
    "fast path within the step": lambda: with_an_encoder(self_distilling),
    "fast path": with_a_frozen_encoder,
    "compiled loss": with_a_compiled_loss,
    "vmap": with_per_example_losses,
}


def weights_after(build, doctor):
    seed_everything(0)
    algorithm = build()
    fit(algorithm, toys.loader(), steps=52, doctor=doctor, progress=False)
    return algorithm.model


@pytest.mark.usefixtures("_no_extra_passes")
@pytest.mark.parametrize("name", SET_UPS)
def test_tracing_changes_no_step(name):
    assert toys.same_weights(*(weights_after(SET_UPS[name], doctor) for doctor in (True, False)))


def test_a_failing_measurement_changes_no_step(monkeypatch):
    monkeypatch.setattr(_measurements, "count_live", lambda *_: 1 / 0)
    assert toys.same_weights(*(weights_after(toys.descent, doctor) for doctor in (True, False)))


def names_in(node):
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}


@pytest.mark.parametrize("module", [F, torch.functional, inspect.getmodule(torch.Tensor.norm)])
def test_no_other_function_loses_an_argument_under_a_function_mode(module):
    losing = set()
    for function in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(function, ast.FunctionDef) and not function.name.startswith("_"):
            given = {one.arg for one in function.args.args + function.args.kwonlyargs}
            for call in ast.walk(function):
                if isinstance(call, ast.Call) and ast.unparse(call.func) == "handle_torch_function":
                    passed = names_in(call)
                    # An argument may be passed on in a tuple or a dict that is built first.
                    packs = [one for one in call.args if isinstance(one, ast.Starred)]
                    packs += [one for one in call.keywords if not one.arg]
                    unpacked = {ast.unparse(one.value) for one in packs}
                    for node in ast.walk(function):
                        if isinstance(node, ast.Assign) and names_in(node.targets[0]) & unpacked:
                            passed |= names_in(node.value)
                    losing |= {function.name} if given - passed else set()
    assert losing <= CHANGED_BY_FUNCTION_MODES.keys()
