"""ResNet-18, as He, Zhang, Ren and Sun describe it (2015)."""

import itertools

from torch import nn


def _normalised_convolution(inputs, outputs, size, stride=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs  # A block that doubles the channels halves the image.
        self.first = _normalised_convolution(inputs, outputs, 3, stride)
        self.second = _normalised_convolution(outputs, outputs, 3)
        self.shortcut = (
            _normalised_convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        )

    def forward(self, images):
        return (self.second(self.first(images).relu()) + self.shortcut(images)).relu()


def resnet18(classes):
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        *(_normalised_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, padding=1)),
        *itertools.starmap(Block, itertools.pairwise(widths)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes)),
    )
