"""Ctrl-C, SIGTERM and their like, sent to a whole process group as terminals and schedulers do."""

import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import toys
from interruptions import Send, undisturbed
from torch.utils.data import DataLoader

import stoker
from benchmarks.loader_kinds import LOADERS, Augmented
from benchmarks.trials import exit_code, make_loop, make_parts, new_event, outcome, running
from stoker.extensions import SimpleExtension

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")
NOTICES = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
CODES = {number: 128 + number for number in (signal.SIGINT, signal.SIGTERM, *NOTICES)}


def signalled(folder, kind, number, moment):
    parts = make_parts(kind)
    parts["valid"] = LOADERS["tensors"](num_workers=1) if moment == "validation" else parts["valid"]
    loop = make_loop(parts, folder)
    model, sent = parts["algorithm"].model, []

    def send(step, training):
        if not sent and (loop.status["iterations_done"], model.training) == (step, training):
            sent.append(os.killpg(0, number))
            time.sleep(0.05)  # for the workers to get it

    if moment == "backward":
        model[0].weight.register_hook(lambda _: send(5, True))
    elif moment == "validation":
        model.register_forward_hook(lambda *_: send(4, False))
    else:
        start = multiprocessing.process.BaseProcess.start

        def start_and_send(process):
            start(process)
            if loop.status["epoch_started"]:
                send(0, True)

        multiprocessing.process.BaseProcess.start = start_and_send
    try:
        loop.run(epochs=2)
    finally:
        if kind == "wrapped workers":  # Stoker cannot end these, but must no longer shield them.
            workers = multiprocessing.active_children()
            assert workers
            for worker in workers:
                worker.terminate()
                worker.join(10)
        assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("kind", "number", "moment", "step"),
    [
        ("augmented", signal.SIGTERM, "backward", 6),
        ("workers", signal.SIGTERM, "backward", 6),
        ("persistent", signal.SIGINT, "backward", 6),
        ("wrapped workers", signal.SIGTERM, "backward", 6),
        ("stream, workers", signal.SIGTERM, "backward", 6),
        ("torchdata, stream, persistent", signal.SIGTERM, "backward", 6),
        ("persistent", signal.SIGTERM, "validation", 4),
        ("workers", signal.SIGINT, "validation", 4),
        ("workers", signal.SIGTERM, "birth of a worker", 1),
        ("spawned", signal.SIGTERM, "birth of a worker", 1),
        ("workers", signal.SIGHUP, "backward", 6),
        ("wrapped workers", signal.SIGUSR1, "backward", 6),
        ("stream, workers", signal.SIGUSR2, "validation", 4),
        ("spawned", signal.SIGXCPU, "backward", 6),
    ],
)
def test_the_step_ends_and_is_saved(kind, number, moment, step, tmp_path):
    assert exit_code(signalled, tmp_path, kind, number, moment) == CODES[number]
    status = stoker.open_run(tmp_path).status
    assert (status["state"], status["iterations_done"]) == ("interrupted", step)
    assert (tmp_path / f"checkpoints/step-{step:08}").is_dir()
    # A worker's batches do not depend on how it was started, and forking is quicker.
    options = {"multiprocessing_context": "fork"} if kind == "spawned" else {}

    def finish(folder):
        make_loop(make_parts(kind) | {"train": LOADERS[kind](**options)}, folder).run(epochs=2)
        return outcome(folder)

    assert finish(tmp_path)["weights"] == finish(tmp_path / "whole")["weights"]


class Hang(SimpleExtension):
    def __init__(self, hanging, **triggers):
        super().__init__(**triggers)
        self.hanging = hanging

    def do(self, which_callback, *args):
        self.hanging.set()
        time.sleep(1000)


class StuckLater(Augmented):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        time.sleep(1000 if self.epoch and index >= 6 else 0)
        return super().__getitem__(index)


def hung(folder, hanging):
    train = DataLoader(StuckLater(), 6, num_workers=1)
    make_loop(make_parts("list"), folder, [Hang(hanging, after_n_batches=5)], train=train).run()


def test_a_second_ctrl_c_stops_a_hung_step_and_its_stuck_workers(tmp_path):
    with running(hung, tmp_path, hanging := new_event()) as process:
        assert hanging.wait(60)
        os.killpg(process.pid, signal.SIGINT)
        process.join(0.3)
        assert process.is_alive()
        os.killpg(process.pid, signal.SIGINT)
        process.join(60)
        assert process.exitcode == 130
        with pytest.raises(ProcessLookupError):
            os.killpg(process.pid, 0)
    assert stoker.open_run(tmp_path).status["state"] == "interrupted"
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000004"]


def test_handlers_and_the_mask_are_put_back(tmp_path):
    def state():
        return *map(signal.getsignal, CODES), signal.pthread_sigmask(signal.SIG_BLOCK, [])

    before = state()
    loop = make_loop(make_parts("workers"), tmp_path, [Send(signal.SIGINT, after_n_batches=1)])
    with pytest.raises(KeyboardInterrupt):
        loop.run()
    assert state() == before
    assert loop.data.worker_init_fn is None


def with_own_handlers(folder):
    heard = []
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, lambda number, _: heard.append(number))
    with (folder / "stack.txt").open("w") as file:
        faulthandler.register(signal.SIGUSR2, file)
        senders = [Send(number, after_n_batches=1) for number in NOTICES[:3]]
        log = make_loop(make_parts("list"), folder / "run", senders).run(1)
    assert (log.status["state"], heard) == ("finished", [signal.SIGUSR1])


def test_a_signal_that_the_user_handles_or_ignores_stays_theirs(tmp_path):
    assert exit_code(with_own_handlers, tmp_path) == 0
    assert "with_own_handlers" in (tmp_path / "stack.txt").read_text()


def with_a_chained_handler():
    def claim(_):
        earlier = signal.signal(signal.SIGUSR1, lambda *args: callable(earlier) and earlier(*args))

    extensions = [toys.on(before_training=claim), Send(signal.SIGUSR1, after_n_batches=1)]
    assert stoker.MainLoop(toys.Echo(), toys.ones(3), extensions).run(1).status["epochs_done"] == 1


def test_a_handler_that_calls_the_one_it_replaced_does_not_stop_the_run():
    assert exit_code(with_a_chained_handler) == 0


def with_a_child():
    def work():
        ready.set()
        time.sleep(60)

    context = multiprocessing.get_context("fork")
    ready, child = context.Event(), context.Process(target=work, daemon=True)
    starter = toys.on(before_training=lambda _: child.start())
    stoker.MainLoop(toys.Echo(), toys.ones(2), [starter]).run(1)
    ready.wait(60)
    os.kill(child.pid, signal.SIGHUP)
    child.join(20)
    assert child.exitcode == -signal.SIGHUP


def test_a_child_that_outlives_the_run_ends_on_a_hangup():
    assert exit_code(with_a_child) == 0


def test_training_in_a_thread(tmp_path):
    thread = threading.Thread(target=make_loop(make_parts("tensors"), tmp_path).run, args=(2,))
    thread.start()
    thread.join()
    assert outcome(tmp_path) == undisturbed("tensors", 2)


SCRIPT = """
import os, signal, sys, torch, stoker
from stoker.evaluation import Regression
model = torch.nn.Linear(1, 1)
model.weight.register_hook(lambda _: os.killpg(0, signal.SIGTERM))
data = torch.utils.data.TensorDataset(torch.ones(9, 1), torch.ones(9, 1))
loader = torch.utils.data.DataLoader(data, num_workers=2, persistent_workers=True)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
algorithm = stoker.GradientDescent(stoker.Pipeline(model, Regression()), optimizer)
stoker.MainLoop(algorithm, loader, [stoker.extensions.Checkpoint()], run_dir=sys.argv[1]).run()
"""


def test_a_whole_interpreter_exits_with_143_and_without_a_traceback(tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    ended = subprocess.run(command, start_new_session=True, capture_output=True, text=True)
    assert (ended.returncode, "Traceback" in ended.stderr) == (143, False)
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000001"]


FORK_SERVER_SCRIPT = """
import multiprocessing, os, signal, sys, time, torch, stoker
from stoker.evaluation import Regression
model = torch.nn.Linear(1, 1)
data = torch.utils.data.TensorDataset(torch.ones(9, 1), torch.ones(9, 1))
context = multiprocessing.get_context("forkserver")
loader = torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context=context)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
algorithm = stoker.GradientDescent(stoker.Pipeline(model, Regression()), optimizer)
loop = stoker.MainLoop(algorithm, loader, [stoker.extensions.Checkpoint()], run_dir=sys.argv[1])
context.set_forkserver_preload(["stoker._data.workers"])

for number in (signal.SIGTERM, signal.SIGHUP):
    hook = model.weight.register_hook(lambda _: os.killpg(0, number) or time.sleep(0.2))
    try:
        loop.run()
    except SystemExit as stop:
        print(stop.code, loop.progress.step, flush=True)
    hook.remove()

context.set_forkserver_preload([])
(own := context.Process(target=time.sleep, args=[60])).start()
own.terminate()
own.join()
print(own.exitcode, flush=True)

model.weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
loop.run()
"""


def test_a_fork_servers_workers_survive_signals_but_not_their_trainer(tmp_path):
    """The output ends only when no process is left to write to it."""
    command = [sys.executable, "-c", FORK_SERVER_SCRIPT, tmp_path]
    options = {"start_new_session": True, "capture_output": True, "text": True, "timeout": 100}
    ended = subprocess.run(command, **options)
    results = [line for line in ended.stdout.splitlines() if line[:1] in "-1"]
    assert (ended.returncode, results) == (-9, ["143 1", "129 2", "-15"]), ended.stderr
    assert "Traceback" not in ended.stderr
