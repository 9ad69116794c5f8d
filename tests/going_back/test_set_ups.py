"""Forks, replays and going back, with ranks, shards, object storage and the other options."""

import shutil

import pytest
import torch
import torch.distributed as dist
from going_back.scripts import build
from going_back.test_rewinder import GoBack
from interruptions import files_in, saved_steps
from storage.stores import Watched, result
from toys import loader, network, points

import stoker
from benchmarks.trials import exit_code, make_loop, make_parts, outcome, two_ranks
from stoker.evaluation import Classification
from stoker.extensions import Checkpoint

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


def on_two_ranks(folder, kind, sharded):
    def script(name, *extensions, **options):
        return make_loop(make_parts(kind, sharded), folder / name, extensions, **options)

    with two_ranks(0, folder):
        log = script("a").run(3)
        step = log.status["iterations_done"] // 2
        assert step not in saved_steps(folder / "a")
        script("b", fork=(folder / "a", step)).run(3)
        script("c", GoBack(2, step, in_memory=True)).run(3)
        batch = stoker.replay(loop := script("a"), step)
        own = loop.algorithm.process_batch(batch)[0].item(), len(batch[1])
        dist.all_gather_object(both := [None, None], own)
        loss = sum(value * count for value, count in both) / sum(count for _, count in both)
        assert loss == points(log, "batch/loss")[step]
        loop = script("d", fork=(folder / "a", step))
        loop.algorithm.model.register_forward_hook(lambda *given: given[2] * (1 + dist.get_rank()))
        with pytest.raises(stoker.ResumeError, match="come out otherwise"):
            loop.run(3)
        dist.barrier()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "sharded"), [("workers", False), ("augmented", True)])
def test_two_ranks(tmp_path, kind, sharded):
    assert exit_code(on_two_ranks, tmp_path, kind, sharded) == 0
    for name in "bc":
        assert outcome(tmp_path / name) == outcome(tmp_path / "a"), name
    assert not (tmp_path / "d").exists()


def two_optimizers(model):
    pair = [
        torch.optim.SGD(model[0].parameters(), 0.1, 0.9),
        torch.optim.Adam(model[1:].parameters()),
    ]
    return {"optimizer": pair, "scheduler": torch.optim.lr_scheduler.ExponentialLR(pair[1], 0.9)}


def schedule_free(model):
    schedulefree = pytest.importorskip("schedulefree")
    return {"optimizer": schedulefree.AdamWScheduleFree(model.parameters(), 0.05)}


def frozen(model):
    model[0].requires_grad_(False)
    return {"saving": {"trainable_only": True, "background": True}}


OPTIONS = {
    "accumulate": lambda _: {"accumulate": 2, "micro_batch_size": 4},
    "two optimizers": two_optimizers,
    "schedule-free": schedule_free,
    "fp16": lambda _: {"precision": "fp16"},
    "tune": lambda _: {"tune": True},
    "frozen, in the background": frozen,
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(tmp_path, name):
    def script(run_dir, **more):
        stoker.seed_everything(0)
        model = network()
        options = {"optimizer": torch.optim.Adam(model.parameters(), 0.02)} | OPTIONS[name](model)
        saving = Checkpoint(2, **options.pop("saving", {}))
        pipeline = stoker.Pipeline(model, Classification(3))
        algorithm = stoker.GradientDescent(pipeline, device="cpu", **options)
        more |= {"extensions": [saving], "progress": False, "doctor": False}
        return stoker.make_loop(algorithm, loader(shuffle=True), run_dir=tmp_path / run_dir, **more)

    losses = points(script("a").run(3), "batch/loss")
    script("b", fork=(tmp_path / "a", 2)).run(3)
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")
    batch = stoker.replay(loop := script("a"), last := len(losses))
    assert loop.algorithm.process_batch(batch)[0].item() == losses[last]


class TestObjectStorage:
    PARENT, CHILD = "watched://key:secret@bucket/a", "watched://bucket/b"

    @pytest.fixture(autouse=True)
    def _own_cache(self, tmp_path, monkeypatch):
        monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("stoker._text._secrets", {})
        monkeypatch.chdir(tmp_path)
        Watched.reset()

    def test_a_parent_at_an_address(self, tmp_path):
        parent = self.PARENT.replace("key:secret@", "")
        losses = points(build(parent).run(5), "batch/loss")
        shutil.rmtree(tmp_path / "cache")
        before = Watched.contents()
        for step in (3, 17):
            build(child := tmp_path / f"{step}", fork=(self.PARENT, step)).run(5)
            assert outcome(child) == result(parent)
            assert not any(b"secret" in data for data in files_in(child).values())
        batch = stoker.replay(loop := build(parent), 18)
        assert loop.algorithm.process_batch(batch)[0].item() == losses[18]
        assert Watched.contents() == before

    def test_a_child_at_an_address_may_lose_its_machine_at_any_upload(self, tmp_path):
        build(parent := tmp_path / "a").run(2)
        build(self.CHILD, fork=(parent, 7), lr=0.005).run(steps=8)
        expected, states = result(self.CHILD), Watched.states
        # Only a history or a manifest changes what another machine makes of the address.
        kinds = {
            tuple(sorted(x for x in state if x.endswith((".db", "manifest.json")))): state
            for state in states
        }
        assert len(kinds) > 3
        for state in kinds.values():
            Watched.reset(state)
            shutil.rmtree(tmp_path / "cache")
            build(self.CHILD, fork=(parent, 7), lr=0.005).run(steps=8)
            assert result(self.CHILD) == expected

    def test_kept_checkpoints_stay_at_the_address_and_abandoned_ones_go(self, tmp_path):
        seen = []

        class Looking(GoBack):
            __module__ = GoBack.__module__

            def on_resumption(self):
                seen.append(Watched.steps())

        back = Looking(4, 9, in_memory=False)
        build(self.CHILD, extensions=[back, Checkpoint(1, keep_every=4)]).run(2)
        assert seen == [[4], [4]]
        shutil.rmtree(tmp_path / "cache")
        build(self.CHILD, extensions=[Checkpoint(1, keep_every=4)]).run(3)
        assert Watched.steps() == [4, 8, 12, 15]
