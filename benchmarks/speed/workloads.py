"""What is trained. Every contender gets the same model, optimizer, data and seed."""

import copy
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset, TensorDataset

from benchmarks.speed.resnet import resnet18
from examples import fashion_data
from stoker.evaluation import Classification, LanguageModeling, ModelLoss

VOCABULARY, LENGTH, WIDTH = 256, 32, 64
MIN_STEPS = 4


@dataclass
class Job:
    """One run. `measure(model, batch)` gives the values that `evaluator` reports to Stoker."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    data: list | DataLoader
    epochs: int
    measure: Callable
    evaluator: Callable

    @property
    def steps(self):
        return self.epochs * len(self.data)

    @property
    def short_batch(self):
        """The examples in an epoch's last batch, if that is smaller than the others. Else 0."""
        if isinstance(self.data, list) or self.data.drop_last:
            return 0
        return len(self.data.dataset) % self.data.batch_size

    def shortened(self, steps):
        """One epoch of at most `steps` full batches, and the short one."""
        if isinstance(self.data, list):
            return replace(self, data=self.data[:steps], epochs=1)
        examples, size = self.data.dataset, self.data.batch_size
        count = min(len(examples), steps * size + self.short_batch)
        if isinstance(examples, TensorDataset):
            examples = TensorDataset(*examples[:count])
        else:
            examples = Subset(examples, range(count))
        return replace(self, data=self.loader(examples), epochs=1)

    def loader(self, examples, **options):
        """A loader like the job's own."""
        names = ("batch_size", "collate_fn", "drop_last", "pin_memory")
        own = {name: getattr(self.data, name) for name in names}
        return DataLoader(examples, shuffle=True, **own | options)


@dataclass
class Workload:
    title: str
    build: Callable  # (share of the data, Fashion-MNIST's folder, device) -> Job
    repeats: int
    target: float | None  # for Stoker's defaults
    tuned_target: float | None = None
    step_target: float | None = None
    tuning_must_not_slow: bool = False
    has_eager_peers: bool = True
    package: str | None = None  # that it needs
    is_default: bool = True


def classify(model, batch):
    logits = model(batch[0])
    loss = functional.cross_entropy(logits, batch[1])
    return {"loss": loss, "accuracy": (logits.argmax(1) == batch[1]).float().mean()}


def predict_tokens(model, batch):
    logits = model(batch["input_ids"])[:, :-1]
    return {
        "loss": functional.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten())
    }


def tiny(share, folder, device):
    inputs = torch.randn(int(10_000 * share), 32, 64)
    labels = (inputs @ torch.randn(64, 10)).argmax(-1)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    batches = list(zip(inputs, labels, strict=True))
    return Job(model, optimizer, batches, 1, classify, Classification(10))


def fashion_mlp(share, folder, device):
    layers = [nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()]
    return _on_fashion(nn.Sequential(*layers, nn.Linear(128, 10)).to(device), share, folder)


def fashion_convolutions(share, folder, device):
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(16 * 5 * 5, 10)),
    )
    return _on_fashion(model.to(device), share, folder)


_load_fashion = functools.cache(fashion_data.load)


def _on_fashion(model, share, folder):
    tensors = [tensor[: int(len(tensor) * share)] for tensor in _load_fashion("train", folder)]
    loader = DataLoader(TensorDataset(*tensors), batch_size=64, shuffle=True)
    return Job(model, torch.optim.Adam(model.parameters()), loader, 3, classify, Classification(10))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH) * 0.02)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def forward(self, input_ids):
        hidden = self.tokens(input_ids) + self.positions
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return self.head(hidden)


def transformer(share, folder, device):
    walks = torch.randint(1, 5, (int(400 * share), 32, LENGTH))
    texts = (walks.cumsum(-1) + torch.randint(VOCABULARY, (len(walks), 32, 1))) % VOCABULARY
    batches = [{"input_ids": text, "labels": text} for text in texts]
    model = Transformer().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    return Job(model, optimizer, batches, 1, predict_tokens, LanguageModeling())


def resnet(share, folder, device):
    """On Fashion-MNIST's images, at twice their size and with three channels."""
    count = 16 * max(MIN_STEPS, int(48 * share))
    images, labels = (tensor[:count] for tensor in _load_fashion("train", folder))
    images = functional.interpolate(images, scale_factor=2).repeat(1, 3, 1, 1)
    loader = DataLoader(TensorDataset(images, labels), batch_size=16, shuffle=True)
    model = resnet18(10).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9, weight_decay=1e-4)
    return Job(model, optimizer, loader, 1, classify, Classification(10))


@functools.cache
def _load_distilgpt2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    text = " ".join(" ".join(topics[topic] for topic in sorted(topics)).split())
    tokens = AutoTokenizer.from_pretrained(name)(text[:20_000], verbose=False)["input_ids"]
    return AutoModelForCausalLM.from_pretrained(name, use_cache=False), torch.tensor(tokens)


def own_loss(model, batch):
    return {"loss": model(**batch).loss}


def distilgpt2(share, folder, device):
    """Fine-tunes all weights, with dropout, on Python's language reference."""
    with torch.random.fork_rng(devices=[]):  # Only the first run loads it.
        pretrained, tokens = _load_distilgpt2()
    steps = max(MIN_STEPS, int(10 * share))
    texts = tokens[: steps * 2 * LENGTH].view(steps, 2, LENGTH)
    batches = [{"input_ids": text, "labels": text} for text in texts]
    model = copy.deepcopy(pretrained).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    return Job(model, optimizer, batches, 1, own_loss, ModelLoss())


def image_files(share, folder, device):
    from benchmarks.speed import images  # It imports this module.

    return images.build(share, folder, device)


def deep_convolutions(share, folder, device):
    """A step that keeps a GPU busy, on random images, so that it needs no data set."""
    layers = []
    for wide, wider in itertools.pairwise([3, 64, 128, 256, 512]):
        for inputs in (wide, wider):
            layers += [nn.Conv2d(inputs, wider, 3, padding=1), nn.BatchNorm2d(wider), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(512 * 2 * 2, 10)).to(device)
    count = 256 * int(200 * share)
    examples = TensorDataset(torch.randn(count, 3, 32, 32), torch.randint(10, (count,)))
    loader = DataLoader(examples, 256, shuffle=True, pin_memory=device.type == "cuda")
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    return Job(model, optimizer, loader, 4, classify, Classification(10))


WORKLOADS = {
    "tiny": Workload("Tiny MLP", tiny, 3, 1.30, step_target=0.40),
    "mlp": Workload("Fashion-MNIST MLP", fashion_mlp, 3, 0.95, 0.75, 0.50),
    "conv": Workload("Fashion-MNIST convolutions", fashion_convolutions, 2, 1.02, 0.72, 0.62),
    "transformer": Workload(
        "Transformer", transformer, 3, 1.02, None, 0.70, tuning_must_not_slow=True
    ),
    "resnet": Workload("ResNet-18", resnet, 2, None, has_eager_peers=False),
    "distilgpt2": Workload(
        "distilgpt2", distilgpt2, 2, None, has_eager_peers=False, package="transformers"
    ),
    "images": Workload(
        "Image files", image_files, 2, None, 0.75, has_eager_peers=False, package="PIL"
    ),
    "deep": Workload("Eight convolutions", deep_convolutions, 3, None, is_default=False),
}
