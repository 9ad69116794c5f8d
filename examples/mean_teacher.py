"""Mean teacher (Tarvainen and Valpola, 2017) on Fashion-MNIST with 1,000 labels."""

import fashion_data
import options
import torch
from images import augment
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

import stoker
from stoker import combine_tensor_tuple, sigmoid_rampup, split_tensor_tuple
from stoker.evaluation import Classification, Evaluator
from stoker.extensions import EMA, Schedule, Validation

args = options.parse("mean-teacher")
epochs, steps, tested = (2, 4, 100) if args.quick else (12, 500, None)
images, labels = fashion_data.load()
test = DataLoader(TensorDataset(*(part[:tested] for part in fashion_data.load("test"))), 250)
labelled = TensorDataset(images[:1000], labels[:1000])
unlabelled = TensorDataset(images, torch.full_like(labels, -100))


def loader(dataset, size):
    return DataLoader(dataset, size, sampler=RandomSampler(dataset, num_samples=size * steps))


class BothLoaders:
    """Each batch is 32 labelled examples, then 64 without a label."""

    num_batches = steps

    def __iter__(self):
        for first, second in zip(loader(labelled, 32), loader(unlabelled, 64), strict=True):
            yield combine_tensor_tuple(first, second, dim=0)


class MeanTeacher(Evaluator):
    """Cross-entropy where there is a label; everywhere, agreement with the teacher."""

    def __init__(self, teacher):
        self.teacher = teacher
        self.consistency = 0.0

    def __call__(self, model, batch):
        logits = model(augment(batch[0]))
        known_logits, known_labels = split_tensor_tuple((logits, batch[1]), 0, 32)
        terms = {"nll": functional.cross_entropy(known_logits, known_labels)}
        if self.consistency:
            targets = self.teacher(augment(batch[0])).softmax(1)
            terms["consistency"] = functional.mse_loss(logits.softmax(1), targets)
        loss = terms["nll"] + self.consistency * terms.get("consistency", 0)
        return loss, {"loss": terms}, logits


def train(name, data, consistency):
    stoker.seed_everything(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10)),
    ).to(memory_format=torch.channels_last)
    ema = EMA(0.99, model)
    evaluator = MeanTeacher(ema.module)
    ramp = epochs * steps // 3
    extensions = [
        ema,
        Schedule(evaluator, "consistency", lambda step: consistency * sigmoid_rampup(step, ramp)),
        Validation(test, "student", evaluator=Classification(10), every_n_epochs=4),
        Validation(
            test, "teacher", evaluator=Classification(10), model=ema.module, every_n_epochs=4
        ),
    ]
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    algorithm = stoker.GradientDescent(stoker.Pipeline(model, evaluator), optimizer)
    log = stoker.fit(
        algorithm, data, epochs=epochs, extensions=extensions, run_dir=args.run_dir / name
    )
    return [log.last(f"{network}/metric/accuracy") for network in ("student", "teacher")]


alone = train("labels-alone", loader(labelled, 32), consistency=0)
taught = train("mean-teacher", BothLoaders(), consistency=30)
print(f"Test accuracy on the labels alone: {alone[0]:.2%}; with weights averaged: {alone[1]:.2%}")
print(f"Test accuracy of the student: {taught[0]:.2%}; of the teacher: {taught[1]:.2%}")
