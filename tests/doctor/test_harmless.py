"""With the doctor, a run is the same run, bit for bit."""

import copy
import itertools
import json
import random

import numpy as np
import pytest
import torch
import toys
from processes import launching
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from benchmarks.doctor.models import GAN, Net
from stoker import Algorithm, GradientDescent, Pipeline, examine, fit, seed_everything
from stoker._utils import rng
from stoker.extensions import (
    ActivationMonitor,
    Doctor,
    GradientMonitor,
    TrainingExtension,
    WeightMonitor,
)


class Restless(nn.Module):
    """Changes itself in every way that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.net = toys.network()
        self.table = nn.Embedding.from_pretrained(torch.randn(3, 6) * 5, freeze=False, max_norm=1)
        self.register_buffer("queue", torch.zeros(4, 6))
        self.generator = torch.Generator().manual_seed(1)
        self.calls, self.history, self.carried = 0, [], torch.zeros(2, 6)

    def forward(self, x):
        self.calls += 1
        self.history.append(random.random() + np.random.rand())
        self.net[0].weight.data.mul_(0.99)
        self.net[4].weight.data = self.net[4].weight.data * 0.99
        self.queue[self.calls % 4] = x[0]
        self.carried += 0.01
        x += 0.1 * torch.randn(x.shape, generator=self.generator)
        shift = self.queue.mean() + self.carried[0] + 0.01 * sum(self.history)
        return self.net(x + shift + self.table(torch.tensor(self.calls % 3)))


class Counting(Sampler):
    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return 40

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(40).tolist())


class Augmented(Dataset):
    def __init__(self):
        self.data, self.generator, self.reads = toys.dataset(), np.random.default_rng(0), 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.reads += 1
        x, y = self.data[index]
        return x + 0.1 * self.generator.normal() + 1e-4 * self.reads, y


class Wrapped(IterableDataset):
    def __init__(self):
        self.examples = itertools.cycle(toys.dataset(43))

    def __iter__(self):
        return itertools.islice(self.examples, 40)


class ManualUpdates(Algorithm):
    def __init__(self):
        self.model, self.count = toys.network(), 0

    def process_batch(self, batch):
        self.count += 1
        loss = F.cross_entropy(self.model(batch[0]), batch[1])
        loss.backward()
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter -= 0.1 / self.count * parameter.grad
                parameter.grad.mul_(0.5)
        return loss.detach(), {}, None


class Doubling(GradientDescent):
    def process_batch(self, batch):
        return super().process_batch([2 * batch[0], batch[1]])


def subclassed():
    model = toys.network()
    pipeline = Pipeline(model, lambda m, b: (F.cross_entropy(m(b[0]), b[1]), {}, None))
    return Doubling(pipeline, torch.optim.SGD(model.parameters(), 0.1, 0.9))


def with_a_closure(draw):
    def evaluate(model, batch):
        return F.cross_entropy(model(batch[0] * (1 + 0.01 * draw())), batch[1]), {}, None

    return toys.descent(evaluator=evaluate)


def counter():
    calls = 0

    def draw():
        nonlocal calls
        calls += 1
        return calls

    return draw


def from_an_iterator():
    numbers = itertools.count()
    return with_a_closure(lambda: next(numbers))


def scheduled():
    algorithm = toys.descent(clip_norm=1.0, micro_batch_size=4)
    parts = [torch.optim.lr_scheduler.ExponentialLR(algorithm.optimizer, 0.99) for _ in range(2)]
    algorithm.scheduler = torch.optim.lr_scheduler.ChainedScheduler(parts)
    return algorithm


def made_on_first_use():
    def run(m, x):
        if not hasattr(m, "late"):
            m.late = nn.Linear(6, 6)
        return m.net(m.late(x))

    return toys.descent(Net(run, net=toys.network()))


def quantization_aware():
    """Its observers start empty, and resize their buffers in their first pass."""
    model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3))
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86", 0)
    return toys.descent(torch.ao.quantization.prepare_qat(model))


class HiddenWrites(nn.Linear):
    """It writes through an alias that no schema declares, and to an inference tensor."""

    def __init__(self):
        super().__init__(6, 3)
        with torch.inference_mode():
            self.seen = torch.zeros(2, 2)

    def forward(self, x):
        self.weight.data.unsafe_chunk(3)[0].mul_(0.99)
        with torch.inference_mode():
            self.seen.add_(0.01)
        return super().forward(x) * (1 + self.seen.sum().item())


ALGORITHMS = {
    "hidden writes": lambda: toys.descent(HiddenWrites()),
    "quantization-aware": quantization_aware,
    "spectral norm": lambda: toys.descent(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3))),
    "plain": toys.descent,
    "bf16": lambda: toys.descent(precision="bf16"),
    "fp16": lambda: toys.descent(precision="fp16"),
    "compiled": lambda: toys.descent(torch.compile(toys.network(), backend="aot_eager")),
    "scripted": lambda: toys.descent(toys.scripted(toys.network())),
    "restless": lambda: toys.descent(Restless()),
    "lazy": lambda: toys.descent(nn.Sequential(nn.LazyLinear(8), nn.LazyLinear(3))),
    "made on first use": made_on_first_use,
    "scheduled": scheduled,
    "closure": lambda: with_a_closure(counter()),
    "iterator": from_an_iterator,
    "manual": ManualUpdates,
    "subclass": subclassed,
}
DATA = {
    "own generator": lambda: toys.loader(shuffle=True, generator=torch.Generator().manual_seed(0)),
    "counting sampler": lambda: DataLoader(toys.dataset(), 8, sampler=Counting()),
    "stateful dataset": lambda: DataLoader(Augmented(), 8, shuffle=True),
    "wrapped iterator": lambda: DataLoader(Wrapped(), 8),
    "list": lambda: list(toys.loader()),
    "generator": lambda: (batch for _ in range(12) for batch in toys.loader(shuffle=True)),
}


def outcome(build, data, watch, steps=52):
    """The weights and the random state after a run, with `watch(algorithm, data)` as extensions."""
    seed_everything(0)
    algorithm, train = build(), data()
    extensions = watch(algorithm, train)
    log = fit(algorithm, train, steps=steps, extensions=extensions, doctor=False, progress=False)
    assert not [one for one in log.findings if "failed with" in one.message]
    return toys.weights(algorithm.model), (torch.rand(1).item(), random.random(), np.random.rand())


def examined(algorithm, train):
    report = examine(algorithm, train, steps=52, thorough=True)
    assert not [why for why in report.unchecked.values() if "failed with" in why]
    return [Doctor()]


def assert_same_run(build, data, watch=examined):
    (plain, draws), (watched, same_draws) = (
        outcome(build, data, w) for w in (lambda *_: [], watch)
    )
    assert toys.same_weights(plain, watched)
    assert draws == same_draws


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ALGORITHMS)
def test_any_algorithm(name):
    assert_same_run(ALGORITHMS[name], lambda: toys.loader(shuffle=True))


@pytest.mark.parametrize("name", DATA)
def test_any_data(name):
    assert_same_run(toys.descent, DATA[name], lambda *both: [*examined(*both), Doctor(True)])


def test_a_gan():
    assert_same_run(lambda: GAN(penalty=1.0), lambda: [[torch.rand(8, 64)] for _ in range(5)])


def test_with_every_monitor():
    kinds = (WeightMonitor, GradientMonitor, ActivationMonitor)

    def watch(*_):
        return [Doctor(), *(kind(every_n_batches=10) for kind in kinds)]

    assert_same_run(lambda: toys.descent(precision="bf16"), toys.loader, watch)


def test_examine_in_mid_training_keeps_gradients_state_and_modes():
    algorithm = toys.descent()
    fit(algorithm, toys.loader(), steps=3, doctor=False, progress=False)
    algorithm.model[1].eval()
    gradients = [parameter.grad for parameter in algorithm.model.parameters()]
    values = [gradient.clone() for gradient in gradients]
    state, random_state = copy.deepcopy(algorithm.state_dict()), rng.capture()
    examine(algorithm, toys.loader(shuffle=True), toys.loader(), thorough=True)
    torch.testing.assert_close(
        [algorithm.optimizer.state_dict()["state"], algorithm.pipeline.state_dict(), gradients],
        [state["optimizer"]["state"], state["pipeline"], values],
        rtol=0,
        atol=0,
    )
    assert all(p.grad is g for p, g in zip(algorithm.model.parameters(), gradients, strict=True))
    assert all(rng.is_same(v, random_state[k]) for k, v in rng.capture().items())
    assert [layer.training for layer in algorithm.model] == [True, False, True, True, True]
    assert type(algorithm) is GradientDescent
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in algorithm.model)


class Crash(TrainingExtension):
    def __init__(self, step):
        self.step = step

    def after_batch(self, batch):
        if self.main_loop.log.status["iterations_done"] == self.step:
            raise ZeroDivisionError


@pytest.mark.parametrize("crash", [27, 46, 55])
def test_findings_survive_a_crash_and_resume(tmp_path, crash):
    def run(folder, *extensions):
        seed_everything(0)
        calls = []

        def evaluate(model, batch):
            spike = 300 * (loop_step() == 43)
            return F.cross_entropy(model(batch[0]), batch[1]) + spike, {}, None

        class Finder(TrainingExtension):
            def before_training(self):
                calls.append(self.main_loop)

        def loop_step():
            return calls[0].log.status["iterations_done"]

        model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3))
        algorithm = toys.descent(model, evaluate)
        model.register_parameter("unused", nn.Parameter(torch.ones(2)))
        algorithm.optimizer.add_param_group({"params": [model.unused]})
        options = {"extensions": [Finder(), *extensions], "progress": False, "run_dir": folder}
        return fit(algorithm, toys.loader(shuffle=True), steps=70, **options).findings

    with pytest.raises(ZeroDivisionError):
        run(tmp_path / "broken", Crash(crash))
    whole = run(tmp_path / "whole")
    assert [(one.code, one.step) for one in whole] == [("no-gradient", 0), ("loss-spike", 44)]
    assert run(tmp_path / "broken") == whole


@pytest.mark.slow
def test_under_torchrun(tmp_path):
    output = launching.run(tmp_path, 2, __file__.replace("test_harmless", "on_two_processes"))
    results = json.loads(output[output.rindex('{"same"') :].splitlines()[0])
    assert results["same"] == {"plain": True, "wrapped": True, "gathering": True}
    assert results["codes"] == [["replica-drift"], ["replica-drift"]]
    assert results["tried"] == [[True, ["lr-too-low"]]] * 2


@pytest.mark.gpu
def test_on_a_gpu():
    def build():
        model = toys.network()
        pipeline = Pipeline(model, lambda m, b: (F.cross_entropy(m(b[0]), b[1]), {}, None))
        return GradientDescent(pipeline, torch.optim.Adam(model.parameters()), precision="fp16")

    assert_same_run(build, toys.loader)
