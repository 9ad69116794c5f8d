"""Kill runs at random moments and run them again: python -m benchmarks.crash [kills] [seed] [jobs]

For each kind of data in loader_kinds.py, a process trains, is killed, and is started again, until
the run has finished. Its output goes into a pipe, whose reader is in its process group. It must end
with the weights and history of an undisturbed run, bit for bit. No resume may say that it differs,
and SIGTERM and SIGHUP may lose no step. Every third run saves in the background. With --sharded,
the runs are sharded over two ranks, of which SIGKILL hits either one or both. Exits with 1 if a run
fails in any of this.
"""

import collections
import contextlib
import itertools
import math
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from concurrent import futures
from pathlib import Path

import stoker
from benchmarks.loader_kinds import LOADERS
from benchmarks.trials import (
    make_loop,
    make_parts,
    new_pipe,
    outcome,
    print_into,
    running,
    two_ranks,
)
from stoker._checkpoint.checkpointer import Checkpointer
from stoker._checkpoint.shard_writer import ShardWriter
from stoker._checkpoint.store import CheckpointStore
from stoker._run import database
from stoker.extensions import Checkpoint, Doctor, TrainingExtension

MOMENTS = ("starting", "training", "saving")
# Each way to kill: how the signal is sent, the signal, and how often it is chosen.
KILLS = {
    "SIGKILL": (os.kill, signal.SIGKILL, 3),
    "SIGKILL to the group": (os.killpg, signal.SIGKILL, 3),
    "SIGTERM to the group": (os.killpg, signal.SIGTERM, 2),
    "SIGHUP to the group": (os.killpg, signal.SIGHUP, 2),
}
# Each is a kind of data, and whether the run saves in the background.
SHARDED = [("augmented", False), ("augmented", True), ("persistent", True), ("tensors", False)]
STEPS_PER_KILL = 5
TIME_LIMIT = 300


class TrialFailure(Exception):
    pass


class Announce(TrainingExtension):
    def __init__(self, pipe, is_saving):
        self.pipe, self.is_saving = pipe, is_saving

    def before_batch(self, batch):
        if not self.is_saving.is_set():
            self.pipe.send("training")
        print("a line of the user's own", flush=True)
        self.close()

    def close(self):
        if self.main_loop.log.status.get("resume_check") == "differs":
            self.pipe.send(TrialFailure("A resume said that it differs."))


class Unheard:
    def send(self, message):
        pass


def train(kind, folder, epochs, wal, background, sharded, own_rank, pipe):
    print_into("cat")
    try:
        with (
            two_ranks(own_rank, folder.parent) if sharded else contextlib.nullcontext(True) as leads
        ):
            if not leads:
                pipe.close()
            train_rank(kind, folder, epochs, wal, background, sharded, pipe if leads else Unheard())
    except Exception:
        pipe.send(TrialFailure(traceback.format_exc()))
    pipe.send("done")


def train_rank(kind, folder, epochs, wal, background, sharded, pipe):
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", stoker.StokerWarning)
    warnings.filterwarnings("ignore", ".*before its first checkpoint")
    warnings.filterwarnings("ignore", "BatchNorm on CPUs")
    database.is_on_local_disk = lambda _: wal  # False is what a network file system gets
    writer = ShardWriter if sharded else CheckpointStore
    owner, name = (writer, "write") if background else (Checkpointer, "save")
    save, is_saving = getattr(owner, name), threading.Event()

    def announced_save(*arguments):
        is_saving.set()
        pipe.send("saving")
        save(*arguments)
        is_saving.clear()
        pipe.send("training")

    setattr(owner, name, announced_save)
    triggers = {"every_n_batches": 3, "after_epoch": True}
    saving = Checkpoint(keep=1, best="valid/loss", background=background, **triggers)
    doctor = Doctor(ignore=["data-starved"])  # like `time/*`, that finding comes from the clock
    announce = Announce(pipe, is_saving)
    loop = make_loop(make_parts(kind, sharded), folder, [announce, saving, doctor], progress=True)
    pipe.send("starting")
    loop.run(epochs)


def attempt(run, moment=None, occurrence=1, delay=0.0, how="SIGKILL", rank=0):
    """Train, and kill `delay` seconds after that occurrence of `moment`.

    Of a sharded run, `rank` is the one that is heard, and that a signal to one process hits.
    Returns each moment that the process announced, with the time at which that was heard, and the
    moment in which it was killed, if it was.
    """
    (send, number, _), (receiver, sender) = KILLS[how], new_pipe()
    heard, sent_at, deadline = [], None, time.monotonic() + TIME_LIMIT

    def listen():
        if isinstance(message := receiver.recv(), TrialFailure):
            raise message
        heard.append((message, time.perf_counter()))

    with receiver, running(train, *run, rank, sender) as process:
        sender.close()
        with contextlib.suppress(EOFError):
            while process.is_alive() or receiver.poll():
                if time.monotonic() > deadline:
                    raise TrialFailure("The process hangs.")
                if not receiver.poll(0.05):
                    continue
                listen()
                if heard[-1][0] == moment and (occurrence := occurrence - 1) == 0:
                    time.sleep(delay)
                    while receiver.poll():
                        listen()
                    sent_at = heard[-1][0]
                    with contextlib.suppress(ProcessLookupError):  # it has finished
                        send(process.pid, number)
        process.join(TIME_LIMIT)
        if (status := process.exitcode) not in (0, -number, 128 + number):
            raise TrialFailure(f"The process ended with status {status}.")
    if heard[-1][0] == "done":
        return heard, None
    if number != signal.SIGKILL and len(heard) > 1:
        require_nothing_lost(run[1], how)
    return heard, heard[-1][0] if number == signal.SIGKILL else sent_at


def require_nothing_lost(folder, how):
    status = stoker.open_run(folder).status
    state, step = status["state"], status["iterations_done"]
    is_saved = (folder / f"checkpoints/step-{step:08}").is_dir()
    if state not in ("interrupted", "finished") or not is_saved:
        raise TrialFailure(f"{how} left the run {state} at step {step}; saved: {is_saved}.")


def trial(kind, kills, rng, scratch, background=False, sharded=False):
    """The kills, by how and in which moment they fell, and what went wrong."""
    epochs, wal = math.ceil(kills * STEPS_PER_KILL / 4) + 1, rng.random() < 0.7
    calm, folder = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2))
    run = (kind, folder, epochs, wal, background, sharded)
    killed, lengths = collections.Counter(), collections.defaultdict(list)
    try:
        heard, _ = attempt((kind, calm, *run[2:]))
        for (moment, start), (_, end) in itertools.pairwise(heard):
            lengths[moment].append(end - start)
        while killed.total() < kills:
            moment = rng.choices(MOMENTS, weights=(1, 3, 3))[0]
            occurrence = rng.randint(1, {"starting": 1, "training": 7, "saving": 3}[moment])
            delay = rng.random() * rng.choice(lengths[moment])
            how = rng.choices(list(KILLS), [weight for _, _, weight in KILLS.values()])[0]
            _, fell_in = attempt(
                run, moment, occurrence, delay, how, rng.randrange(2) if sharded else 0
            )
            if fell_in is None:
                break
            killed[how, fell_in] += 1
        attempt(run)
    except TrialFailure as failure:
        return killed, [str(failure)]
    expected, found = outcome(calm), outcome(folder)
    differing = [key for key in expected | found if expected.get(key) != found.get(key)]
    return killed, [f"{key} differs" for key in differing]


def trial_in_scratch(kind, kills, seed, background, sharded=False):
    with tempfile.TemporaryDirectory() as scratch:
        name = kind + ", sharded" * sharded + ", background saves" * background
        return name, *trial(kind, kills, random.Random(seed), scratch, background, sharded)


def plan(sharded):
    """Each run's kind of data, and whether it saves in the background."""
    if sharded:
        return itertools.cycle(SHARDED)
    # The slowest kind goes first, so that no job is left alone with it at the end.
    others = [kind for kind in LOADERS if kind != "spawned"]
    kinds = itertools.chain(["spawned"], itertools.cycle(others))
    return zip(kinds, itertools.cycle([False, False, True]), strict=False)


def main(kills=200, seed=0, jobs=None, *, sharded=False):
    total, runs, wrong = collections.Counter(), 0, 0
    planned, kinds = plan(sharded), len(SHARDED if sharded else LOADERS)
    started, each = time.perf_counter(), math.ceil(kills / kinds)
    with futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        # A run may finish before it has had all its kills, so more runs may follow.
        while total.total() < kills and not wrong:
            count = math.ceil((kills - total.total()) / each) if runs else min(kills, kinds)
            work = [
                pool.submit(trial_in_scratch, kind, each, f"{seed} {run}", background, sharded)
                for run, (kind, background) in enumerate(itertools.islice(planned, count), runs)
            ]
            for kind, killed, faults in (job.result() for job in futures.as_completed(work)):
                verdict = f"FAILS: {'; '.join(faults)}" if faults else "identical"
                print(f"{kind:50} {killed.total():2} kills  {verdict}", flush=True)
                total, runs, wrong = total + killed, runs + 1, wrong + bool(faults)
    for how in KILLS:
        moments = ", ".join(f"{total[how, moment]} while {moment}" for moment in MOMENTS)
        print(f"{how:21} {sum(total[how, moment] for moment in MOMENTS):4} kills: {moments}")
    print(f"{total.total()} kills in {time.perf_counter() - started:.0f} s")
    print(f"{runs - wrong} of {runs} runs ended as the undisturbed one did")
    return bool(wrong)


if __name__ == "__main__":
    numbers = [int(word) for word in sys.argv[1:] if word != "--sharded"]
    sys.exit(main(*numbers, sharded="--sharded" in sys.argv))
