"""A small run with much state in it, and real processes to run it in."""

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import stoker
from benchmarks.loader_kinds import LOADERS
from stoker._log.history import reader_of
from stoker.evaluation import Classification
from stoker.extensions import EMA, TrackTheBest, Validation

# Importing these takes seconds, so processes are forked from a server that has done it once.
_CONTEXT = multiprocessing.get_context("forkserver")
_SLOW = ["stoker._api.fitting", "torch._dynamo", "torchdata.stateful_dataloader"]
_CONTEXT.set_forkserver_preload([*_SLOW, "hypothesis.strategies", "pytest"])


def network():
    return nn.Sequential(
        nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3)
    )


def make_parts(kind, sharded=False):
    """The arguments of `fit`, as a script would make them each time it starts."""
    stoker.seed_everything(0)
    model = stoker.shard_model(network()) if sharded else network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=5, gamma=0.9)
    pipeline = stoker.Pipeline(model, Classification(categories=3))
    ema = EMA(0.9, model)
    return {
        "algorithm": stoker.GradientDescent(pipeline, optimizer, scheduler=scheduler, device="cpu"),
        "train": LOADERS[kind](),
        "valid": LOADERS["augmented"](batch_size=11),
        "doctor": False,  # the crash trial adds one
        "extensions": [
            ema,
            Validation(LOADERS["tensors"](batch_size=22), "ema", model=ema.module),
            TrackTheBest("valid/loss"),
        ],
    }


def make_loop(parts, folder, extensions=(), **options):
    everything = parts | {"extensions": [*parts["extensions"], *extensions]}
    return stoker.make_loop(**everything | {"run_dir": folder, "progress": False} | options)


def outcome(folder):
    """The last weights' bytes and the history but the clock's keys, for comparing with `==`."""
    run = stoker.open_run(folder)
    file = max((folder / "checkpoints").glob("step-????????")) / "model.safetensors"
    if file.exists():
        weights = load_file(file)
    else:  # Only the trial's own network is ever sharded.
        with torch.random.fork_rng():
            model = network()
        stoker.load_weights(model, folder)
        weights = model.state_dict()
    every_key = run.keys()
    keys = [key for key in every_key if not key.startswith(("time/", "system/"))]
    return {
        "weights": {name: tensor.numpy().tobytes() for name, tensor in weights.items()},
        "status": [run.status[name] for name in ("state", "iterations_done", "epochs_done")],
        "epoch ends": reader_of(run).epoch_ends(),
        "findings": [found for found in run.findings if found.code != "data-starved"],
        **{key: [part.tobytes() for part in run.series(key)] for key in keys},
    }


def _enter(function, arguments):
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    try:
        function(*arguments)
    except KeyboardInterrupt:
        raise SystemExit(130) from None


@contextlib.contextmanager
def running(function, *arguments):
    """A process that leads a group of its own. Afterwards nothing is left of that group."""
    process = _CONTEXT.Process(target=_enter, args=(function, arguments))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


@contextlib.contextmanager
def two_ranks(own_rank, scratch):
    """The block runs here and in a fork, as two ranks. It gives whether this is the first process.

    If the block fails because a signal has ended the fork, this process ends in the same way.
    """
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    folder = Path(tempfile.mkdtemp(dir=scratch))
    child = os.fork()
    # A fork drops torch's thread pool, and autograd's threads abort if they race to remake it.
    torch.set_num_threads(torch.get_num_threads())
    try:
        store = dist.FileStore(str(folder / "store"), 2)
        rank = own_rank if child else 1 - own_rank
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        yield bool(child)
    except Exception as error:
        if not child:
            (folder / "error").write_text(traceback.format_exc())
            raise
        impatience = threading.Timer(5, os.kill, [child, signal.SIGKILL])  # It may wait for this.
        impatience.start()
        status, child = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), None
        impatience.cancel()
        if status in (-signal.SIGTERM, -signal.SIGHUP):
            os._exit(128 - status)
        error.add_note(f"The other rank ended with status {status}.")
        if (folder / "error").exists():
            error.add_note(f"The other rank: {(folder / 'error').read_text()}")
        raise
    finally:
        if child == 0:
            os._exit(0)
        if child:
            os.waitpid(child, 0)


def print_into(*command):
    """As `2>&1 | command` does: the reader is in this process's group, and dies with it."""
    reader = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(reader.stdin.fileno(), stream.fileno())
    return reader


def exit_code(function, *arguments):
    with running(function, *arguments) as process:
        process.join(120)
        return process.exitcode


def new_event():
    return _CONTEXT.Event()


def new_pipe():
    return _CONTEXT.Pipe(duplex=False)
