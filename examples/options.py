"""The command line that the examples share."""

import argparse
from pathlib import Path


def parse(name):
    parser = argparse.ArgumentParser()
    parser.add_argument("--quick", action="store_true", help="a few steps, to see that it runs")
    parser.add_argument("--run-dir", type=Path, help=f"by default runs/{name}")
    options = parser.parse_args()
    options.run_dir = options.run_dir or Path("runs", name + "-quick" * options.quick)
    return options
