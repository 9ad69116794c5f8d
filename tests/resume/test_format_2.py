"""A run folder of format 2 must always open and resume."""

import json
import shutil
import subprocess

import forking
import pytest
import releases
from fixtures.write_format_2 import FOLDER, STOP, make_loop, make_model, results
from interruptions import files_in
from safetensors.torch import load_file

import stoker

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
UNBROKEN = json.loads((FOLDER / "unbroken.json").read_text())


@pytest.fixture
def run_dir(tmp_path):
    return shutil.copytree(FOLDER / "run", tmp_path / "run")


def test_it_opens_whole(run_dir):
    losses = stoker.open_run(run_dir).series("batch/loss").values.tolist()
    assert losses == UNBROKEN["losses"][:STOP]
    stored = load_file(run_dir / f"checkpoints/step-{STOP:08}/model.safetensors")
    assert stored.keys() == {"2.weight", "2.bias"}
    for source in ("model", "EMA"):
        stoker.load_weights(model := make_model(), run_dir, source=source)
        assert model[0].weight.equal(make_model()[0].weight)
        assert model[2].weight.equal(stored["2.weight"]) == (source == "model")


def test_it_resumes_to_the_unbroken_run(run_dir):
    found = results(make_loop(run_dir, seed=1))  # another seed: the rest must come from the folder
    for key, values in UNBROKEN.items():
        assert found[key] == pytest.approx(values, rel=1e-4, abs=1e-6), key


def test_the_first_release_refuses_it_and_changes_no_checkpoint(run_dir):
    before = files_in(run_dir / "checkpoints")
    script = "import stoker, sys, torch; stoker.load_weights(torch.nn.Identity(), sys.argv[1])"
    environment = releases.environment_for(releases.source_of("0.1.0"))
    call = [forking.python(), "-c", script, run_dir]
    ended = subprocess.run(call, env=environment, capture_output=True, text=True)
    assert "format version 2, from a newer Stoker" in ended.stderr
    assert files_in(run_dir / "checkpoints") == before
