"""One small regression that every feature can change, and a hand-written loop that trains it."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, Dataset

from stoker.media import Image, Matrix

# An epoch has 15 steps. Its last one is short, and ends with a batch that one rank gets nothing of.
EXAMPLES, PER_STEP, EPOCH_STEPS = 173, 12, 15


@dataclass
class Setup:
    accumulate: int = 1
    optimizers: int = 1
    compiles: bool = False
    is_sharded: bool = False
    background: bool = False
    scheme: str = ""
    fork_step: int = 0
    recovers: bool = False
    logs_media: bool = False
    is_watched: bool = False
    dropout: float = 0.1
    clip_norm: float | None = 1.0

    @property
    def epochs(self):
        """`Recover` is sure of a blow-up after 50 steps, or at a run's end, such as a parent's."""
        return 6 if self.recovers and not self.fork_step else 3

    @property
    def steps(self):
        return self.epochs * EPOCH_STEPS

    @property
    def corrupt_steps(self):
        return [13, self.steps - 7] if self.recovers else []


class Points(Dataset):
    """`corrupt` has the epoch and the index of each example whose loss is ruinously large."""

    def __init__(self, count, seed, corrupt=()):
        generator = torch.Generator().manual_seed(seed)
        self.x = torch.randn(count, 4, generator=generator)
        self.y = self.x[:, :1].sin() + 0.2 * torch.randn(count, 1, generator=generator)
        self.corrupt, self.epoch = corrupt, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if (self.epoch, index) in self.corrupt:
            return torch.zeros(4), torch.ones(1), torch.tensor([1e6])
        return self.x[index], self.y[index], torch.ones(1)


def training_data(setup):
    def shuffled(data, size):
        return DataLoader(data, size, shuffle=True, generator=torch.Generator().manual_seed(0))

    indices = shuffled(range(EXAMPLES), PER_STEP)
    firsts = [(epoch, int(batch[0])) for epoch in range(setup.epochs) for batch in indices]
    corrupt = [firsts[step - 1] for step in setup.corrupt_steps]
    return shuffled(Points(EXAMPLES, 0, corrupt), PER_STEP // setup.accumulate)


def validation_data():
    data = Points(16, 1)
    return [(data.x, data.y, torch.ones(16, 1))]


def network(setup):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(setup.dropout), nn.Linear(8, 1))


def losses_of(predictions, targets, factors):
    """It is flat for a ruined model, so that `Recover` blames few batches after a corrupt one."""
    return factors * (predictions - targets).square().log1p()


def decay(updates):
    return 1 / (1 + updates / 100)


def optimizers_for(setup, model, scale=1.0):
    """The optimizers, and a scheduler for each."""
    first, last = list(model[0].parameters()), list(model[-1].parameters())
    optimizers = [torch.optim.SGD(last if setup.optimizers > 1 else first + last, 0.03, 0.5)]
    if setup.optimizers > 1:
        optimizers.append(torch.optim.AdamW(first, 0.01))
    for optimizer in optimizers:
        optimizer.param_groups[0]["lr"] *= scale
    return optimizers, [torch.optim.lr_scheduler.LambdaLR(each, decay) for each in optimizers]


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def weights_of(model):
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}


def picture_of(model):
    return Image(whole(model[0].weight), value_range=(-1, 1))


def sample_of(predictions):
    return Matrix(predictions[:2])


class OwnLoop:
    """Plain PyTorch. Alone it is the reference, and under `watch` it is the user's loop."""

    def __init__(self, setup, model, forward=None):
        self.setup, self.model, self.forward = setup, model, forward or model
        self.optimizers, self.schedulers = optimizers_for(setup, model)
        self.data = training_data(setup)

    def groups(self, epoch):
        self.data.dataset.set_epoch(epoch)
        batches, size = list(self.data), self.setup.accumulate
        return [batches[start : start + size] for start in range(0, len(batches), size)]

    def update(self, group):
        """Gives the loss. On several ranks, the mean of theirs is the step's."""
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        examples, total = sum(len(x) for x, *_ in group), 0
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        for batch in group:
            x, *rest = (tensor[rank::ranks] for tensor in batch)
            errors = losses_of(self.forward(x), *rest)
            is_whole = len(errors) == examples
            loss = errors.mean() if is_whole else errors.sum() * ranks / examples
            loss.backward()
            total += loss.detach()
        if self.setup.clip_norm:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.setup.clip_norm)
        for optimizer in self.optimizers:
            optimizer.step()
        for scheduler in self.schedulers:
            scheduler.step()
        return total

    def validate(self):
        ((x, *rest),) = validation_data()
        self.model.eval()
        with torch.no_grad():
            predictions = self.model(x)
        self.model.train()
        values = {"valid/loss": losses_of(predictions, *rest).mean().item()}
        if self.setup.logs_media:
            values |= {"valid/view/sample": sample_of(predictions), "layer": picture_of(self.model)}
        return values


def by_hand(setup, skipped, rate_scale):
    """The history by key and step, with the weights of each epoch's end under "weights"."""
    loop, history, step = OwnLoop(setup, network(setup)), defaultdict(dict), 0
    for epoch in range(setup.epochs):
        losses = []
        for group in loop.groups(epoch):
            step += 1
            if step in skipped:
                continue
            groups = [optimizer.param_groups[0] for optimizer in loop.optimizers]
            for each in groups:
                each["lr"] *= rate_scale(step)
            history["batch/lr"][step], history["last rate"][step] = (
                groups[0]["lr"],
                groups[-1]["lr"],
            )
            history["batch/loss"][step] = loss = loop.update(group).item()
            losses.append((loss, sum(len(x) for x, *_ in group)))
        counts = [1 if setup.is_watched else count for _, count in losses]
        total = math.fsum(loss * count for (loss, _), count in zip(losses, counts, strict=True))
        values = {"weights": weights_of(loop.model)}
        if losses:  # `Recover` may skip a whole epoch.
            values["train/loss"] = total / sum(counts)
        for key, value in (values | loop.validate()).items():
            history[key][step] = value
    return history
