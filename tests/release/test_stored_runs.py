"""What Stoker 0.2 added to a run folder must always open and resume.

tests/resume and tests/sharding have the fixtures of the checkpoint formats 1, 2 and 3.
"""

import json
import shutil

import pytest
import torch
from fixtures import write_release_0_2 as release
from interruptions import files_in

import stoker
from stoker._compat import compiler

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
each_case = pytest.mark.parametrize("name", release.CASES)


def stored(name, moment):
    return json.loads((release.FOLDER / f"{name}.json").read_text())[moment]


def copy_of(name, parent):
    return shutil.copytree(release.FOLDER / name, parent / name)


def assert_holds(found, expected, tolerance=0.0, path=""):
    """A dict may have gained keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value, tolerance, f"{path}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), path
        for index, value in enumerate(expected):
            assert_holds(found[index], value, tolerance, f"{path}/{index}")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=tolerance, abs=tolerance / 100), path
    else:
        assert found == expected, path


@each_case
def test_it_opens_whole(name, tmp_path):
    before = files_in(run_dir := copy_of(name, tmp_path))
    assert_holds(found := release.read(run_dir), stored(name, "stopped"))
    assert (found["tags"], found["note"]) == (["paper"], "A note")
    assert found["history"]["test/accuracy"] == {"steps": [2], "values": [0.75]}
    assert files_in(run_dir) == before


def test_its_media_are_those_that_were_logged(tmp_path):
    run = stoker.open_run(copy_of("recovered", tmp_path))
    for key, logged in release.media_at(40).items():
        ((step, value),) = run.media(key)
        assert (step, type(value), value.data.tolist()) == (40, type(logged), logged.data.tolist())


@each_case
def test_it_resumes_to_the_unbroken_run(name, tmp_path, monkeypatch):
    """That ran on another CPU, perhaps, which rounds otherwise. Messages hold rounded numbers."""
    graph_calls = []

    def without_inductor(graph, inputs, options):
        return lambda tensors: graph_calls.append(graph) or graph(*tensors)

    monkeypatch.setattr(compiler, "compile_graph", without_inductor)
    release.CASES[name](run_dir := copy_of(name, tmp_path), seed=1)
    assert bool(graph_calls) == (name == "compiled")
    found, expected = release.read(run_dir), stored(name, "unbroken")
    expected["status"].pop("resume_check", None)
    for finding in expected["findings"]:
        del finding["message"], finding["fix"]
    assert_holds(found, expected, tolerance=1e-4)
    assert found["status"].get("resume_check") != "differs"


def test_a_fork_starts_from_its_start_file(tmp_path):
    """With another seed, only that file has the first weights."""
    fork = (copy_of("recovered", tmp_path), 0)
    with pytest.warns(stoker.StokerWarning, match="seed"):
        log = release.spiking_loop(tmp_path / "fork", seed=1, fork=fork).run(steps=3)
    expected = stored("recovered", "stopped")["history"]["batch/loss"]["values"][:3]
    torch.testing.assert_close(log.series("batch/loss").values.tolist(), expected)
