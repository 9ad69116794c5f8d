"""Functions whose result moves with each call, by state that is kept in many ways."""

import array
import collections
import contextvars
import ctypes
import functools
import hashlib
import importlib
import io
import itertools
import multiprocessing
import queue
import sqlite3
import sys
import threading
import types
import uuid
import weakref

import numpy as np
import pandas as pd
import torch
import toys
from torch import nn

# Each takes a folder, and makes a function without arguments that returns a number.
RESTORED, REFUSED = {}, {}


def restored(make):
    RESTORED[make.__name__] = make
    return make


def refused(make):
    """No extra pass can be made with it."""
    REFUSED[make.__name__] = make
    return make


# From Python 3.14 on, nothing can copy these iterators.
from_itertools = restored if sys.version_info < (3, 14) else refused


def write_module(folder, source):
    """A new module of an installed package. It returns the name."""
    name, packages = f"warm_up_{uuid.uuid4().hex}", folder / "site-packages"
    packages.mkdir(exist_ok=True)
    (packages / f"{name}.py").write_text(source)
    sys.path.append(str(packages))  # The tests' fixture puts the path back.
    importlib.invalidate_caches()
    return name


def installed(folder, source):
    return importlib.import_module(write_module(folder, source))


def counting(holder, key):
    def draw():
        holder[key] += 1
        return float(holder[key])

    return draw


@restored
def slots(_):
    class WarmUp:
        __slots__ = ("calls",)

        def __call__(self):
            self.calls = getattr(self, "calls", 0) + 1
            return self.calls

    return WarmUp()


@restored
def class_attribute(_):
    class WarmUp:
        calls = 0

        def __call__(self):
            WarmUp.calls += 1
            return self.calls

    return WarmUp()


@restored
def class_attribute_made_by_an_operator(_):
    class WarmUp:
        def __float__(self):
            type(self).calls = getattr(self, "calls", 0) + 1.0
            return self.calls

    return functools.partial(float, WarmUp())


INSTALLED_CLASS = """
import logging, threading

class WarmUp:
    def __init__(self, guarded):
        self.calls = 0
        if guarded:
            self.lock, self.logger = threading.Lock(), logging.getLogger(__name__)

    def __call__(self):
        self.calls += 1
        return self.calls
"""
INSTALLED_GLOBAL = """
calls = 0

def count():
    global calls
    calls += 1
    return calls
"""


@restored
def installed_object(folder):
    return installed(folder, INSTALLED_CLASS).WarmUp(False)


@restored
def installed_object_with_a_lock(folder):
    return installed(folder, INSTALLED_CLASS).WarmUp(True)


@restored
def global_of_another_module(folder):
    module = installed(folder, INSTALLED_GLOBAL)
    return lambda: module.count()


def importing(folder, name):
    return installed(folder, f"def draw():\n    import {name}\n    return {name}.count()").draw


@restored
def module_imported_in_the_step(folder):
    return importing(folder, installed(folder, INSTALLED_GLOBAL).__name__)


def module_first_imported_in_the_step(folder):
    return importing(folder, write_module(folder, INSTALLED_GLOBAL))


@restored
def global_behind_many_calls(folder):
    chain = "".join(f"\ndef f{n}(): return f{n + 1}()" for n in range(40))
    return installed(folder, f"{INSTALLED_GLOBAL}{chain}\nf40 = count").f0


@restored
def behind_a_property(_):
    calls = [0]

    class WarmUp:
        @property
        def factor(self):
            calls[0] += 1
            return calls[0]

    warm_up = WarmUp()
    return lambda: warm_up.factor


@restored
def slot_of_a_dict(_):
    class Tally(dict):
        __slots__ = ("calls",)

    tally = Tally()
    return lambda: setattr(tally, "calls", getattr(tally, "calls", 0) + 1) or tally.calls


@restored
def deeply_nested(_):
    chain = [0]
    for _ in range(150):
        chain = [chain]

    def draw():
        node = chain
        while isinstance(node[0], list):
            node = node[0]
        return counting(node, 0)()

    return draw


@restored
def numpy_bank(_):
    return counting(np.zeros((16, 8)), (3, 4))


@refused
def large_numpy_bank(_):
    return counting(np.zeros((2**12, 2**12)), (3, 4))


@restored
def tensor_written_through_numpy(_):
    bank = torch.zeros(4, 4)
    return lambda: counting(bank.numpy(), (1, 1))()


@restored
def attribute_of_a_tensor(_):
    tensor = torch.zeros(1)
    tensor.calls = 0
    return lambda: counting(vars(tensor), "calls")()


@refused
def sparse_tensor(_):
    table = torch.eye(2).to_sparse()
    return lambda: table.mul_(1.1).to_dense().sum().item()


@restored
def sobol_engine(_):
    engine = torch.quasirandom.SobolEngine(2, scramble=True, seed=0)
    return lambda: engine.draw(1).sum().item()


@restored
def bit_generator(_):
    bits = np.random.PCG64(0)
    return lambda: bits.random_raw() % 7


@from_itertools
def count(_):
    numbers = itertools.count()
    return lambda: next(numbers)


@from_itertools
def count_in_a_tuple(_):
    parts = (itertools.count(), "name")
    return lambda: next(parts[0])


@from_itertools
def method_of_a_count(_):
    following = itertools.count().__next__
    return lambda: following()


@refused
def count_as_a_default(_):
    return lambda numbers=itertools.count(): next(numbers)  # noqa: B008


@from_itertools
def cycle(_):
    numbers = itertools.cycle(range(7))
    return lambda: next(numbers)


@refused
def generator(_):
    numbers = (number for number in range(10**6))
    return lambda: next(numbers)


@refused
def iterator_over_a_closure(_):
    numbers = iter(counting([0], 0), None)
    return lambda: next(numbers)


@refused
def generator_whose_errors_are_swallowed(_):
    numbers = (number for number in range(10**6))

    def draw():
        try:
            return next(numbers)
        except Exception:
            return 0

    return draw


@restored
def cached_random_number(_):
    noise = functools.lru_cache(lambda: torch.rand(1).item())
    return lambda: noise()


@restored
def cached_singleton(_):
    state = functools.cache(lambda: [0])
    state()
    return lambda: counting(state(), 0)()


@restored
def long_list(_):
    return counting([0] * 1000, 500)


@restored
def long_list_of_lists(_):
    rows = [[0] for _ in range(20_000)]
    return lambda: counting(rows[-1], 0)()


@refused
def very_long_list(_):
    return counting([0] * 200_000, 500)


@restored
def long_deque(_):
    recent = collections.deque(map(torch.tensor, range(300)), 300)
    return lambda: recent.rotate() or torch.stack(tuple(recent))[0].item()


@restored
def order_of_a_dict(_):
    recent = collections.OrderedDict.fromkeys(range(7))
    return lambda: recent.move_to_end(first := next(iter(recent))) or first


@restored
def growing_set(_):
    seen = set()
    return lambda: seen.add(len(seen)) or len(seen)


@restored
def c_array(_):
    return counting(array.array("i", [0]), 0)


@restored
def c_buffer(_):
    text = io.StringIO()
    return lambda: text.write("x") + text.tell()


@restored
def c_integer(_):
    number = ctypes.c_int()
    return lambda: setattr(number, "value", number.value + 1) or number.value


@refused
def c_hash(_):
    digest = hashlib.md5()
    return lambda: digest.update(b"x") or digest.digest()[0]


@restored
def shared_value(_):
    number = multiprocessing.Value("i", 0)

    def draw():
        with number.get_lock():
            number.value += 1
        return number.value

    return draw


@restored
def data_frame(_):
    frame = pd.DataFrame({"calls": [0]})
    return lambda: counting(frame.loc, (0, "calls"))()


@restored
def thread_local(_):
    local = threading.local()
    return lambda: setattr(local, "calls", getattr(local, "calls", 0) + 1) or local.calls


@restored
def context_variable(_):
    calls = contextvars.ContextVar("calls")
    return lambda: calls.set(calls.get(0) + 1) and calls.get()


@restored
def weak_reference(_):
    class WarmUp:
        calls = 0

    reference = weakref.ref(target := WarmUp())
    weakref.finalize(types, id, target)  # This keeps it alive, out of any walk's reach.
    return lambda: setattr(reference(), "calls", reference().calls + 1) or reference().calls


@restored
def object_that_refuses_copies(_):
    class WarmUp:
        calls = 0

        def __reduce_ex__(self, protocol):
            raise TypeError

        def __call__(self):
            self.calls += 1
            return self.calls

    return WarmUp()


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self) -> int:
        self.calls += 1
        return self.calls


@restored
def scripted_attribute(_):
    return toys.scripted(Scripted())


@refused
def database(_):
    connection = sqlite3.connect(":memory:")
    connection.execute("create table calls (n)")
    return lambda: connection.execute("insert into calls values (1)").lastrowid


@refused
def open_file(folder):
    file = (folder / uuid.uuid4().hex).open("wb", buffering=0)
    weakref.finalize(types, file.close)
    return lambda: file.write(b"x") + file.tell()


@refused
def file_opened_in_the_step(folder):
    path = folder / uuid.uuid4().hex

    def draw():
        with open(path, "a") as file:
            file.write("x")
        return path.stat().st_size

    return draw


@refused
def saved_tensors(folder):
    own = folder / uuid.uuid4().hex
    own.mkdir()

    def draw():
        torch.save(torch.ones(1), own / str(saved := len(list(own.iterdir()))))
        return saved

    return draw


@refused
def tracker(_):
    class Tracker:
        def __init__(self):
            self.outbox = queue.Queue()

        def log(self):
            self.outbox.put("row")
            return self.outbox.qsize()

    return Tracker().log
