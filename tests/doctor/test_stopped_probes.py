"""A probe that is stopped half way, or that runs beside other threads, leaves the run whole."""

import builtins
import multiprocessing
import os
import shutil
import threading
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import toys
from torch.utils.data import DataLoader

from stoker import fit
from stoker._probing.refusals import UncheckableError
from stoker._probing.sandbox import Sandbox

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


class Examples:
    """It calls `work(self)` for each example."""

    def __init__(self, work, held=None):
        self.work, self.held, self.examples = work, held, toys.dataset(8)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.work(self)
        return self.examples[index]


def fill_a_cache(_):
    if not os.path.exists("cache"):
        os.makedirs("cache")
        np.save("cache/values.npy", np.ones(3))
    np.load("cache/values.npy")


def visit_a_folder(_):
    os.chdir("inner")
    open("seen", "a").close()
    os.chdir("..")


def pause_gradients(_):
    was_enabled = torch.is_grad_enabled()
    torch.set_grad_enabled(False)
    open("seen", "a").close()
    torch.set_grad_enabled(was_enabled)


def validated(valid, **options):
    log = fit(toys.descent(), toys.loader(), DataLoader(valid, 8), epochs=1, **options)
    return log.last("valid/loss")


@pytest.mark.parametrize("work", [fill_a_cache, visit_a_folder, pause_gradients])
def test_data_that_is_stopped_half_way_still_works(work, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("inner")
    assert validated(Examples(work)) == validated(toys.dataset(8))


@pytest.mark.parametrize("make", [threading.Lock, threading.RLock, multiprocessing.Lock])
def test_a_lock_is_released(make, tmp_path):
    def work(data):
        assert data.held.acquire(timeout=5)
        open(tmp_path / "seen", "a").close()
        data.held.release()

    data = Examples(work, lock := make())
    validated(data)
    assert data.held is lock
    with pytest.raises((RuntimeError, ValueError)):
        lock.release()


@pytest.mark.parametrize("hold", [lambda array: array, lambda array: (array,)])
def test_a_large_array_in_a_tensors_memory_stays_writeable(hold):
    def work(_):
        (data.held[0] if type(data.held) is tuple else data.held)[0] += 1

    array = torch.zeros(2**19).numpy()
    validated(data := Examples(work, hold(array)), doctor=False)
    assert array[0] == 8


def test_another_thread_may_fill_a_large_array():
    def fill():
        began.wait(60)
        data.held[0] = 1
        data.held[1][:] = 2

    data, began = Examples(len, np.zeros((2**18, 2))), threading.Event()
    (thread := threading.Thread(target=fill)).start()
    with pytest.raises(UncheckableError, match="held"), Sandbox(data, examples=True).run():  # noqa: PT012
        began.set()
        thread.join()
        assert type(data.held[2]) is np.ndarray
        data.held[2] = 3
    assert (type(data.held), data.held[:3, 0].tolist()) == (np.ndarray, [1, 2, 0])


def test_no_prefetcher_is_started_to_be_left_behind():
    class Prefetcher:
        def __iter__(self):
            batches = []
            (thread := threading.Thread(target=lambda: fill(batches))).start()
            thread.join()
            return iter(batches)

    def fill(batches):
        os.write(writer, b".")
        batches += toys.loader()

    reader, writer = os.pipe()
    fit(toys.descent(), toys.loader(), Prefetcher(), epochs=1)
    os.close(writer)
    with open(reader, "rb") as passes:
        assert passes.read() == b"."


def test_probes_of_two_threads_may_end_in_any_order():
    def probe():
        with Sandbox().run():
            began.set()
            may_end.wait(60)

    before = (builtins.open, builtins.__import__, vars(torch.Tensor).get("numpy"))
    began, may_end = threading.Event(), threading.Event()
    (thread := threading.Thread(target=probe)).start()
    began.wait(60)
    with ExitStack() as stack:
        stack.enter_context(Sandbox().run())
        may_end.set()
        thread.join()
    assert (builtins.open, builtins.__import__, vars(torch.Tensor).get("numpy")) == before
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(
        torch.ones(1)
    )
    assert len(graphs) == 1


def test_another_thread_may_be_deleting_a_folder_when_a_probe_begins(tmp_path, monkeypatch):
    """Uploads and background saves do. From Python 3.12, `rmtree` compares functions of `os`."""

    def scan_during_the_probe(folder):
        is_inside.set()
        is_probing.wait(60)
        return scandir(folder)

    (tmp_path / "old/inner").mkdir(parents=True)
    scandir, is_inside, is_probing = os.scandir, threading.Event(), threading.Event()
    monkeypatch.setattr(os, "scandir", scan_during_the_probe)
    (thread := threading.Thread(target=shutil.rmtree, args=[tmp_path / "old"])).start()
    is_inside.wait(60)
    with Sandbox().run():
        is_probing.set()
        thread.join()
    assert not (tmp_path / "old").exists()


@pytest.mark.parametrize("delete", [lambda x: shutil.rmtree(x), lambda x: x.rmdir()])
def test_a_probe_deletes_no_folder(delete, tmp_path):
    with pytest.raises(UncheckableError, match="deletes a folder"), Sandbox().run():
        delete(tmp_path)
    assert tmp_path.exists()


def test_a_table_with_tensors_as_keys_gets_its_entries_and_their_order_back():
    model = toys.network()
    optimizer = torch.optim.Adam(model.parameters())
    model(toys.dataset(8)[:][0]).sum().backward()
    optimizer.step()
    before = list(optimizer.state.items())
    with Sandbox(optimizer).run():
        optimizer.state[before[0][0]] = optimizer.state.pop(before[0][0])
    assert [(id(k), id(v)) for k, v in optimizer.state.items()] == [
        (id(k), id(v)) for k, v in before
    ]
