import math

import pytest
import torch
import toys
from speed.small_runs import assert_same, batches, by_hand, descent, mlp, state_of
from torch import nn, optim
from torch.nn import functional

from stoker import NonFiniteError, fit

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")


def spoiled(batch, value=math.nan):
    inputs = batch[0].clone()
    inputs[-1, 0] = value
    return inputs, batch[1]


def normed():
    return mlp(nn.BatchNorm1d(8))


@pytest.mark.parametrize(
    "options", [{}, {"micro_batch_size": 4}, {"precision": "bf16"}, {"clip_norm": 1.0}]
)
def test_raise_undoes_the_step_and_says_what_it_was(options):
    first, second = batches(8, 8)
    algorithm, failures = descent(normed(), **options), []
    algorithm.register_nonfinite_hook(failures.append)
    algorithm.process_batch(first)
    before, random_state, bad = state_of(algorithm), torch.get_rng_state(), spoiled(second)
    with pytest.raises(NonFiniteError, match=r"the loss \(nan\)") as caught:
        algorithm.process_batch(bad)
    assert_same(state_of(algorithm), before)
    assert failures == [caught.value]
    assert caught.value.batch is bad
    assert_same(caught.value.random_state["torch"], random_state)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_models_buffers_are_undone():
    algorithm, (good,) = descent(toys.scripted(normed()), on_nonfinite="skip"), batches(8)
    algorithm.process_batch(good)
    before = state_of(algorithm)
    algorithm.process_batch(spoiled(good))
    assert algorithm.skipped_steps == 1
    assert_same(state_of(algorithm), before)


def test_skip_trains_as_if_the_batch_were_not_there():
    data, plain, model = batches(8, 8, 8), normed(), normed()
    by_hand(plain, optim.AdamW(plain.parameters(), 0.01), data)
    optimizer = optim.AdamW(model.parameters(), 0.01)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 100)
    algorithm = descent(model, optimizer, scheduler=scheduler, on_nonfinite="skip")
    log = fit(algorithm, [data[0], spoiled(data[1]), *data[1:]], epochs=1, doctor=False)
    assert_same(model.state_dict(), plain.state_dict())
    assert (log.status["skipped_steps"], scheduler.last_epoch) == (1, 3)
    losses = log.series("batch/loss").values
    assert math.isnan(losses[1])
    assert log.last("train/loss") == pytest.approx(losses[[0, 2, 3]].mean())


def test_ignore_does_what_the_hand_written_loop_does():
    data, plain, model = batches(8, 8), normed(), normed()
    data[1] = spoiled(data[1])
    by_hand(plain, optim.AdamW(plain.parameters(), 0.01), data)
    log = fit(descent(model, on_nonfinite="ignore"), data, epochs=1, doctor=False)
    assert_same(model.state_dict(), plain.state_dict())
    assert math.isnan(log.last("train/loss"))
    assert log.status["skipped_steps"] == 0


def test_a_poisoned_buffer_is_caught_although_the_loss_is_finite():
    first, second = batches(8, 8)
    algorithm = descent(normed())
    algorithm.process_batch(first)
    before = state_of(algorithm)
    with pytest.raises(NonFiniteError, match=r"the buffer '1\.running_var'"):
        algorithm.process_batch(spoiled(second, 1e30))
    assert_same(state_of(algorithm), before)


@pytest.mark.parametrize("factor", [math.inf, 1e30])
def test_a_gradient_or_its_norm_is_caught_although_the_loss_is_finite(factor):
    model = mlp()
    model[0].bias.register_hook(lambda gradient: gradient * factor)
    algorithm = descent(model)
    before = state_of(algorithm)
    with pytest.raises(NonFiniteError, match=r"the gradient of '0\.bias'"):
        algorithm.process_batch(batches(8)[0])
    assert_same(state_of(algorithm), before)


@pytest.mark.parametrize(
    "buffer",
    [
        torch.tensor([0.0, -math.inf]),
        torch.tensor([torch.finfo(torch.float32).min] * 4),
        torch.full((100,), 6e4, dtype=torch.float16),
        torch.zeros(0),
        torch.zeros(1).expand(5),
        torch.zeros(3, dtype=torch.float8_e4m3fn),
    ],
    ids=["infinite", "lowest", "half", "empty", "expanded", "fp8"],
)
def test_masks_and_other_unusual_buffers_are_no_fault(buffer):
    model, (good,) = mlp(), batches(8)
    model.register_buffer("mask", buffer)
    algorithm = descent(model, on_nonfinite="skip")
    for batch in (good, spoiled(good), good):
        algorithm.process_batch(batch)
    assert algorithm.skipped_steps == 1


def test_large_replaced_and_late_buffers_are_undone():
    class Remembers(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("queue", torch.zeros(4000, 8))
            self.register_buffer("mean", None)

        def forward(self, x):
            self.queue[: len(x)] = x.detach()
            self.mean = x.detach().mean(0) + (0 if self.mean is None else self.mean)
            return x

    algorithm, (good,) = descent(mlp(Remembers()), on_nonfinite="skip"), batches(8)
    for _ in range(2):
        before = state_of(algorithm)
        algorithm.process_batch(spoiled(good))
        assert_same(state_of(algorithm), before)
        algorithm.process_batch(good)


def test_a_table_that_a_skipped_step_built_stays():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.length = 0
            self.register_buffer("table", torch.zeros(0, 1), persistent=False)

        def forward(self, x):
            if len(x) > self.length:
                self.length, self.table = len(x), torch.arange(len(x)).float()[:, None]
            return x + self.table[: len(x)]

    algorithm, (good,) = descent(mlp(Positions()), on_nonfinite="skip"), batches(8)
    for batch in (spoiled(good), good):
        algorithm.process_batch(batch)
    assert algorithm.skipped_steps == 1


def test_a_batch_with_nothing_to_learn_is_skipped_without_an_error():
    ((inputs, targets),) = batches(8)
    data = [(inputs, targets), (inputs, torch.full_like(targets, -100))]
    log = fit(descent(mlp()), data, epochs=1, doctor=False)
    assert log.status["skipped_steps"] == 1
    assert log.last("train/loss") == log.series("batch/loss").values[0]


@pytest.mark.parametrize("mode", ["raise", "skip", "ignore"])
def test_fp16_follows_torchs_own_recipe_through_overflows(mode):
    def loud(model, batch):
        return 40 * functional.cross_entropy(model(batch[0]), batch[1]), {}, None

    def parts():
        model = mlp()
        model[0].bias.requires_grad_(False)
        optimizer = optim.AdamW(model.parameters(), 0.01)
        return model, optimizer, optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    data, scaler, expected, seen = batches(*[8] * 8), torch.amp.GradScaler("cpu"), [], []
    plain, optimizer, scheduler = parts()
    for batch in data:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loud(plain, batch)[0]
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        expected.append(plain[0].weight.grad.clone())
        if nn.utils.clip_grad_norm_(plain.parameters(), 0.5).isfinite():
            scaler.step(optimizer)
            scheduler.step()
        scaler.update()
    model, optimizer, own = parts()
    options = {"scheduler": own, "clip_norm": 0.5, "precision": "fp16", "on_nonfinite": mode}
    algorithm = descent(model, optimizer, loud, **options)
    algorithm.register_gradient_hook(lambda _: seen.append(model[0].weight.grad.clone()))
    log = fit(algorithm, data, epochs=1, doctor=False)
    assert 0 < own.last_epoch == scheduler.last_epoch < 8
    assert log.status["skipped_steps"] == 8 - own.last_epoch
    assert algorithm._own_updater.scaler.state_dict() == scaler.state_dict()
    assert_same(seen, expected)  # unscaled, and not yet clipped
    assert_same(model.state_dict(), plain.state_dict())


def test_fp16_does_not_blame_its_scale_for_bad_data():
    algorithm, (good,) = descent(mlp(), precision="fp16"), batches(8)
    with pytest.raises(NonFiniteError, match="the loss"):
        algorithm.process_batch(spoiled(good))
    assert algorithm._own_updater.scaler.get_scale() == 2**16
    algorithm.process_batch(good)
    assert algorithm.skipped_steps == 0


def test_fp16_gives_up_on_a_gradient_that_no_scale_mends():
    model = mlp()
    model[0].bias.register_hook(lambda gradient: gradient * math.nan)
    with pytest.raises(NonFiniteError, match=r"Step 18: the gradient of '0\.bias'"):
        fit(descent(model, precision="fp16"), batches(8), epochs=30, doctor=False)


def test_bf16_is_plain_autocast_in_training_and_validation():
    data, plain, model = batches(8, 8), mlp(), mlp()
    optimizer = optim.AdamW(plain.parameters(), 0.01)
    for inputs, targets in data:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = functional.cross_entropy(plain(inputs), targets)
        loss.backward()
        optimizer.step()
    algorithm = descent(model, precision="bf16")
    fit(algorithm, data, epochs=1, doctor=False)
    assert_same(model.state_dict(), plain.state_dict())
    assert algorithm.evaluate_batch(data[0])[2].dtype == torch.bfloat16
