import collections
import functools
import random

import numpy as np
import pytest
import torch
from speed.small_runs import (
    assert_same,
    batches,
    by_hand,
    convolutions,
    descent,
    history,
    images,
    loader,
    mlp,
    state_of,
)
from torch import nn, optim
from torch.nn import functional

from stoker import Algorithm, NonFiniteError, StokerWarning, fit, load_weights, seed_everything
from stoker._algorithms.tuning import benchmark, tuner
from stoker.evaluation import Classification
from stoker.extensions import ActivationMonitor

pytestmark = pytest.mark.usefixtures("speed_up")
BOTH = ["channels_last", "fused optimizer"]
quietly = functools.partial(fit, progress=False, doctor=False)


def is_channels_last(weight):
    return weight.is_contiguous(memory_format=torch.channels_last) and not weight.is_contiguous()


@pytest.mark.parametrize(
    "make",
    [
        optim.Adam,
        functools.partial(optim.AdamW, amsgrad=True),
        functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
        optim.Adagrad,
    ],
)
def test_tuned_steps_are_the_hand_written_ones_even_with_earlier_state(make):
    data, models = images(*[8] * 6), [convolutions(), convolutions()]
    plain, own = (make(model.parameters(), lr=0.01) for model in models)
    by_hand(models[0], plain, data)
    by_hand(models[1], own, data[:2])  # leaves state with the old strides
    algorithm = descent(models[1], own, tune=True)
    for batch in data[2:]:
        algorithm.process_batch(batch)
    assert algorithm._tuner.chosen == BOTH
    assert own.param_groups[0]["fused"]
    assert is_channels_last(models[1][0].weight)
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict())


class Restless(nn.Module):
    """Changes everything that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.register_buffer("seen", torch.zeros(0))
        self.calls, self.sizes, self.total = 0, [], torch.zeros(())
        self.generator = torch.Generator().manual_seed(3)

    def forward(self, x):
        self.calls += 1
        self.sizes.append(len(x))
        self.total += 1
        self.scale.data.mul_(0.99)
        self.seen = torch.cat([self.seen, x.detach().mean().reshape(1)])
        noise = random.random() + np.random.rand() + torch.rand((), generator=self.generator)
        return x * self.scale + noise + self.calls + self.total


def test_trials_leave_no_trace(speed_up):
    speed_up(1.0)
    ends = []
    for tune in (False, True):
        restless = Restless()
        model = convolutions(nn.BatchNorm2d(4), nn.Dropout(0.3), restless)
        model.insert(0, nn.LeakyReLU(0.5, inplace=True))
        seed_everything(5)
        algorithm = descent(model, tune=tune)
        for batch in images(8, 8, 8):
            algorithm.process_batch(batch)
        draws = torch.tensor([random.random(), np.random.rand(), torch.rand(())])
        gradients = [parameter.grad for parameter in model.parameters()]
        ends.append((state_of(algorithm), draws, gradients, restless.total))
        assert restless.sizes == [8] * restless.calls == [8, 8, 8]
        assert all(module.training for module in model.modules())
    assert algorithm._tuner.chosen == []
    assert algorithm._tuner.verdicts.keys() == {*BOTH, "flushing denormals"}
    assert_same(*ends)


def test_monitors_do_not_see_the_trials(speed_up):
    speed_up(1.0)
    rows = []
    for tune in (False, True):
        monitor = ActivationMonitor(every_n_batches=1)
        algorithm = descent(convolutions(nn.Dropout(0.5)), tune=tune)
        log = quietly(algorithm, images(8, 8), epochs=1, extensions=[monitor])
        rows.append(
            {k: list(log.series(k).values) for k in sorted(log.keys()) if "activations/" in k}
        )
    assert rows[0]
    assert rows[0] == rows[1]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda _, x: x.view(len(x), -1).view(x.shape), "it failed (RuntimeError: view size"),
        (lambda m, x: x if m.training else x.view(len(x), -1).view(x.shape), "its results differ"),
        (lambda _, x: x.as_strided(x.shape, (64, 16, 4, 1)), "its results differ"),
        (
            lambda m, x: functional.dropout(x.as_strided(x.shape, (64, 16, 4, 1)), 0.1, m.training),
            "its results differ",
        ),
    ],
)
def test_a_model_that_depends_on_its_layout_keeps_it(function, reason, capsys):
    algorithm = descent(convolutions(Apply(function)), tune=True)
    algorithm.process_batch(images(8)[0])
    assert f"left out channels_last: {reason}" in capsys.readouterr().out
    assert algorithm._tuner.chosen == ["fused optimizer"]
    assert algorithm.model[0].weight.is_contiguous()


def test_a_view_that_the_trials_did_not_reach_is_explained():
    late = Apply(lambda _, x: x if len(x) == 8 else x.view(len(x), -1).view(x.shape))
    with pytest.raises(RuntimeError, match="tune=True put the convolutions"):
        quietly(descent(convolutions(late), tune=True), images(8, 5), epochs=1)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_dropout_batch_norm_and_micro_batches_do_not_stand_in_the_way(precision):
    model = convolutions(nn.BatchNorm2d(4), nn.Dropout(0.5))
    algorithm = descent(model, tune=True, precision=precision, micro_batch_size=3)
    algorithm.process_batch(images(8)[0])
    assert algorithm._tuner.chosen == BOTH


class Late(nn.Module):
    """`extra` gets its first gradient, dense or sparse, in the third step."""

    def __init__(self, sparse):
        super().__init__()
        self.body, self.extra = mlp(), nn.Parameter(torch.ones(5, 3))
        self.sparse_lookup, self.calls = sparse, 0

    def forward(self, x):
        self.calls += 1
        if self.calls < 3:
            return self.body(x)
        rows = torch.arange(len(x)) % 5
        return self.body(x) * functional.embedding(rows, self.extra, sparse=self.sparse_lookup)


@pytest.mark.parametrize("sparse", [False, True])
def test_fused_sgd_falls_back_for_late_and_sparse_gradients(sparse):
    data, plain, model = batches(*[8] * 6), Late(sparse), Late(sparse)
    by_hand(plain, optim.SGD(plain.parameters(), 0.1, 0.9), data)
    algorithm = descent(model, optim.SGD(model.parameters(), 0.1, 0.9), tune=True)
    fused = []
    for batch in data:
        algorithm.process_batch(batch)
        fused.append(bool(algorithm.optimizer.param_groups[0]["fused"]))
    assert fused == [True, True, False, *[not sparse] * 3]
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_gradient_with_other_strides_is_not_misread():
    def transpose_storage(weight):
        weight.grad = weight.grad.t().contiguous().t()

    data, plain, model = batches(8, 8), mlp(), mlp()
    by_hand(plain, optim.AdamW(plain.parameters(), 0.01), data)
    model[0].weight.register_post_accumulate_grad_hook(transpose_storage)
    quietly(descent(model, tune=True), data, epochs=1)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


class OwnAdam(optim.Adam):
    pass


@pytest.mark.parametrize(
    "make", [optim.RMSprop, OwnAdam, functools.partial(optim.Adam, fused=False)]
)
def test_other_optimizers_and_explicit_choices_are_left_alone(make, capsys):
    data, plain, model = batches(8, 8), mlp(), mlp()
    by_hand(plain, make(plain.parameters()), data)
    fit(descent(model, make(model.parameters()), tune=True), data, epochs=1, doctor=False)
    printed = capsys.readouterr().out
    assert "fused optimizer" not in printed
    assert ("Tuning found no option" in printed) == (type(make) is type)
    assert_same(model.state_dict(), plain.state_dict())


def test_the_choice_is_printed_once_and_the_model_is_handed_back(capsys):
    algorithm = descent(convolutions(), tune=True)
    layouts = []
    algorithm.register_gradient_hook(
        lambda _: layouts.append(is_channels_last(algorithm.model[0].weight))
    )
    for _ in range(2):
        fit(algorithm, images(8, 8), epochs=1, doctor=False)
        nn.utils.parameters_to_vector(algorithm.model.parameters())  # fails in channels_last
        assert algorithm.optimizer.param_groups[0]["fused"] is None
    assert layouts == [True] * 4
    assert capsys.readouterr().out.count("Tuning chose channels_last: 2.00 times as fast") == 1
    quietly(descent(convolutions(), tune=True), images(8), epochs=1)
    assert capsys.readouterr() == ("", "")


def test_the_doctor_changes_nothing_and_starts_no_trials(monkeypatch):
    ends, steps = [], []
    report = tuner.Tuner._report
    for doctor in (False, True):
        algorithm = descent(convolutions(nn.Dropout(0.2)), tune=True)
        monkeypatch.setattr(
            tuner.Tuner,
            "_report",
            lambda t, a=algorithm: (steps.append(a._own_updater.context.step), report(t)),
        )
        fit(algorithm, images(8, 8, 8), epochs=1, progress=False, doctor=doctor)
        ends.append(state_of(algorithm))
    assert steps == [1, 1]
    assert_same(*ends)


def test_lazy_modules_and_bad_batches_put_the_trials_off():
    model = convolutions(nn.LazyBatchNorm2d())
    algorithm = descent(model, tune=True)
    good, (inputs, targets) = images(8, 8)
    algorithm.process_batch(good)
    with pytest.raises(NonFiniteError):
        algorithm.process_batch((inputs * torch.nan, targets))
    with pytest.raises(ValueError, match="Targets run from"):
        algorithm.process_batch((inputs, targets + 5))
    assert algorithm._tuner.chosen is None
    algorithm.process_batch(good)
    assert algorithm._tuner.chosen == BOTH


def test_a_model_that_cannot_be_tried_is_not_tried_for_ever(capsys):
    def picky(model, batch):
        assert any(batch[0] is inputs for inputs, _ in data), "a copy"
        return Classification(3)(model, batch)

    data = images(*[8] * 7)
    algorithm = descent(convolutions(), evaluator=picky, tune=True)
    fit(algorithm, data, epochs=1, doctor=False)
    assert algorithm._tuner.chosen == ["fused optimizer"]
    assert "the trials of the model: it failed (AssertionError: a copy)" in capsys.readouterr().out


def test_what_the_evaluator_holds_does_not_count_the_trials():
    class Counting(Classification):
        def __call__(self, model, batch):
            self.sizes.append(len(batch[1]))
            self.teacher(batch[0])
            return super().__call__(model, batch)

    evaluator = Counting(3)
    evaluator.sizes, evaluator.teacher = collections.deque(), nn.BatchNorm2d(2)
    (batch,) = images(8)
    descent(convolutions(), evaluator=evaluator, tune=True).process_batch(batch)
    assert list(evaluator.sizes) == [8]
    assert evaluator.teacher.num_batches_tracked == 1


def test_an_interrupted_trial_is_undone(monkeypatch):
    def interrupted(usual, other):
        other()
        raise KeyboardInterrupt

    monkeypatch.setattr(tuner, "best_times", interrupted)
    algorithm = descent(convolutions(nn.BatchNorm2d(4)), tune=True)
    before = state_of(algorithm)
    with pytest.raises(KeyboardInterrupt):
        algorithm.process_batch(images(8)[0])
    assert_same(state_of(algorithm), before)
    assert algorithm.model[0].weight.is_contiguous()


def run(folder, steps, **options):
    algorithm = descent(convolutions(nn.BatchNorm2d(4), nn.Dropout(0.2)), **options)
    train, valid = images(29, 8)
    return algorithm, quietly(algorithm, loader(train), [valid], steps=steps, run_dir=folder)


@pytest.mark.parametrize("stop", [1, 4, 6])
def test_a_resume_keeps_the_choice_and_is_exact(tmp_path, speed_up, stop):
    whole, whole_log = run(tmp_path / "whole", 10, tune=True, precision="fp16")
    run(tmp_path / "cut", stop, tune=True, precision="fp16")
    speed_up(0.5)  # new trials would choose otherwise
    resumed, log = run(tmp_path / "cut", 10, tune=True, precision="fp16")
    assert resumed._tuner.chosen == BOTH
    assert_same(state_of(resumed), state_of(whole))
    assert resumed._own_updater.scaler.state_dict() == whole._own_updater.scaler.state_dict()
    assert_same(history(log)["batch/loss"], history(whole_log)["batch/loss"])
    plain = convolutions(nn.BatchNorm2d(4), nn.Dropout(0.2))
    load_weights(plain, tmp_path / "cut")
    assert_same(plain.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize("first", [False, True])
def test_tuning_can_be_turned_on_or_off_at_a_resume(tmp_path, first):
    def train(folder, steps, tune):
        algorithm = descent(convolutions(), tune=tune)
        quietly(algorithm, images(*[8] * 6), steps=steps, run_dir=tmp_path / folder)
        return algorithm

    train("cut", 3, first)
    with pytest.warns(StokerWarning, match="the choice of tune=True"):
        resumed = train("cut", 6, not first)
    assert not resumed.optimizer.param_groups[0]["fused"]
    torch.testing.assert_close(state_of(resumed), state_of(train("whole", 6, False)))


def test_a_fused_optimizer_of_the_users_resumes_in_channels_last(tmp_path):
    def train(folder, steps):
        model = convolutions().to(memory_format=torch.channels_last)
        algorithm = descent(model, optim.AdamW(model.parameters(), 0.01, fused=True))
        quietly(algorithm, images(*[8] * 6), steps=steps, run_dir=tmp_path / folder)
        return state_of(algorithm)

    train("cut", 3)
    assert_same(train("cut", 6), train("whole", 6))


def test_a_choice_for_another_device_is_made_again():
    algorithm = descent(convolutions(), tune=True)
    state = algorithm.state_dict()
    algorithm.load_state_dict(state | {"_tuner": {"chosen": ["compile"], "device": "cuda"}})
    algorithm.process_batch(images(8)[0])
    assert algorithm._tuner.chosen == BOTH


def test_two_optimizers_over_one_model_keep_their_strides():
    class Halves(Algorithm):
        def __init__(self, model, tune):
            first, second = (
                optim.AdamW(part.parameters(), 0.01, fused=True) for part in (model[0], model[2:])
            )
            self.second = descent(model, second)
            self.first = descent(model, first, tune=tune)

        def process_batch(self, batch):
            self.second.process_batch(batch)
            return self.first.process_batch(batch)

    models = [convolutions(), convolutions()]
    for model, tune in zip(models, (False, True), strict=True):
        quietly(Halves(model, tune), images(8, 8, 8), epochs=1)
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict())


def test_compilation_is_tried_only_for_long_runs(monkeypatch, graphs, tmp_path, capsys):
    monkeypatch.setattr(tuner, "_COMPILES_ON", ("cpu",))
    monkeypatch.setattr(tuner.WholeStep, "is_possible", lambda _: False)
    monkeypatch.setattr(tuner.Trial, "seconds", lambda _: 100.0)
    fit(descent(mlp(), tune=True), batches(8, 8), epochs=2, doctor=False)
    assert "left out compile: the run is too short" in capsys.readouterr().out
    assert not graphs
    for epochs in (4, 5):
        algorithm = descent(mlp(), tune=True)
        quietly(algorithm, batches(8, 8), epochs=epochs, run_dir=tmp_path)
        assert algorithm._tuner.chosen == ["compile", "fused optimizer"]
    assert graphs
    plain = mlp()
    by_hand(plain, optim.AdamW(plain.parameters(), 0.01), batches(8, 8) * 5)
    torch.testing.assert_close(algorithm.model.state_dict(), plain.state_dict())


def test_a_race_takes_the_best_times_and_stays_short():
    slow, quick = [9.0, 2.0, 3.0, 0.0], [1.0, 5.0, 5.0, 0.0]
    assert benchmark.best_times(iter(slow).__next__, iter(quick).__next__) == (2.0, 1.0)
    times = [1e-6] * 20
    benchmark.best_times(times.pop, times.pop)
    assert not times
