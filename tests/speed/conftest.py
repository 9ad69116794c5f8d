import functools
import inspect

import pytest
import torch

from stoker._algorithms.tuning import tuner
from stoker._compat import compiler


@pytest.fixture
def speed_up(monkeypatch):
    """Trials run for real, but the test says how much faster each option was."""

    def set_to(factor):
        def race(usual, other):
            usual(), other()
            return factor, 1.0

        monkeypatch.setattr(tuner, "best_times", race)

    set_to(2.0)
    # It applies to nearly every run, and has tests of its own.
    monkeypatch.setattr(tuner.Tuner, "_time_flushing", lambda _: (1.0, 1.0))
    return set_to


@pytest.fixture
def programs(monkeypatch):
    """The graphs of `compile="step"`, which are traced for real and then run without Inductor."""
    made = []

    def interpret(graph, inputs, options):
        made.append(graph)
        return lambda tensors: graph(*tensors)

    monkeypatch.setattr(compiler, "compile_graph", interpret)
    return made


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that `torch.compile` makes, with a backend that only runs them."""
    made = []

    def backend(graph, _):
        made.append(graph)
        return graph.forward

    torch.compiler.reset()
    # Lightning's wrapper keeps the backend on the model, where a sandbox would reset the list.
    plain = inspect.unwrap(torch.compile)
    monkeypatch.setattr(torch, "compile", functools.partial(plain, backend=backend))
    yield made
    torch.compiler.reset()
