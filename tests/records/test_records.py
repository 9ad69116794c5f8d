import math
import pickle
from dataclasses import FrozenInstanceError, astuple, dataclass, field

import numpy as np
import pandas
import pytest

from stoker.records import ClassificationRecord, CostRecord, Record, WeightRecord
from stoker.trends import is_min_down

ROWS = {
    0: {"valid/loss": 9.0},
    1: {"batch/lr": 0.3},
    2: {"batch/lr": 0.2, "train/loss": 4.0, "test/loss": 7.0},
    3: {"valid/loss": 3.0, "note": "=x,\ny"},
    4: {"batch/lr": 0.1, "train/loss": 2.0},
    6: {"batch/lr": 0.1, "train/loss": math.nan},
    7: {"train/loss": 1.0},
}


@dataclass(frozen=True)
class NoteRecord(Record):
    note: "str"
    gain: float = field(metadata={"key": "train/loss", "convert": lambda loss: -loss})
    absent: int = 5


@pytest.fixture
def log(make_log):
    return make_log(ROWS, epoch_ends=(2, 4, 6))


def test_each_epoch_has_only_its_own_values(log):
    records = CostRecord.from_log(log)
    assert [one.csv for one in records] == ["1,0.2,4.0,nan", "2,0.1,2.0,3.0", "3,0.1,nan,nan"]
    assert is_min_down(records, 2, key="train_cost")
    assert CostRecord.from_log(log, valid="test")[0].valid_cost == 7


def test_no_validation_and_no_finished_epoch(make_log):
    (record,) = CostRecord.from_log(make_log({2: {"train/loss": 1.0}}, [2]))
    assert math.isnan(record.valid_cost)
    assert ClassificationRecord.from_log(make_log(ROWS)) == []


def test_a_record_is_an_immutable_value():
    record = CostRecord(2, 1e-4, np.float32(0.5), 0.25)
    assert record.report == "epoch 2  learning rate 1.00e-04  train cost 0.5000  valid cost 0.2500"
    assert record.csv == "2,0.0001,0.5,0.25"
    assert {pickle.loads(pickle.dumps(record))} == {record}
    with pytest.raises(FrozenInstanceError):
        record.epoch = 3


def test_empty_records():
    assert CostRecord.empty().csv == "0,nan,nan,nan"
    assert ClassificationRecord.empty().csv == "0" + ",nan" * 7
    assert NoteRecord.empty().csv == "0,,nan,5"
    assert WeightRecord.empty() == WeightRecord(0, "")


def test_users_own_records(log, tmp_path):
    records = NoteRecord.from_log(log)[:2]
    assert [astuple(one) for one in records] == [(1, "", -4.0, 5), (2, "=x,\ny", -2.0, 5)]
    assert "\n" not in records[1].report
    NoteRecord.write_csv(iter(records), tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text().splitlines() == [
        "epoch,note,gain,absent",
        "1,,-4.0,5",
        '2,"\'=x,\\ny",-2.0,5',
    ]
    NoteRecord.write_hdf(records, tmp_path / "a.h5", "data", "run")
    assert pandas.read_hdf(tmp_path / "a.h5", "data/run/NoteRecord").note[1] == "=x,\ny"


def test_mistakes(log, tmp_path):
    class Undecorated(Record):
        loss: float

    with pytest.raises(TypeError, match="@dataclass"):
        Undecorated.from_log(log)
    with pytest.raises(KeyError, match="train_cross_entropy reads 'train/loss/nll'"):
        ClassificationRecord.from_log(log)
    with pytest.raises(KeyError, match="Did you mean 'test'"):
        CostRecord.from_log(log, valid="tests")
    with pytest.raises(TypeError, match="open_run"):
        CostRecord.from_log("runs/digits")
    with pytest.raises(TypeError, match="cannot hold a NoteRecord"):
        CostRecord.write_csv([CostRecord.empty(), NoteRecord.empty()], tmp_path / "a.csv")
    with pytest.raises(TypeError, match="list of records"):
        CostRecord.write_csv(CostRecord.empty(), tmp_path / "a.csv")
