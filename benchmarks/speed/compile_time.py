"""How long `compile="step"` compiles in a fresh process, with an empty and with a filled cache."""

import argparse
import json
import os
import subprocess
import sys
import tempfile

import torch

from benchmarks.speed.runs import UnfairRun, build, run_once
from benchmarks.speed.stopwatch import FIRST_STEPS
from benchmarks.speed.workloads import WORKLOADS


def cold_and_cached(workload_name, options):
    settings = {"workload": workload_name, "share": options.share, "threads": options.threads}
    settings |= {"device": options.device, "data": options.data}
    command = [sys.executable, "-m", __name__, json.dumps(settings, default=str)]

    def seconds(cache):
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
        child = subprocess.run(command, env=environment, capture_output=True, text=True)
        if child.returncode:
            raise UnfairRun(f"step failed in a fresh process:\n{child.stderr}")
        return float(child.stdout.split()[-1])

    with tempfile.TemporaryDirectory() as cache:
        return seconds(cache), seconds(cache)


def main():
    # The C++ compiler runs in processes of its own, which only the wall clock counts.
    options = argparse.Namespace(**json.loads(sys.argv[1]), clock="wall")
    options.device = torch.device(options.device)
    torch.set_num_threads(options.threads)
    job = build(WORKLOADS[options.workload], options).shortened(FIRST_STEPS + 2)
    print(run_once(job, "step", options)[1].compile_seconds)


if __name__ == "__main__":
    main()
