"""Score `Recover` on blow-ups: python -m benchmarks.recover [--healthy] [part of a name]"""

import argparse
import contextlib
import io
import math
import os
import sys
import tempfile
import warnings

import torch

from benchmarks.doctor import CASES as ZOO
from benchmarks.doctor.cases import torchrun
from benchmarks.recover.cases import ACCURACY, CASES
from stoker import StokerError, make_loop, seed_everything
from stoker.extensions import Checkpoint, Recover

_CLOSE, _RUINED = 0.05, 0.2  # These are shares of the clean run's score.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*")
    parser.add_argument("--skip", nargs="*", default=[], help="leave out names with these parts")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--healthy", action="store_true", help="the doctor's healthy runs instead")
    parser.add_argument("--verbose", action="store_true", help="show each finding")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    cases = {name: x for name, x in ZOO.items() if not x.code} if options.healthy else CASES
    chosen = {
        name: case
        for name, case in cases.items()
        if any(part in name for part in options.filters or [""])
        if not any(part in name for part in options.skip)
    }
    return (healthy if options.healthy else blow_ups)(chosen, options)


def blow_ups(cases, options):
    print(f"{'case':40}{'clean':>8}{'without':>8}{'with':>8}{'worse by':>9}  findings")
    marks = []
    for name, case in cases.items():
        # The clean run has `Recover` too, which must leave it alone.
        clean, false_alarms, key = score(case, options.seed, is_faulty=False, recovers=True)
        without, *_ = score(case, options.seed, is_faulty=True, recovers=False)
        saved, findings, _ = score(case, options.seed, is_faulty=True, recovers=True)
        sign = -1 if key == ACCURACY else 1
        harm, left = (sign * (each - clean) / abs(clean) for each in (without, saved))
        marks.append((case.held_out, not harm < _RUINED, left <= _CLOSE, bool(false_alarms)))
        notes = f"{len(findings)}{' (acted on the clean run)' * bool(false_alarms)}"
        label = name + " *" * case.held_out
        print(f"{label:40}{clean:8.4g}{without:8.4g}{saved:8.4g}{left:9.1%}  {notes}", flush=True)
        for one in [*false_alarms, *findings] * options.verbose:
            print(f"    {one.code}: {one.message}")
    ruined = [(held_out, close) for held_out, is_ruined, close, _ in marks if is_ruined]
    held = [close for held_out, close in ruined if held_out]
    count, alarms = sum(close for _, close in ruined), sum(mark[3] for mark in marks)
    print(f"ruined without Recover: {len(ruined)} of {len(marks)}")
    print(f"of those, within {_CLOSE:.0%} of the clean run with it: {count}")
    print(f"of those that were held out (*): {sum(held)} of {len(held)}")
    print(f"clean runs that it acted on: {alarms}")
    return int(bool(alarms))


def score(case, seed, *, is_faulty, recovers):
    """The final score, or NaN if the run failed; the findings; and the score's key."""
    seed_everything(seed)
    run = case.build(is_faulty)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        loop = make_loop(
            run.algorithm,
            run.train,
            run.valid,
            validate_every=run.steps,
            extensions=[Checkpoint(every_n_batches=200), *[Recover()] * recovers],
            run_dir=folder,
            progress=False,
            doctor=False,
        )
        try:
            result = loop.run(steps=run.steps).last(run.score)
        except StokerError:
            result = math.nan
        return result, loop.log.findings, run.score


def healthy(cases, options):
    acted = refused = 0
    for name, case in cases.items():
        if case.processes > 1 and "WORLD_SIZE" not in os.environ:
            # It fails unless the ranks have found nothing.
            torchrun(case.processes, "-m", __package__, "--healthy", f"--seed={options.seed}", name)
            continue
        seed_everything(options.seed)
        run = case.build()
        extensions = [*run.extensions, Recover()]
        loop = make_loop(
            run.algorithm, run.train, run.valid, extensions=extensions, progress=False, doctor=False
        )
        try:
            findings = loop.run(steps=run.steps).findings
        except StokerError as error:
            findings = loop.log.findings
            refused += not findings
            print(f"{name}: {error}", flush=True)
        acted += bool(findings)
        for one in findings:
            print(f"{name}: {one.code}: {one.message}", flush=True)
    print(f"healthy runs: {len(cases)}; with a finding of Recover's: {acted}; refused: {refused}")
    return int(bool(acted))


if __name__ == "__main__":
    sys.exit(main())
