"""A finished run must not wait for the garbage collector, which GPU memory does not wake."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from toys import descent, loader, same_weights

from stoker import fit, make_loop, replay
from stoker.extensions import (
    EMA,
    ActivationMonitor,
    Doctor,
    EarlyStopping,
    GradientMonitor,
    StepScheduler,
    TrainingExtension,
    WeightMonitor,
)


class Steering(TrainingExtension):
    def before_training(self):
        self.optimizer = self.main_loop.algorithm.optimizer

    def after_epoch(self):
        self.optimizer.param_groups[0]["lr"] *= 0.9


def everything(algorithm):
    return [
        *(WeightMonitor(), GradientMonitor(), ActivationMonitor(), Doctor(thorough=True)),
        *(EMA(0.9), EarlyStopping("valid/loss", patience=9, restore_best=True), Steering()),
        StepScheduler(torch.optim.lr_scheduler.StepLR(algorithm.optimizer, 1)),
    ]


@pytest.fixture
def no_collector():
    fit(descent(), loader(), steps=1)  # torch's first imports leave frames in cycles.
    gc.disable()
    yield
    gc.enable()


def watch(algorithm):
    weight = algorithm.model[0].weight
    parts = {"algorithm": algorithm, "model": algorithm.model, "optimizer": algorithm.optimizer}
    parts |= {"weight": weight, "moment": algorithm.optimizer.state[weight]["exp_avg"]}
    if weight.grad is not None:
        parts["gradient"] = weight.grad
    references = {name: weakref.ref(part) for name, part in parts.items()}
    return lambda: [name for name, reference in references.items() if reference() is not None]


@pytest.mark.parametrize("kind", ["bare", "default", "everything"])
@pytest.mark.parametrize("saves", [False, True])
def test_fit_frees_the_model_and_the_optimizer(kind, saves, tmp_path, no_collector):
    for epochs in (1, 2)[: 1 + saves]:  # The second is a resume.
        algorithm = descent(clip_norm=1.0)
        log = fit(
            algorithm,
            loader(shuffle=True),
            loader(),
            epochs=epochs,
            run_dir=tmp_path if saves else None,
            doctor=kind != "bare",
            extensions=everything(algorithm) if kind == "everything" else [],
        )
        alive = watch(algorithm)
        del algorithm
        assert alive() == []
        assert len(log.series("batch/loss").values) == 5 * epochs


def test_a_kept_loop_goes_on_and_frees_them_when_it_is_dropped(tmp_path, no_collector):
    whole, algorithm = descent(), descent()
    torch.manual_seed(1)
    fit(whole, loader(), epochs=3, extensions=[Steering()])
    torch.manual_seed(1)
    loop = make_loop(algorithm, loader(), extensions=[Steering()], run_dir=tmp_path)
    loop.run(1)
    assert all(extension.main_loop is loop for extension in loop.extensions)
    loop.run(3)
    assert same_weights(algorithm.model, whole.model)
    alive = watch(algorithm)
    del algorithm, loop
    assert alive() == []


def test_a_kept_extension_still_reads_its_run(no_collector):
    extension = Steering()
    log = fit(descent(), loader(), epochs=1, extensions=[extension])
    assert extension.main_loop.log is log
    assert extension.main_loop.status["iterations_done"] == 5
    assert extension.main_loop.algorithm.optimizer is extension.optimizer
    with pytest.raises(RuntimeError, match="keep it: loop = make_loop"):
        extension.main_loop.run(2)


class Failing(TrainingExtension):
    def after_epoch(self):
        raise ZeroDivisionError


@pytest.mark.parametrize("kind", ["error", "fork", "replay"])
def test_an_error_a_fork_and_a_replay_free_the_model(kind, tmp_path, no_collector):
    options = {"run_dir": tmp_path / "a", "doctor": False, "progress": False}
    if kind == "fork":
        fit(descent(), loader(), epochs=1, **options)
        options |= {"run_dir": tmp_path / "b", "fork": (tmp_path / "a", 3)}
    loop = make_loop(descent(), loader(), extensions=[Failing()] * (kind == "error"), **options)
    with pytest.raises(ZeroDivisionError) if kind == "error" else nullcontext():
        loop.run(1)
    if kind == "replay":
        replay(loop, 3)
    alive = watch(loop.algorithm)
    del loop
    assert alive() == []
