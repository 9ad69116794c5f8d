"""Two convolutions on Fashion-MNIST, with augmentation, early stopping and a confusion matrix."""

import fashion_data
import options
import torch
from images import augment
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate, random_split
from torchmetrics.classification import MulticlassConfusionMatrix

from stoker import GradientDescent, Pipeline, evaluate, fit, load_weights, seed_everything
from stoker.evaluation import Classification
from stoker.extensions import EarlyStopping, Validation
from stoker.media import Matrix

args = options.parse("fashion")
seed_everything(0)
size, epochs = (400, 2) if args.quick else (None, 16)
everything, test_set = (
    TensorDataset(*(tensor[:size] for tensor in fashion_data.load(split)))
    for split in ("train", "test")
)
train_set, valid_set = random_split(everything, [11 / 12, 1 / 12])


def collate(examples):
    images, labels = default_collate(examples)
    return augment(images), labels


def block(inputs, outputs):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())


class Confusion(MulticlassConfusionMatrix):
    """The plain metric is drawn as a matrix too, but with numbers for the classes' names."""

    def compute(self):
        caption = "Rows are the true classes, and columns the predictions"
        return Matrix(super().compute(), caption, labels=fashion_data.CLASSES)


validation = Validation(DataLoader(valid_set, 250), metrics={"confusion": Confusion(10)})
train = DataLoader(train_set, 64, shuffle=True, collate_fn=collate)
head = [nn.Linear(64 * 7 * 7, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10)]
model = nn.Sequential(block(1, 32), block(32, 64), nn.Flatten(), *head)
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
scheduler = torch.optim.lr_scheduler.OneCycleLR(
    optimizer, 3e-3, epochs * len(train), pct_start=0.15
)
pipeline = Pipeline(model, Classification(10))

fit(
    GradientDescent(pipeline, optimizer, scheduler=scheduler, tune=not args.quick),
    train,
    epochs=epochs,
    extensions=[validation, EarlyStopping("valid/loss", patience=4)],
    run_dir=args.run_dir,
)
load_weights(model, args.run_dir, "best")
print(f"Test accuracy: {evaluate(pipeline, DataLoader(test_set, 250))['metric/accuracy']:.2%}")
print(f"To see the confusion matrix: stoker show {args.run_dir}, or stoker view")
