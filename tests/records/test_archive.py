import subprocess
import sys

import pandas
import pytest

from stoker.records import ClassificationRecord, CostRecord

WRITER = """
import os, sys
import pandas, tables
from stoker.records import CostRecord

path, name = sys.argv[1:]
if name == "dies":
    pandas.read_hdf = lambda *args: os._exit(9)  # holding the lock, its copy not yet in place
print("ready", flush=True)
sys.stdin.read()
for n in range(5):
    CostRecord.write_hdf([CostRecord(n, 0.1, 1.0, 2.0)], path, "data", f"{name}-{n}")
assert "torch" not in sys.modules
"""


def cost(value):
    return [CostRecord(1, 0.1, value, 2.0)]


def keys(path):
    with pandas.HDFStore(path, "r") as store:
        return {key.lstrip("/") for key in store}


def test_runs_share_an_archive_and_a_rewrite_replaces(tmp_path):
    path = tmp_path / "all.h5"
    CostRecord.write_hdf(cost(1.0) * 3, path, "digits", "a")
    CostRecord.write_hdf([], path, "digits", "b")
    ClassificationRecord.write_hdf([ClassificationRecord.empty()], path, "digits", "a")
    with pandas.HDFStore(path, "r") as reader:  # such as a notebook left open
        assert CostRecord.write_hdf(cost(5.0), path, "digits", "a") == "digits/a/CostRecord"
        assert len(reader["digits/a/CostRecord"]) == 3
    assert pandas.read_hdf(path, "digits/a/CostRecord").to_dict("records") == [
        {"epoch": 1, "learning_rate": 0.1, "train_cost": 5.0, "valid_cost": 2.0}
    ]
    assert pandas.read_hdf(path, "digits/b/CostRecord").shape == (0, 4)
    assert len(keys(path)) == 3


@pytest.mark.filterwarnings("error")
def test_odd_names_keep_their_own_tables(tmp_path):
    kept = ["a", "lr=0.1 wd-2", "50%", "2024", "ü 模型", "class", "table", "meta", "_x", " ", ".a"]
    escaped = ["a/CostRecord", "a/b", "a%2Fb", ".", "..", "/", "_v_x", "_i_x", "a\0", "\udc80"]
    path = tmp_path / "all.h5"
    names = [*kept, *escaped, "__members__", "v1.", "..."]
    places = [CostRecord.write_hdf(cost(n), path, name, name) for n, name in enumerate(names)]
    assert places[: len(kept)] == [f"{name}/{name}/CostRecord" for name in kept]
    assert [pandas.read_hdf(path, key).train_cost[0] for key in places] == list(range(len(names)))
    assert keys(path) >= set(places)
    with pytest.raises(ValueError, match="non-empty"):
        CostRecord.write_hdf(cost(1), path, "data", "")


def test_processes_write_at_once_and_one_dies(tmp_path):
    path = tmp_path / "all.h5"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, path, name], **pipes)
        for name in ("dies", "a", "b")
    ]
    for writer in writers:
        with writer.stdout:
            writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() for writer in writers] == [9, 0, 0]
    assert keys(path) == {f"data/{name}-{n}/CostRecord" for name in "ab" for n in range(5)}


def test_another_kind_of_file_is_left_alone(tmp_path):
    path = tmp_path / "notes.h5"
    path.write_text("my notes")
    with pytest.raises(OSError, match="not an HDF5 archive"):
        CostRecord.write_hdf(cost(1), path, "data", "run")
    assert path.read_text() == "my notes"
