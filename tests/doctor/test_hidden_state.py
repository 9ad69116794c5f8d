"""Wherever a step keeps its state, watching leaves the weights of a hand-written loop."""

import functools
import logging
import sys
import threading

import numpy as np
import pytest
import torch
import toys
from doctor.hidden_state import REFUSED, RESTORED, module_first_imported_in_the_step
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from stoker import GradientDescent, Pipeline, examine, fit, seed_everything
from stoker._probing.sandbox import Sandbox
from stoker.evaluation import Classification
from stoker.extensions import ActivationMonitor, Checkpoint, Doctor

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
STATES = RESTORED | REFUSED
STEPS = 52  # The doctor looks before the first step, at step 50, and at the last.


@pytest.fixture(autouse=True)
def _own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


class Drifting(nn.Module):
    def __init__(self, draw, net=None):
        super().__init__()
        self.draw = draw
        self.net = net or nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3))

    def forward(self, x):
        return self.net(x + 0.01 * float(self.draw()))


def by_hand(model, batches, steps=STEPS):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for x, y in (batches * steps)[:steps]:
        optimizer.zero_grad()
        device = next(model.parameters()).device
        F.cross_entropy(model(x.to(device)), y.to(device)).backward()
        optimizer.step()
    return model


def descent(model, evaluator=None, **options):
    pipeline = Pipeline(model, evaluator or Classification(3))
    return GradientDescent(pipeline, torch.optim.SGD(model.parameters(), 0.05), **options)


def train(model, data, steps=STEPS, **options):
    return fit(descent(model, device="cpu"), data, steps=steps, progress=False, **options)


def drifting(make, folder, net=lambda: None):
    seed_everything(0)
    return Drifting(make(folder), net())


def unchecked(log):
    return "\n".join(one.message for one in log.findings if one.code == "could-not-check")


@pytest.fixture(scope="module")
def batches():
    return list(toys.loader())


@pytest.mark.parametrize("name", STATES)
def test_state_in_a_model(name, batches, tmp_path):
    expected = by_hand(drifting(STATES[name], tmp_path), batches)
    train(plain := drifting(STATES[name], tmp_path), batches, doctor=False)
    log = train(watched := drifting(STATES[name], tmp_path), batches)
    assert toys.same_weights(plain, expected)
    assert toys.same_weights(watched, expected)
    assert watched.draw() == expected.draw() or name == "cached_random_number"
    assert all(one.severity == "note" for one in log.findings)
    if name in RESTORED:
        assert not unchecked(log)
    else:
        assert "could not check batch-mixing: an extra pass is not safe" in unchecked(log)


def test_a_first_import_is_left_to_the_real_step(batches, tmp_path):
    build = functools.partial(drifting, module_first_imported_in_the_step, tmp_path)
    assert "for the first time" in examine(descent(build()), batches).unchecked["no-gradient"]
    assert not unchecked(train(watched := build(), batches))
    assert toys.same_weights(watched, by_hand(build(), batches))


def test_the_reason_names_the_object(batches, tmp_path):
    model = drifting(REFUSED["generator"], tmp_path)
    reason = examine(descent(model), batches).unchecked["batch-mixing"]
    assert "`GradientDescent.pipeline.model.draw.numbers` (generator)" in reason


@pytest.mark.parametrize("thorough", [False, True])
def test_findings_from_a_real_step_survive_a_crash_in_it(thorough, batches, tmp_path):
    def run(folder, *extensions):
        model = drifting(REFUSED["generator"], tmp_path)
        model.net.append(nn.Softmax(1))
        extensions = [Checkpoint(before_epoch=True), *extensions, Doctor(thorough)]
        return train(model, batches, 3, run_dir=tmp_path / folder, extensions=extensions).findings

    with pytest.raises(ZeroDivisionError):
        run("broken", toys.on(after_batch=lambda *_: 1 / 0))
    whole = run("whole")
    assert [(one.code, one.step) for one in whole] == [
        ("double-activation", 1),
        ("could-not-check", 1),
    ]
    assert run("broken") == whole


def test_what_the_step_never_uses_stops_no_check(batches, tmp_path):
    model = toys.network()
    model.spare = [make(tmp_path) for make in REFUSED.values()]
    assert examine(descent(model), batches).unchecked == {}


class Noisy(Dataset):
    def __init__(self, draw):
        self.data, self.draw = toys.dataset(16), draw

    def __len__(self):
        return 16

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + 0.001 * float(self.draw()), y


def in_a_dataset(draw):
    return DataLoader(Noisy(draw), 8)


def in_a_collator(draw):
    def collate(examples):
        x, y = torch.utils.data.default_collate(examples)
        return x + 0.01 * float(draw()), y

    return DataLoader(toys.dataset(16), 8, collate_fn=collate)


@pytest.mark.parametrize("name", STATES)
@pytest.mark.parametrize("holder", [in_a_dataset, in_a_collator])
def test_state_in_the_data(name, holder, tmp_path):
    def weights(look):
        seed_everything(0)
        model, data = nn.Linear(6, 3), holder(STATES[name](tmp_path))
        look(descent(model), data, data)
        return by_hand(model, list(data), 2)

    assert toys.same_weights(weights(examine), weights(lambda *_: None))


class AugmentedInPlace(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        row += 1
        return torch.as_tensor(row)[:6].float(), index % 3


@pytest.mark.parametrize(
    "rows",
    [
        lambda: torch.zeros(400, 6),
        lambda: np.zeros((400, 6)),
        lambda: np.zeros((400, 1000)),
        lambda: [np.zeros(6) for _ in range(400)],
        lambda: {index: torch.zeros(6) for index in range(400)},
    ],
)
def test_examples_that_change_as_they_are_read(rows):
    data = AugmentedInPlace(rows())
    examine(toys.descent(), DataLoader(data, 8), thorough=True, ignore=["cannot-fit"])
    assert not any(data.rows[index].any() for index in range(400))
    assert data[0][0].tolist() == [1] * 6


HOOKS = {
    "forward": lambda model, hook: model.register_forward_hook(hook),
    "backward": lambda model, hook: model[4].register_full_backward_hook(hook),
    "tensor": lambda model, hook: model[0].weight.register_hook(hook),
    "accumulated": lambda model, hook: model[0].weight.register_post_accumulate_grad_hook(hook),
    "global": lambda model, hook: nn.modules.module.register_module_forward_hook(
        lambda module, *_: hook() if module is model else None
    ),
}


@pytest.mark.parametrize("name", HOOKS)
def test_hooks_count_only_real_steps(name, batches):
    model, calls = toys.network(), []
    with HOOKS[name](model, lambda *_: calls.append(1)):
        assert not unchecked(train(model, batches))
    assert len(calls) == STEPS


def test_only_real_steps_are_logged(batches, caplog):
    logger = logging.getLogger("model")
    assert not unchecked(train(Drifting(lambda: logger.warning("pass") or 0), batches))
    assert caplog.messages == ["pass"] * STEPS


def test_tensorboard_gets_only_real_steps(batches, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        log = train(Drifting(lambda: writer.add_scalar("pass", 1) or 0), batches)
    assert "writer" in unchecked(log)
    assert len(EventAccumulator(str(tmp_path)).Reload().Scalars("pass")) == STEPS


def test_other_threads_reach_the_real_objects_during_a_probe(tmp_path):
    draws = [REFUSED[name](tmp_path) for name in ("tracker", "file_opened_in_the_step")]
    with Sandbox(draws).run():
        thread = threading.Thread(target=lambda: [draw() for draw in draws])
        thread.start()
        thread.join()
    assert [draw() for draw in draws] == [2, 2]


SOME = ["slots", "installed_object", "numpy_bank", "count", "generator", "file_opened_in_the_step"]


@pytest.mark.parametrize("name", SOME)
def test_thorough_and_own_checks(name, batches, tmp_path):
    def own(patient):
        patient._traced.dry_run(patient.batch)
        patient.algorithm.process_batch(patient.batch)

    watched = drifting(STATES[name], tmp_path)
    train(watched, batches, 3, extensions=[Doctor(True, checks=[own])])
    assert toys.same_weights(watched, by_hand(drifting(STATES[name], tmp_path), batches, 3))


@pytest.mark.parametrize("name", SOME)
def test_tuning(name, batches, tmp_path, capsys):
    def net():
        return nn.Sequential(nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 3, (3, 1)), nn.Flatten())

    model, untouched = (drifting(STATES[name], tmp_path, net) for _ in range(2))
    algorithm = descent(model, device="cpu", tune=True)
    algorithm.process_batch(batches[0])
    assert model.draw() == [untouched.draw(), untouched.draw()][1]
    assert ("not safe" if name in REFUSED else "channels_last") in capsys.readouterr().out


@pytest.mark.parametrize("name", SOME)
def test_the_replay_of_a_nan(name, batches, tmp_path):
    spoilt = [*batches, [batches[0][0] * torch.nan, batches[0][1]]]

    def run(doctor):
        algorithm = descent(drifting(STATES[name], tmp_path), device="cpu", on_nonfinite="skip")
        return algorithm.model, fit(algorithm, spoilt, steps=9, progress=False, doctor=doctor)

    (watched, log), (plain, _) = run(True), run(False)
    assert toys.same_weights(watched, plain)
    (found,) = [one for one in log.findings if one.code == "nonfinite-forward"]
    assert ("not safe" if name in REFUSED else "batch[0]") in found.message


@pytest.mark.parametrize("name", SOME)
def test_the_activation_monitor(name, batches, tmp_path, recwarn):
    class Attending(Drifting):
        """A monitor dry-runs an encoder layer in eval mode, whose fast path hooks would end."""

        def __init__(self, draw):
            layer = nn.TransformerEncoderLayer(6, 1, 4, activation=lambda x: x + 0.01 * draw())
            super().__init__(lambda: 0, nn.Sequential(layer.eval(), nn.Linear(6, 3)))

    def build():
        seed_everything(0)
        return Attending(STATES[name](tmp_path))

    monitor = ActivationMonitor(every_n_batches=2)
    train(watched := build(), batches, 5, doctor=False, extensions=[monitor])
    assert toys.same_weights(watched, by_hand(build(), batches, 5))
    assert any("not safe" in str(one.message) for one in recwarn) == (name in REFUSED)
