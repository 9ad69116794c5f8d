"""Whether many images slow down opening a run: python -m benchmarks.media [--images N]

Two runs have the same steps and curves, and one has an image at every step. They are measured in
turn, and each figure is a median. The page needs `chromium` and Playwright. Exits with 1 if the run
with images takes over 1.15 times as long.
"""

import argparse
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from stoker import open_run
from stoker._run.writer import RunWriter
from stoker.media import Image

TOLERANCE = 1.15


def write_run(folder, steps, *, with_images):
    random = np.random.default_rng(0)
    with closing(RunWriter(folder)) as writer:
        writer.open()
        for step in range(1, steps + 1):
            writer.progress.count_step(skipped=False)
            writer.log(step, {"batch/loss": 1 / step})
            if step % 100 == 0:
                writer.log(step, {"train/loss": 1 / step, "valid/loss": 2 / step})
                writer.end_epoch()
                writer.flush()
            if with_images:
                writer.log(step, {"samples": Image(random.random((3, 32, 32)), f"step {step}")})
        writer.progress.status["state"] = "finished"
        writer.commit()


def in_turn(action, subjects, rounds):
    seconds = [[] for _ in subjects]
    for _ in range(rounds + 1):
        for subject, taken in zip(subjects, seconds, strict=True):
            start = time.perf_counter()
            action(subject)
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in seconds]


def read(folder):
    run = open_run(folder)
    return run.status, run.keys(), run.last("batch/loss")


def serve(folder, stack):
    command = [sys.executable, "-m", "stoker", "view", folder, "--port", "0"]
    server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(server.terminate)
    return re.search(r"http://\S+", server.stdout.readline())[0]


def time_pages(folders, rounds):
    """Until all that is in sight is drawn, which includes the newest image."""
    with ExitStack() as stack:
        addresses = [serve(folder, stack) for folder in folders]
        chromium = stack.enter_context(sync_playwright()).chromium
        browser = chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1300, "height": 1500})

        def load(address):
            page.goto("about:blank")
            page.goto(address)
            page.wait_for_function(
                """() => document.querySelector('.chart[aria-busy="false"]')
                    && !document.querySelector('[aria-busy="true"]')"""
            )

        seconds = in_turn(load, addresses, rounds)
        assert page.locator(".gallery img").count() == 1
        return seconds


def report(what, none, many):
    verdict = "ok" if many / none <= TOLERANCE else "MISSED"
    print(f"{what}: {many * 1000:.1f} ms, against {none * 1000:.1f} ms without images", end="")
    print(f" ({many / none:.2f} times, {verdict})")
    return many / none <= TOLERANCE


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        none, many = folders = [Path(scratch, name) for name in ("none", "many")]
        write_run(none, args.images, with_images=False)
        start = time.perf_counter()
        write_run(many, args.images, with_images=True)
        each = (time.perf_counter() - start) / args.images
        assert len(list(many.glob("media/*.png"))) == args.images
        print(f"Making, encoding and syncing an image of 32x32: {each * 1000:.2f} ms")
        met = [
            report("open_run, with status, keys and a value", *in_turn(read, folders, 200)),
            report("The page", *time_pages(folders, args.rounds)),
        ]
        [listing] = in_turn(lambda folder: open_run(folder).media("samples"), [many], args.rounds)
        print(f"media() of all {args.images:,}: {listing * 1000:.0f} ms")
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
