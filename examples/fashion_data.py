"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017) as tensors.

The files come from Debian's package dataset-fashion-mnist, or from the folder that the
environment variable FASHION_MNIST names.
"""

import gzip
import os
from pathlib import Path

import numpy as np
import torch

DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"
CLASSES = ["T-shirt", "Trouser", "Pullover", "Dress", "Coat"]
CLASSES += ["Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


def load(split="train", folder=None):
    """Images `(n, 1, 28, 28)` from 0 to 1, and labels `(n,)`, of `"train"` or `"test"`."""
    folder = Path(folder or os.environ.get("FASHION_MNIST", DEBIAN_FOLDER)).expanduser()
    stem = {"train": "train", "test": "t10k"}[split]
    images = _read(folder / f"{stem}-images-idx3-ubyte.gz", header=16)
    labels = _read(folder / f"{stem}-labels-idx1-ubyte.gz", header=8)
    return images.reshape(-1, 1, 28, 28) / 255, labels.long()


def _read(path, header):
    if not path.is_file():
        raise SystemExit(
            f"{path} is missing. Run `apt-get install dataset-fashion-mnist`, or set "
            "FASHION_MNIST to a folder with the dataset's four .gz files."
        )
    raw = gzip.decompress(path.read_bytes())
    return torch.from_numpy(np.frombuffer(raw, np.uint8, offset=header).copy())
