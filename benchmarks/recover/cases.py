"""Each case builds a run with its fault, or the clean run that lacks only that fault."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, lr_scheduler

from benchmarks.doctor.data import digits
from benchmarks.doctor.models import (
    ByHand,
    Net,
    cnn,
    descent,
    mlp,
    next_character,
    scored_by,
)
from benchmarks.recover.parts import Attention, fashion, flat_fashion, loaders, text, warm_up

ACCURACY, LOSS = "valid/metric/accuracy", "valid/loss"


@dataclass
class Run:
    algorithm: Any
    train: Any
    valid: Any
    steps: int = 800
    score: str = ACCURACY


@dataclass
class Case:
    """A case that is `held_out` had no part in choosing the thresholds of `Recover`."""

    build: Callable[[bool], Run]
    held_out: bool


CASES: dict[str, Case] = {}


def case(held_out=False):
    def register(build):
        CASES[build.__name__] = Case(build, held_out)
        return build

    return register


def momentum(model, lr, evaluator=None, **options):
    return descent(model, evaluator, optimizer=SGD(model.parameters(), lr, 0.9), **options)


def spoiled(data, is_faulty, steps, spoil):
    data[0].faulty_steps, data[0].spoil = steps if is_faulty else (), spoil
    return data


def decay(total=800):
    return warm_up(20, total)


@case()
def pixels_that_were_not_scaled(is_faulty):
    data = spoiled(loaders(*fashion()), is_faulty, range(330, 333), lambda x, y: (255 * x, y))
    return Run(momentum(cnn(), 0.05, schedule=decay()), *data)


@case()
def missing_values(is_faulty):
    def spoil(x, y):
        return x.index_fill(1, torch.tensor([20]), torch.nan), y

    data = spoiled(loaders(*digits()), is_faulty, (140, 141, 420), spoil)
    return Run(descent(mlp()), *data, steps=600)


@case()
def sentinel_in_the_targets(is_faulty):
    def spoil(x, y):
        return x, y.index_fill(0, torch.tensor([0]), -9999.0)

    x, _ = flat_fashion()
    data = spoiled(loaders(x[:, :98], x[:, 98:]), is_faulty, [410], spoil)
    model = mlp(98, 64, 98)
    algorithm = momentum(model, 0.5, scored_by(F.mse_loss), schedule=decay())
    return Run(algorithm, *data, score=LOSS)


@case()
def shard_of_random_bytes(is_faulty):
    def spoil(x, y):
        return torch.randint_like(x, 256), y

    data = spoiled(loaders(*flat_fashion()), is_faulty, range(300, 312), spoil)
    return Run(momentum(mlp(196, 64, 64, 10), 0.05, schedule=decay()), *data)


@case()
def corrupt_batch_near_the_end(is_faulty):
    data = spoiled(loaders(*digits()), is_faulty, [588], lambda x, y: (1000 * x.flip(1), y))
    return Run(momentum(mlp(), 0.05), *data, steps=600)


@case()
def warm_up_too_high_for_sgd(is_faulty):
    rate = 1.0 if is_faulty else 0.1
    return Run(momentum(cnn(), rate, schedule=warm_up(400, 800)), *loaders(*fashion()))


@case()
def warm_up_too_high_for_adam(is_faulty):
    rate = 0.3 if is_faulty else 0.02
    algorithm = descent(mlp(196, 48, 48, 48, 10), lr=rate, schedule=warm_up(400, 800))
    return Run(algorithm, *loaders(*flat_fashion()))


@case()
def attention_logits_that_grow(is_faulty):
    rate = 0.3 if is_faulty else 0.02
    algorithm = descent(Attention(), next_character, rate, schedule=warm_up(300, 600))
    return Run(algorithm, *text(), steps=600, score=LOSS)


@case()
def activations_that_overflow_fp16(is_faulty):
    model = mlp(64, *[32] * 7, activation=nn.LeakyReLU)
    model.extend([nn.LayerNorm(32), nn.Linear(32, 10)])
    rate = 0.1 if is_faulty else 0.01
    algorithm = descent(model, lr=rate, schedule=warm_up(200, 600), precision="fp16")
    return Run(algorithm, *loaders(*digits()), steps=600)


@case()
def infinity_in_an_update_by_hand(is_faulty):
    class Scored(ByHand):
        def evaluate_batch(self, batch):
            return self.loss(self.model(batch[0]), batch[1]), {}, None

    model = mlp(196, 64, 10)
    data = spoiled(loaders(*flat_fashion()), is_faulty, [275], lambda x, y: (x.log(), y))
    return Run(Scored(model, Adam(model.parameters(), 1e-3)), *data, score=LOSS)


@case(held_out=True)
def bytes_in_the_wrong_order(is_faulty):
    def spoil(x, y):
        return x.contiguous().view(torch.uint8).unflatten(-1, (-1, 4)).flip(-1).flatten(-2).view(
            x.dtype
        ), y

    data = spoiled(loaders(*fashion()), is_faulty, range(500, 506), spoil)
    return Run(descent(cnn(nn.BatchNorm2d), schedule=decay()), *data)


@case(held_out=True)
def text_that_is_all_padding(is_faulty):
    """A row without a token leaves the mean over its tokens as 0 / 0."""

    def mean_of_rows(model, batch):
        (ids,) = batch
        losses = F.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:], reduction="none")
        is_token = ids[:, 1:] != 0
        return ((losses * is_token).sum(1) / is_token.sum(1)).mean(), {}, None

    def spoil(ids):
        return (ids.index_fill(0, torch.tensor([3]), 0),)

    data = spoiled(text(), is_faulty, (90, 260, 430), spoil)
    algorithm = descent(Attention(), mean_of_rows, 1e-2, schedule=decay(600))
    return Run(algorithm, *data, steps=600, score=LOSS)


@case(held_out=True)
def restart_at_too_high_a_rate(is_faulty):
    def schedule(optimizer):
        second = 10 if is_faulty else 1
        return lr_scheduler.LambdaLR(
            optimizer, lambda n: (1 - n % 400 / 400) * second ** (n // 400)
        )

    model = mlp(196, 64, 64, 10)
    return Run(momentum(model, 0.08, schedule=schedule), *loaders(*flat_fashion()))


@case(held_out=True)
def exploding_recurrence(is_faulty):
    model = Net(
        lambda m, x: m.head(m.rnn(x[:, 0])[0][:, -1]),
        rnn=nn.RNN(14, 48, nonlinearity="relu", batch_first=True),
        head=nn.Linear(48, 10),
    )
    algorithm = momentum(model, 0.15 if is_faulty else 0.02, schedule=warm_up(300, 800))
    return Run(algorithm, *loaders(*fashion()))


@case(held_out=True)
def warm_up_too_high_for_a_vae(is_faulty):
    def bound(model, batch):
        mean, log_variance = model.encode(batch[0]).chunk(2, -1)
        code = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        error = F.binary_cross_entropy_with_logits(model.decode(code), batch[0], reduction="none")
        divergence = (mean**2 + log_variance.exp() - 1 - log_variance) / 2
        return error.sum(1).mean() + divergence.sum(1).mean(), {}, None

    model = nn.ModuleDict({"encode": mlp(196, 64, 16), "decode": mlp(8, 64, 196)})
    algorithm = momentum(model, 0.1 if is_faulty else 0.01, bound, schedule=warm_up(400, 800))
    return Run(algorithm, *loaders(*flat_fashion()), score=LOSS)


@case(held_out=True)
def feature_in_other_units(is_faulty):
    def spoil(x, y):
        return x * torch.ones(64).index_fill(0, torch.arange(24, 32), 1e4), y

    data = spoiled(loaders(*digits()), is_faulty, range(350, 354), spoil)
    return Run(descent(mlp(64, 48, 48, 10), lr=0.2, optimizer=SGD), *data, steps=600)
