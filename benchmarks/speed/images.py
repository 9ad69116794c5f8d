"""A workload that waits for its data: JPEG files, decoded and augmented by Pillow as it trains."""

import functools
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps
from torch import nn
from torch.utils.data import DataLoader, Dataset

from examples import fashion_data
from stoker.evaluation import Classification

FILES, STORED_SIZE, SIZE, BATCH_SIZE, EPOCHS = 4096, 128, 48, 32, 3


class ImageFiles(Dataset):
    """Each example is a random crop of its file, flipped, rotated and brightened at random."""

    def __init__(self, paths, labels):
        self.paths, self.labels = paths, labels

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as file:
            image = file.convert("RGB")
        side = random.randint(image.width * 3 // 4, image.width)
        left, top = (random.randint(0, length - side) for length in image.size)
        box = (left, top, left + side, top + side)
        image = image.resize((SIZE, SIZE), Image.Resampling.BILINEAR, box)
        if random.random() < 0.5:
            image = ImageOps.mirror(image)
        image = image.rotate(random.uniform(-10, 10), Image.Resampling.BILINEAR)
        image = ImageEnhance.Brightness(image).enhance(random.uniform(0.7, 1.3))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, self.labels[index]


@functools.cache
def _written(count, source):
    """The files' folder, which lasts as long as this process, with their paths and labels."""
    folder = tempfile.TemporaryDirectory(prefix="stoker-images-")
    images, labels = (tensor[:count] for tensor in fashion_data.load("test", source))
    paths = [str(Path(folder.name, f"{index}.jpg")) for index in range(count)]
    for path, pixels in zip(paths, (images[:, 0] * 255).round().byte().numpy(), strict=True):
        image = Image.fromarray(pixels).resize((STORED_SIZE, STORED_SIZE), Image.Resampling.BICUBIC)
        image.convert("RGB").save(path, quality=90)
    return folder, paths, labels.tolist()


def build(share, folder, device):
    from benchmarks.speed.workloads import Job, classify  # That module imports this one.

    _, paths, labels = _written(int(FILES * share), folder)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 32, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * (SIZE // 8) ** 2, 10)),
    ).to(device)
    loader = DataLoader(ImageFiles(paths, labels), BATCH_SIZE, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters())
    return Job(model, optimizer, loader, EPOCHS, classify, Classification(10))
