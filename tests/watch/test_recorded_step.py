"""The doctor under `watch`, which examines a recording of the user's own step."""

import copy
import gc
import warnings

import numpy as np
import pytest
import torch
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import stoker
from benchmarks.doctor import CASES
from stoker._watch.recording import recorder
from stoker._watch.recording.operations import Fetch
from stoker.doctor._checks import periodic
from stoker.extensions import Doctor


def data(count=256):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(count, 8, generator=generator)
    return x, (x[:, :3] * 2).argmax(1)


def network():
    return nn.Sequential(
        nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3)
    )


def from_loader():
    return DataLoader(TensorDataset(*data()), 32, shuffle=True)


def from_slices():
    x, y = data()
    return ((x[rows], y[rows]) for rows in torch.randperm(256).split(32))


def plain(model, x, y):
    return F.cross_entropy(model(x), y)


def train(loss_of=plain, batches=from_loader, *, epochs=2, watched=True, build=network, **options):
    """The log, and all that watching must leave as it was."""
    stoker.seed_everything(0)
    model = build()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with stoker.watch(model, optimizer, doctor=watched, quiet=True, **options) as run:
        for _ in range(epochs):
            for x, y in batches():
                optimizer.zero_grad()
                (loss := loss_of(model, x, y)).backward()
                optimizer.step()
                run.step(loss)
            run.end_epoch()
    return run.log, (model.state_dict(), torch.get_rng_state(), np.random.random())


def codes(log):
    return [found.code for found in log.findings]


def mixup(model, x, y):
    share, order = np.random.beta(1, 1), torch.randperm(len(x))
    scores = model(share * x + (1 - share) * x[order])
    return share * F.cross_entropy(scores, y) + (1 - share) * F.cross_entropy(scores, y[order])


def in_place(model, x, y):
    x /= 2
    x[:, 7].zero_()
    x[:, 6] = 1
    return plain(model, x, y)


def written_through_a_view(model, x, y):
    scores = torch.zeros(len(x), 3)
    scores[:, :].add_(model(x))
    return F.cross_entropy(scores, y)


def through_numpy(model, x, y):
    return plain(model, torch.from_numpy(np.tanh(x.numpy())), torch.tensor(y.tolist()))


def sizes_read_off(model, x, y):
    scores = model(x.view(x.size(0), -1)).log_softmax(1)
    return -scores[torch.arange(len(y)), y].mean() - 0.1 * scores[range(len(y)), y].mean()


def weighted_l1(model, x, y):
    return F.l1_loss(model(x), F.one_hot(y, 3).float(), weight=x[:, :3].abs())


def with_penalty(model, x, y):
    x.requires_grad = True
    loss = plain(model, x, y)
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    return loss + slope.square().mean() + 1e-4 * (model[0].weight.T @ model[0].weight).trace()


def in_autocast(model, x, y):
    with torch.autocast("cpu", torch.bfloat16):
        return plain(model, x, y)


def own_default_device(model, x, y):
    with torch.device("cpu"):
        return plain(model, x + 0.1 * torch.randn(x.shape), y)


def by_distribution(model, x, y):
    return -torch.distributions.Categorical(logits=model(x)).log_prob(y).mean()


def forward_by_name(model, x, y):
    return F.cross_entropy(model.forward(F.dropout(x, 0.1, model.training)), y)


STEPS = [plain, mixup, in_place, through_numpy, sizes_read_off, weighted_l1, with_penalty]
STEPS += [in_autocast, own_default_device, by_distribution, forward_by_name]


@pytest.mark.parametrize("batches", [from_loader, from_slices])
@pytest.mark.parametrize("loss_of", STEPS)
def test_a_sound_step_is_examined_and_left_as_it_was(loss_of, batches):
    log, watched = train(loss_of, batches, epochs=7)
    assert log.findings == []
    torch.testing.assert_close(
        watched, train(loss_of, batches, epochs=7, watched=False)[1], rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "loss_of", [plain, in_place, written_through_a_view, sizes_read_off, with_penalty]
)
def test_the_recording_gives_the_loops_own_loss_on_other_batches(loss_of):
    pairs = []

    def compare(patient):
        for size in (5, 32, 50):
            batch = [part[-size:] for part in data()]
            with patient._traced.sandbox():
                replayed = patient.algorithm.evaluate_batch(copy.deepcopy(batch))[0]
            with patient._traced.sandbox():
                pairs.append((replayed.item(), loss_of(patient.model, *batch).item()))

    log, _ = train(loss_of, epochs=1, extensions=[Doctor(checks=[compare])])
    assert log.findings == []
    assert len(pairs) == 3
    assert all(replayed == real for replayed, real in pairs)


OPERATIONS = [
    lambda x: x * 2,
    lambda x: x.add_(1),
    lambda x: x.flip(1),
    lambda x: x.masked_fill(x > 1, 0),
    lambda x: (x.T[2].mul_(3), x)[1],
    lambda x: x.reshape(len(x), 2, 4).transpose(1, 2).reshape(len(x), 8),
    lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
    lambda x: x - x.mean().item(),
    lambda x: torch.from_numpy(x.numpy() + 1),
    lambda x: (x.numpy().__imul__(2), x)[1],
]


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(OPERATIONS), max_size=4))
def test_any_preparation_of_the_batch_is_recorded_truly(operations):
    real, replayed = [], []

    def loss_of(model, x, y):
        for operation in operations:
            x = operation(x)
        real.append(loss := plain(model, x, y))
        return loss

    def replay(patient):
        replayed.append(patient.algorithm.evaluate_batch(patient.batch)[0].item())

    train(loss_of, epochs=1, build=lambda: nn.Linear(8, 3), extensions=[Doctor(checks=[replay])])
    assert replayed == [real[0].item()]


@pytest.mark.parametrize("batches", [from_loader, from_slices])
@pytest.mark.parametrize(
    ("code", "loss_of"),
    [
        ("double-activation", lambda model, x, y: F.cross_entropy(model(x).softmax(1), y)),
        ("bad-inputs", lambda model, x, y: plain(model, x * 1e-4, y)),
        ("no-gradient", lambda model, x, y: plain(model[4], model[:4](x).detach(), y)),
        ("nonfinite-backward", lambda model, x, y: (model(x) * 0).sqrt().sum()),
    ],
)
def test_a_bug_between_the_batch_and_the_loss_is_named(code, loss_of, batches):
    log, _ = train(loss_of, batches, epochs=1)
    assert code in codes(log)


@pytest.mark.parametrize(
    "name", ["classes_from_one", "warm_up_outlasts_the_run", "simclr_on_two_views"]
)
def test_cases_of_the_zoo_in_a_plain_loop(name):
    findings = CASES[name].findings(by_hand=True)
    assert CASES[name].is_right(findings), findings


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x * 1

    @staticmethod
    def backward(_, slope):
        return slope


def test_what_cannot_be_recorded_is_said():
    def loss_of(model, x, y):
        return F.cross_entropy(Reversed.apply(model(x)), y)

    log, _ = train(loss_of)
    assert codes(log) == ["could-not-check"]
    assert "custom autograd function" in log.findings[0].message


def test_heads_that_train_in_turn_are_not_taken_for_unused():
    turns = iter(range(1000))

    def loss_of(model, x, y):
        return plain(model[1 + next(turns) % 2], model[0](x), y)

    log, _ = train(loss_of, build=lambda: nn.ModuleList([nn.Linear(8, 8) for _ in range(3)]))
    assert codes(log) == ["could-not-check"]
    assert "several losses" in log.findings[0].message


def test_a_probe_leaves_a_waiting_graph_usable():
    """The graph waits during the first examination, and during the checkups in `run.step`."""

    class Clamped(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                self.weight.clamp_(-1, 1)
            return super().forward(x)

    model = nn.Sequential(nn.Linear(8, 8), Clamped(8, 3))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with stoker.watch(model, optimizer, quiet=True) as run:
        for x, y in list(from_loader()) * 7:
            optimizer.zero_grad()
            (loss := plain(model, x, y) / 2).backward(retain_graph=True)
            run.step(loss)
            loss.backward()
            optimizer.step()
    assert codes(run.log) == []


def test_a_loop_that_begins_to_train_late_is_examined():
    model = network()
    optimizer, (x, y) = torch.optim.Adam(model.parameters(), 0.01), data()
    with stoker.watch(model, optimizer, quiet=True) as run:
        for step in range(130):
            loss = None
            if step >= 80 and step % 10 == 0:
                optimizer.zero_grad()
                (loss := F.cross_entropy(model(x).softmax(1), y)).backward()
                optimizer.step()
            run.step(loss)
    assert codes(run.log) == ["double-activation"]


@pytest.mark.parametrize("bootstraps", [True, False])
def test_a_flat_loss_is_no_fault_if_a_copy_of_the_model_makes_the_targets(bootstraps):
    torch.manual_seed(0)
    model = nn.Linear(8, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    other = copy.deepcopy(model) if bootstraps else nn.Linear(4, 1)
    doctor = Doctor(ignore=["unrelated-targets"])  # They are noise, to keep the loss flat.
    with stoker.watch(model, optimizer, extensions=[doctor], quiet=True) as run:
        for _ in range(200):
            with torch.no_grad():
                targets = torch.randn(32, 1) + 0.9 * other(torch.randn(32, other.in_features))
            optimizer.zero_grad()
            (loss := F.mse_loss(model(torch.randn(32, 8)), targets)).backward()
            optimizer.step()
            run.step(loss)
    assert any(x.severity != "note" for x in run.log.findings) != bootstraps, codes(run.log)


def test_recording_ends_though_run_step_comes_seldom():
    model, call = nn.Linear(8, 3), nn.Module.__call__
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with stoker.watch(model, optimizer, quiet=True) as run:
        for x, y in list(from_loader()) * 9:
            optimizer.zero_grad()
            (loss := plain(model, x, y)).backward()
            optimizer.step()
        assert nn.Module.__call__ is call
        run.step(loss)
    assert codes(run.log) == []


def test_a_running_total_does_not_hold_a_whole_validation(monkeypatch):
    monkeypatch.setattr(recorder, "_MOST_HELD_AT_FETCH", 2**20)
    model, correct = nn.Linear(8, 3), 0
    with stoker.watch(model, torch.optim.Adam(model.parameters()), quiet=True), torch.no_grad():
        for x, y in DataLoader(TensorDataset(*data()), 2):
            correct += (model(x).argmax(1) == y).sum()
        assert sum(type(each) is Fetch for each in gc.get_objects()) < 16


@pytest.mark.filterwarnings("ignore:.*deprecated", "error::torch.jit.TracerWarning")
def test_a_trace_holds_nothing_of_the_recording():
    toys.require_torchscript()
    model = nn.Sequential(nn.Linear(8, 3))
    with stoker.watch(model, torch.optim.Adam(model.parameters()), quiet=True):
        watched = torch.jit.trace(model, data()[0])
    assert watched.code == torch.jit.trace(model, data()[0]).code


def test_the_fixes_suit_a_loop_of_ones_own():
    steps = iter(range(99))

    def loss_of(model, x, y):
        return F.cross_entropy(Reversed.apply(model(x)), y) / (next(steps) != 9)

    fixes = {found.code: found.fix for found in train(loss_of)[0].findings}
    assert "stoker doctor" in fixes["nonfinite-forward"]
    assert "extensions=[Doctor(" in fixes["could-not-check"]


def test_a_scaler_and_accumulation_are_seen_through():
    losses = []
    model = nn.Linear(8, 3)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
    doctor = Doctor(checks=[lambda patient: losses.extend(patient._traced.trace.losses)])
    with stoker.watch(model, optimizer, extensions=[doctor]) as run:
        for index, (x, y) in enumerate(from_loader()):
            losses.append((loss := plain(model, x, y) / 2).item())
            scaler.scale(loss).backward()
            if index % 2:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                run.step(loss)
    assert run.log.findings == []
    assert losses[0] == losses[1]


def validate_late(valid_set, train_set=None, *, epochs=2, **options):
    """The log, and all that watching must leave as it was."""
    stoker.seed_everything(0)
    model, valid = network(), DataLoader(valid_set, 64)
    loader = DataLoader(train_set or TensorDataset(*data()), 32, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with stoker.watch(model, optimizer, quiet=True, **options) as run:
        for _ in range(epochs):
            model.train()
            for batch in loader:
                optimizer.zero_grad()
                (loss := plain(model, *batch)).backward()
                optimizer.step()
                run.step(loss)
            model.eval()
            with torch.no_grad():
                run.record({"valid/loss": sum(plain(model, *batch) for batch in valid) / 4})
            run.end_epoch()
    return run.log, (model.state_dict(), torch.get_rng_state())


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.3 * torch.randn(8), y


def splits(code):
    x, y = data(512)
    seen, held = (x[:256], y[:256]), (x[256:], y[256:])
    if code == "preprocessing-mismatch":
        held = (255 * held[0], held[1])
    elif code == "validation-leak":
        held = (x[128:384], y[128:384])
    elif code == "bad-split":
        seen = (x[y < 2][:256], y[y < 2][:256])
        held = (x[y == 2], y[y == 2])
    return (Noisy if code == "random-validation" else TensorDataset)(*held), TensorDataset(*seen)


@pytest.mark.parametrize(
    "code", [None, "preprocessing-mismatch", "validation-leak", "bad-split", "random-validation"]
)
def test_the_validation_loader_is_checked_when_the_loop_first_reads_it(code):
    log, watched = validate_late(*splits(code))
    assert codes(log) == ([code] if code else [])
    unwatched = validate_late(*splits(code), doctor=False)[1]
    torch.testing.assert_close(watched, unwatched, rtol=0, atol=0)


def test_only_checks_that_ask_for_validation_data_are_made_again():
    seen = []

    def asks(patient):
        seen.append(patient.valid and patient.valid.dataset)
        if patient.valid:
            raise ZeroDivisionError

    def does_not_ask(patient):
        seen.append("other")

    valid_set, train_set = splits(None)
    log, _ = validate_late(valid_set, train_set, extensions=[Doctor(checks=[asks, does_not_ask])])
    assert seen == [None, "other", valid_set]
    (note,) = log.findings
    assert note.code == "could-not-check"
    assert "ZeroDivisionError" in note.message
    assert "give `watch`" in note.fix


def test_a_run_that_resumes_before_it_has_validated_gets_those_checks_only(tmp_path):
    def old_news(patient):
        return stoker.Finding("old-news", "warning", None, 0, "Known at the start.", "None.")

    train(epochs=1, run_dir=tmp_path)
    options = {"run_dir": tmp_path, "start_step": 8, "extensions": [Doctor(checks=[old_news])]}
    log, _ = validate_late(*splits("validation-leak"), **options)
    assert codes(log) == ["validation-leak"]


def test_a_checkups_note_says_how_to_hide_it_under_watch(monkeypatch):
    monkeypatch.setattr(periodic, "dead_units", lambda patient: 1 / 0)
    (note,) = train(epochs=7)[0].findings
    assert (note.code, note.step) == ("could-not-check", 50)
    assert "give `watch`" in note.fix


@pytest.mark.parametrize("whole", [False, True])
def test_compiled_code_computes_the_same(whole):
    def results(watched):
        torch.compiler.reset()
        compiled = {}

        def loss_of(model, x, y):
            if not compiled:
                compiled["run"] = torch.compile(plain if whole else model, backend="aot_eager")
            return compiled["run"](model, x, y) if whole else plain(compiled["run"], x, y)

        with warnings.catch_warnings(action="ignore"):
            return train(loss_of, epochs=1, watched=watched)

    log, watched = results(True)
    torch.testing.assert_close(watched, results(False)[1], rtol=0, atol=0)
    assert codes(log) == (["could-not-check"] if whole else [])


def test_nothing_of_torch_stays_replaced():
    def patched():
        return nn.Module.__call__, torch.autograd.backward, DataLoader.__iter__

    before = patched()
    with pytest.raises(ZeroDivisionError):
        train(lambda model, x, y: plain(model, x, y) + 1 / 0)
    assert patched() == before
    assert not torch.overrides.has_torch_function((torch.zeros(1),))


def test_a_plain_tensor_may_be_what_is_trained():
    x, weight = data()[0], torch.zeros(8, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    loss = (x @ weight - x.sum(1)).square().mean()  # The recording misses the first pass.
    with stoker.watch(nn.Module(), optimizer) as run:
        for _ in range(6):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.step(loss)
            loss = (x @ weight - x.sum(1)).square().mean()
    assert run.log.findings == []


def test_layers_that_are_called_one_by_one_on_time_first_text_mix_no_examples():
    model = nn.ModuleList([nn.Embedding(11, 8), nn.LSTM(8, 16), nn.Linear(16, 11)])
    optimizer, text = torch.optim.Adam(model.parameters()), torch.randint(11, (70, 10))
    with stoker.watch(model, optimizer) as run:
        for start in range(0, 65, 13):
            optimizer.zero_grad()
            scores = model[2](model[1](model[0](text[start : start + 13]))[0])
            loss = F.cross_entropy(scores.view(-1, 11), text[start + 1 : start + 14].view(-1))
            loss.backward()
            optimizer.step()
            run.step(loss)
    assert run.log.findings == []


@pytest.mark.parametrize("key", ["valid/loss", "val_loss"])
def test_a_score_of_stale_weights_is_found_under_either_key(key):
    torch.manual_seed(0)
    valid, loader = (DataLoader(each, 32, shuffle=True) for each in splits(None))
    model = nn.Linear(8, 3)
    stale, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters(), 0.05)
    with torch.no_grad():
        score = plain(stale, *valid.dataset.tensors)
    with stoker.watch(model, optimizer, quiet=True) as run:
        for _ in range(8):
            model.train()
            for batch in loader:
                optimizer.zero_grad()
                (loss := plain(model, *batch)).backward()
                optimizer.step()
                run.step(loss)
            model.eval()
            with torch.no_grad():
                for batch in valid:
                    plain(model, *batch)
            run.record({key: score})
            run.end_epoch()
    assert "stale-weights" in codes(run.log)
