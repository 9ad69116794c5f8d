"""The data and models that the cases are built from."""

import functools

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.doctor.data import VOCABULARY, characters
from examples import fashion_data


@functools.cache
def fashion():
    """10,000 images, halved to 14 × 14."""
    x, y = fashion_data.load("test")
    return F.avg_pool2d(x, 2), y


def flat_fashion():
    x, y = fashion()
    return x.flatten(1), y


def text(size=16):
    windows = characters(17, 10_000)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    return loaders(windows[order], size=size)


class Batches:
    """Shuffled batches, which go through `spoil` at the run's `faulty_steps`."""

    def __init__(self, tensors, size):
        self.tensors, self.size, self.epoch = tensors, size, 0
        self.faulty_steps, self.spoil = (), None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.tensors[0]) // self.size

    def __iter__(self):
        order = torch.randperm(len(self.tensors[0])).split(self.size)[: len(self)]
        for step, rows in enumerate(order, self.epoch * len(self) + 1):
            batch = tuple(tensor[rows] for tensor in self.tensors)
            yield self.spoil(*batch) if step in self.faulty_steps else batch


def loaders(*tensors, size=32):
    """Four fifths for training, and the rest for validation."""
    cut = len(tensors[0]) * 4 // 5
    return Batches([each[:cut] for each in tensors], size), [[each[cut:] for each in tensors]]


def warm_up(steps, total):
    """A linear rise over `steps`, and then a linear fall to zero."""

    def factor(step):
        return min((step + 1) / steps, (total - step) / (total - steps))

    return lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


class Attention(nn.Module):
    """One pre-norm block of a next-character model, without a norm on queries and keys."""

    def __init__(self, width=32, heads=2):
        super().__init__()
        self.heads = heads
        self.embed, self.position = nn.Embedding(VOCABULARY, width), nn.Embedding(16, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.mix, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, ids):
        states = self.embed(ids) + self.position.weight
        parts = self.mix(self.norms[0](states)).unflatten(-1, (3, self.heads, -1))
        queries, keys, values = parts.permute(2, 0, 3, 1, 4)
        read = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        states = states + self.out(read.transpose(1, 2).flatten(2))
        states = states + self.down(F.relu(self.up(self.norms[1](states))))
        return self.head(self.norms[2](states))
