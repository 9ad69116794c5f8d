"""Runs the contenders in turns, and checks that each did the same work."""

import contextlib
import gc
import io
import itertools
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import torch

from benchmarks.speed.contenders import CONTENDERS, hand_options, moved
from benchmarks.speed.stopwatch import FIRST_STEPS, Stopwatch
from benchmarks.speed.workloads import WORKLOADS
from stoker import StokerWarning, seed_everything

WARM_UP_SHARE = 0.02
TRIAL_SHARE = 0.1
PEER_REPEATS = 2
LOSS_TOLERANCE = 0.15  # This is a share of what the hand-written loop's loss fell by.
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


class UnfairRun(Exception):
    """A contender did not do what it is timed for."""


@dataclass
class Result:
    """All that is measured of one workload."""

    steps: int
    times: dict  # Each contender's seconds in each round, without compilation.
    step_seconds: list = field(default_factory=list)  # Of `step`, in each round.
    hand_options: dict = field(default_factory=dict)
    flops: float | None = None  # Of one step.
    compile_seconds: tuple | None = None  # Cold, then cached.


def clock_of(options):
    clock = CLOCKS[options.clock]

    def now():
        if options.device.type != "cpu":
            torch.accelerator.synchronize(options.device)
        return clock()

    return now


def build(workload, options, share=None):
    seed_everything(0)
    return workload.build(share or options.share, options.data, options.device)


def run_once(job, name, options, **choices):
    """Train the job. Return the seconds of the whole run, and its stopwatch."""
    contender, now = CONTENDERS[name], clock_of(options)
    watch = Stopwatch(job, now)
    if contender.compiles:
        choices["watch"] = watch
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()  # Earlier runs' models would use up torch's limit of compilations.
    gc.collect()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", StokerWarning)
        started = now()
        steps = contender.train(job, options.device, Path(folder, "run"), **choices)
        seconds = now() - started
    if steps != job.steps:
        raise UnfairRun(f"{name} took {steps} steps, not {job.steps}.")
    for warning in caught:
        is_own = issubclass(warning.category, StokerWarning)
        if name == "step" and is_own and str(warning.message).startswith('compile="step"'):
            raise UnfairRun(f"step fell back: {warning.message}")
    return seconds, watch


def final_loss(job, device):
    """The loss on the first batches, with the same order, augmentation and dropout for all."""
    seed_everything(1)
    with torch.no_grad():
        batches = itertools.islice(job.data, max(2, len(job.data) // 10))
        losses = [job.measure(job.model, moved(batch, device))["loss"] for batch in batches]
    return torch.stack(losses).mean().item()


def warm_up(workload, names, options):
    """Keep first imports and first kernels out of the times."""
    job = build(workload, options)
    run_once(job.shortened(max(1, int(WARM_UP_SHARE * job.steps))), "hand", options)
    for name in dict.fromkeys(CONTENDERS[name].eager_twin or name for name in names):
        run_once(build(WORKLOADS["tiny"], options, WARM_UP_SHARE), name, options)


def choose_hand_options(workload, options):
    """Try one option after another on a short run, and keep each that is faster."""

    def step_seconds(choices):
        job = build(workload, options)
        job = job.shortened(FIRST_STEPS + max(FIRST_STEPS, int(TRIAL_SHARE * job.steps)))
        return run_once(job, "hand-tuned", options, **choices)[1].step_seconds

    chosen, best = {}, step_seconds({})
    for option in hand_options(build(workload, options)):
        if (seconds := step_seconds(chosen | option)) < best:
            chosen, best = chosen | option, seconds
    return chosen


def measure(workload, names, options):
    warm_up(workload, names, options)
    result = Result(0, {name: [] for name in names})
    if "hand-tuned" in names:
        result.hand_options = choose_hand_options(workload, options)
    check = Comparison(workload, names, options)
    for repeat in range(options.repeats or workload.repeats):
        for name in names[:: -1 if repeat % 2 else 1]:  # so that a drift in speed favours nobody
            contender = CONTENDERS[name]
            if contender.package and repeat >= (options.repeats or PEER_REPEATS):
                continue
            job = build(workload, options)
            choices = result.hand_options if name == "hand-tuned" else {}
            seconds, watch = run_once(job, name, options, **choices)
            compiling = watch.compile_seconds if contender.compiles else 0
            result.steps = job.steps
            result.times[name].append(seconds - compiling)
            if name == "step":
                result.step_seconds.append(watch.step_seconds)
            note = f", and {compiling:.2f} s to compile" if compiling else ""
            print(f"{workload.title}, {name}: {seconds - compiling:.2f} s{note}", file=sys.stderr)
            if not repeat:
                check(name, job)
    return result


class Comparison:
    """Holds Stoker's trained models against the hand-written loop's, which it gets first."""

    def __init__(self, workload, names, options):
        self.device = options.device
        self.weights = self.loss = self.first_loss = None
        if "step" in names:
            self.first_loss = final_loss(build(workload, options), self.device)

    def __call__(self, name, job):
        weights = [parameter.detach() for parameter in job.model.parameters()]
        if name == "hand":
            self.weights = weights
            if self.first_loss is not None:
                self.loss = final_loss(job, self.device)
        elif name == "stoker" and self.device.type == "cpu":
            if not all(map(torch.equal, self.weights, weights)):
                raise UnfairRun("Stoker's weights are not the hand-written loop's.")
        elif name == "step":
            loss = final_loss(job, self.device)
            if not abs(loss - self.loss) <= LOSS_TOLERANCE * abs(self.first_loss - self.loss):
                raise UnfairRun(
                    f"step took the loss from {self.first_loss:.4g} to {loss:.4g}, and the "
                    f"hand-written loop to {self.loss:.4g}."
                )
