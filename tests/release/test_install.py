"""The package as users get it. Its dependencies come from this environment, to save time."""

import json
import os
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import forking
import pytest

ROOT = Path(__file__).parents[2]
EXTRAS = ("pandas", "pyarrow", "tables", "tensorboard", "plotly", "starlette", "uvicorn")
WITHOUT_EXTRAS = f"""
import sys
sys.modules.update(dict.fromkeys({EXTRAS}))
import stoker, torch
assert stoker.__file__.startswith(sys.argv[1])
model = torch.nn.Linear(2, 1)
pipeline = stoker.Pipeline(model, stoker.evaluation.Regression())
algorithm = stoker.GradientDescent(pipeline, torch.optim.SGD(model.parameters()))
for epochs in (1, 2):
    log = stoker.fit(algorithm, [(torch.ones(3, 2), torch.ones(3))], epochs=epochs, run_dir="bare")
for needy in (log.to_pandas, stoker.extensions.TensorBoard):
    try:
        needy()
    except ImportError as error:
        print(error)
"""
# It never clears the gradients.
FAULTY = """
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for inputs in torch.randn(50, 8, 4):
    (model(inputs) - inputs[:, :1]).square().mean().backward()
    optimizer.step()
"""


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_trains_shows_serves_and_examines_outside_the_checkout(source, tmp_path):
    pip, site = [sys.executable, "-m", "pip", "-q"], tmp_path / "site"
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    call(*pip, "install", "--no-deps", "--target", site, package)
    assert (site / "stoker" / "py.typed").exists()
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}

    quickstart = re.sub(r"epochs=\d+", "epochs=1", (ROOT / "examples" / "digits.py").read_text())
    assert "Validation accuracy" in call(forking.python(), "-c", quickstart, **outside)
    assert "finished" in call(site / "bin" / "stoker", "show", "runs/digits", **outside)
    view = [site / "bin" / "stoker", "view", "runs", "--port", "0"]
    with subprocess.Popen(view, stdout=subprocess.PIPE, text=True, **outside) as server:
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+/?", server.stdout.readline())[0]
            browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert b"<title>" in browser.open(address, timeout=20).read()
        finally:
            server.terminate()

    if source == "wheel":
        (tmp_path / "faulty.py").write_text(FAULTY)
        doctor = [site / "bin" / "stoker", "doctor", "--json", "--steps", "10", "faulty.py"]
        ended = subprocess.run(doctor, stdout=subprocess.PIPE, **outside)
        codes = [finding["code"] for finding in json.loads(ended.stdout)["findings"]]
        assert (ended.returncode, codes) == (1, ["no-zero-grad"])

        output = call(sys.executable, "-c", WITHOUT_EXTRAS, site, **outside)
        assert re.search("Resumed.*'export' extra.*'tensorboard' extra", output, re.DOTALL)
