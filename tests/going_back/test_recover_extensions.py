"""After a recovery, the other extensions hold what the surviving steps alone would give them."""

import pytest
import torch
from going_back.blowing_up import recoveries, skipped_steps
from going_back.named_examples import Numbered, by_index
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader
from toys import points, same_weights
from trackers.test_forwarding import Received, ToFile

import stoker
from stoker import extensions as ext
from stoker._loop.controls import controls_of
from stoker.evaluation import Regression
from stoker.media import Image

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


class Corrupt(Numbered):
    """Example 37 is corrupt in the third epoch, which makes it the sixth of step 45."""

    def __init__(self):
        super().__init__(160)
        self.targets, self.epoch = self.inputs[:, :1].sin() + self.inputs[:, 1:2] ** 2 / 4, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.inputs[index], self.targets[index] + 1e6 * ((self.epoch, index) == (2, 37))


class Skip(ext.TrainingExtension):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def before_batch(self, batch):
        controls_of(self.main_loop).step_runner.skips = (
            self.main_loop.progress.step + 1 in self.steps
        )


class Draw(ext.SimpleExtension):
    def do(self, *_):
        weight = self.main_loop.algorithm.model[0].weight
        self.main_loop.log.current_row["weight"] = Image(weight.detach().sigmoid())


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1))


def train(folder, *extensions):
    stoker.seed_everything(0)
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    descent = stoker.GradientDescent(stoker.Pipeline(model, Regression()), optimizer, device="cpu")
    ema, valid = ext.EMA(0.9, model), [next(iter(DataLoader(Corrupt(), 32)))]
    others = [
        ema,
        ext.Validation(valid, "ema", model=ema.module),
        ext.ExampleMonitor(),
        ext.EarlyStopping("valid/loss", patience=2, restore_best=True),
        Draw(every_n_batches=10),
        *([ext.Checkpoint(1, "valid/loss"), ext.TensorBoard()] if folder else []),
    ]
    data, extensions = DataLoader(Corrupt(), 8), [*others, *extensions]
    options = {"run_dir": folder, "progress": False, "doctor": False}
    log = stoker.fit(descent, data, valid, epochs=6, extensions=extensions, **options)
    return log, model, ema.module


def scalars(log):
    keys = [key for key in log.keys() if not key.startswith("time/") and key != "weight"]  # noqa: SIM118
    return {key: points(log, key) for key in keys}


def events(folder):
    read = EventAccumulator(str(folder / "tensorboard"), {"scalars": 0}, purge_orphaned_data=False)
    tags = [tag for tag in read.Reload().Tags()["scalars"] if not tag.startswith("time/")]
    return {tag: [(each.step, each.value) for each in read.Scalars(tag)] for tag in tags}


@pytest.mark.parametrize("has_folder", [True, False])
def test_the_run_is_that_which_never_took_the_skipped_batches(tmp_path, has_folder):
    ours, theirs = (tmp_path / name if has_folder else None for name in "ab")
    tracker = Received(tmp_path / "tracker.jsonl")
    log, *models = train(ours, ext.Recover(), *[ToFile(tracker.file)] * has_folder)
    assert len(recoveries(log)) == 1
    expected, *expected_models = train(theirs, Skip(skipped := skipped_steps(log)))

    assert (log.status["iterations_done"], log.status["stop_reason"]) == (120, None)
    assert log.status["best_scores"] == expected.status["best_scores"]
    assert all(map(same_weights, models, expected_models))
    assert scalars(log) == scalars(expected)
    assert by_index(log) == by_index(expected)
    assert log.media("weight") == expected.media("weight")

    _, named = log.findings
    assert (named.code, named.step) == ("skipped-batch", 45)
    assert "example 5 of the batch's 8" in named.message
    assert "index 37 of the dataset (Corrupt)" in named.message
    if not has_folder:
        return
    saved = load_file(ours / "spikes/step-00000045.safetensors")
    assert saved["indices"].tolist() == list(range(32, 40))
    assert saved["batch[1]"][5] > 1e5
    assert events(ours) == events(theirs)
    assert len(events(ours)["batch/loss"]) == 120 - len(skipped)
    for part in ("media", "checkpoints"):
        names = [{each.name for each in (run / part).iterdir()} for run in (ours, theirs)]
        assert names[0] == names[1]
    best = network(), network()
    for model, run in zip(best, (ours, theirs), strict=True):
        stoker.load_weights(model, run, "best")
    assert same_weights(*best)
    # A tracker cannot delete a point, so the later one counts.
    assert dict(tracker.points("valid/loss")) == points(log, "valid/loss")
    assert points(log, "batch/loss").items() <= dict(tracker.points("batch/loss")).items()
