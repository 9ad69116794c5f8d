"""A user's two scripts, with `fit` and with `watch`. Each call is one start of the script."""

import contextlib
import copy
import os
import signal

import torch
from combinations import setups
from combinations.setups import EPOCH_STEPS
from torch.distributed.fsdp import fully_shard

import stoker
from stoker.extensions import Checkpoint, Recover, SimpleExtension, TrainingExtension

FORK_RATE = 0.5
PARENT_EPOCHS = 2


class CrashError(Exception):
    """It comes where the run cannot save, so that steps are lost and must be taken again."""


def crash():
    raise CrashError


def preempt():
    os.kill(os.getpid(), signal.SIGTERM)


class Steps(TrainingExtension):
    """Tells the witness of each step."""

    def __init__(self, witness):
        super().__init__()
        self.witness = witness

    def before_batch(self, batch):
        self.witness.before_step(self.main_loop.log.status["iterations_done"] + 1)

    def after_batch(self, batch):
        self.witness.after_step(self.main_loop.algorithm.model)


class Pictures(SimpleExtension):
    def do(self, which_callback, *args):
        self.main_loop.log.current_row["layer"] = setups.picture_of(self.main_loop.algorithm.model)


class Loss(stoker.evaluation.Evaluator):
    def __init__(self, logs_media):
        self.logs_media = logs_media

    def __call__(self, model, batch):
        predictions, diagnostics = model(batch[0]), {}
        if self.logs_media and not model.training:
            diagnostics = {"view": {"sample": setups.sample_of(predictions)}}
        return setups.losses_of(predictions, *batch[1:]).mean(), diagnostics, predictions


def extensions_for(setup):
    extensions = [Recover()] if setup.recovers else []
    if setup.background:
        extensions.append(Checkpoint(best="valid/loss", background=True))
    return extensions


def with_fit(setup, run_dir, witness, epochs, fork=None):
    model = setups.network(setup)
    if setup.is_sharded:
        stoker.shard_model(model)
    optimizers, schedulers = setups.optimizers_for(setup, model, FORK_RATE if fork else 1.0)
    algorithm = stoker.GradientDescent(
        stoker.Pipeline(model, Loss(setup.logs_media)),
        optimizers if setup.optimizers > 1 else optimizers[0],
        scheduler=schedulers,
        clip_norm=setup.clip_norm,
        accumulate=setup.accumulate,
        compile=setup.compiles and "step",
        device="cpu",
    )
    extensions = [Steps(witness), *extensions_for(setup)]
    if setup.logs_media:
        extensions.append(Pictures(after_epoch=True))
    data = setups.training_data(setup), setups.validation_data()
    options = {"extensions": extensions, "run_dir": run_dir, "fork": fork, "progress": False}
    stoker.fit(algorithm, *data, epochs=epochs, **options)
    return model


def with_watch(setup, run_dir, witness, saved, epochs):
    """The dict `saved` stands for the script's own checkpoint file."""
    model = setups.network(setup)
    if setup.is_sharded:
        for module in (model[0], model):
            fully_shard(module)
    forward = torch.compile(model, backend=witness.backend) if setup.compiles else model
    loop = setups.OwnLoop(setup, model, forward)
    parts = [model, *loop.optimizers, *loop.schedulers]
    if saved:
        for part, state in zip(parts, copy.deepcopy(saved["parts"]), strict=True):
            part.load_state_dict(state)
        torch.set_rng_state(saved["rng"])
        loop.data.generator.set_state(saved["order"])
    step = saved.get("step", 0)
    options = {"extensions": extensions_for(setup), "steps": setup.steps, "start_step": step}
    with stoker.watch(forward, loop.optimizers, run_dir, quiet=True, **options) as run:
        for epoch in range(step // EPOCH_STEPS, epochs):
            for group in loop.groups(epoch):
                step += 1
                witness.before_step(step)
                run.step(loop.update(group))
                witness.after_step(model)
            run.record(loop.validate())
            run.end_epoch()
            saved["parts"] = copy.deepcopy([part.state_dict() for part in parts])
            saved.update(step=step, rng=torch.get_rng_state())
            saved.update(order=loop.data.generator.get_state())
            run.flush()
    return model


def until_finished(start, stops):
    """Start the script again after each of its stops. Gives the trained model."""
    for _ in range(len(stops)):
        with contextlib.suppress(CrashError, SystemExit):
            return start()
    return start()
