"""A compiled step notices what its graph has frozen, and traces again or says why it cannot."""

import collections
import functools
import itertools
import os
import random
import time

import numpy as np
import pytest
import torch
from speed.small_runs import assert_same, batches, descent, mlp, state_of
from torch import nn, optim
from torch.nn import functional
from toys import on

from stoker import StokerWarning, fit
from stoker._algorithms.tuning import tuner
from stoker._algorithms.whole_step import runner, support
from stoker.extensions import Schedule

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
quietly = functools.partial(fit, progress=False, doctor=False)
DATA = batches(*[8] * 12)
SCALE = 1.0


class Scaled:
    """Its loss is multiplied by all kinds of value that may change."""

    factor = 1.0

    def __init__(self, more=lambda self, logits: 1.0):
        self.beta, self.tensor, self.array = 1.0, torch.ones(()), np.ones(1)
        self.nested, self.more = {"weights": [1.0]}, more

    def __call__(self, model, batch):
        logits = model(batch[0])
        scale = self.beta * self.factor * float(self.array[0]) * self.nested["weights"][0] * SCALE
        loss = functional.cross_entropy(logits, batch[1]) * self.tensor * scale
        return loss * self.more(self, logits), {}, None


def build(mode, evaluator=None, **options):
    model = mlp(nn.Dropout(0.2))
    model[0].bias.requires_grad_(False)
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.5)
    return descent(model, optimizer, evaluator or Scaled(), compile=mode, **options)


def at_step(step, change):
    return on(before_batch=lambda loop, _: loop.progress.step == step and change(loop.algorithm))


def assert_close(first, second):
    torch.testing.assert_close(state_of(first), state_of(second), rtol=2e-5, atol=2e-5)


def reset(optimizer):
    return optimizer.state_dict() | {"state": {}}


CHANGES = {
    "an attribute": (2, lambda a: setattr(a.pipeline.evaluator, "beta", 3.0)),
    "an equal number": (1, lambda a: setattr(a.pipeline.evaluator, "beta", float("1"))),
    "a class's attribute": (2, lambda a: setattr(Scaled, "factor", 3.0)),
    "a global": (2, lambda a: globals().update(SCALE=3.0)),
    "an item": (2, lambda a: a.pipeline.evaluator.nested["weights"].insert(0, 3.0)),
    "an array": (2, lambda a: a.pipeline.evaluator.array.fill(3.0)),
    "a tensor's value": (1, lambda a: a.pipeline.evaluator.tensor.fill_(3.0)),
    "a tensor": (2, lambda a: setattr(a.pipeline.evaluator, "tensor", torch.tensor(3.0))),
    "a weight's memory": (1, lambda a: setattr(a.model[0].weight, "data", torch.ones(8, 6))),
    "the mode": (2, lambda a: a.model[1].eval()),
    "an unfrozen layer": (2, lambda a: a.model[0].bias.requires_grad_()),
    "a frozen layer": (2, lambda a: a.model[0].weight.requires_grad_(False)),
    "a layer": (2, lambda a: a.model.__setitem__(2, nn.ReLU())),
    "a module's hook": (2, lambda a: a.model[0].register_forward_hook(lambda m, x, y: y * 3)),
    "a tensor's hook": (2, lambda a: a.model[0].weight.register_hook(lambda g: g * 3)),
    "the rate": (1, lambda a: a.optimizer.param_groups[0].update(lr=0.3, weight_decay=0.1)),
    "an option": (1, lambda a: a.optimizer.param_groups[0].update(nesterov=True)),
    "no momentum": (2, lambda a: a.optimizer.param_groups[0].update(momentum=0)),
    "the optimizer's state": (2, lambda a: a.optimizer.state.clear()),
    "a new state": (2, lambda a: setattr(a.optimizer, "state", collections.defaultdict(dict))),
    "a loaded state": (2, lambda a: a.optimizer.load_state_dict(reset(a.optimizer))),
    "a group": (2, lambda a: a.optimizer.param_groups[0].update(params=[*a.model.parameters()])),
    "the optimizer": (2, lambda a: setattr(a, "optimizer", optim.Adam(a.model.parameters()))),
    "clipping": (1, lambda a: setattr(a, "clip_norm", 0.01)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed(name, programs, monkeypatch):
    graphs, change = CHANGES[name]
    runs = []
    for mode in (False, "step"):
        monkeypatch.setattr(Scaled, "factor", 1.0)
        monkeypatch.setitem(globals(), "SCALE", 1.0)
        runs.append(build(mode))
        quietly(runs[-1], DATA, epochs=1, extensions=[at_step(6, change)])
    assert_close(*runs)
    assert len(programs) == graphs


def count_calls(self, logits):
    self.beta *= 0.9
    return 1.0


def use_counter(self, logits):
    return 1.0 if next(self.counter) < 6 else 2.0


UNCAPTURABLE = {
    "`evaluator.beta` changes at every step": count_calls,
    "it uses `Pipeline.evaluator.counter`": use_counter,
    "random numbers from Python": lambda *_: random.random(),
    r"with item\(\), at .*test_stale_graphs.py, line": lambda _, logits: logits.std().item(),
    r"with bool\(\)": lambda _, logits: 2.0 if logits.sum() > 0 else 1.0,
    r"with tolist\(\)": lambda self, _: self.tensor.tolist(),
    "depends on the data": lambda _, logits: logits[logits > -9].exp().mean(),
    "it prints": lambda *_: print("step") or 1.0,
}


@pytest.mark.parametrize("reason", UNCAPTURABLE)
def test_what_a_graph_would_miss_falls_back_with_one_line(reason, programs):
    def train(mode):
        random.seed(0)
        evaluator = Scaled(UNCAPTURABLE[reason])
        evaluator.counter = itertools.count()
        quietly(algorithm := build(mode, evaluator), DATA, epochs=1)
        return state_of(algorithm), evaluator.beta

    with pytest.warns(StokerWarning, match=f'compile="step" fell back .*{reason}') as caught:
        found = train("step")
    assert len(caught) == 1
    assert "\n" not in str(caught[0].message)
    assert_same(found, train(False))
    assert not programs


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("accumulate", {"accumulate": 2}),
        ("micro_batch_size", {"micro_batch_size": 4}),
        ("fp16", {"precision": "fp16"}),
        ("no C.. compiler", {}),
    ],
)
def test_other_set_ups_fall_back(reason, options, monkeypatch):
    monkeypatch.setattr(support, "missing_compiler", lambda: True)
    quietly(eager := build(False, **options), DATA, epochs=1)
    with pytest.warns(StokerWarning, match=f"fell back .*{reason}"):
        quietly(algorithm := build("step", **options), DATA, epochs=1)
    assert_same(state_of(algorithm), state_of(eager))


def test_a_value_outside_python_is_caught_by_the_comparison(programs, monkeypatch):
    monkeypatch.setattr(runner, "_CHECK_PERIOD", 9)
    evaluator = Scaled(lambda *_: 3.0 if time.tzname == ("XYZ", "XYZ") else 1.0)
    change = at_step(6, lambda _: monkeypatch.setattr(time, "tzname", ("XYZ", "XYZ")))
    with pytest.warns(StokerWarning, match="its loss was .*, and an eager pass's"):
        quietly(build("step", evaluator), DATA, epochs=1, extensions=[change])


def test_a_step_method_that_is_replaced_later_falls_back(programs):
    change = at_step(6, lambda a: setattr(a.optimizer, "step", lambda: None))
    with pytest.warns(StokerWarning, match="has been replaced"):
        quietly(algorithm := build("step"), DATA, epochs=1, extensions=[change])
    quietly(shorter := build(False), DATA, steps=6)
    assert_close(algorithm, shorter)


@pytest.mark.parametrize("read", [lambda x: x.progress.step, lambda x: x.status["iterations_done"]])
def test_an_evaluator_that_reads_the_runs_step_falls_back(read, programs):
    def train(mode):
        evaluator = Scaled(lambda self, _: 2.0 if read(self.loop) > 6 else 1.0)
        tell = on(before_batch=lambda loop, _: setattr(evaluator, "loop", loop))
        quietly(algorithm := build(mode, evaluator), DATA, epochs=1, extensions=[tell])
        return state_of(algorithm)

    with pytest.warns(StokerWarning, match="reads the run's progress .*test_stale_graphs.py"):
        assert_same(train("step"), train(False))


def test_a_gradient_hook_gets_eager_steps(programs):
    def train(mode):
        algorithm = build(mode)
        algorithm.register_gradient_hook(lambda found: [each.mul_(3) for each in found.values()])
        quietly(algorithm, DATA, epochs=1)
        return state_of(algorithm)

    with pytest.warns(StokerWarning, match="while a gradient hook is set"):
        assert_same(train("step"), train(False))


class Cached(nn.Module):
    table = None

    def forward(self, inputs):
        if self.table is None:
            self.table = torch.linspace(1, 2, inputs.shape[1])
        return inputs * self.table


@pytest.mark.parametrize("cut", [1, 2, 5, 6, 7])
def test_a_resume_compiles_the_same_steps(cut, programs, tmp_path, monkeypatch):
    steps, step = [], runner.Program.step

    def train(folder, limit):
        model, evaluator = mlp(Cached()), Scaled()
        evaluator.started = os.urandom(4)
        algorithm = descent(model, evaluator=evaluator, compile="step")
        schedule = Schedule(evaluator, "beta", lambda step: float(min(max(step, 4), 7)))
        context = lambda: algorithm._own_updater.context  # noqa: E731
        note = lambda *args: steps.append(context().step) or step(*args)  # noqa: E731
        monkeypatch.setattr(runner.Program, "step", note)
        quietly(algorithm, DATA, steps=limit, extensions=[schedule], run_dir=tmp_path / folder)
        return state_of(algorithm)

    train("cut", cut)
    train("cut", 10)
    assert steps == [3, 4, 5, 6, 9, 10]


def test_tuning_chooses_it_only_for_a_long_run(programs, speed_up, monkeypatch, capsys):
    speed_up(1.02)
    fit(build(False, tune=True), DATA, epochs=1, doctor=False)
    assert 'left out compile="step": the run is too short' in capsys.readouterr().out
    monkeypatch.setattr(tuner, "_SAVED_SHARE", 1e9)
    quietly(eager := build(False), DATA, epochs=1)
    quietly(tuned := build(False, tune=True), DATA, epochs=1)
    assert_close(tuned, eager)
    assert len(programs) == 1
    assert tuned._whole_step.reason is None
    speed_up(0.5)
    fit(build(False, tune=True), DATA, epochs=1, doctor=False)
    assert "because it was only 0.50 times as fast" in capsys.readouterr().out


def test_tuning_gives_up_a_graph_with_too_many_operators(programs, speed_up, monkeypatch, capsys):
    monkeypatch.setattr(tuner, "_SAVED_SHARE", 1e9)
    monkeypatch.setattr(tuner, "_LEAST_SECONDS_EACH_OPERATOR", 1e12)
    fit(build(False, tune=True), DATA, epochs=1, doctor=False)
    assert "too short to repay compiling" in capsys.readouterr().out
    assert not programs
