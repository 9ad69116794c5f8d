"""Datasets that give the same example for every index, or another one at every read."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import WeightedRandomSampler

from stoker._data.source import samplers_of
from stoker._probing.refusals import NOT_SAFE, UncheckableError
from stoker._run.findings import Finding
from stoker._utils import rng, trees
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import draw, is_fixed, pick, reachable_indices, reading, tensors_of

_MIN_COPIES, _CONFIRMED, _READ_AGAIN = 4, 16, 2
_IN_PLACE_FIX = "Copy the example in `__getitem__` before a transform that works in place."


def repeated_examples(patient: TracedPatient) -> Finding | None:
    data = patient.train
    for sampler in samplers_of(data):
        if type(sampler) is WeightedRandomSampler and hasattr(data.dataset, "__len__"):
            weights, size = len(sampler.weights), len(data.dataset)
            if 2 * weights <= size:
                return finding(
                    "repeated-examples",
                    f"The `WeightedRandomSampler` has {weights} weights for {size} examples, so "
                    f"it only ever draws the first {weights}.",
                    "Give it one weight for each example, as in `class_weights[labels]`.",
                )
    if (x := _shared_input(patient.batch)) is None or reachable_indices(data) is None:
        return None
    batches = draw(data, 1, _CONFIRMED)
    if not batches or (x := _shared_input(batches[0])) is None or len(x) != _CONFIRMED:
        return None
    if x.min() == x.max():
        return finding(
            "repeated-examples",
            f"The inputs are wiped out: every value of {len(x)} random examples is {x.min():g}.",
            "Look for a cast of fractions to integers, an integer division, a clamp, or a "
            "fallback that returns a blank when a file cannot be read.",
        )
    return finding(
        "repeated-examples",
        f"{len(x)} random examples all have the same input, of shape {tuple(x.shape[1:])}.",
        "Make `__getitem__` use its index, and return a new array each time, not a reused buffer.",
    )


def _shared_input(batch: Any) -> Tensor | None:
    """A grid or a mask may be the same for all examples, but then another tensor is not."""
    tensors = [x for x in tensors_of(batch) if x.ndim > 1]
    if not tensors or len(x := max(tensors, key=Tensor.numel)) < _MIN_COPIES or x[0].numel() < 2:
        return None
    is_same = all(torch.equal(t[0], t[-1]) and torch.equal(t[1:], t[:-1]) for t in (x, *tensors))
    return x if is_same else None


def changing_data(patient: TracedPatient) -> Finding | None:
    """With the same random numbers, does reading an example change it, and no other example?"""
    indices = reachable_indices(patient.train)
    if indices is None or len(indices) < 2 * _READ_AGAIN or is_fixed(patient.train):
        return None
    picks = pick(indices, 2 * _READ_AGAIN)
    own, others = picks[:_READ_AGAIN], picks[_READ_AGAIN:]
    try:
        first, second = _seeded_reads(patient.train, own, own)
    except UncheckableError as error:
        # NumPy says this of arithmetic in place, and something else when a cache is filled.
        if "output array is read-only" not in str(error.__cause__):
            raise
        message = (
            "The dataset does arithmetic in place on what it stores, so each epoch transforms an "
            f"example once more: {str(error).removeprefix(f'{NOT_SAFE}: ')}"
        )
        return finding("changing-data", message, _IN_PLACE_FIX)
    if trees.fingerprint(first) == trees.fingerprint(second):
        return None
    reads = _seeded_reads(patient.train, others, own, own, own)[1:]
    prints = list(map(trees.fingerprint, reads))
    if prints[0] != trees.fingerprint(first) or len(set(prints)) < len(prints):
        return None  # It has a generator or a cursor of its own, or the change does not add up.
    columns = zip(*map(tensors_of, reads), strict=False)
    if not (tensors := next((each for each in columns if not torch.equal(*each[:2])), None)):
        return None
    means = ", then ".join(f"{x.float().mean():.3g}" for x in tensors)
    return finding(
        "changing-data",
        "Reading an example changes what the dataset stores, so each epoch transforms it once "
        f"more. In three reads with the same random numbers, a tensor of shape "
        f"{tuple(tensors[0].shape[1:])} had a mean of {means}.",
        _IN_PLACE_FIX,
    )


def _seeded_reads(loader: Any, *batches: list[int]) -> list[Any]:
    reads = []
    with reading(loader) as read:
        for indices in batches:
            rng.reseed(0)
            reads.append(trees.clone(read(indices)))
    return reads
