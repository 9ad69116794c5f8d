"""What training scripts commonly do, beside the model."""

import sys
import warnings

import pydantic
import pytest
import torch
import toys
from torch.utils import data

from stoker import StokerError, StokerWarning, fit, open_run
from stoker.extensions import TrainingExtension

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
QUIET = {"progress": False, "doctor": False}


class Epochs(data.Dataset):
    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.tensor(float(self.epoch))


class EpochStream(Epochs, data.IterableDataset):
    def __iter__(self):
        return iter([self[0]])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "make",
    [
        lambda: data.Subset(Epochs(), [1]),
        lambda: data.ConcatDataset([data.Subset(Epochs() + Epochs(), [0, 3]), Epochs()]),
        lambda: data.ChainDataset([EpochStream(), EpochStream()]),
    ],
)
def test_set_epoch_reaches_a_wrapped_dataset(make, workers):
    loader = data.DataLoader(make(), 2, num_workers=workers, persistent_workers=bool(workers))
    log = fit(toys.Echo(), loader, epochs=3, **QUIET)
    assert log.series("train/loss").values.tolist() == [0, 1, 2]


def test_a_wrapper_with_set_epoch_decides_for_its_parts():
    class Doubling(data.Subset):
        def set_epoch(self, epoch):
            self.dataset.set_epoch(2 * epoch)

    log = fit(toys.Echo(), data.DataLoader(Doubling(Epochs(), [0])), epochs=3, **QUIET)
    assert log.series("train/loss").values.tolist() == [0, 2, 4]


@pytest.mark.parametrize("kind", [list, tuple, lambda loaders: dict(enumerate(loaders))])
def test_several_loaders_as_valid_are_refused_at_once(kind):
    algorithm = toys.descent()
    with pytest.raises(StokerError, match=r"Validation\(second"):
        fit(algorithm, toys.loader(), kind([toys.loader(), toys.loader()]), epochs=1)
    assert toys.same_weights(algorithm.model, toys.network())


class Inner(pydantic.BaseModel):
    rate: float = 0.1


class Settings(pydantic.BaseModel):
    width: int
    inner: Inner = Inner()


class Lenient(dict):
    __getattr__ = dict.get


class Strict(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.parametrize(
    "make",
    [
        Settings,
        lambda width: Lenient(width=width, inner=Lenient(rate=0.1)),
        lambda width: Strict(width=width, inner=Strict(rate=0.1)),
    ],
)
def test_other_kinds_of_config_are_recorded_and_compared(make, tmp_path):
    def train(width, epochs):
        algorithm = toys.descent()
        config = algorithm.model.config = make(width=width)
        return fit(algorithm, toys.loader(), epochs=epochs, config=config, run_dir=tmp_path)

    train(3, 1)
    assert open_run(tmp_path).config == {"width": 3, "inner": {"rate": 0.1}}
    assert train(3, 2).status["iterations_done"] == 10
    with pytest.raises(StokerError, match="width"):
        train(4, 3)


def test_an_output_with_only_write_and_flush(monkeypatch, tmp_path):
    written = []

    class Tee:
        __slots__ = ()
        write = staticmethod(written.append)

        def flush(self):
            pass

    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, Tee())
    fit(toys.descent(), toys.loader(), toys.loader(), epochs=2, run_dir=tmp_path)
    assert "Finished at step 10" in "".join(written)


def test_a_tracker_that_finishes_in_close_gets_every_row():
    events = []

    class Tracker(TrainingExtension):
        def on_row(self, step, row):
            events.append(step)

        def close(self):
            events.append("finish")

    fit(toys.Echo(), toys.ones(3), toys.ones(1), epochs=1, extensions=[Tracker()], **QUIET)
    assert events[-4:] == [1, 2, 3, "finish"]


def test_a_value_that_comes_after_the_run_is_a_warning(tmp_path):
    def write(key):
        return lambda loop: loop.log.current_row.update({key: 1})

    late = toys.on(after_last_checkpoint=write("test/early"), close=write("test/closing"))
    log = fit(toys.Echo(), toys.ones(1), epochs=1, extensions=[late], run_dir=tmp_path, **QUIET)
    with pytest.warns(StokerWarning, match="'test/late' is not saved.*annotate.*after_last_check"):
        log.current_row["test/late"] = 1
    saved = [key for key in open_run(tmp_path).keys() if key.startswith("test/")]  # noqa: SIM118
    assert sorted(saved) == ["test/closing", "test/early"]
    in_memory = fit(toys.Echo(), toys.ones(1), epochs=1, **QUIET)
    with warnings.catch_warnings(action="error"):
        in_memory.current_row["test/late"] = 1
    assert in_memory.series("test/late").values.tolist() == [1]


@pytest.mark.parametrize("width", [60, 100])
def test_a_table_of_many_metrics_fits_the_terminal(width, monkeypatch, capsys):
    class Many(toys.Echo):
        def evaluate_batch(self, batch):
            return batch.mean(), {"metric": {f"class_{n}": n for n in range(300)}}, None

    monkeypatch.setenv("COLUMNS", str(width))
    log = fit(Many(), toys.ones(1), toys.ones(1), epochs=3, doctor=False)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 55
    assert max(map(len, lines)) <= width
    assert any("train/loss" in line and "valid/loss" in line for line in lines)
    assert "  Not shown: 562 more keys of the log." in lines
    assert log.last("valid/metric/class_299") == 299
