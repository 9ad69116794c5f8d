"""What `torchrun` starts: runs scenarios one after another, and saves what each returns."""

import os
import sys
from pathlib import Path

import torch
import untimed
from processes import jobs, scenarios


def main(folder, *names):
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    for name in names:
        torch.manual_seed(0)
        place = scenarios.Place(rank, count, Path(folder))
        if name in jobs.JOBS:
            result = scenarios.trained(jobs.JOBS[name]())
        else:
            result = getattr(scenarios, name)(place)
        torch.save(result, place.folder / f"{name}-{rank}-of-{count}.pt")


if __name__ == "__main__":
    untimed.never_find_data_starved()
    main(*sys.argv[1:])
