"""A small run that logs every kind of media. As a script: `painting.py FOLDER [STEP TO DIE AT]`."""

import os
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import torch
import toys

import stoker
from stoker.evaluation import Classification
from stoker.extensions import Checkpoint, GradientMonitor, SimpleExtension, WeightMonitor
from stoker.media import Audio, Histogram, Image, Matrix, Table


class Paint(SimpleExtension):
    stage = "measure"

    def do(self, which_callback, *args):
        row, step = self.main_loop.log.current_row, self.main_loop.progress.step
        weight = self.main_loop.algorithm.model[0].weight
        row["picture"] = Image(weight, f"step {step}", value_range="auto")
        row["same"] = Image(torch.eye(5))
        row["sound"] = Audio(weight.flatten().tanh(), 8000)
        row["spread"] = Histogram(weight)
        row["matrix"] = Matrix(weight[:2, :2], labels=["a", "b"])
        row["table"] = Table([{"step": step, "text": "<b>*x*</b>"}])


class Showing(Classification):
    """Reports its inputs as an image."""

    def __call__(self, model, batch):
        loss, diagnostic, output = super().__call__(model, batch)
        return loss, diagnostic | {"view": {"inputs": Image(batch[0], value_range=(-4, 4))}}, output


def train(folder, *more, epochs=3, algorithm=None, **options):
    monitors = [WeightMonitor(histograms=True), GradientMonitor(histograms=True)]
    extensions = [Paint(every_n_batches=1), *monitors, *more]
    if folder and not any(isinstance(each, Checkpoint) for each in more):
        extensions.append(Checkpoint(every_n_batches=4))
    options = {"doctor": False, "progress": False, "run_dir": folder} | options
    algorithm = algorithm or toys.descent()
    return stoker.fit(algorithm, toys.loader(), epochs=epochs, extensions=extensions, **options)


def stored(folder):
    """The rows and the media files, as another program would read them."""
    with closing(sqlite3.connect(Path(folder, "history.db"))) as db:
        sql = "SELECT * FROM metrics WHERE key NOT LIKE 'time/%' ORDER BY step, key"
        rows = db.execute(sql).fetchall()
    return rows, {file.name: file.read_bytes() for file in Path(folder).glob("media/*")}


if __name__ == "__main__":

    def die(loop, batch):
        if loop.progress.step == int(sys.argv[2]):
            loop.log.current_row["doomed"] = Image(torch.rand(9, 9))
            loop._run_writer.commit()
            os.kill(os.getpid(), signal.SIGKILL)

    train(sys.argv[1], toys.on(after_batch=die))
