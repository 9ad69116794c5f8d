"""Runs that the released code stopped must open, and go on as they would have under that code."""

import functools
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import forking
import numpy as np
import pytest
import releases
import torch
from fixtures import format_1_cases as cases
from interruptions import QUICK_DISK, files_in
from safetensors.torch import load_file

import stoker

pytestmark = [
    pytest.mark.filterwarnings("error::stoker.StokerWarning"),
    pytest.mark.parametrize("name", cases.CASES),
]


def stored(name, moment):
    return json.loads((cases.FOLDER / name / f"{moment}.json").read_text())


def copy_of(name, parent):
    return shutil.copytree(cases.FOLDER / name / "run", parent / name / "run").parent


@pytest.fixture(scope="module")
def scratch():
    with (
        tempfile.TemporaryDirectory(dir=QUICK_DISK) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("PYTHON_EXEC", forking.python())  # The cases' torchrun and its ranks use it.
        yield Path(folder)


@pytest.fixture(scope="module")
def resumed(scratch):
    """Gives a case's folder, after the code under test has resumed it."""

    @functools.cache
    def resume(name):
        folder = copy_of(name, Path(tempfile.mkdtemp(dir=scratch)))
        cases.start("resume", folder)
        return folder

    return resume


@pytest.fixture(scope="module")
def released(scratch):
    """The folder of all cases, after the released code has resumed them on this machine."""
    source, parent = releases.source_of(cases.VERSION), scratch / "released"
    folders = [copy_of(name, parent) for name in cases.CASES]
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}  # Their number changes rounding.
    command = [forking.python(), cases.__file__, source, "resume", *folders]
    subprocess.run(command, env=releases.environment_for(source) | threads, check=True)
    return parent


def leaves(node, path=""):
    """A tree's values by their paths. A list's length counts, since only a dict may grow."""
    if isinstance(node, dict):
        yield path, "a dict"
        for key, child in node.items():
            yield from leaves(child, f"{path}/{key}")
    elif isinstance(node, list):
        yield path, f"a list of {len(node)}"
        for index, child in enumerate(node):
            yield from leaves(child, f"{path}/{index}")
    else:
        yield path, repr(node)  # Unlike ==, this tells 0.0 from -0.0, and finds NaN equal to NaN.


def differences(expected, found):
    """What `found` lacks or has otherwise. It may have more keys."""
    own = dict(leaves(found))
    return [
        f"{path}: {value:.80} became {own.get(path, 'absent'):.80}"
        for path, value in leaves(expected)
        if own.get(path) != value
    ]


def last_checkpoint(folder):
    """Its state and weights. They are decoded here, so that a fault in Stoker's codec shows."""
    newest = max(folder.glob("run/checkpoints/step-????????"))
    weights = load_file(newest / "model.safetensors")
    tensors = load_file(newest / "state.safetensors")
    tensors |= {f"model:{name}": tensor for name, tensor in weights.items()}

    def contents(tensor):
        raw = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
        return {"dtype": tensor.dtype, "shape": tensor.shape, "bytes": raw}

    def decode(node):
        match node:
            case {"$tensor": [name, *rest]} | {"$numpy": [name, *rest]}:
                return [contents(tensors[name]), *rest]
            case {"$dict": pairs} | {"$ordered": pairs}:
                return {repr(key): value for key, value in pairs}
        return node

    state = json.loads((newest / "state.json").read_text(), object_hook=decode)
    manifest = json.loads((newest / "manifest.json").read_text())
    return {
        "state": state,
        "weights": {name: contents(tensor) for name, tensor in weights.items()},
        "manifest": {key: value for key, value in manifest.items() if "sha256" not in key},
    }


def without_timings(checkpoint):
    """Their keys stay, so that renaming one still shows."""

    def blank(node):
        return {key: blank(one) for key, one in node.items()} if isinstance(node, dict) else None

    loop, timing = checkpoint["state"]["loop"], checkpoint["state"]["extensions"]["Timing"]
    loop.update(seconds=blank(loop["seconds"]), profile=blank(loop["profile"]))
    loop["row"].update({key: None for key in loop["row"] if key.startswith("time/")})
    timing.update(blank(timing))
    return checkpoint


def without_wording(results):
    """A finding that is made after the resume is in today's words."""
    findings = [one | {"message": None, "fix": None} for one in results["findings"]]
    return results | {"findings": findings}


def test_it_opens_whole(name, tmp_path):
    run_dir = copy_of(name, tmp_path) / "run"
    before = files_in(run_dir)
    assert differences(stored(name, "stopped"), cases.read(run_dir)) == []
    model = cases.CASES[name].script(first_start=False)[0].model
    stoker.load_weights(model, run_dir)
    (file,) = run_dir.glob("checkpoints/*/model.safetensors")
    torch.testing.assert_close(dict(model.state_dict()), load_file(file), rtol=0, atol=0)
    assert files_in(run_dir) == before


def test_it_resumes_to_the_stored_results(name, resumed):
    """They come from another CPU, perhaps, which rounds otherwise."""
    expected, found = stored(name, "finished"), cases.results(resumed(name))
    close = {"rtol": 1e-2, "atol": 1e-3} if name == "fp16" else {"rtol": 1e-3, "atol": 1e-5}
    for key, series in expected["history"].items():
        assert found["history"][key]["steps"] == series["steps"], key
        values = found["history"][key]["values"]
        np.testing.assert_allclose(values, series["values"], err_msg=key, **close)
    for weights, own in zip(expected["weights"], found["weights"], strict=True):
        assert own.keys() == weights.keys()
        for key, values in weights.items():
            np.testing.assert_allclose(own[key], values, err_msg=key, **close)

    def exact_part(results):
        """Best scores hold rounded numbers."""
        status = results["status"] | {"best_scores": None}
        return {"findings": without_wording(results)["findings"], "status": status}

    assert differences(exact_part(expected), exact_part(found)) == []


def test_it_resumes_bit_for_bit_as_under_the_released_code(name, released, resumed):
    expected = json.loads((released / name / "results.json").read_text())
    found = cases.results(resumed(name))
    assert differences(without_wording(expected), without_wording(found)) == []


def test_its_last_checkpoint_holds_all_that_the_released_code_saves(name, released, resumed):
    expected, found = (last_checkpoint(folder) for folder in (released / name, resumed(name)))
    for own in expected["state"]["processes"]:
        del own["data"]["source"]["attributes"]  # The entry `reachable` holds these now.
    assert differences(without_timings(expected), without_timings(found)) == []
