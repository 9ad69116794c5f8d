"""Sound runs that look like faults, and data that is too large to read much of."""

import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, TensorDataset

from benchmarks.doctor import CASES
from benchmarks.doctor.data import held_out, loader
from benchmarks.doctor.models import descent, mlp, scored_by
from stoker import fit, seed_everything
from stoker.doctor import _evidence


def findings(algorithm, train, valid=None, steps=1):
    log = fit(algorithm, train, valid, steps=steps, progress=False)
    return [(one.code, one.severity) for one in log.findings]


def test_a_series_that_drifts_gets_only_a_note():
    found = CASES["rising_series_split_in_time"].findings()
    assert [(one.code, one.severity) for one in found] == [("preprocessing-mismatch", "note")]


def test_a_series_that_is_scaled_in_training_alone_keeps_its_warning():
    seed_everything(0)
    series = 5 + torch.arange(2000.0) / 600 + 0.05 * torch.randn(2000)
    raw, scaled = (x.unfold(0, 17, 1) for x in (series, (series - series.mean()) / series.std()))
    train = loader(scaled[:1600, :16], scaled[:1600, 16:])
    valid = held_out(raw[1600:, :16], raw[1600:, 16:])
    algorithm = descent(mlp(16, 8, 1), scored_by(nn.MSELoss()))
    assert findings(algorithm, train, valid) == [("preprocessing-mismatch", "warning")]


class Streamed(IterableDataset):
    def __init__(self, *tensors):
        self.tensors = tensors

    def __iter__(self):
        return zip(*self.tensors, strict=True)


class OwnRandomSampler(RandomSampler):
    pass


LOADERS = {
    "plain": held_out,
    "stream": lambda *tensors: DataLoader(Streamed(*tensors), 16),
    "short stream": lambda *tensors: DataLoader(Streamed(*tensors), 64),
    "shuffled": lambda x, y: DataLoader(TensorDataset(x, y), 16, sampler=OwnRandomSampler(x)),
}


@pytest.mark.parametrize("clipped", [False, True])
@pytest.mark.parametrize(
    ("train", "valid", "named"),
    [
        ("plain", "plain", []),
        ("stream", "plain", ["training"]),
        ("plain", "stream", ["validation"]),
        ("stream", "stream", ["training and validation"]),
        ("shuffled", "short stream", []),
    ],
)
def test_a_mismatch_names_the_data_whose_order_may_explain_it(train, valid, named, clipped):
    seed_everything(0)
    x, other, y = torch.randn(256, 16), torch.randn(256, 16), torch.randn(256, 1)
    x, other = (x.clamp(min=-0.5), other) if clipped else (x, other + 3)
    algorithm = descent(mlp(16, 8, 1), scored_by(nn.MSELoss()))
    log = fit(algorithm, LOADERS[train](x, y), LOADERS[valid](other, y), steps=1, progress=False)
    (message,) = (one.message for one in log.findings if one.code == "preprocessing-mismatch")
    assert ("clipped" in message) == clipped
    assert re.findall(r"one short stretch of the (.+) data was read", message) == named


def test_experiments_read_fewer_batches_if_they_are_large(monkeypatch):
    seed_everything(0)
    x, counts, read = torch.randn(1600, 64), [], _evidence.Evidence.batches

    def counted(*args):
        counts.append(len(batches := read(*args)))
        return batches

    monkeypatch.setattr(_evidence.Evidence, "batches", counted)
    monkeypatch.setattr(_evidence, "_MAX_BYTES", 10 * x[:33].nbytes)
    found = findings(descent(mlp(), lr=1e-7), loader(x, x[:, :10].argmax(1)), steps=100)
    assert ("lr-too-low", "warning") in found
    assert 6 <= max(counts) <= 10
