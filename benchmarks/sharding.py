"""A sharded run against a hand-written FSDP2 loop: python -m benchmarks.sharding [--help]

Each way of training runs under a `torchrun` of its own, on a model of 100 million parameters with
AdamW. Stoker has its defaults and a run folder. The hand-written loop saves with
`torch.distributed.checkpoint`'s `save`, and is also timed with `torch.save` of each rank's shards;
its `async_save` is what a background save is compared with. Exits with 1 if a limit is exceeded.
"""

import argparse
import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard

import stoker
from stoker.evaluation import Classification
from stoker.extensions import Checkpoint, SimpleExtension

STEP_LIMIT, MEMORY_LIMIT, STALL_LIMIT = 1.05, 1.1, 0.25
CLASSES, WARM_UP, RATE = 10, 2, 1e-5
HAND, ASYNC, STOKER, BACKGROUND = WAYS = (
    "by hand",
    "by hand, async_save",
    "Stoker",
    "Stoker, background",
)
RESUMED = "Stoker, resumed"


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def meta_model(options):
    with torch.device("meta"):
        blocks = [Block(options.width) for _ in range(options.blocks)]
        return nn.Sequential(*blocks, nn.Linear(options.width, CLASSES))


def initialise(model):
    """Only the rank's shards are drawn, in the same way for both loops."""
    torch.manual_seed(dist.get_rank())
    for parameter in model.parameters():
        parameter.detach().to_local().normal_(std=0.02)


def batches(options):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(options.steps, options.batch, options.width, generator=generator)
    targets = torch.randint(CLASSES, inputs.shape[:2], generator=generator)
    return list(zip(inputs, targets, strict=True))


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_bytes():
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def by_hand(options, folder):
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl")
    rank, model = dist.get_rank(), meta_model(options)
    for module in (*list(model)[:-1], model):
        fully_shard(module)
    initialise(model.to_empty(device=device))
    optimizer, steps, stalls = torch.optim.AdamW(model.parameters(), RATE), [], []
    # A save in the background needs a group of its own, beside training's messages.
    group, writing = dist.new_group(backend="gloo") if options.way == ASYNC else None, None
    for step, batch in enumerate(batches(options), 1):
        started = now()
        inputs, targets = (x.tensor_split(options.ranks)[rank].to(device) for x in batch)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        steps.append(now() - started)
        if step % options.save_every:
            continue
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        place = folder / f"checkpoint-{step}"
        if options.way == ASYNC:
            started = now()
            if writing:
                writing.result()
            writing = dcp.async_save(state, checkpoint_id=place, process_group=group)
            stalls.append(now() - started)
        else:
            dcp.save(state, checkpoint_id=place)
            started = now()
            torch.save(state, folder / f"{rank}.pt")
            stalls.append(now() - started)
            (folder / f"{rank}.pt").unlink()
    if writing:
        writing.result()
    return steps, stalls, model


class Clock(SimpleExtension):
    """A step lasts from the end of the one before, so that all the loop's own work counts."""

    def __init__(self):
        super().__init__(before_training=True, after_batch=True)
        self.times = []

    def do(self, which_callback, *args):
        self.times.append(now())


class TimedCheckpoint(Checkpoint):
    def _on_attach(self):
        super()._on_attach()
        self.stalls = {}

    def do(self, which_callback, *args):
        started = now()
        super().do(which_callback, *args)
        self.stalls[self.main_loop.progress.step] = now() - started


def descent(model):
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    pipeline = stoker.Pipeline(model, Classification(CLASSES))
    return stoker.GradientDescent(pipeline, optimizer, clip_norm=1.0)


def resume(options, folder):
    """The peak up to the first step. Nothing but the checkpoint gives the model its weights."""

    class Resumed(SimpleExtension):
        def do(self, which_callback, *args):
            result["peak"] = peak_bytes()
            self.main_loop.request_stop("the resume has been measured")

    algorithm, result = descent(stoker.shard_model(meta_model(options))), {}
    used = [Clock(), TimedCheckpoint(1, after_training=False), Resumed(on_resumption=True)]
    stoker.fit(
        algorithm, batches(options), epochs=2, extensions=used, run_dir=folder, progress=False
    )
    return result


def with_stoker(options, folder):
    initialise(model := stoker.shard_model(meta_model(options)))
    algorithm = descent(model)
    background, clock = options.way == BACKGROUND, Clock()
    saving = TimedCheckpoint(
        1, background=background, every_n_batches=options.save_every, after_training=False
    )
    used = {"extensions": [clock, saving], "run_dir": folder / "run", "progress": False}
    stoker.fit(algorithm, batches(options), epochs=1, **used)
    steps = [
        clock.times[step + 1] - clock.times[step] - saving.stalls.get(step, 0)
        for step in range(options.steps)
    ]
    return steps, list(saving.stalls.values()), model


def measure(options):
    if options.way == RESUMED:
        return resume(options, options.folder / "run")
    train = by_hand if options.way in (HAND, ASYNC) else with_stoker
    steps, stalls, model = train(options, options.folder)
    return {
        "step": statistics.median(steps[WARM_UP:]),
        "stall": statistics.median(stalls),
        "peak": peak_bytes(),
        "norm": sum(p.detach().to_local().norm().item() for p in model.parameters()),
    }


def run_rank(options):
    result = measure(options)
    (options.folder / f"{dist.get_rank()}.json").write_text(json.dumps(result))
    dist.destroy_process_group()


def launch(way, options, folder):
    """What each rank has measured."""
    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += [f"--nproc-per-node={options.ranks}", "-m", "benchmarks.sharding", *sys.argv[1:]]
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    subprocess.run(
        [*command, "--way", way, "--folder", folder], env=os.environ | loopback, check=True
    )
    return [json.loads(Path(folder, f"{n}.json").read_text()) for n in range(options.ranks)]


def one_round(options):
    results = {}
    for way in WAYS:
        with tempfile.TemporaryDirectory() as folder:
            results[way] = launch(way, options, folder)
            if way == STOKER:
                results[RESUMED] = launch(RESUMED, options, folder)
    return results


def main(options):
    count = sum(p.numel() for p in meta_model(options).parameters())
    rounds = [one_round(options) for _ in range(options.rounds)]

    def slowest(way, key):
        return statistics.median(max(rank[key] for rank in each[way]) for each in rounds)

    print(f"{count / 1e6:.1f} million parameters on {options.ranks} ranks\n")
    print("| Way | Step | Stall of a save | Each rank's peak memory |\n|---|---|---|---|")
    for way in (*WAYS, RESUMED):
        peaks = ", ".join(f"{rank['peak'] / 1e6:,.0f}" for rank in rounds[-1][way])
        times = [f"{slowest(way, key):.3f} s" if way in WAYS else "" for key in ("step", "stall")]
        print(f"| {way} | {' | '.join(times)} | {peaks} MB |")

    def ratio(way, key):
        return slowest(way, key) / slowest(HAND, key)

    def peak_ratio(way, other=HAND):
        return max(
            statistics.median(each[way][n]["peak"] / each[other][n]["peak"] for each in rounds)
            for n in range(options.ranks)
        )

    ratios = {
        "A step": (ratio(STOKER, "step"), STEP_LIMIT),
        "Peak memory, with saves": (peak_ratio(STOKER), MEMORY_LIMIT),
        "Peak memory, in a resume": (peak_ratio(RESUMED), MEMORY_LIMIT),
        "Peak memory, with background saves": (peak_ratio(BACKGROUND), MEMORY_LIMIT),
        "The same, over async_save's": (peak_ratio(BACKGROUND, ASYNC), MEMORY_LIMIT),
        "A background save's stall, over torch.save": (ratio(BACKGROUND, "stall"), STALL_LIMIT),
    }
    print()
    for name, (value, limit) in ratios.items():
        print(f"{name}: {value:.3f} (limit {limit}){' EXCEEDED' * (value > limit)}")
    if differs := any(abs(ratio(way, "norm") - 1) > 1e-5 for way in WAYS):
        print("The loops have not trained the same weights.")
    return differs or any(value > limit for value, limit in ratios.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"ranks": 2, "width": 1024, "blocks": 12, "batch": 256, "steps": 19, "save-every": 6}
    for option, default in (sizes | {"rounds": 3}).items():
        parser.add_argument(f"--{option}", type=int, default=default)
    parser.add_argument("--way", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    sys.exit(run_rank(arguments) if arguments.way else main(arguments))
