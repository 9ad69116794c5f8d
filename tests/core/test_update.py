"""The update's two halves and its hooks, and algorithms that are built from several."""

import copy

import pytest
import torch
import toys
from torch import nn
from torch.nn import functional

from stoker import Algorithm, GradientDescent, NonFiniteError, Pipeline, StokerError, examine, fit
from stoker.doctor._patient import TracedPatient
from stoker.evaluation import Classification
from stoker.extensions import EMA, Schedule

BATCH = toys.dataset(8)[:]


def linear(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(6, 3)


class Pair(Algorithm):
    def __init__(self, second_loss=None):
        self.first = toys.descent(linear(0))
        self.second = toys.descent(linear(1), second_loss)

    def process_batch(self, batch):
        self.first.process_batch(batch)
        return self.second.process_batch(batch)


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 3}, {"precision": "fp16"}])
def test_the_two_halves_make_sharpness_aware_steps(options):
    def climb(model, sign, gradients):
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data.add_(gradient, alpha=0.5 * sign)

    def sam(model, compute, apply):
        for _ in range(3):
            compute()
            climb(model, 1, gradients := [p.grad.clone() for p in model.parameters()])
            compute()
            climb(model, -1, gradients)
            apply()

    def by_hand():
        optimizer.zero_grad()
        functional.cross_entropy(plain(BATCH[0]), BATCH[1]).backward()

    optimizer = torch.optim.SGD((plain := linear()).parameters(), 0.1)
    sam(plain, by_hand, optimizer.step)
    pipeline = Pipeline(model := linear(), Classification(3))
    descent = GradientDescent(
        pipeline, torch.optim.SGD(model.parameters(), 0.1), device="cpu", **options
    )
    sam(model, lambda: descent.compute_gradients(BATCH), descent.apply_gradients)
    tolerance = 1e-3 if "precision" in options else 1e-6
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=tolerance)
    with pytest.raises(StokerError, match="call compute_gradients"):
        descent.apply_gradients()


def test_a_gradient_hook_sees_real_steps_unclipped_until_it_is_removed():
    functional.cross_entropy((plain := linear())(BATCH[0]), BATCH[1]).backward()
    algorithm, seen = toys.descent(linear(), clip_norm=1e-3), []
    with algorithm.register_gradient_hook(lambda g: seen.append(g[algorithm.model.weight].clone())):
        examine(algorithm, [BATCH], checks=[lambda p: p.algorithm.process_batch(BATCH) and None])
        fit(algorithm, [BATCH], steps=1, progress=False)
    algorithm.process_batch(BATCH)
    torch.testing.assert_close(seen, [plain.weight.grad], rtol=0, atol=0)


def test_settings_may_be_changed_at_any_time():
    class Early(GradientDescent):
        def __init__(self, model):
            self.optimizer = torch.optim.SGD(model.parameters(), 1.0)
            super().__init__(Pipeline(model, Classification(3)), self.optimizer, device="cpu")

    algorithm = Early(linear())
    before = nn.utils.parameters_to_vector(algorithm.model.parameters())
    algorithm.optimizer = torch.optim.SGD(algorithm.model.parameters(), 2.0)
    fit(algorithm, [BATCH], steps=1, extensions=[Schedule(algorithm, "clip_norm", lambda _: 0.01)])
    moved = nn.utils.parameters_to_vector(algorithm.model.parameters()) - before
    assert moved.norm().item() == pytest.approx(0.02, rel=1e-3)


def test_a_joint_model_is_one_object_so_an_average_goes_on():
    algorithm, ema = Pair(), EMA(0.5)
    for _ in range(2):
        fit(algorithm, [BATCH], epochs=6, extensions=[ema], progress=False)
    assert algorithm.model is algorithm.model
    assert ema.state_dict()["updates"] == 12
    assert list(algorithm.state_dict()) == ["first", "second"]
    twin = copy.deepcopy(algorithm)
    assert twin.model["first"] is twin.first.model
    algorithm.second = toys.descent(linear(2))
    assert algorithm.model["second"] is algorithm.second.model


def test_an_error_says_which_updates_of_the_step_stay():
    def nan(model, batch):
        return model(batch[0]).sum() * torch.nan, {}, None

    algorithm = Pair(nan)
    words = "Only the update of `second` was undone.*stays, such as the update of `first`"
    with pytest.raises(NonFiniteError, match=words):
        fit(algorithm, [BATCH], steps=1, progress=False)
    assert not toys.same_weights(algorithm.first.model, linear(0))
    assert toys.same_weights(algorithm.second.model, linear(1))
    with pytest.raises(NonFiniteError, match="This optimizer's update was undone"):
        algorithm.process_batch(BATCH)
    with pytest.raises(NonFiniteError, match="The step was undone"):
        fit(algorithm.second, [BATCH], steps=1, progress=False)


def test_a_compiled_pipeline_keeps_what_it_writes_to_itself(monkeypatch):
    class Counting(Pipeline):
        calls = 0

        def forward(self, batch):
            self.calls += 1
            self.last = batch[1]
            return super().forward(batch)

    graphs, real = [], torch.compile
    backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
    monkeypatch.setattr(torch, "compile", lambda model, **kw: real(model, backend=backend, **kw))
    torch.compiler.reset()
    pipeline = Counting(model := linear(), Classification(3))
    algorithm = GradientDescent(
        pipeline, torch.optim.SGD(model.parameters()), device="cpu", compile=True
    )
    fit(algorithm, [BATCH], epochs=6, progress=False)
    assert (pipeline.calls, pipeline.last is BATCH[1], pipeline.model) == (6, True, model)
    assert len(graphs) == 1


def test_a_subclass_may_compute_its_settings_and_weights():
    class Own(GradientDescent):
        clip_norm = property(lambda self: 0.01, lambda self, value: None)

        def weight(self, batch):
            return int(batch[0].isfinite().all())

    pipeline = Pipeline(model := linear(), Classification(3))
    algorithm = Own(pipeline, torch.optim.SGD(model.parameters(), 1.0), device="cpu")
    before = nn.utils.parameters_to_vector(model.parameters())
    log = fit(algorithm, [BATCH, (BATCH[0] * torch.nan, BATCH[1])], epochs=1, progress=False)
    moved = nn.utils.parameters_to_vector(model.parameters()) - before
    assert (moved.norm().item(), log.status["skipped_steps"]) == (pytest.approx(0.01, rel=1e-3), 1)


def test_an_override_that_would_never_be_called_is_named():
    with pytest.warns(UserWarning, match="does not call Own.apply_gradients"):
        type("Own", (GradientDescent,), {"apply_gradients": lambda self: True})


def test_a_dry_run_in_fp16_gives_unscaled_gradients():
    class Looking(GradientDescent):
        def process_batch(self, batch):
            loss = self.compute_gradients(batch)[0]
            raise ValueError(self.model.weight.grad.norm().item(), loss)

    pipeline = Pipeline(model := linear(), Classification(3))
    algorithm = Looking(
        pipeline, torch.optim.SGD(model.parameters()), device="cpu", precision="fp16"
    )
    functional.cross_entropy((plain := linear())(BATCH[0]), BATCH[1]).backward()
    norm = TracedPatient(algorithm, [BATCH]).partial_trace.error.args[0]
    assert norm == pytest.approx(plain.weight.grad.norm().item(), rel=1e-2)
