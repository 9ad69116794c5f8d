"""Times Stoker, a hand-written loop and the peers in turns, and prints a Markdown table.

A figure is a run's time over the hand-written loop's in the same round: the median, then the range.
It leaves out compilation, except for `tuned`, whose trials and compilation count.
Exits with 1 if a full-length run on one CPU thread misses a target.
"""

import argparse
import importlib.util
import sys
import warnings
from pathlib import Path

import torch

from benchmarks.speed import compile_time, flops, imports, report, runs
from benchmarks.speed.contenders import CONTENDERS
from benchmarks.speed.runs import CLOCKS, WARM_UP_SHARE
from benchmarks.speed.workloads import WORKLOADS


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    usual = [name for name, workload in WORKLOADS.items() if workload.is_default]
    add("--workloads", nargs="*", choices=WORKLOADS, default=usual)
    add("--contenders", nargs="+", choices=CONTENDERS, help="by default all that record each step")
    add("--repeats", type=int, help="rounds; by default 2 or 3, and 2 for peers")
    add("--device", type=torch.device, default="cpu")
    add("--data", type=Path, help="the folder with Fashion-MNIST's .gz files; by default Debian's")
    add("--threads", type=int, default=1)
    add("--share", type=float, default=1.0, help="shorten the runs to this share of their data")
    add("--clock", choices=CLOCKS, default="wall", help="cpu is steadier on a busy machine")
    add("--no-imports", action="store_true", help="leave out the import times")
    add("--no-compile-times", action="store_true", help="leave out the cold and cached times")
    options = parser.parse_args()
    if not WARM_UP_SHARE <= options.share <= 1:
        parser.error(f"--share must be from {WARM_UP_SHARE} to 1")
    if options.threads < 1 or (options.repeats is not None and options.repeats < 1):
        parser.error("--threads and --repeats must be at least 1")
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    return options


def installed(names):
    for name in dict.fromkeys(["hand", *names]):
        package = CONTENDERS[name].package
        needed = (package, "tensorboard") if package else ()
        if missing := " and ".join(each for each in needed if not importlib.util.find_spec(each)):
            print(f'Leaving out {name}: it needs {missing}, from ".[bench]".', file=sys.stderr)
        else:
            yield name


def available(names):
    for name in dict.fromkeys(names):
        package = WORKLOADS[name].package
        if package and not importlib.util.find_spec(package):
            print(f'Leaving out {name}: it needs {package}, from ".[bench]".', file=sys.stderr)
        else:
            yield name


def measure(workload_name, names, options):
    workload = WORKLOADS[workload_name]
    if not workload.has_eager_peers and not options.contenders:
        names = [name for name in names if not CONTENDERS[name].is_eager_peer]
    result = runs.measure(workload, names, options)
    result.flops = flops.of_step(runs.build(workload, options), options.device)
    if "step" in names and not options.no_compile_times:
        result.compile_seconds = compile_time.cold_and_cached(workload_name, options)
    return result


def main():
    options = parse_arguments()
    torch.set_num_threads(options.threads)
    warnings.simplefilter("ignore")  # the peers' advice on loaders
    recording = [name for name, contender in CONTENDERS.items() if contender.records]
    names = list(installed(options.contenders or recording))
    has_targets = (options.share, options.threads, options.device.type) == (1, 1, "cpu")
    rate = flops.matmul_rate(options.device, runs.clock_of(options))
    columns, missed, failures = {}, [], []
    for name in available(options.workloads):
        workload = WORKLOADS[name]
        try:
            result = measure(name, names, options)
        except runs.UnfairRun as error:
            failures.append(f"{workload.title}: {error}")
            print(f"\nFailed: {failures[-1]}", flush=True)
            continue
        columns[workload.title] = report.cells(result, rate)
        print(f"\n{report.table({workload.title: columns[workload.title]})}\n", flush=True)
        for is_met, line in report.verdicts(workload, result.times) if has_targets else ():
            print(f"{'Met' if is_met else 'Missed'}: {line}.", flush=True)
            if not is_met:
                missed.append(line)
    if len(columns) > 1:
        print(f"\n{report.table(columns)}")
    if not options.no_imports:
        print()
        missed += imports.report({CONTENDERS[name].package for name in names})
    is_gpu = options.device.type == "cuda"
    hardware = torch.cuda.get_device_name(options.device) if is_gpu else options.device
    print(f"\ntorch {torch.__version__}, {hardware}, threads: {options.threads}")
    print(f"Matrix products reach {rate / 1e9:.0f} GFLOP/s in float32.")
    for line in missed:
        print(f"Missed: {line}.")
    if failures:
        raise SystemExit("\n".join(failures))
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
