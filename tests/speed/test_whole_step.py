"""`compile="step"` gives the numbers of a hand-written loop."""

import copy
import functools

import pytest
import torch
from speed.small_runs import (
    assert_same,
    batches,
    convolutions,
    descent,
    history,
    loader,
    mlp,
    state_of,
)
from torch import nn, optim
from torch.nn import functional

from stoker import Algorithm, GradientDescent, NonFiniteError, Pipeline, fit
from stoker.evaluation import Classification
from stoker.extensions import EMA, ActivationMonitor, GradientMonitor, WeightMonitor

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
quietly = functools.partial(fit, progress=False, doctor=False)
GREY = batches(8, 8, 8, 8, 5, shape=(1, 6, 6))


def by_hand(model, optimizers, data, scheduler=None, clip=None, dtype=None):
    losses = []
    for inputs, targets in data:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            losses.append(functional.cross_entropy(model(inputs), targets))
        model.zero_grad()
        losses[-1].backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        for optimizer in optimizers:
            optimizer.step()
        if scheduler:
            scheduler.step()
    return torch.stack(losses).detach().double()


def assert_close(first, second, tolerance=2e-5):
    torch.testing.assert_close(first, second, rtol=tolerance, atol=tolerance)


def in_groups(model):
    weights, biases = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    return [{"params": weights, "weight_decay": 0.1}, {"params": biases, "lr": 0.003}]


OPTIMIZERS = {
    "sgd": lambda m: [optim.SGD(in_groups(m), 0.1)],
    "nesterov": lambda m: [optim.SGD(in_groups(m), 0.1, momentum=0.9, nesterov=True)],
    "dampened": lambda m: [optim.SGD(m.parameters(), 0.01, 0.8, dampening=0.3, maximize=True)],
    "adam": lambda m: [optim.Adam(in_groups(m), 0.01, betas=(0.8, 0.5), amsgrad=True)],
    "two": lambda m: [
        optim.AdamW(m[0].parameters(), torch.tensor(0.01), weight_decay=0.3, fused=True),
        optim.SGD(m[-1].parameters(), 0.1),
    ],
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_updates_as_torchs_own(name, programs):
    data, plain, model = batches(*[8] * 8), mlp(), mlp()
    expected, found = OPTIMIZERS[name](plain), OPTIMIZERS[name](model)
    losses = by_hand(plain, expected, data)
    log = quietly(descent(model, found, compile="step"), data, epochs=1)
    assert len(programs) == 1
    assert_close(model.state_dict(), plain.state_dict())
    assert_close(*([each.state_dict()["state"] for each in own] for own in (found, expected)))
    assert_close(history(log)["batch/loss"], losses)
    assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))


def everything(dropout=0.3):
    # Adam would turn the rounding noise of a bias before BatchNorm into whole steps.
    model = convolutions(nn.BatchNorm2d(4), nn.Dropout(dropout))
    model[0] = nn.Conv2d(1, 4, 3, bias=False)
    model.insert(-1, nn.Dropout(dropout / 3))
    decayed, others = ([p for p in model.parameters() if (p.ndim > 1) == x] for x in (True, False))
    optimizer = optim.AdamW([{"params": decayed}, {"params": others, "weight_decay": 0.0}])
    return model, optimizer, optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=20)


def train_everything(steps, **options):
    model, optimizer, scheduler = everything()
    algorithm = descent(model, optimizer, scheduler=scheduler, clip_norm=0.5, compile="step")
    log = fit(algorithm, GREY, steps=steps, progress=False, **options)
    return algorithm, log


def test_inductor_with_groups_clipping_a_schedule_dropout_batch_norm_and_a_short_batch(tmp_path):
    plain, optimizer, scheduler = everything()
    losses = by_hand(plain, [optimizer], GREY * 3, scheduler, clip=0.5)
    whole, log = train_everything(15, doctor=False)
    assert len(whole._whole_step._programs) == 1
    assert_close(whole.model.state_dict(), plain.state_dict())
    assert_close(history(log)["batch/loss"], losses)

    def watched(steps):
        monitors = [GradientMonitor(every_n_batches=1), ActivationMonitor(every_n_batches=3)]
        extensions = [*monitors, WeightMonitor(), EMA(0.9)]
        return train_everything(steps, run_dir=tmp_path, extensions=extensions)

    watched(7)
    counters = torch._dynamo.utils.counters["inductor"]
    hits = counters["fxgraph_cache_hit"]
    resumed, again = watched(15)
    assert counters["fxgraph_cache_hit"] == hits + 1
    assert_same(state_of(resumed), state_of(whole))
    assert_same(history(again)["batch/loss"], history(log)["batch/loss"])
    assert len(again.series("grads/total/norm").values) == 15
    assert list(again.series("activations/0/std").steps) == [3, 6, 9, 12, 15]


def test_inductor_with_bf16_mapping_batches_and_a_label_out_of_range():
    data, plain, model = batches(*[8] * 8), mlp(), mlp()
    by_hand(plain, [optim.SGD(plain.parameters(), 0.1)], data, dtype=torch.bfloat16)
    options = {"evaluator": Classification(3, target="y"), "precision": "bf16", "compile": "step"}
    algorithm = descent(model, optim.SGD(model.parameters(), 0.1), **options)
    mappings = [{"input": inputs, "y": targets} for inputs, targets in data]
    with pytest.raises(ValueError, match="Targets run from 7"):
        quietly(algorithm, [*mappings, mappings[0] | {"y": torch.full((8,), 7)}], epochs=1)
    assert algorithm._whole_step._programs
    assert_close(model.state_dict(), plain.state_dict(), 2e-3)
    assert not torch.allclose(model[0].weight, mlp()[0].weight, atol=1e-2)


LOOKUPS = {
    "embedding": functional.embedding,
    "index": lambda index, table: table[index],
    "index_select": lambda index, table: table.index_select(0, index),
    "gather": lambda index, table: table.gather(0, index[:, None].expand(-1, 3)),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_never_reaches_a_kernel(name, programs):
    def evaluator(model, batch):
        return functional.cross_entropy(LOOKUPS[name](batch[0], model.weight), batch[1]), {}, None

    algorithm = descent(nn.Embedding(4, 3), evaluator=evaluator, compile="step")
    for _ in range(5):
        algorithm.process_batch((torch.tensor([0, 3]), torch.tensor([2, -100])))
    before, (program,) = state_of(algorithm), algorithm._whole_step._programs.values()
    for inputs, targets in ([0, 4], [1, 2]), ([0, 3], [1, 3]):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            algorithm.process_batch((torch.tensor(inputs), torch.tensor(targets)))
    assert program.failure is None
    assert_same(state_of(algorithm), before)


@pytest.mark.gpu
def test_a_cuda_graph_gives_the_eager_numbers_and_masks_a_bad_step(accelerator):
    if accelerator.type != "cuda":
        pytest.skip("needs CUDA graphs")
    data = batches(*[8] * 12, shape=(1, 6, 6))
    data[8][0][0] = torch.nan

    def train(mode):
        model, optimizer, scheduler = everything(dropout=0.0)
        options = {"scheduler": scheduler, "clip_norm": 0.5, "on_nonfinite": "skip"}
        algorithm = descent(model, optimizer, device=accelerator, compile=mode, **options)
        quietly(algorithm, data, epochs=1)
        assert algorithm.skipped_steps == 1
        return model.state_dict()

    assert_close(train("step"), train(False), 1e-3)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_with_class_weights_and_ignored_labels(reduction, programs):
    weights = torch.tensor([0.5, 2.0, 3.0])

    def evaluator(model, batch):
        options = {"ignore_index": 1, "reduction": reduction}
        losses = functional.cross_entropy(model(batch[0]), batch[1], weights, **options)
        return losses.square().mean(), {}, None

    eager, compiled = (descent(mlp(), evaluator=evaluator, compile=x) for x in (False, "step"))
    for batch in batches(*[8] * 6):
        eager.process_batch(batch), compiled.process_batch(batch)
    assert_close(state_of(compiled), state_of(eager))
    assert len(programs) == 1


def test_the_history_is_an_eager_runs(programs):
    def evaluator(model, batch):
        each = functional.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return each.mean(), {"loss": {"each": each}, "info": {"size": len(each)}}, None

    for own in (evaluator, Classification(3, ignore_index=0)):
        logs = [
            quietly(descent(mlp(), evaluator=own, compile=mode), batches(8, 8, 8, 8, 3), epochs=2)
            for mode in (False, "step")
        ]
        assert_close(*map(history, logs))
    assert len(programs) == 2


def test_a_step_that_is_not_finite_changes_nothing_and_is_replayed(programs, tmp_path):
    data = batches(*[8] * 8)
    data[6][0][3, 0] = torch.nan
    build = lambda: descent(mlp(nn.BatchNorm1d(8), nn.Dropout(0.2)), compile="step")  # noqa: E731
    quietly(before := build(), data, steps=6)
    with pytest.raises(NonFiniteError, match="(?s)Step 7: .*nonfinite") as caught:
        fit(algorithm := build(), data, epochs=1, run_dir=tmp_path, progress=False)
    assert caught.value.step == 7
    assert_same(state_of(algorithm), state_of(before))


def test_skipped_steps_move_neither_the_scheduler_nor_the_random_numbers(programs):
    data = batches(*[8] * 10)
    data[5][0][0, 0] = torch.inf
    data[7][1][:] = -100

    def train(mode):
        model = mlp(nn.Dropout(0.2), nn.LayerNorm(8))
        optimizer = optim.Adam(model.parameters(), 0.01)
        options = {"scheduler": optim.lr_scheduler.ExponentialLR(optimizer, 0.8), "compile": mode}
        algorithm = descent(model, optimizer, on_nonfinite="skip", **options)
        log = quietly(algorithm, data, epochs=1)
        assert algorithm.skipped_steps == 2
        return state_of(algorithm), history(log)["batch/lr"], torch.get_rng_state()

    assert_close(train("step"), train(False))
    assert len(programs) == 1


@pytest.mark.parametrize("modes", [(False, "step"), ("step", False)])
def test_a_checkpoint_moves_between_compiled_and_eager_runs(modes, programs, tmp_path):
    data = batches(*[8] * 12)
    quietly(whole := descent(mlp()), data, epochs=1)
    quietly(descent(mlp(), compile=modes[0]), data, steps=6, run_dir=tmp_path)
    quietly(resumed := descent(mlp(), compile=modes[1]), data, epochs=1, run_dir=tmp_path)
    assert_close(state_of(resumed), state_of(whole))
    assert len(programs) == 1


def test_a_shape_gets_a_graph_once_it_is_common(programs, tmp_path):
    def train(steps):
        algorithm = descent(mlp(), compile="step")
        quietly(algorithm, loader(batches(13)[0]), steps=steps, run_dir=tmp_path)

    train(30)
    assert len(programs) == 1
    train(32)
    assert len(programs) == 3


def test_within_an_algorithm_it_gives_the_output_and_the_diagnostics(programs):
    class Outer(Algorithm):
        def __init__(self, mode):
            self.inner, self.seen = descent(mlp(), compile=mode), []

        def process_batch(self, batch):
            loss, diagnostics, output = self.inner.process_batch(batch)
            self.seen.append((loss, diagnostics["metric"]["accuracy"].value, output))
            return loss, diagnostics, output

    eager, compiled = Outer(False), Outer("step")
    for algorithm in (eager, compiled):
        quietly(algorithm, batches(*[8] * 6), epochs=1)
    assert_close(compiled.seen, eager.seen)
    assert len(programs) == 1


def test_tied_and_unused_parameters_and_a_copy_of_the_algorithm(programs):
    def train(mode):
        torch.manual_seed(0)
        model = mlp(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        model[3].weight, model.spare = model[1].weight, nn.Parameter(torch.ones(2))
        algorithm = GradientDescent(
            Pipeline(model, Classification(3)), optim.AdamW(model.parameters()), compile=mode
        )
        for index, batch in enumerate(batches(*[8] * 8)):
            algorithm = copy.deepcopy(algorithm) if index == 5 else algorithm
            algorithm.process_batch(batch)
        return state_of(algorithm)

    assert_close(train("step"), train(False))
    assert len(programs) == 2
