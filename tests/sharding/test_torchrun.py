"""Real ranks with a sharded model give one process's numbers. Three launches serve all tests."""

import functools
import json
import os
import shutil

import pytest
import torch
from processes import launching
from safetensors.torch import load_file, save_file
from sharding import jobs
from typer.testing import CliRunner

import stoker
from stoker._cli.commands import app

pytestmark = pytest.mark.timeout(600)
# Later launches resume what earlier ones have saved. The last scenario of two ranks kills one.
SCENARIOS = {
    2: "numbers:fsdp numbers:tp saves:fsdp resumes:fsdp:whole doctor:fsdp:20 refusals:fsdp "
    "model_loss:fsdp low_precision:fsdp full_disk:fsdp interrupted:fsdp "
    "failing_callback:fsdp dies:fsdp",
    3: "numbers:fsdp resumes:fsdp:fsdp loads:fsdp shares:fsdp own_data:fsdp",
    4: "numbers:2d saves:2d resumes:2d:fsdp resumes:hybrid:2d interrupted:2d loads:2d "
    "unseeded:hybrid doctor:hybrid:4",
}
LAYOUTS = [(2, "fsdp"), (2, "tp"), (3, "fsdp"), (4, "2d")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharding")
    jobs.full_run(jobs.build("whole"), folder / "saved-whole", epochs=1)
    write_pretrained(folder / "pretrained")
    for count, names in SCENARIOS.items():
        options = (*launching.ONE_MACHINE, f"--nproc-per-node={count}")
        with launching.agent(folder, names.split(), *options, worker="sharding.worker") as finish:
            status, output = finish()
        assert (status != 0 and "SIGKILL" in output) if count == 2 else status == 0, output[:6000]
    return folder


@pytest.fixture
def seen(folder):
    def read(scenario, count, *, warnings=False):
        pairs = launching.results(folder, scenario.replace(":", "_"), count)
        return [pair[warnings] for pair in pairs]

    return read


@functools.cache
def alone(job):
    return jobs.JOBS[job]("whole")


@functools.cache
def unbroken():
    return jobs.full_run(jobs.build("whole"))


def pretrained():
    return {name: 0.5 * tensor for name, tensor in jobs.build("whole").state_dict().items()}


def write_pretrained(folder):
    """As Hugging Face writes it: several files with an index, and a tied weight only once."""
    folder.mkdir()
    weights = {name: x for name, x in pretrained().items() if name != "head.weight"}
    places = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(weights)}
    for file in set(places.values()):
        save_file({name: weights[name] for name in places if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def assert_same(found, expected, tolerance=1e-7):
    parts = [key for key in expected if key not in ("check", "findings")]
    found, expected = ({key: result[key] for key in parts} for result in (found, expected))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize(
    ("count", "layout", "job"), [(n, x, job) for n, x in LAYOUTS for job in jobs.jobs_for(n)]
)
def test_one_process_has_the_same_numbers(seen, count, layout, job):
    main, *others = seen(f"numbers:{layout}", count)
    for rank in others if job == "everything" else ():  # Only the main rank logs these.
        logged = main[job]["history"].items()
        rank[job]["history"] |= {key: x for key, x in logged if key.startswith("weights/")}
    for rank in (main, *others):
        if job == "bf16":
            losses = [result["history"]["batch/loss"] for result in (rank[job], alone(job))]
            assert losses[0] == pytest.approx(losses[1], rel=0.03)
            assert losses[0] != pytest.approx(alone("skip")["history"]["batch/loss"], rel=1e-5)
        else:
            assert_same(rank[job], alone(job))
    assert seen(f"numbers:{layout}", count, warnings=True) == [[]] * count


def test_the_jobs_reach_what_they_are_for():
    assert alone("everything")["history"]["valid/metric/count"] == [8]
    assert alone("skip")["history"]["batch/skipped"] == [1]
    assert alone("no weight")["history"]["batch/skipped"] == [1]
    weights, first = alone("everything")["weights"], jobs.build("whole").state_dict()
    assert weights["model.unused.weight"].equal(first["unused.weight"])
    assert not weights["model.experts.1.weight"].equal(first["experts.1.weight"])


def test_a_models_own_loss_is_measured_by_all_ranks(seen, tmp_path):
    expected = jobs.own_loss_run("whole", tmp_path)
    for rank in seen("model_loss:fsdp", 2):
        assert_same(rank, expected)
    assert seen("model_loss:fsdp", 2, warnings=True) == [[], []]


def test_a_rank_without_data_scores_nothing(seen):
    for rank in seen("own_data:fsdp", 3):
        assert_same(rank, alone("scores"))


def test_unseeded_ranks_start_from_the_main_ones_weights(seen):
    for rank in seen("unseeded:hybrid", 4):
        assert_same(rank, jobs.build("whole").state_dict(), 0)


def test_weights_can_be_gathered_in_bf16(seen):
    for rank in seen("low_precision:fsdp", 2):
        assert (rank["gathered"], rank["kept"]) == ({torch.bfloat16}, torch.float32)
        expected = alone("bf16")["history"]["batch/loss"]
        assert rank["history"]["batch/loss"] == pytest.approx(expected, rel=0.05)


def test_no_rank_holds_the_whole_model(seen):
    ranks, total = seen("shares:fsdp", 3), sum(p.numel() for p in jobs.Model().parameters())
    assert [rank["blocks at once"] for rank in ranks] == [1, 1, 1]
    assert sum(rank["held"] for rank in ranks) == total
    assert ranks[0]["units"] == ["FSDPBlock", "FSDPBlock", "FSDPModel"]


@pytest.mark.parametrize(("count", "layout"), [(2, "fsdp"), (4, "2d")])
def test_a_signal_to_one_rank_resumes_bit_for_bit(seen, folder, count, layout):
    for rank in seen(f"interrupted:{layout}", count):
        assert rank["stopped"]["state"] == "interrupted"
        assert 3 <= rank["stopped"]["iterations_done"] < 6
        assert_same(rank["resumed"], rank["unbroken"], 0)
        assert rank["resumed"]["check"] == "exact"
    assert seen(f"interrupted:{layout}", count, warnings=True) == [[]] * count
    files = (folder / f"broken-{layout}/checkpoints/step-00000006").glob("*.safetensors")
    names = {name for file in files for name in load_file(file)}
    assert any("blocks.1.up.weight" in name for name in names)
    assert not any("blocks.0" in name for name in names)
    model = jobs.build("whole", frozen=True)
    stoker.load_weights(model, folder / f"broken-{layout}", source="EMA")
    assert_same(model.state_dict(), rank["resumed"]["average"], 0)
    with torch.no_grad():
        model.blocks[0].up.weight[-1, -1] += 1
    with pytest.raises(ValueError, match="blocks.0.up.weight"):
        stoker.load_weights(model, folder / f"broken-{layout}")


@pytest.mark.parametrize(
    ("count", "scenario"), [(2, "fsdp:whole"), (3, "fsdp:fsdp"), (4, "2d:fsdp"), (4, "hybrid:2d")]
)
def test_a_run_goes_on_with_other_ranks(seen, count, scenario):
    for rank in seen(f"resumes:{scenario}", count):
        assert_same(rank, unbroken())
        assert rank["check"] == "unchecked"


@pytest.mark.parametrize("origin", ["saved-fsdp", "saved-2d", "killed"])
@pytest.mark.filterwarnings("ignore:(?s).*number of processes")
def test_a_run_goes_on_in_one_process(folder, tmp_path, origin):
    run = shutil.copytree(folder / origin, tmp_path / "run")
    assert_same(jobs.full_run(jobs.build("whole"), run), unbroken())
    assert not list((run / "checkpoints").glob(".*"))


def test_a_rank_that_dies_while_it_saves_publishes_nothing(folder):
    assert max(os.listdir(folder / "killed/checkpoints")) == "step-00000003"


@pytest.mark.parametrize(("count", "layout"), [(3, "fsdp"), (4, "2d")])
def test_a_meta_model_gets_its_weights(seen, folder, count, layout):
    for source in ("pretrained", "saved-whole", "saved-fsdp"):
        stoker.load_weights(model := jobs.build("whole", device="meta"), folder / source)
        expected = pretrained() if source == "pretrained" else jobs.weights_of(model)
        for rank in seen(f"loads:{layout}", count):
            assert_same(rank[source], expected, 0)
    batches = torch.utils.data.DataLoader(jobs.examples(), 7)
    stoker.MainLoop(jobs.descent(model), batches).run(steps=1)
    for rank in seen(f"loads:{layout}", count):
        assert_same(rank["trained"], model.state_dict())
        assert "was built on the meta device" in rank["empty"]


@pytest.mark.parametrize("layout", ["fsdp", "2d"])
@pytest.mark.parametrize("options", [[], ["--which", "2", "--source", "EMA"], ["--which", "best"]])
def test_the_command_joins_the_shards(folder, tmp_path, layout, options):
    for name in ("whole", layout):
        arguments = ["weights", str(folder / f"saved-{name}"), "-o", str(tmp_path / name)]
        assert CliRunner().invoke(app, [*arguments, *options]).exit_code == 0
    assert_same(joined := load_file(tmp_path / layout), load_file(tmp_path / "whole"))
    jobs.build("whole").load_state_dict(joined)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_files_are_listed_and_pytorch_reads_them(folder, tmp_path):
    import torch.distributed.checkpoint as dcp

    path = folder / "saved-2d/checkpoints/step-00000003"
    manifest = json.loads((path / "manifest.json").read_text())
    shards = {f"shard-0000{rank}.safetensors" for rank in range(4)}
    assert manifest["sha256"].keys() == shards | {"state.json", "state.safetensors"}
    assert (set(os.listdir(path)) - manifest["sha256"].keys()) == {"manifest.json"}
    assert manifest["format"] == 3
    expected = load_file(folder / "saved-whole/checkpoints/step-00000003/model.safetensors")
    state = {f"model:{k}": torch.zeros_like(x) for k, x in expected.items() if "blocks" in k}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(path)), no_dist=True)
    assert_same({f"model:{name}": x for name, x in expected.items()}, state)


def test_a_damaged_shard_is_passed_over(folder, tmp_path):
    run = shutil.copytree(folder / "saved-fsdp", tmp_path / "run")
    file = run / "checkpoints/step-00000003/shard-00001.safetensors"
    file.write_bytes((data := file.read_bytes())[:-1] + bytes([data[-1] ^ 1]))
    with pytest.warns(stoker.StokerWarning, match="shard-00001.*Using step-00000002"):
        stoker.load_weights(jobs.build("whole"), run)


def test_a_full_disk_on_one_rank_reaches_all(seen, folder):
    ranks = seen("full_disk:fsdp", 2)
    assert all("No space left" in rank["error"] for rank in ranks)
    assert any("continues without this checkpoint" in text for text in ranks[0]["warned"])
    assert os.listdir(folder / "full/checkpoints") == ["step-00000004"]


def test_an_error_in_a_callback_loses_no_step(seen):
    for rank in seen("failing_callback:fsdp", 2):
        assert "Stoker saved step 3" in rank["error"]
        assert_same(rank["resumed"], unbroken())


def test_the_doctor_says_what_it_could_not_check(seen):
    main, _ = seen("doctor:fsdp:20", 2)
    assert "replica-drift" not in main["findings"]
    assert "the model is sharded" in (note := main["findings"]["could-not-check"])
    assert "weights_check" in note
    assert note.count("bad-targets") == 1
    assert "not-optimized" not in note
    assert "failed" not in note
    assert "activations/blocks.0.up/std" in main["keys"]
    drift = seen("doctor:hybrid:4", 4)[0]["findings"]["replica-drift"]
    assert "Rank 3 has different values of `blocks.1.norm.weight` than rank 1" in drift


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("nan", "the loss (nan) is NaN or inf"),
        ("nan gradient", "the gradient of 'blocks.0.down.bias' is NaN or inf"),
        ("local", "One rank cannot do this alone"),
        ("tune", "tune=True does not work"),
        ("auto", "Give a number"),
        ("fp16", "Use 'bf16'"),
        ("stale", "Build the optimizer after"),
        ("closure", "calls a closure"),
        ("other model", "built different models"),
        ("other block", "must run the same sharded blocks"),
        ("twice", "sharded already"),
        ("replicas", "must divide"),
        ("peers", "Seed all ranks alike"),
        ("other data", "received different data"),
    ],
)
def test_refusals_reach_every_rank(seen, case, words):
    for rank in seen("refusals:fsdp", 2):
        assert words in rank[case]


def test_a_pass_on_the_main_rank_alone_is_refused(seen):
    assert "main_process_only" in seen("refusals:fsdp", 2)[0]["alone"]
