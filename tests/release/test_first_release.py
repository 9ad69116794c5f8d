"""The examples and the manual of Stoker 0.1.0, taken from git, run unchanged on today's code."""

import re
import runpy
import subprocess

import forking
import pytest
import releases
from marks import slow_except

import stoker

PAGES = [
    "command-line",
    "doctor",
    "evaluation",
    "extensions",
    "helpers",
    "migrating",
    "monitors",
    "nonfinite",
    "processes",
    "records",
    "resuming",
    "run-folder",
    "speed",
    "training",
    "viewer",
]
SAYS = {
    "autoencoders": "Test ELBO",
    "broken_model": "Mended: 0 findings",
    "digits": "Validation accuracy: 9",
    "fashion_cnn": "Test accuracy",
    "gan": "distance",
    "lora": "sample: A class definition",
    "mean_teacher": "of the teacher",
    "own_loop": "training accuracy",
    "sweep": "Best validation error",
}
QUICK = ("broken_model", "own_loop", "sweep")


@pytest.fixture
def released():
    return releases.files_of("0.1.0")


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_no_code_is_left_out(released):
    assert sorted(page.stem for page in released.glob("docs/*.md") if code_blocks(page)) == PAGES
    scripts = {script.stem for script in released.glob("examples/*.py")}
    assert scripts - {"fashion_data", "images", "options"} == SAYS.keys()
    assert code_blocks(released / "README.md") == [(released / "examples/digits.py").read_text()]


@pytest.mark.parametrize("name", PAGES)
def test_a_page_runs_after_the_quickstart(name, released, tmp_path, monkeypatch):
    (quickstart,) = code_blocks(released / "README.md")
    quickstart = quickstart.replace("epochs=30", "epochs=2")  # As an example, it runs whole.
    blocks = [quickstart, *code_blocks(released / "docs" / f"{name}.md")]
    (tmp_path / "page.py").write_text("\n".join(blocks))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(tmp_path / "page.py"))
    assert stoker.open_run("runs/digits").status["state"] == "finished"


@pytest.mark.parametrize("name", slow_except(QUICK, SAYS))
def test_an_example_runs_without_alarm(name, released, tmp_path):
    command = [forking.python(), released / "examples" / f"{name}.py", "--quick"]
    assert SAYS[name] in subprocess.check_output(command, cwd=tmp_path, text=True)
    runs = [stoker.open_run(file.parent) for file in tmp_path.rglob("history.db")]
    assert runs or name == "own_loop"
    alarms = [one for run in runs for one in run.findings if one.severity != "note"]
    assert [one for one in alarms if one.code != "data-starved"] == []  # That one is timed.
