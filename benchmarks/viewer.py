"""How fast the command line and the viewer answer: python -m benchmarks.viewer

Commands are timed as whole processes, and curves over HTTP from a real `stoker view`. Each figure
is the median of five. Exits with 1 if a target is missed. With the argument `sweep`, it times only
the drawing of a sweep, for which it needs Chromium and 700 MB of temporary files.
"""

import contextlib
import json
import re
import shutil
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from playwright.sync_api import sync_playwright
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stoker import GradientDescent, Pipeline, fit
from stoker._run.writer import RunWriter
from stoker.evaluation import Classification

STEPS, SPIKE_STEP, SPIKE, RUNS = 1_000_000, 654_321, 5.0, 1000
GROUPS, SEEDS, EPOCHS, EPOCH_STEPS = 10, 10, 100, 1000
STOKER = [sys.executable, "-m", "stoker"]


def train_ordinary_run(folder):
    """20 epochs of 500 steps, through `fit`."""
    torch.manual_seed(0)
    inputs = torch.randn(4000, 16)
    data = TensorDataset(inputs, inputs[:, :4].argmax(1))
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    algorithm = GradientDescent(Pipeline(model, Classification(categories=4)), optimizer)
    loaders = DataLoader(data, 8, shuffle=True), DataLoader(data, 1000)
    fit(algorithm, *loaders, epochs=20, run_dir=folder, config={"lr": 0.02}, progress=False)


def write_long_run(folder):
    losses = 2 / np.sqrt(1 + np.arange(STEPS) / 100) + np.random.default_rng(0).random(STEPS) / 10
    losses[SPIKE_STEP - 1] = SPIKE
    with contextlib.closing(RunWriter(folder)) as writer:
        writer.open()
        for step, loss in enumerate(losses.tolist(), 1):
            writer.log(step, {"batch/loss": loss})
        writer.progress.status.update(state="finished", iterations_done=STEPS)
        writer.commit()


def write_sweep(root):
    """Each run logs a loss, an accuracy and a rate at every step, as `fit` does."""
    steps = EPOCHS * EPOCH_STEPS
    losses = 2 / np.sqrt(1 + np.arange(steps) / 100) + np.random.default_rng(0).random(steps) / 10
    with closing(RunWriter(first := root.with_name("first"))) as writer:
        writer.open()
        for step, loss in enumerate(losses.tolist(), 1):
            writer.progress.count_step(skipped=False)
            scores = {"loss": loss, "metric/accuracy": 1 - loss / 3}
            writer.log(step, {f"batch/{key}": x for key, x in (scores | {"lr": 0.1}).items()})
            if step % EPOCH_STEPS == 0:
                for source in ("train", "valid"):
                    writer.log(step, {f"{source}/{key}": x for key, x in scores.items()})
                writer.end_epoch()
            if step % 100 == 0:
                writer.flush()
        writer.progress.status["state"] = "finished"
        writer.commit()
    folders = []
    for group, seed in np.ndindex(GROUPS, SEEDS):
        folders.append(shutil.copytree(first, root / f"width{group}-seed{seed}"))
        with closing(sqlite3.connect(folders[-1] / "history.db")) as connection, connection:
            config = json.dumps({"width": 2**group, "seed": seed})
            connection.execute("REPLACE INTO run VALUES ('config', ?)", (config,))
            connection.execute("UPDATE points SET value = value * ?", (1 + group / 5 + seed / 50,))
    return folders


def timed(action):
    """The median seconds of five calls, and the last result."""
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        result = action()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), result


def time_process(*command):
    return timed(lambda: subprocess.run(command, capture_output=True, text=True, check=True).stdout)


@contextlib.contextmanager
def serving(folder):
    command = [*STOKER, "view", folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield re.search(r"http://\S+", server.stdout.readline().decode())[0]
        finally:
            server.terminate()


def time_curve(folder):
    with serving(folder) as address:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        route = f"{address}data/curve?run={folder.name}&key=batch/loss"
        return timed(lambda: json.load(direct.open(route)))


def time_first_draw(root, browser, view):
    """From opening the address until all three charts are painted. Server and tab are new."""
    drawn = f"""() => {{
        const plots = [...document.querySelectorAll("#curves .plot")];
        const bands = (plot) => plot.data?.filter((trace) => trace.meta === "band").length;
        return plots.length === 3 && plots.every((plot) => bands(plot) === {GROUPS});
    }}"""
    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        page = context.new_page()
        page.set_default_timeout(300_000)
        time.sleep(2)  # Chromium is busy for a while after it opens a window.
        with serving(root) as address:
            start = time.perf_counter()
            page.goto(f"{address}#group=width{view}", wait_until="commit")
            page.wait_for_function(drawn)
            page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
            seconds = time.perf_counter() - start
        assert f"{GROUPS * SEEDS} drawn" in page.inner_text("#run-count")
        return seconds


def report_sweep(root):
    folders = write_sweep(root)
    with sync_playwright() as playwright:
        program = shutil.which("chromium") or shutil.which("chromium-browser")
        flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        views = {"validation curves": "", "batch curves": "&hide=train&hide=valid"}
        draws = {
            what: [time_first_draw(root, browser, view) for _ in range(5)]
            for what, view in views.items()
        }
    start = time.perf_counter()
    read_whole(folders, "SELECT step, value FROM metrics WHERE key = 'batch/loss'")
    baseline = time.perf_counter() - start
    sweep = f"{len(folders)} runs of {EPOCHS * EPOCH_STEPS:,} steps as {GROUPS} bands"
    return [
        report(f"{sweep}, {what}", statistics.median(each), 2, baseline, "reading their losses")
        for what, each in draws.items()
    ]


def read_whole(folders, sql):
    """The baseline: plain SQLite, with nothing computed."""
    for folder in folders:
        address = f"{(folder / 'history.db').as_uri()}?immutable=1"
        with closing(sqlite3.connect(address, uri=True)) as connection:
            connection.execute(sql).fetchall()


def report(what, seconds, target, baseline, of):
    verdict = "ok" if seconds < target else "MISSED"
    print(f"{what}: {seconds:.2f} s (target {target} s, {verdict}); ", end="")
    print(f"{seconds / baseline:.2f} times the {baseline:.2f} s of {of}")
    return seconds < target


def main():
    with tempfile.TemporaryDirectory() as scratch:
        met = report_sweep(Path(scratch, "sweep"))
        if sys.argv[1:] == ["sweep"]:
            sys.exit(0 if all(met) else 1)
        ordinary, long, many = (Path(scratch, name) for name in ("ordinary", "long", "many"))
        train_ordinary_run(ordinary)
        write_long_run(long)
        copies = [many / f"run-{number}" for number in range(RUNS)]
        for folder in copies:
            folder.mkdir(parents=True)
            for name in ("history.db", "run.lock"):
                shutil.copy(ordinary / name, folder)

        seconds, curve = time_curve(long)
        visible = [SPIKE_STEP, SPIKE] in curve["points"]
        print(f"A spike of one step is among the {len(curve['points'])} points served: {visible}")
        baseline, _ = timed(lambda: read_whole([long], "SELECT step, value FROM points"))
        met += [
            visible,
            report(f"A curve of {STEPS:,} steps", seconds, 0.5, baseline, "reading it"),
        ]

        seconds, output = time_process(*STOKER, "ls", many)
        assert output.count("finished") == RUNS
        baseline, _ = timed(lambda: read_whole(copies, "SELECT * FROM run"))
        met.append(report(f"ls of {RUNS:,} runs", seconds, 2, baseline, "one query of each"))

        seconds, output = time_process(*STOKER, "show", ordinary)
        assert "step 10,000" in output
        baseline, _ = time_process(sys.executable, "-c", "import typer, rich.console")
        met.append(report("show", seconds, 0.5, baseline, "starting Python with Typer and Rich"))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
