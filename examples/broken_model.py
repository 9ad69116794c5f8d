"""Three quiet bugs, which the doctor names, and the same model with them mended."""

import options
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from stoker import GradientDescent, Pipeline, examine, fit, seed_everything
from stoker.evaluation import Classification

args = options.parse("mended")
seed_everything(0)
images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
train, valid = (DataLoader(part, 32, shuffle=True) for part in random_split(digits, [0.8, 0.2]))


class Network(nn.Module):
    def __init__(self, broken):
        super().__init__()
        self.broken = broken
        self.stem = nn.Linear(64, 64)
        blocks = [nn.Linear(64, 64) for _ in range(2)]
        self.blocks = blocks if broken else nn.ModuleList(blocks)  # bug 1: a plain list
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        x = self.stem(x).relu()
        for block in self.blocks:
            x = x + block(x).relu()
        return self.head(x).softmax(1) if self.broken else self.head(x)  # bug 2: not logits


def build(broken):
    model = Network(broken)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    if broken:
        model.head = nn.Linear(64, 10)  # bug 3: the optimizer holds the old head
    return GradientDescent(Pipeline(model, Classification(10)), optimizer, device="cpu")


print(examine(build(broken=True), train, valid))
log = fit(build(broken=False), train, valid, epochs=2 if args.quick else 10, run_dir=args.run_dir)
print(f"Mended: {len(log.findings)} findings, {log.last('valid/metric/accuracy'):.1%} accuracy")
