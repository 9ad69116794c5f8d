"""The ways to train a job. Each takes `(job, device, folder)` and returns its number of steps.

The peers run without progress bars and checkpoints. Stoker runs with its defaults, which have both.
"""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass

from stoker import GradientDescent, Pipeline, fit


@dataclass
class Contender:
    title: str
    train: Callable
    package: str | None = None  # a peer's
    records: bool = True  # every step's values


def _moved(batch, device):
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
            history.append(_update(job, _moved(batch, device)))
    return len(history)


def with_stoker(job, device, folder, tune=False):
    pipeline = Pipeline(job.model, job.evaluator)
    algorithm = GradientDescent(pipeline, job.optimizer, device=device, tune=tune)
    return fit(algorithm, job.data, epochs=job.epochs, run_dir=folder).status["iterations_done"]


def with_ignite(job, device, folder, logs=True):
    from ignite.engine import Engine, Events
    from ignite.handlers import TensorboardLogger

    engine = Engine(lambda _, batch: _update(job, _moved(batch, device)))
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
            values = _update(job, _moved(batch, device), accelerator.backward)
            steps += 1
            if logs:
                accelerator.log(values, step=steps)
    accelerator.end_training()
    return steps


def with_lightning(job, device, folder, logs=True):
    import lightning
    from lightning.pytorch.loggers import TensorBoardLogger

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.model

        def training_step(self, batch):
            values = job.measure(self.model, batch)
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
        **(recording if logs else {"barebones": True}),
    )
    trainer.fit(Module(), Batches() if isinstance(job.data, list) else job.data)
    return trainer.global_step


def _bare(title, train, package):
    return Contender(title, functools.partial(train, logs=False), package, records=False)


CONTENDERS = {
    "hand": Contender("Hand-written loop", by_hand),
    "stoker": Contender("Stoker", with_stoker),
    "tuned": Contender("Stoker, `tune=True`", functools.partial(with_stoker, tune=True)),
    "ignite": Contender("Ignite with TensorBoard", with_ignite, "ignite"),
    "accelerate": Contender("Accelerate with TensorBoard", with_accelerate, "accelerate"),
    "lightning": Contender("Lightning with TensorBoard", with_lightning, "lightning"),
    "ignite-bare": _bare("Ignite, no logger", with_ignite, "ignite"),
    "accelerate-bare": _bare("Accelerate, no logger", with_accelerate, "accelerate"),
    "lightning-bare": _bare("Lightning, barebones", with_lightning, "lightning"),
}
