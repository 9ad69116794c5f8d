import math
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pandas
import pytest
from rich.text import Text
from viewer.written_runs import (
    CONTROL,
    MARKUP,
    SPIKE,
    add_epoch,
    write_damaged,
    write_marked_up,
    write_run,
    write_series,
    writing,
)

from stoker import __version__
from stoker._run.findings import withdrawal


@pytest.fixture
def runs(tmp_path):
    root = tmp_path / "runs"
    write_run(
        root / "a",
        config={"rate": 0.1, "net": {"depth": 2, "kind": "mlp"}},
        findings=[SPIKE],
    )
    stopped = {"state": "interrupted", "limit_epochs": 8}
    config = {"rate": 0.1, "net": {"depth": 3, "kind": "mlp"}, "extra": None}
    write_run(root / "sweep" / "b", (0.25, math.nan), config=config, **stopped)
    return root


def test_ls_gives_state_progress_scores_and_findings(runs, stoker):
    listing = stoker("ls")
    expected = "a finished 100% 4 80 40.0s 0.4000 0.3000 0.6000 0.7000 1 warning"
    assert " ".join(listing.words("a")) == expected
    assert listing.words("sweep/b")[1:8] == [
        "interrupted",
        "25%",
        "2",
        "40",
        "20.0s",
        "nan",
        "0.2500",
    ]


def test_the_json_shapes_are_fixed(runs, stoker):
    first, second = stoker("ls", "--json").json
    assert first == {
        "name": "a",
        "path": str(runs / "a"),
        "state": "finished",
        "error": None,
        "step": 80,
        "epoch": 4,
        "progress": 1.0,
        "seconds": 40.0,
        "origin": None,
        "scores": {
            "train/loss": {"last": 0.25, "best": 0.25, "best_step": 80, "mode": "min"},
            "valid/loss": {"last": 0.4, "best": 0.3, "best_step": 60, "mode": "min"},
            "valid/metric/accuracy": {"last": 0.6, "best": 0.7, "best_step": 60, "mode": "max"},
        },
        "settings": {"rate": 0.1, "net.depth": 2, "net.kind": "mlp"},
        "finding_counts": {"error": 0, "warning": 1, "note": 0},
        "tags": [],
        "note": "",
        "code": [],
    }
    assert second["scores"]["valid/loss"]["last"] == "NaN"
    compared = stoker("compare", "runs", "--json").json
    assert compared.pop("code_differs") is False
    assert compared == {"differing": ["net.depth", "extra"], "runs": [first, second]}

    shown = stoker("show", "runs/a", "--json").json
    assert {name: shown.pop(name) for name in first} == first
    assert shown.pop("epochs")[1] == {
        "epoch": 2,
        "step": 40,
        "seconds": 20.0,
        "scores": {"train/loss": 0.5, "valid/loss": 0.5, "valid/metric/accuracy": 0.5},
    }
    assert [start["step"] for start in shown.pop("starts")] == [0, 20]
    spent = {"initialization": 0, "read_data": 10, "training": 25, "extensions": {"Validation": 5}}
    assert shown == {
        "hardest_examples": [],
        "abandoned": [],
        "profiler": None,
        "stop_reason": None,
        "config": {"rate": 0.1, "net": {"depth": 2, "kind": "mlp"}},
        "findings": [vars(SPIKE)],
        "time": spent,
        "checkpoints": {"steps": [60, 80], "best": 60, "best_key": "valid/loss"},
    }


def test_best_follows_the_tracker_and_is_not_guessed(tmp_path, stoker):
    tracked = {"valid/metric/odd": {"mode": "max"}}
    with writing(tmp_path / "a") as log:
        log.progress.status["best_scores"] = tracked
        for value in (1.0, 3.0, math.inf, 2.0):
            add_epoch(log, {"valid/metric/odd": value, "valid/metric/unknown": value})
    scores = stoker("show", "a", "--json").json["scores"]
    assert scores["valid/metric/odd"] == {"last": 2, "best": 3, "best_step": 40, "mode": "max"}
    assert scores["valid/metric/unknown"]["best"] is None


def test_show_has_every_section_with_findings_first(runs, stoker):
    shown = stoker("show", "a")
    titles = ["Findings", "Config", "Epochs", "Loss", "Time", "Checkpoints"]
    assert [line for line in shown.out.splitlines() if line in titles] == titles
    assert "warning: loss-spike in head.weight, at step 50" in shown.out
    assert shown.words("net.depth") == ["net.depth", "2"]
    assert shown.words("3") == ["3", "60", "0.3333", "0.3000*", "0.7000*", "30.0s"]
    assert shown.words("reading")[:4] == ["reading", "data", "10.0s", "25%"]
    assert "step 60  best valid/loss" in shown.out


def test_a_withdrawn_finding_is_counted_and_shown_as_a_note(tmp_path, stoker):
    taken_back = withdrawal("loss-spike", 60, "the batch was sound")
    write_run(tmp_path / "a", findings=[SPIKE, taken_back])
    listed, shown = stoker("ls", str(tmp_path)).out, stoker("show", "a").out
    assert "1 note" in listed
    assert "warning" not in listed + shown
    assert "note: loss-spike in head.weight, at step 50" in shown
    assert "Withdrawn at step 60: the batch was sound." in shown


def test_an_error_that_quotes_a_finding_is_not_said_twice(tmp_path, stoker):
    errors = {"quoting": "NonFiniteError: The `loss`\n  jumped.", "other": "OSError: no data"}
    for name, error in errors.items():
        write_run(tmp_path / name, findings=[SPIKE], state="failed", error=error)
    assert stoker("show", "quoting").out.count("jumped") == 1
    assert "OSError: no data" in stoker("show", "other").out


def test_a_long_table_of_epochs_keeps_its_ends_and_its_best(tmp_path, stoker):
    write_run(tmp_path / "a", tuple(abs(epoch - 30) / 100 for epoch in range(1, 61)))
    shown = stoker("show", "a")
    assert shown.words("30")[3] == "0.0000*"
    assert shown.words("60")[1] == "1200"
    assert "39 rows left out" in shown.out


def test_the_terminal_plot_shows_a_spike_and_a_nan_where_they_are(tmp_path, stoker):
    values = [1.0] * 20_000
    values[4999], values[14_999] = 7.0, math.nan
    write_series(tmp_path / "a", values)
    lines = stoker("show", "a").out.splitlines()
    top = lines[lines.index("Loss") + 1]
    ruler = next(line for line in lines if "└" in line).partition("└")[2]
    assert top.split()[0] == "7"
    assert len(top.partition("┤")[2]) / len(ruler) == pytest.approx(0.25, abs=0.02)
    assert ruler.index("x") / len(ruler) == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize(
    "values", [[], [math.nan], [0, 0], [1e308, -1e308], [1e-320, 1e308], ["a"]]
)
def test_show_copes_with_odd_losses(tmp_path, stoker, values):
    write_series(tmp_path / "a", values)
    shown = stoker("show", "a")
    assert (shown.code, shown.err) == (0, "")
    assert "Checkpoints" in shown.out


def test_compare_shows_only_what_differs(runs, stoker):
    compared = stoker("compare", "a", "runs/sweep/b")
    assert compared.words("a")[:5] == ["a", "2", "-", "0.4000", "0.3000"]
    assert compared.words("sweep/b")[:3] == ["sweep/b", "3", "null"]
    assert "mlp" not in compared.out


def test_a_recorded_setting_that_repeats_the_config_is_shown_once(tmp_path, stoker):
    for rate in (1, 2):
        with writing(tmp_path / str(rate), {"lr": rate}) as log:
            log.set_entry("settings", {"optimizer": {"lr": rate, "momentum": rate}})
    assert stoker("compare", ".", "--json").json["differing"] == ["lr", "optimizer.momentum"]


@pytest.mark.parametrize("command", ["ls", "compare"])
def test_a_narrow_terminal_cuts_no_number(runs, stoker, monkeypatch, command):
    for name, value in {"COLUMNS": "50", "FORCE_COLOR": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    lines = Text.from_ansi(stoker(command, "runs").out).plain.splitlines()
    assert max(map(len, lines)) <= 50
    assert {"0.4000", "0.3000", "0.2500"} <= {word for line in lines for word in line.split()}


def test_damage_of_any_kind_shows_and_hides_no_other_run(runs, stoker):
    write_damaged(runs / "garbage")
    history = write_run(runs / "cut") / "history.db"
    history.write_bytes(history.read_bytes()[:9000])
    (write_run(runs / "lost") / "history.db").unlink()
    (runs / "lost" / "checkpoints").mkdir()
    edits = {
        "newer": "PRAGMA user_version = 99",
        "edited": "UPDATE run SET json = '[1' WHERE name = 'status'",
        "retyped": "UPDATE run SET json = '3' WHERE name = 'config'",
    }
    for name, sql in edits.items():
        with closing(sqlite3.connect(write_run(runs / name) / "history.db")) as connection:
            connection.executescript(sql)
    states = {run["name"]: run["state"] for run in stoker("ls", "--json").json}
    damaged = dict.fromkeys(["garbage", "cut", "lost", *edits], "damaged")
    assert states == {"a": "finished", "sweep/b": "interrupted", **damaged}
    assert "Upgrade Stoker" in stoker("ls").out
    assert stoker("compare", "runs").words("garbage") == ["garbage", "-", "-", "damaged"]
    for name in damaged:
        shown = stoker("show", name)
        assert (shown.code, shown.out) == (1, "")
        assert name in shown.err


def test_numbered_runs_are_listed_in_order(tmp_path, stoker):
    names = ["3", "lr1e-05", "lr0.0003-a", "lr0.0003-b", "lr0.003-a", "lr0.01", "try-9", "try-10"]
    for name in names:
        write_series(tmp_path / name, [])
    assert [run["name"] for run in stoker("ls", "--json").json] == names


def test_an_empty_folder_says_how_to_make_a_run(stoker):
    assert 'run_dir="runs/first"' in stoker("ls").out
    assert stoker("ls", "--json").json == []


def test_markup_and_control_codes_stay_text(runs, stoker):
    name = write_marked_up(runs, MARKUP + CONTROL)
    for command in (["ls"], ["show", name], ["compare", "runs"], ["ls", "--json"]):
        result = stoker(*command)
        assert MARKUP in result.out
        assert not {"\x1b", "\x07"} & set(result.out)
    assert "\x1b" not in stoker("show", f"{name}x").err


@pytest.mark.parametrize(
    ("arguments", "code", "reason"),
    [
        ("show runs/sweep/c", 1, "Did you mean 'runs/sweep/b'?"),
        ("show nowhere/a", 1, "There is no run 'nowhere/a'"),
        ("show runs", 1, "a folder of 2 runs"),
        ("show runs/a/history.db", 1, "is a file"),
        ("ls nowhere", 1, "does not exist"),
        ("view nowhere", 1, "does not exist"),
        ("compare a nothing", 1, "There is no run 'nothing'"),
        ("report a -o runs", 1, "is a folder"),
        ("report a -o runs/a/history.db", 1, "own history"),
        ("export a -o out.txt", 2, "format"),
        ("export a -o out --format xlsx", 2, "xlsx"),
        ("view --port 70000", 2, "65535"),
        ("show", 2, "RUN"),
    ],
)
def test_mistakes_get_a_reason_and_an_exit_code(runs, stoker, arguments, code, reason):
    result = stoker(*arguments.split())
    assert (result.code, result.out) == (code, "")
    assert reason in result.err


@pytest.mark.parametrize("command", ["view", "report a"])
def test_a_missing_extra_is_named(runs, stoker, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "plotly", None)
    result = stoker(*command.split())
    assert result.code == 1
    assert "'view' extra" in result.err


@pytest.mark.parametrize(
    ("arguments", "read"),
    [
        (["a.csv"], pandas.read_csv),
        (["a.table", "--format", "parquet"], pandas.read_parquet),
        (["a.h5"], pandas.read_hdf),
    ],
)
def test_export(runs, stoker, arguments, read):
    assert stoker("export", "a", "-o", *arguments).code == 0
    assert read(arguments[0])["valid/loss"].dropna().tolist() == [0.9, 0.5, 0.3, 0.4]


def test_version_and_help(stoker):
    assert stoker("--version")[:2] == (0, f"stoker {__version__}\n")
    for command in ("ls", "show", "compare", "export", "report", "view"):
        assert command in stoker("--help").out
        assert stoker(command, "-h").code == 0


def test_a_real_process_needs_neither_torch_nor_unicode(tmp_path):
    folder = write_run(tmp_path / os.fsdecode(b"caf\xc3\xa9 \xff"))
    command = [sys.executable, "-X", "importtime", "-m", "stoker", "show", folder]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not {"torch", "numpy", "plotly"} & imported
    assert "vvv" in result.stdout
