"""The range test, against a hand-written one."""

import itertools
import json
import math

import numpy as np
import pytest
import torch
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import launching
from torch import nn
from torch.utils.data import DataLoader

import stoker
from stoker import GradientDescent, Pipeline, StokerError, StokerWarning, find_lr
from stoker._api.range_curve import RangeTest, has_diverged
from stoker.evaluation import Classification

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


def plain(optimizer=torch.optim.Adam, kind=GradientDescent, lr=1e-3, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3))
    groups = [{"params": model[0].parameters(), "lr": lr / 2}, {"params": model[2].parameters()}]
    return kind(Pipeline(model, Classification(3)), optimizer(groups, lr), device="cpu", **options)


def by_hand(rates, data, clip=None):
    algorithm, losses = plain(), []
    for rate, (x, y) in zip(rates, itertools.cycle(data), strict=False):
        first, second = algorithm.optimizer.param_groups
        first["lr"], second["lr"] = rate / 2, rate
        algorithm.optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(algorithm.model(x), y)).backward()
        if clip:
            nn.utils.clip_grad_norm_(algorithm.model.parameters(), clip)
        algorithm.optimizer.step()
        losses.append(loss.item())
    return losses


class OwnStep(GradientDescent):
    def process_batch(self, batch):
        return super().process_batch(batch)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (32, {}),
        (32, {"clip_norm": 0.1}),
        (32, {"micro_batch_size": 12}),
        (16, {"accumulate": 2}),
        (16, {"accumulate": 2, "kind": OwnStep}),
    ],
)
def test_the_curve_is_a_hand_written_range_tests(size, options):
    found = find_lr(plain(**options), toys.loader(320, size), steps=60, end=100)
    expected = by_hand(found.rates, toys.loader(320, 32), options.get("clip_norm"))
    assert found.rates == pytest.approx(np.geomspace(1e-6, 100, 60)[: len(found.rates)])
    assert found.losses[:45] == pytest.approx(expected[:45], rel=1e-3)
    assert 0.01 < found.suggestion < 1


def test_training_afterwards_is_the_same_bit_for_bit():
    def run(search):
        algorithm, generator = toys.descent(), torch.Generator().manual_seed(0)
        algorithm.scheduler = torch.optim.lr_scheduler.ExponentialLR(algorithm.optimizer, 0.9)
        data = toys.loader(320, 32, shuffle=True, generator=generator)
        for epochs in (1, 2):  # The second search meets an optimizer that has state.
            if search:
                find_lr(algorithm, data, steps=40, end=1000)
            stoker.fit(algorithm, data, epochs=epochs, progress=False, doctor=False)
        return algorithm.model

    assert toys.same_weights(run(True), run(False))


def test_the_suggestion_trains_well_and_the_doctor_is_silent(capsys):
    data = toys.loader(640, 32, shuffle=True)
    algorithm = plain()
    found = find_lr(algorithm, data)
    assert capsys.readouterr() == ("", "")
    log = stoker.fit(plain(lr=found.suggestion), data, epochs=5, progress=False)
    assert not [each for each in log.findings if each.severity != "note"]
    assert log.last("train/metric/accuracy") > 0.9
    curve, _, mark = found.plot().data
    assert list(curve.x) == list(found.rates[: len(curve.x)])
    assert mark.x == (found.suggestion,)


def test_a_batch_that_weighs_nothing_is_left_out():
    batches = list(toys.loader(320, 32))
    ignored = (batches[0][0], torch.full((32,), -100))
    found = find_lr(plain(), [*batches[:3], ignored, None, *batches[3:]], steps=40)
    assert found.losses.tolist() == find_lr(plain(), batches, steps=40).losses.tolist()


def test_batches_shrink_when_memory_runs_out():
    def limit(module, inputs):
        if len(inputs[0]) > 8:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    algorithm, data = plain(micro_batch_size="auto"), toys.loader(320, 32)
    algorithm.model.register_forward_pre_hook(limit)
    found = find_lr(algorithm, data, steps=40)
    assert found.losses[:30] == pytest.approx(by_hand(found.rates, data)[:30], rel=1e-3)


def test_a_doubtful_result_comes_with_its_reason():
    x, y = toys.dataset(3200).tensors
    with pytest.warns(StokerWarning, match="did not fall at any learning rate"):
        assert find_lr(plain(), toys.loader(3200, 32), end=1e-5, steps=30).suggestion is None
    with pytest.warns(StokerWarning, match="still falling at the highest learning rate"):
        assert find_lr(plain(), toys.loader(320, 32), start=1e-3, end=0.05, steps=30).suggestion
    with pytest.warns(StokerWarning, match="loss was nan at a learning rate of 1e-06"):
        found = find_lr(plain(), [(x * math.nan, y)])
    assert found.suggestion is None
    assert len(found.plot().data) == 2


def test_neither_a_corrupt_batch_nor_too_high_a_start_passes_for_the_curve():
    data = list(toys.loader(960, 32))
    corrupt = [*data[:15], (data[0][0] * math.nan, data[0][1]), *data[15:]]
    found = find_lr(algorithm := plain(on_nonfinite="skip"), corrupt, steps=30)
    assert found.losses[:20] == pytest.approx(by_hand(found.rates, data)[:20], rel=1e-4)
    assert toys.same_weights(algorithm.model, plain().model)
    with pytest.warns(StokerWarning, match="had not risen before.*corrupt batch"):
        find_lr(plain(), corrupt, steps=20)
    losses = np.array([1.0, *np.geomspace(1e4, 10, 29)])
    found = RangeTest(np.geomspace(1, 100, 30), losses)
    assert found.suggestion is None
    assert "was 1e+04 at a learning rate of 1.2 already" in found.doubt


def test_what_it_cannot_do_is_refused_with_the_cause(tmp_path):
    writes = plain()
    writes.model.register_forward_hook(lambda *_: (tmp_path / "note").touch())
    data, before = toys.loader(), toys.weights(writes.model)
    for message, algorithm, train, options in [
        ("takes an Algorithm", plain().model, data, {}),
        ("needs one GradientDescent", toys.Echo(), data, {}),
        ("no learning rate", plain(lambda g, lr: torch.optim.LBFGS(g[0]["params"])), data, {}),
        ("Wrap a dataset", plain(), toys.dataset(), {}),
        ("read only once", plain(), iter(data), {}),
        ("is empty", plain(), DataLoader(toys.dataset(3), 8, drop_last=True), {}),
        ("0 < start < end", plain(), data, {"start": 1, "end": 0.1}),
        ("at least 20", plain(), data, {"steps": 3}),
        ("cannot be undone", writes, data, {}),
    ]:
        with pytest.raises(StokerError, match=message):
            find_lr(algorithm, train, **options)
    assert toys.same_weights(writes.model, before)
    assert not list(tmp_path.iterdir())


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(50, 95), st.floats(-50, 50), st.floats(0.01, 100), st.integers(12, 35))
def test_the_lowest_point_is_found_at_any_offset_and_past_a_bad_batch(lowest, offset, scale, bad):
    rates, places = np.geomspace(1e-6, 10, 120), np.arange(120)
    curve = np.where(places < lowest, -np.exp((places - lowest) / 8), (places - lowest) / 8 - 1)
    losses = offset + scale * (curve + np.random.default_rng(0).normal(0, 0.02, 120))
    losses[bad] += 1000 * scale
    end = next((n for n in range(1, 120) if has_diverged(losses[:n].tolist())), 120)
    assert end > lowest
    found = RangeTest(rates[:end], losses[:end])
    assert 1 / 1.5 < found.suggestion / (rates[lowest] / 10) < 1.5


def test_all_ranks_get_the_curve_of_the_whole_batch(tmp_path):
    (script := tmp_path / "search.py").write_text(
        "import json, os, sys, torch, stoker, toys\n"
        "from going_back.test_find_lr import plain\n"
        "algorithm, rank = plain(), int(os.environ['RANK'])\n"
        "algorithm.model[0].weight.data += rank\n"
        "found = stoker.find_lr(algorithm, toys.loader(320, 32), steps=40)\n"
        "json.dump(found.losses.tolist(), open(f'{sys.argv[1]}/{rank}.json', 'w'))\n"
    )
    launching.run(tmp_path, 2, script, tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    expected = by_hand(np.geomspace(1e-6, 10, 40), toys.loader(320, 32))
    assert first[:30] == pytest.approx(expected[:30], rel=1e-3)
