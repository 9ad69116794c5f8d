"""Every kind of data that resumes exactly, for the crash trial and the tests.

Each gives 22 examples an epoch, most in 4 batches, and draws random numbers wherever it can.
"""

import functools
import random

import numpy as np
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

EXAMPLES, BATCH = 22, 6
INPUTS = torch.randn(EXAMPLES, 5, generator=torch.Generator().manual_seed(0))
LABELS = INPUTS[:, :3].argmax(1)


def augmented(index):
    noise = torch.randn(5) + np.random.randn() + random.gauss(0, 1)
    return INPUTS[index] + 0.1 * noise, LABELS[index]


def mixing_collate(examples):
    inputs, labels = data.default_collate(examples)
    return inputs.lerp(inputs[torch.randperm(len(inputs))], np.random.rand() / 4), labels


def own_share(items):
    worker = data.get_worker_info()
    return items[worker.id :: worker.num_workers] if worker else items


class Augmented(data.Dataset):
    def __len__(self):
        return EXAMPLES

    def __getitem__(self, index):
        return augmented(index)


class OwnGenerator(Augmented):
    def __init__(self):
        self.rng = np.random.default_rng(1)

    def __getitem__(self, index):
        return INPUTS[index] + self.rng.normal() / 10, LABELS[index]


class EpochAware(Augmented):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return INPUTS[index] + self.epoch / 10, LABELS[index]


class LazySampler(data.Sampler):
    """Draws each index when it is asked for, from the generator that dropout uses too."""

    def __iter__(self):
        return (int(torch.randint(EXAMPLES, ())) for _ in range(EXAMPLES))


class CountingSampler(data.Sampler):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(EXAMPLES), EXAMPLES))


class Buckets(data.Sampler):
    """Shuffles its batches in place, so that each epoch's order builds on the last."""

    def __init__(self):
        self.batches = [list(range(start, EXAMPLES, 4)) for start in range(4)]

    def __iter__(self):
        random.shuffle(self.batches)
        yield from self.batches


class StatefulSampler(data.Sampler):
    def __init__(self):
        self.state = {"seed": 0.5}

    def __iter__(self):
        rng = random.Random(self.state["seed"])
        self.state = {"seed": rng.random()}
        return iter(rng.sample(range(EXAMPLES), EXAMPLES))

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Stream(data.IterableDataset):
    """Has a shuffle buffer, and no state to ask for."""

    def __iter__(self):
        buffer = []
        for index in own_share(range(EXAMPLES)):
            buffer.append(augmented(index))
            if len(buffer) > 4:
                yield buffer.pop(int(torch.randint(len(buffer), ())))
        yield from buffer


class ShufflingStream(data.IterableDataset):
    def __init__(self):
        self.files, self.passes = [f"{index}.npy" for index in range(EXAMPLES)], 0

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.files)
        return (augmented(int(name[:-4])) for name in self.files)


class StatefulStream(data.IterableDataset):
    """Goes back to its start when it has been read to the end."""

    def __init__(self):
        self.position = 0

    def __iter__(self):
        for index in own_share(range(EXAMPLES))[self.position :]:
            self.position += 1
            yield augmented(index)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class StreamWithPendingState(StatefulStream):
    """Applies a loaded state to its next pass only, and stays at its end."""

    pending = 0

    def __iter__(self):
        self.position, self.pending = self.pending, 0
        for index in own_share(range(EXAMPLES))[self.position :]:
            self.position += 1
            yield augmented(index)

    def load_state_dict(self, state):
        self.position = self.pending = state["position"]


class SubclassedLoader(StatefulDataLoader):
    pass


class Wrapper:
    """Hides a loader that has workers."""

    def __init__(self):
        self.loader = data.DataLoader(Augmented(), BATCH, shuffle=True, num_workers=1)

    def __iter__(self):
        for inputs, labels in self.loader:
            yield inputs + torch.rand(()), labels


def _kind(dataset, kind=data.DataLoader, **makers):
    """Options that are classes or partials are called, so that each loader has its own."""

    def make(**more):
        made = {
            name: one() if isinstance(one, type | functools.partial) else one
            for name, one in makers.items()
        }
        size = {} if "batch_sampler" in made else {"batch_size": BATCH}
        return kind(dataset(), **size | made | more)

    return make


_GENERATOR = functools.partial(lambda: torch.Generator().manual_seed(3))
_WEIGHTED = functools.partial(data.WeightedRandomSampler, range(1, EXAMPLES + 1), EXAMPLES)
_DISTRIBUTED = functools.partial(data.DistributedSampler, range(EXAMPLES), 1, 0)
_TENSORS = functools.partial(data.TensorDataset, INPUTS, LABELS)
_WORKERS = {"num_workers": 2}
_PERSISTENT = {"num_workers": 2, "persistent_workers": True}

LOADERS = {
    "list": lambda: list(zip(INPUTS.split(BATCH), LABELS.split(BATCH), strict=True)),
    "tensors": _kind(_TENSORS, shuffle=True),
    "augmented": _kind(Augmented, shuffle=True, collate_fn=mixing_collate),
    "generator": _kind(Augmented, shuffle=True, generator=_GENERATOR),
    "own generator": _kind(OwnGenerator, shuffle=True),
    "weighted": _kind(Augmented, sampler=_WEIGHTED),
    "distributed": _kind(EpochAware, sampler=_DISTRIBUTED),
    "lazy sampler": _kind(Augmented, sampler=LazySampler),
    "counting sampler": _kind(Augmented, sampler=CountingSampler),
    "buckets": _kind(Augmented, batch_sampler=Buckets),
    "stateful sampler": _kind(Augmented, sampler=StatefulSampler),
    "workers": _kind(Augmented, shuffle=True, collate_fn=mixing_collate, **_WORKERS),
    "workers, buckets": _kind(Augmented, batch_sampler=Buckets, num_workers=1),
    "persistent": _kind(Augmented, shuffle=True, generator=_GENERATOR, **_PERSISTENT),
    "persistent, lazy sampler": _kind(EpochAware, sampler=LazySampler, **_PERSISTENT),
    "spawned": _kind(
        Augmented,
        shuffle=True,
        num_workers=1,
        persistent_workers=True,
        multiprocessing_context="spawn",
    ),
    "wrapped workers": Wrapper,
    "stream": _kind(Stream),
    "shuffling stream": _kind(ShufflingStream),
    "stream, workers": _kind(Stream, **_WORKERS),
    "stream, persistent": _kind(Stream, **_PERSISTENT),
    "stateful stream": _kind(StatefulStream),
    "pending state": _kind(StreamWithPendingState),
    "torchdata": _kind(Augmented, StatefulDataLoader, shuffle=True),
    "torchdata, generator": _kind(
        Augmented, StatefulDataLoader, shuffle=True, generator=_GENERATOR
    ),
    "torchdata, weighted": _kind(Augmented, StatefulDataLoader, sampler=_WEIGHTED),
    "torchdata, workers": _kind(Augmented, StatefulDataLoader, shuffle=True, **_WORKERS),
    "torchdata, subclassed": _kind(Augmented, SubclassedLoader, shuffle=True, **_PERSISTENT),
    "torchdata, stream": _kind(Stream, StatefulDataLoader),
    "torchdata, stateful stream": _kind(StatefulStream, StatefulDataLoader),
    "torchdata, pending state": _kind(StreamWithPendingState, StatefulDataLoader),
    "torchdata, stream, workers": _kind(
        StatefulStream, StatefulDataLoader, snapshot_every_n_steps=2, **_WORKERS
    ),
    "torchdata, stream, persistent": _kind(StatefulStream, StatefulDataLoader, **_PERSISTENT),
    "torchdata, pending, persistent": _kind(
        StreamWithPendingState, StatefulDataLoader, **_PERSISTENT
    ),
}
