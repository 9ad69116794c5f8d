"""Sharded checkpoints, the meta device and plain weights, without other ranks."""

import copy
import json
import shutil
import socket

import pytest
import torch
import torch.distributed as dist
from fixtures.write_format_3 import FOLDER, STOP, make_loop, make_model, results
from safetensors.torch import load_file, save_file
from torch import nn
from typer.testing import CliRunner

import stoker
from stoker._cli.commands import app
from stoker._compat import fsdp
from stoker._parallel import ranks
from stoker._parallel.shard_model import _default_blocks

UNBROKEN = json.loads((FOLDER / "unbroken.json").read_text())


@pytest.fixture
def run_dir(tmp_path):
    return shutil.copytree(FOLDER / "run", tmp_path / "run")


def test_format_3_opens_whole(run_dir):
    losses = stoker.open_run(run_dir).series("batch/loss").values.tolist()
    assert losses == UNBROKEN["losses"][:STOP]
    files = sorted((run_dir / f"checkpoints/step-{STOP:08}").glob("shard-*"))
    stoker.load_weights(model := make_model(), run_dir)
    assert model[0].weight.equal(torch.cat([load_file(file)["model:0.weight"] for file in files]))


def test_format_3_resumes_to_the_unbroken_run(run_dir):
    with pytest.warns(stoker.StokerWarning, match="number of processes: was 2, is now 1"):
        found = results(make_loop(run_dir, seed=1))
    for key, values in UNBROKEN.items():
        assert found[key] == pytest.approx(values, rel=1e-4, abs=1e-6), key


def test_the_command_leaves_out_frozen_weights_and_says_so(tmp_path):
    run, file = (
        shutil.copytree(FOLDER.with_name("format-2") / "run", tmp_path / "a"),
        tmp_path / "w",
    )
    result = CliRunner().invoke(app, ["weights", str(run), "-o", str(file)])
    assert "1 frozen" in result.output
    assert load_file(file).keys() == {"2.weight", "2.bias"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--which", "5"], "no checkpoint of step 5"),
        (["--which", "newest"], "last, best or a step"),
        (["--source", "SWA"], "no weights of 'SWA'"),
        (
            ["-o", "run/checkpoints/step-00000006/state.safetensors"],
            "inside the run's checkpoint folder",
        ),
    ],
)
def test_the_command_refuses(run_dir, monkeypatch, options, words):
    monkeypatch.chdir(run_dir.parent)
    result = CliRunner().invoke(app, ["weights", "run", "-o", "out", *options])
    assert words in f"{result.exception} {result.output}"
    assert not (run_dir.parent / "out").exists()


def test_a_hugging_face_model_comes_from_the_meta_device(tmp_path):
    """Its rotary embedding has a buffer that no file holds."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True)
    (saved := LlamaForCausalLM(config)).save_pretrained(tmp_path, max_shard_size="1KB")
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    assert _default_blocks(model) == list(model.model.layers)
    stoker.load_weights(stoker.shard_model(model), tmp_path)
    words = torch.arange(9)[None]
    assert model(words).logits.equal(saved(words).logits)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    with torch.device("meta"):
        below = type(model.base_model)(config)
    stoker.load_weights(below, tmp_path)
    assert below(words)[0].equal(saved.base_model(words)[0])


def test_a_buffer_that_nothing_computes_is_named(tmp_path):
    with torch.device("meta"):
        model = nn.Linear(2, 2)
        model.register_buffer("positions", torch.arange(2), persistent=False)
    save_file(nn.Linear(2, 2).state_dict(), tmp_path / "weights.safetensors")
    stoker.load_weights(model, tmp_path / "weights.safetensors")
    with pytest.raises(stoker.StokerError, match="'positions' has no values"):
        stoker.predict(model, torch.ones(1, 2))
    model.positions = torch.arange(2)
    assert stoker.predict(model, torch.ones(1, 2)).isfinite().all()


def test_plain_weights_must_fit(tmp_path):
    model, file = nn.Linear(2, 3), tmp_path / "model.safetensors"
    before = model.weight.clone()
    save_file({"weight": torch.ones(2, 3)}, file)
    with pytest.raises(ValueError, match=r"bias is missing, weight is \(2, 3\) there"):
        stoker.load_weights(model, tmp_path)
    assert model.weight.equal(before)
    save_file({"weight": torch.ones(3, 2), "bias": torch.ones(3), "more": torch.ones(1)}, file)
    with pytest.warns(stoker.StokerWarning, match="no place for more"):
        stoker.load_weights(model, tmp_path)
    assert model.weight.eq(1).all()
    with pytest.raises(ValueError, match="is not a run folder"):
        stoker.load_weights(model, tmp_path, "best")
    file.write_bytes(b"no safetensors")
    with pytest.raises(ValueError, match="cannot be read"):
        stoker.load_weights(model, tmp_path)


def test_one_process_keeps_the_model_and_checks_the_arguments():
    model = make_model()
    weight = model[0].weight
    assert stoker.shard_model(model, [model[0]], replicas=2) is model
    assert model[0].weight is weight
    for blocks in (nn.Conv1d, [nn.Linear(1, 1)], "0"):
        with pytest.raises(ValueError, match="modules within the model"):
            stoker.shard_model(model, blocks)


def test_blocks_that_share_a_weight_stay_together():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    model[2].weight = model[0].weight
    assert _default_blocks(model) == [model[1]]


def test_a_batch_norm_keeps_the_class_that_can_be_synchronised():
    assert _default_blocks(nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))) == []


def test_what_fsdp_keeps_to_itself_is_still_there(monkeypatch):
    """The canary of `_compat.fsdp`, on a group of one rank."""
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    monkeypatch.setattr(ranks, "_has_joined", False)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model, batches = make_model(), [(torch.eye(4), torch.tensor([0, 1, 1, 0]))]
        whole = copy.deepcopy(model)
        fully_shard([model[0], model[1]])
        fully_shard(model)
        inner, root = fsdp.units_of(model)
        assert (inner.modules, root.parameters) == ([model[0], model[1]], [*model[2].parameters()])
        assert (root.mesh.size(), root.divisor, root.gathered()) == (1, None, [None, None])
        average = stoker.extensions.EMA(0, model)
        for each, used in ((model, [average]), (whole, [])):
            pipeline = stoker.Pipeline(each, stoker.evaluation.Classification(2))
            optimizer = torch.optim.SGD(each.parameters(), 0.1)
            algorithm = stoker.GradientDescent(pipeline, optimizer, clip_norm=0.1, device="cpu")
            stoker.MainLoop(algorithm, batches, used).run(2)
        assert [type(each) for each in root.gathered()] == [nn.Parameter] * 2
        assert fsdp.own_class(average.module) is nn.Sequential
        torch.testing.assert_close(
            stoker.predict(average.module, torch.eye(4)), whole(torch.eye(4))
        )
    finally:
        dist.destroy_process_group()
