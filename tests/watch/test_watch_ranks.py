"""One `torchrun` job runs this file's scenarios, and the tests read its run folders."""

import contextlib
import json
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from processes import launching
from torch import nn

from stoker import open_run, watch
from stoker._watch import averaging


def train(run, model, optimizer, steps, losses):
    for _ in range(steps):
        loss = model(torch.randn(4, 3)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        run and run.step(loss)


def scenario(name, rank, folder):
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(nn.Linear(3, 1))
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.1), []
    is_watched = name != "unwatched" and not (name == "main_watches" and rank)
    block = watch(model, optimizer, folder / name) if is_watched else contextlib.nullcontext()
    with (
        warnings.catch_warnings(record=True) as caught,
        contextlib.suppress(KeyError),
        block as run,
    ):
        for epoch in range(2):
            if name.startswith("longer"):
                with model.join():
                    train(run, model, optimizer, 3 + 2 * (name == f"longer_{rank}"), losses)
            else:
                train(run, model, optimizer, 3, losses)
            if name == "fails":
                if rank:
                    raise KeyError("broken")
                run.step(5.0)
                break
            if run and not rank:
                run.record({"valid/loss": epoch})
            if run and not (name == "main_ends_epochs" and rank):
                run.end_epoch()
            dist.all_reduce(total := torch.tensor(rank + 1))
            assert total == 3
    weights = model.module.weight.tolist()
    return {"losses": losses, "weights": weights, "warnings": [str(x.message) for x in caught]}


def main(folder):
    dist.init_process_group("gloo")
    rank, seen = dist.get_rank(), {}
    for name in ("unwatched", "even", "main_ends_epochs", "longer_0", "longer_1", "fails"):
        seen[name] = scenario(name, rank, folder)
    averaging.PATIENCE_SECONDS = 0.1
    seen["main_watches"] = scenario("main_watches", rank, folder)
    (folder / f"{rank}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launching.run(folder, 2, __file__, folder)
    return folder, *(json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1))


def test_two_ranks(job):
    folder, first, second = job

    def logged(name, key="batch/loss"):
        return open_run(folder / name).series(key).values.tolist()

    def means(name):
        return [
            (a + b) / 2 for a, b in zip(first[name]["losses"], second[name]["losses"], strict=True)
        ]

    for name in ("even", "main_ends_epochs"):
        assert logged(name) == means(name)
        assert logged(name, "train/loss") == pytest.approx(
            [sum(means(name)[:3]) / 3, sum(means(name)[3:]) / 3]
        )
        assert logged(name, "valid/loss") == [0, 1]
        assert first[name] == first["unwatched"]
        assert second[name] == second["unwatched"]

    long, short = first["longer_0"]["losses"], second["longer_0"]["losses"]
    partners = [*short[:3], *long[3:5], *short[3:], *long[8:]]
    assert logged("longer_0") == [(a + b) / 2 for a, b in zip(long, partners, strict=True)]
    short, long = first["longer_1"]["losses"], second["longer_1"]["losses"]
    partners = [*long[:3], *long[5:8]]
    assert logged("longer_1") == [(a + b) / 2 for a, b in zip(short, partners, strict=True)]
    assert first["longer_0"]["warnings"] == first["longer_1"]["warnings"] == []

    assert logged("fails") == [*means("fails"), 5.0]
    assert "Rank 1 has failed with KeyError: 'broken'" in first["fails"]["warnings"][0]
    assert logged("main_watches") == first["main_watches"]["losses"]
    [warning] = first["main_watches"]["warnings"]
    assert "The ranks [1] have not reported" in warning


def test_without_a_process_group_only_rank_0_writes(tmp_path, monkeypatch):
    model = nn.Linear(3, 1)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with watch(model, torch.optim.SGD(model.parameters()), tmp_path / "a") as run:
        run.step(1.0)
    assert (run.log.last("batch/loss"), list(tmp_path.iterdir())) == (1.0, [])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
