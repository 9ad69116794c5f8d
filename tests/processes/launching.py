"""Starting real `torchrun` jobs on loopback, and reading what their processes saw."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import forking
import torch

TESTS = Path(__file__).parents[1]
TIME_LIMIT = 200
ONE_MACHINE = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def torchrun(folder, *arguments, forks=True, imported=(), gpus=False):
    """A `torchrun` that works in the folder. `finish()` gives its status and output.

    The ranks start with the `imported` libraries loaded.
    With `forks=False`, the agent and the ranks are new interpreters, as a user's are.
    """
    command = forking.torchrun(*imported) if forks else [sys.executable, *forking.TORCHRUN]
    paths = [str(TESTS), str(TESTS.parent), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1") * gpus,
    }
    with subprocess.Popen(
        [*command, *arguments],
        env=environment,
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:

        def finish():
            try:
                output = process.communicate(timeout=TIME_LIMIT)[0]
            except subprocess.TimeoutExpired:
                process.terminate()  # torchrun ends its processes
                raise AssertionError(f"The job hangs:\n{process.communicate()[0]}") from None
            return process.returncode, output

        try:
            yield finish
        finally:
            process.terminate()


def run(folder, count, *program):
    """The output of a program that must succeed on that many ranks."""
    with torchrun(folder, *ONE_MACHINE, f"--nproc-per-node={count}", *program) as finish:
        status, output = finish()
    assert status == 0, output
    return output


def agent(folder, names, *options, worker="processes.worker", **start):
    """A `torchrun` whose processes run the named scenarios."""
    gpus = "gpus" in names
    return torchrun(folder, *options, "-m", worker, folder, *names, gpus=gpus, **start)


def launch(folder, count, names, **start):
    with agent(folder, names, *ONE_MACHINE, f"--nproc-per-node={count}", **start) as finish:
        return finish()


def results(folder, name, count):
    """What the scenario returned on each process."""
    paths = [folder / f"{name}-{rank}-of-{count}.pt" for rank in range(count)]
    return [torch.load(path, weights_only=False) for path in paths]
