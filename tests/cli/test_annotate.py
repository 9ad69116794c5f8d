"""Tags, notes and late values, from Python and from the command line."""

import csv
import math
import shutil
import subprocess
import sys
import time

import pytest
import torch
import toys
from fixtures import write_format_1
from interruptions import files_in, stopped_at, undisturbed
from viewer.written_runs import CONTROL, MARKUP, add_epoch, write_damaged, write_run, writing

from benchmarks.trials import make_loop, make_parts, outcome
from stoker import StokerError, StokerWarning, annotate, fit, open_run, watch
from stoker._run.catalog import reading
from stoker._viewer.api import RunTable, curve_answer, run_answer

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "runs/a")


def test_changes_add_up_and_the_history_stays_as_it_was(run):
    before, opened = files_in(run), open_run(run)
    assert (opened.tags, opened.note) == ([], "")
    annotate(run, tags=["paper", "old"], note="first", values={"test/f1": torch.tensor(0.5)})
    annotate(run, tags="best", remove_tags="old", values={"test/f1": 0.25, "x": 1}, step=20)
    annotate(run, tags=["paper"], values={"test/f1": 0.75, "nan": math.nan, "status": "ok"})
    annotate(run, remove_values=["x"])
    assert (opened.tags, opened.note) == (["paper", "best"], "first")
    assert toys.points(opened, "test/f1") == {20: 0.25, 80: 0.75}
    assert math.isnan(opened.last("nan"))
    assert (opened.last("status"), opened.status["state"]) == ("ok", "finished")
    assert "x" not in opened.to_pandas().columns
    annotate(run, note="")
    assert opened.note == ""
    assert before.items() <= files_in(run).items()


def test_late_values_show_wherever_scores_do(stoker, run, tmp_path):
    other, table = write_run(tmp_path / "runs/b"), RunTable("")
    table.answer({"a": run})
    arguments = ["--tag", "paper", "--note", "Table 2", "--value", "test/accuracy=0.9312"]
    assert stoker("annotate", "a", *arguments).code == 0
    annotate(other, values={"test/accuracy": 0.5})
    for command in (["ls"], ["compare", "a", "b"]):
        assert {"0.9312", "paper"} <= set(stoker(*command).words("a"))
        assert "0.5000" in stoker(*command).words("b")
    shown = stoker("show", "a").out
    assert all(x in shown for x in ("Tags: paper", "Note: Table 2", "test/accuracy = 0.9312"))
    [row] = table.answer({"a": run})["runs"]
    for summary in (stoker("ls", "--json").json[0], stoker("show", "a", "--json").json, row):
        assert (summary["tags"], summary["note"]) == (["paper"], "Table 2")
        assert summary["scores"]["test/accuracy"]["last"] == 0.9312
    with reading(run) as reader:
        assert run_answer(reader)["tags"] == ["paper"]
        assert curve_answer(reader, "test/accuracy")["points"] == [(80, 0.9312)]
    assert stoker("export", "a", "-o", "a.csv").code == 0
    with open("a.csv", encoding="utf-8-sig") as file:
        *_, last = csv.DictReader(file)
    assert (last["step"], last["test/accuracy"], last["valid/loss"]) == ("80", "0.9312", "0.4")


def test_ls_filters_by_tag(stoker, run, tmp_path):
    annotate(run, tags=["paper", "big"])
    annotate(write_run(tmp_path / "runs/b"), tags=["paper"])
    write_damaged(tmp_path / "runs/c")

    def names(*options):
        return [each["name"] for each in stoker("ls", "--json", *options).json]

    assert names("--tag", "paper") == ["a", "b"]
    assert names("--tag", "paper", "--tag", "big") == ["a"]
    assert "Did you mean 'paper'?" in stoker("ls", "--tag", "papr").out
    stoker("annotate", "a", "--remove-tag", "paper")
    assert names("--tag", "paper") == ["b"]


def test_users_text_stays_text_in_a_terminal(stoker, run):
    annotate(run, tags=[CONTROL], note=CONTROL + MARKUP, values={CONTROL: CONTROL})
    for command in (["ls"], ["show", "a"], ["compare", "a"]):
        assert "\\x1b[2J" in (out := stoker(*command).out)
        assert "\x1b" not in out
    assert "[red]" in stoker("show", "a").out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tags": [3]}, "takes names"),
        ({"tags": [" "]}, "is empty"),
        ({"note": 3}, "note must be text"),
        ({"values": [1]}, "values must be a dict"),
        ({"values": {"a": torch.ones(2)}}, "shape"),
        ({"values": {"a": {"b": 1}}}, "one number or string"),
        ({"values": {"valid/loss": 0.1}}, "has logged 'valid/loss' itself"),
        ({"values": {"a": 1}, "step": 81}, "ends at step 80"),
        ({"step": 1}, "no values were given"),
        ({"remove_tags": "fine"}, "both added and removed"),
    ],
)
def test_bad_input_changes_nothing(run, options, message):
    before = files_in(run)
    with pytest.raises(StokerError, match=message):
        annotate(run, **{"tags": "fine"} | options)
    assert files_in(run) == before


def test_mistakes_are_named(stoker, run, tmp_path):
    with pytest.raises(StokerError, match="not a run folder"):
        annotate(tmp_path / "missing", tags="a")
    assert not (tmp_path / "missing").exists()
    assert stoker("annotate", "a").code == stoker("annotate", "a", "--value", "0.9").code == 2
    annotate(run, tags="paper")
    with pytest.warns(StokerWarning, match="no tag 'papr'. Did you mean 'paper'"):
        annotate(run, remove_tags="papr")
    (run / "annotations/my-labels.json").write_text("[]")
    max((run / "annotations").glob("0*")).write_text("{")
    with pytest.warns(StokerWarning, match="annotations/0.*cannot be read"):
        assert open_run(run).tags == ["paper"]


def test_a_change_follows_one_from_a_machine_whose_clock_is_ahead(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: 2 * 10**19)
        annotate(run, note="earlier")
    annotate(run, note="later")
    assert open_run(run).note == "later"


def test_two_processes_without_torch_annotate_a_live_run_at_once(tmp_path):
    code = """if True:
        import sys, stoker
        stoker.annotate, print(flush=True), input()
        for n in range(15):
            stoker.annotate(sys.argv[1], tags=f"{sys.argv[2]}{n}", values={sys.argv[2]: n}, step=n)
        assert "torch" not in sys.modules
    """
    with writing(tmp_path) as writer:
        add_epoch(writer, {})
        writer.commit()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        both = [subprocess.Popen([sys.executable, "-c", code, tmp_path, x], **pipes) for x in "ab"]
        for process in both:
            process.stdout.readline()
        for process in both:
            process.stdin.write(b"\n")
            process.stdin.flush()
        for process in both:
            process.communicate()
            assert process.returncode == 0
        add_epoch(writer, {"b": -1})
    run = open_run(tmp_path)
    assert sorted(run.tags) == sorted(f"{x}{n}" for x in "ab" for n in range(15))
    assert toys.points(run, "a") == {n: n for n in range(15)}
    assert toys.points(run, "b") == {40: -1}  # The run has since logged that key itself.


def test_a_resume_neither_sees_nor_loses_them(tmp_path):
    stopped_at(3, tmp_path)
    annotate(tmp_path, tags="paper", note="halfway", values={"test/loss": 0.5})
    log = make_loop(make_parts("tensors"), tmp_path).run(2)
    run = open_run(tmp_path)
    assert (run.tags, run.note, toys.points(run, "test/loss")) == (["paper"], "halfway", {3: 0.5})
    assert "test/loss" not in list(log.keys())
    shutil.rmtree(tmp_path / "annotations")
    assert outcome(tmp_path) == undisturbed("tensors", 2)


def test_a_fork_starts_without_any(tmp_path):
    def train(name, **options):
        options |= {"doctor": False, "progress": False, "run_dir": tmp_path / name}
        fit(toys.Echo(), toys.ones(2), epochs=1, **options)

    train("a")
    annotate(tmp_path / "a", tags="paper", values={"test/loss": 0.5})
    train("b", fork=(tmp_path / "a", 2))
    assert open_run(tmp_path / "b").tags == []
    assert "test/loss" not in list(open_run(tmp_path / "b").keys())


def test_a_watched_run_does_not_take_them_into_its_history(tmp_path):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for start in (0, 1):
        with watch(model, optimizer, tmp_path, doctor=False, start_step=start) as run:
            (loss := model(torch.ones(1)).sum()).backward()
            optimizer.step()
            run.step(loss)
        annotate(tmp_path, values={"late": start})
    assert toys.points(open_run(tmp_path), "late") == {1: 0, 2: 1}


def test_a_run_of_format_1_is_annotated_and_resumes(tmp_path):
    folder = shutil.copytree(write_format_1.FOLDER / "run", tmp_path / "run")
    before = files_in(folder)
    annotate(folder, tags="old", values={"test/accuracy": 0.9})
    assert before.items() <= files_in(folder).items()
    write_format_1.make_loop(folder, seed=1).run(write_format_1.EPOCHS)
    run = open_run(folder)
    assert (run.status["state"], run.tags, run.last("test/accuracy")) == ("finished", ["old"], 0.9)
