"""The ways to train a job. Each takes `(job, device, folder)` and returns its number of steps.

Those that may compile also take a `Stopwatch`.

The peers run without progress bars and checkpoints. Stoker runs with its defaults, which have both.
"""

import functools
import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.speed.stopwatch import timers
from stoker import GradientDescent, Pipeline, fit


@dataclass
class Contender:
    title: str
    train: Callable
    package: str | None = None  # a peer's
    records: bool = True  # every step's values
    eager_twin: str | None = None  # of one that may compile; it is warmed up in its place

    @property
    def compiles(self):
        return self.eager_twin is not None

    @property
    def is_eager_peer(self):
        return bool(self.package) and not self.compiles


def moved(batch, device):
    if device.type == "cpu":
        return batch
    if isinstance(batch, dict):
        return {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
    return [tensor.to(device, non_blocking=True) for tensor in batch]


def _update(job, batch, backward=lambda loss: loss.backward()):
    values = job.measure(job.model, batch)
    job.optimizer.zero_grad()
    backward(values["loss"])
    job.optimizer.step()
    return {name: value.item() for name, value in values.items()}


def by_hand(job, device, folder):
    history = []
    for _ in range(job.epochs):
        for batch in job.data:
            history.append(_update(job, moved(batch, device)))
    return len(history)


def _tensors_of(job):
    examples = getattr(job.data, "dataset", None)
    return examples.tensors if isinstance(examples, TensorDataset) else None


def hand_options(job):
    """The arguments of `hand_tuned` that may help this job."""
    if not isinstance(job.data, list) and not _tensors_of(job):
        yield from ({"workers": 1}, {"workers": 2})
    if any(isinstance(module, nn.Conv2d) for module in job.model.modules()):
        yield {"channels_last": True}
    yield {"compile": True}


def _indexed_batches(tensors, size):
    for indices in torch.randperm(len(tensors[0])).split(size):
        yield [tensor.index_select(0, indices) for tensor in tensors]


def hand_tuned(job, device, folder, watch, workers=0, channels_last=False, compile=False):
    if channels_last:
        job.model.to(memory_format=torch.channels_last)
    accepted = inspect.signature(type(job.optimizer)).parameters
    settings = {name: value for name, value in job.optimizer.defaults.items() if name in accepted}
    job.optimizer = type(job.optimizer)(job.model.parameters(), **settings | {"fused": True})
    if compile:
        job.measure = torch.compile(job.measure, dynamic=False)
    data, tensors, history = job.data, _tensors_of(job), []
    if workers:
        data = job.loader(data.dataset, num_workers=workers, persistent_workers=True)
    for _ in range(job.epochs):
        for batch in _indexed_batches(tensors, data.batch_size) if tensors else data:
            watch.start()
            history.append(_update(job, moved(batch, device)))
            watch.stop()
    return len(history)


def with_stoker(job, device, folder, watch=None, **options):
    pipeline = Pipeline(job.model, job.evaluator)
    algorithm = GradientDescent(pipeline, job.optimizer, device=device, **options)
    extensions = timers(watch) if watch else ()
    log = fit(algorithm, job.data, epochs=job.epochs, run_dir=folder, extensions=extensions)
    return log.status["iterations_done"]


def with_ignite(job, device, folder, logs=True):
    from ignite.engine import Engine, Events
    from ignite.handlers import TensorboardLogger

    engine = Engine(lambda _, batch: _update(job, moved(batch, device)))
    if not logs:
        return engine.run(job.data, max_epochs=job.epochs).iteration
    with TensorboardLogger(log_dir=folder) as logger:
        logger.attach_output_handler(
            engine, Events.ITERATION_COMPLETED, tag="batch", output_transform=lambda values: values
        )
        return engine.run(job.data, max_epochs=job.epochs).iteration


def with_accelerate(job, device, folder, logs=True):
    from accelerate import Accelerator

    accelerator = Accelerator(
        cpu=device.type == "cpu", log_with="tensorboard" if logs else None, project_dir=folder
    )
    job.model, job.optimizer, data = accelerator.prepare(job.model, job.optimizer, job.data)
    accelerator.init_trackers("run")
    steps = 0
    for _ in range(job.epochs):
        for batch in data:
            values = _update(job, moved(batch, device), accelerator.backward)
            steps += 1
            if logs:
                accelerator.log(values, step=steps)
    accelerator.end_training()
    return steps


def with_lightning(job, device, folder, logs=True, watch=None):
    """With a stopwatch, the model and the loss are compiled."""
    import lightning
    from lightning.pytorch.loggers import TensorBoardLogger

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)

    measure = torch.compile(job.measure, dynamic=False) if watch else job.measure

    class Timer(lightning.Callback):
        def on_train_batch_start(self, *_):
            watch.start()

        def on_train_batch_end(self, *_):
            watch.stop()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.model

        def training_step(self, batch):
            values = measure(self.model, batch)
            if logs:
                self.log_dict(values)
            return values["loss"]

        def configure_optimizers(self):
            return job.optimizer

    class Batches:  # Lightning would take a list for several loaders
        def __iter__(self):
            return iter(job.data)

        def __len__(self):
            return len(job.data)

    recording = {
        "logger": TensorBoardLogger(folder),
        "log_every_n_steps": 1,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=[device.index or 0] if device.type == "cuda" else 1,
        max_epochs=job.epochs,
        callbacks=[Timer()] if watch else None,
        **(recording if logs else {"barebones": True}),
    )
    trainer.fit(Module(), Batches() if isinstance(job.data, list) else job.data)
    return trainer.global_step


def _bare(title, train, package):
    return Contender(title, functools.partial(train, logs=False), package, records=False)


CONTENDERS = {
    "hand": Contender("Hand-written loop", by_hand),
    "stoker": Contender("Stoker", with_stoker),
    "step": Contender(
        'Stoker, `compile="step"`',
        functools.partial(with_stoker, compile="step"),
        eager_twin="stoker",
    ),
    "tuned": Contender("Stoker, `tune=True`", functools.partial(with_stoker, tune=True)),
    "hand-tuned": Contender("Hand-tuned loop", hand_tuned, eager_twin="hand"),
    "lightning-compiled": Contender(
        "Lightning with TensorBoard and `torch.compile`",
        with_lightning,
        "lightning",
        eager_twin="lightning",
    ),
    "ignite": Contender("Ignite with TensorBoard", with_ignite, "ignite"),
    "accelerate": Contender("Accelerate with TensorBoard", with_accelerate, "accelerate"),
    "lightning": Contender("Lightning with TensorBoard", with_lightning, "lightning"),
    "ignite-bare": _bare("Ignite, no logger", with_ignite, "ignite"),
    "accelerate-bare": _bare("Accelerate, no logger", with_accelerate, "accelerate"),
    "lightning-bare": _bare("Lightning, barebones", with_lightning, "lightning"),
}
