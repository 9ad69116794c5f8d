"""Training a combination twice, unbroken and with stops, and noting what really happened.

As a program, it is what each rank runs: `python -m combinations.trials FOLDER NAME+NAME ...`.
"""

import contextlib
import itertools
import os
import pickle
import re
import sys
import threading
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import storage.stores  # noqa: F401  It registers the scheme "folders".
import torch
import torch.distributed as dist
from combinations import scripts, setups
from combinations.features import setup_of
from torch.distributed.tensor import DTensor

import stoker
from stoker._compat import compiler

IS_THOROUGH = os.environ.get("STOKER_PAIRS") == "all"


class Step(NamedTuple):
    number: int
    backward_passes: int
    graph_calls: int
    is_sharded: bool


@dataclass
class Seen:
    """Of one run, over all its starts, on one rank."""

    run_dir: str
    parent: str | None = None
    steps: list = field(default_factory=list)
    saves: list = field(default_factory=list)
    warnings: list = field(default_factory=list)
    stops: list = field(default_factory=list)
    weights: dict | None = None
    refusal: str | None = None


class Witness:
    """Fills in a `Seen` from what torch and the file system are asked to do, and stops the run."""

    def __init__(self, seen, stops=()):
        self.seen, self.stops = seen, list(stops)
        self.number = self.backward_passes = self.graph_calls = 0

    def before_step(self, number):
        self.number, self.backward_passes, self.graph_calls = number, 0, 0
        if self.stops and self.stops[0][0] == number:
            self.seen.stops.append(number)
            self.stops.pop(0)[1]()

    def after_step(self, model):
        is_sharded = isinstance(weight := model[0].weight, DTensor) and len(weight.to_local()) == 4
        self.seen.steps.append(
            Step(self.number, self.backward_passes, self.graph_calls, is_sharded)
        )

    def backend(self, graph, inputs):
        """For a user's own `torch.compile`."""
        if IS_THOROUGH:  # With this option, dropout draws the masks of the eager reference.
            graph = torch._inductor.compile(graph, inputs, {"fallback_random": True})
        return self._counted(graph)

    @contextlib.contextmanager
    def present(self):
        backward, rename, compile_graph = (
            torch.autograd.backward,
            Path.rename,
            compiler.compile_graph,
        )

        def counted_backward(*arguments, **options):
            self.backward_passes += 1
            return backward(*arguments, **options)

        def noted_rename(path, target):
            saved = re.search(rf"/{own_name}/checkpoints/step-(\d+)$", str(target))
            if saved and self.number:  # Before the first step, it may be a download.
                is_waited_for = threading.current_thread() is threading.main_thread()
                self.seen.saves.append((int(saved[1]), is_waited_for))
            return rename(path, target)

        def counted_graph(graph, inputs, options):
            if IS_THOROUGH:
                return self._counted(compile_graph(graph, inputs, options))
            return self._counted(lambda tensors: graph(*tensors))

        own_name, self.number = Path(self.seen.run_dir).name, 0
        with (
            mock.patch.object(torch.autograd, "backward", counted_backward),
            mock.patch.object(Path, "rename", noted_rename),
            mock.patch.object(compiler, "compile_graph", counted_graph),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("always", stoker.StokerWarning)
            warnings.showwarning = self._note_warning
            yield

    def _note_warning(self, message, category, *_):
        if issubclass(category, stoker.StokerWarning):
            self.seen.warnings.append((len(self.seen.steps), str(message)))

    def _counted(self, function):
        def call(*arguments):
            self.graph_calls += 1
            return function(*arguments)

        return call


def train(names, folder):
    """What was seen of the unbroken run, and of the one that was stopped."""
    setup, machines = setup_of(names), itertools.count()
    place = f"{setup.scheme}{folder}"
    parent = f"{place}/parent" if setup.fork_step else None

    def start(witness, saved, **options):
        """Each start is on a new machine, whose cache is empty."""
        torch.compiler.reset()
        cache = {"STOKER_CACHE": str(folder / f"machine-{next(machines)}")}
        with mock.patch.dict(os.environ, cache), witness.present():
            if setup.is_watched and "fork" not in options:
                return scripts.with_watch(setup, witness.seen.run_dir, witness, saved, **options)
            return scripts.with_fit(setup, witness.seen.run_dir, witness, **options)

    def run(name, stops):
        seen, saved = Seen(f"{place}/{name}", parent), {}
        witness = Witness(seen, stops)
        options = {"epochs": setup.epochs} | ({"fork": (parent, setup.fork_step)} if parent else {})
        try:
            model = scripts.until_finished(lambda: start(witness, saved, **options), stops)
            seen.weights = setups.weights_of(model)
        except stoker.StokerError as error:
            if seen.steps:
                raise
            seen.refusal = str(error)
        return seen

    if parent:
        start(Witness(Seen(parent)), {}, epochs=scripts.PARENT_EPOCHS)
    # Under `watch`, a signal is the script's own affair.
    first = scripts.crash if setup.is_watched else scripts.preempt
    # With `Recover`, the second stop falls within a blow-up, and the third on the way back from it.
    stops = [(26, first), (setup.steps - 4, scripts.crash), (28, scripts.crash)]
    return run("unbroken", []), run("stopped", stops)


def main(folder, *combinations):
    dist.init_process_group("gloo")
    for name in combinations:
        own = Path(folder) / name
        own.mkdir(exist_ok=True)
        seen = train(name.split("+"), own)
        (own / f"rank-{dist.get_rank()}.pickle").write_bytes(pickle.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    from combinations import trials  # The tests must find the pickled classes by this name.

    trials.main(*sys.argv[1:])
