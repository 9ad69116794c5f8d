import gc
import itertools
import pickle
import random
import signal
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
import toys
from torch import nn
from torch.utils.data import DataLoader, Dataset

from stoker import (
    Algorithm,
    GradientDescent,
    MainLoop,
    Pipeline,
    StokerError,
    fit,
    make_loop,
    seed_everything,
)
from stoker.evaluation import Classification
from stoker.extensions import Timing, Validation


class Augmented(Dataset):
    examples = toys.dataset(44)

    def __len__(self):
        return 44

    def __getitem__(self, index):
        x, y = self.examples[index]
        return x + 0.1 * (torch.randn(6) + random.gauss(0, 1) + np.random.randn()), y


def draw(*_):
    torch.rand(3), random.random(), np.random.randn()


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("data", [toys.dataset(44), Augmented()], ids=["tensors", "augmented"])
def test_fit_gives_a_hand_written_loops_weights(data, own_generator, watched, tmp_path):
    def build():
        seed_everything(3)
        model = toys.network(3)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 18)
        generator = torch.Generator().manual_seed(1) if own_generator else None
        return model, optimizer, scheduler, DataLoader(data, 8, True, generator=generator)

    plain, optimizer, scheduler, train = build()
    losses, rates = [], []
    for _ in range(3):
        for x, y in train:
            loss = nn.functional.cross_entropy(plain(x), y)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(plain.parameters(), 0.7)
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()
            losses.append(loss.item())
    afterwards = torch.rand(1), random.random(), np.random.randn()

    model, optimizer, scheduler, train = build()
    pipeline = Pipeline(model, Classification(3))
    algorithm = GradientDescent(
        pipeline, optimizer, scheduler=scheduler, clip_norm=0.7, device="cpu"
    )
    watchers = {
        "valid": DataLoader(data, 8, True, generator=train.generator),
        "validate_every": 4,
        "extensions": [toys.on(before_batch=draw, after_batch=draw, after_epoch=draw, on_row=draw)],
        "run_dir": tmp_path,
    }
    log = fit(algorithm, train, epochs=3, **(watchers if watched else {}))
    assert toys.same_weights(model, plain)
    assert log.series("batch/loss").values.tolist() == losses
    assert log.series("batch/lr").values.tolist() == rates
    assert (torch.rand(1), random.random(), np.random.randn()) == afterwards


def test_an_extension_draws_new_numbers_at_each_step():
    drawn = []
    watcher = toys.on(after_batch=lambda *_: drawn.append(np.random.rand()))
    MainLoop(toys.Echo(), toys.ones(5), [watcher]).run(1)
    assert len(set(drawn)) == 5


def test_an_epochs_loss_counts_each_example_once():
    def evaluator(model, batch):
        rare = {"rare": 5.0} if len(batch["x"]) == 1 else {}
        return batch["x"].mean() + 0 * model.weight.sum(), {"metric": rare}, None

    data = [{"x": torch.zeros(4)}, {"x": torch.zeros(4)}, {"x": torch.full((1,), 9.0)}]
    log = fit(toys.descent(nn.Linear(1, 1), evaluator), data, data, epochs=1)
    assert log.last("train/loss") == log.last("valid/loss") == 1
    assert log.last("train/metric/rare") == log.last("valid/metric/rare") == 5
    assert toys.points(log, "batch/metric/rare") == {3: 5}


def test_each_epoch_has_its_own_mean():
    data = [torch.ones(2), torch.ones(2)]
    triple = toys.on(after_epoch=lambda _: [batch.mul_(3) for batch in data])
    assert toys.points(MainLoop(toys.Echo(), data, [triple]).run(2), "train/loss") == {2: 1, 4: 3}


def test_a_reported_tensor_is_logged_as_it_was_then():
    class Reporting(toys.Echo):
        def evaluate_batch(self, batch):
            return batch.mean(), {"info": {"weight": self.model.weight[0, 0]}}, None

    log = MainLoop(Reporting(), toys.ones(3)).run(1)
    assert toys.points(log, "batch/info/weight") == {1: 1, 2: 2, 3: 3}


def test_activations_are_freed_though_the_evaluator_reports_attached_tensors():
    activations, alive = [], []

    def evaluator(model, batch):
        hidden = model(batch[0]).tanh()
        activations.append(weakref.ref(hidden))
        return hidden.square().mean(), {"m": {"each": hidden.sum(1), "all": hidden.sum()}}, hidden

    def count(*_):
        gc.collect(0)
        alive.append(sum(one() is not None for one in activations))

    MainLoop(toys.descent(evaluator=evaluator), toys.loader(), [toys.on(after_batch=count)]).run(1)
    assert alive == [0] * 5


class Claims:
    def __init__(self, claimed, given):
        self.claimed, self.given = claimed, given

    def __len__(self):
        if self.claimed is None:
            raise TypeError
        return self.claimed

    def __iter__(self):
        return (torch.full((1,), float(index)) for index in range(self.given))


@pytest.mark.parametrize("claimed", [None, 10, 6])
def test_only_exhaustion_ends_an_epoch(claimed):
    loop = make_loop(toys.Echo(), Claims(claimed, 8))
    loop.run(steps=6)
    assert loop.log.status["epochs_done"] == 0
    log = loop.run(epochs=2)
    assert log.series("batch/loss").values.tolist() == list(range(8)) * 2
    assert log.status["epochs_done"] == 2


@pytest.mark.parametrize(
    ("train", "valid", "words"),
    [
        (iter(toys.ones(3)), None, "training data is exhausted.*only once"),
        ([], None, "training data is empty"),
        (toys.loader(4, drop_last=True), None, "drop_last"),
        (toys.ones(3), iter(toys.ones(3)), "evaluate is exhausted"),
        (toys.dataset(), None, "DataLoader"),
        (toys.ones(3), 5, "epochs=5"),
    ],
)
def test_data_that_cannot_serve_is_explained(train, valid, words):
    with pytest.raises(StokerError, match=words):
        fit(toys.Echo(), train, valid, epochs=2)


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda m, o: fit(m, toys.loader()), TypeError, r"GradientDescent\(Pipeline"),
        (lambda m, o: GradientDescent(m, o), TypeError, "must be a Pipeline"),
        (lambda m, o: fit(toys.Echo(), [], epochs=1.5), ValueError, "epochs must be a whole"),
        (lambda m, o: fit(toys.Echo(), [], extensions=Timing()), TypeError, "must be a list"),
        (lambda m, o: fit(toys.Echo(), [], extensions=[Timing]), TypeError, "the class Timing"),
        (lambda m, o: fit(toys.Echo(), [], resume=True), ValueError, "'auto', 'override'"),
        (lambda m, o: fit(toys.Echo(), [], validate_every=0), ValueError, "at least 1"),
    ],
)
def test_ordinary_mistakes_get_one_clear_error(mistake, kind, words):
    model = toys.network()
    with pytest.raises(kind, match=words) as caught:
        mistake(model, torch.optim.SGD(model.parameters()))
    assert isinstance(caught.value, StokerError)


@pytest.mark.parametrize("raises", [False, True])
def test_every_submodule_gets_its_own_mode_back(raises):
    model = toys.network()
    model[1].eval()
    modes, during = [one.training for one in model.modules()], []

    def evaluator(model, batch):
        during.append((torch.is_grad_enabled(), any(one.training for one in model.modules())))
        return 1 / (not raises), {}, None

    loop = MainLoop(toys.descent(model), toys.loader(), [Validation([0], evaluator=evaluator)])
    if raises:
        with pytest.raises(ZeroDivisionError):
            loop.run(1)
    else:
        loop.run(1)
    assert during == [(False, False)]
    assert [one.training for one in model.modules()] == modes


def test_limits_are_totals_and_a_second_call_goes_on():
    whole = toys.descent()
    expected = MainLoop(whole, toys.loader(shuffle=True)).run(3)
    parts = toys.descent()
    loop = MainLoop(parts, toys.loader(shuffle=True))
    for limits in ({"steps": 3}, {"steps": 5}, {"epochs": 1}, {"epochs": 2, "steps": 8}):
        loop.run(**limits)
    assert (loop.status["iterations_done"], loop.status["epochs_done"]) == (8, 1)
    log = loop.run(3)
    assert toys.same_weights(parts.model, whole.model)
    assert log.last("train/loss") == expected.last("train/loss")


def test_callbacks_come_in_order_and_each_row_once():
    seen, rows = [], []
    names = "before_training on_resumption before_epoch before_batch after_batch after_epoch"
    notes = {n: lambda *_, n=n: seen.append(n) for n in [*names.split(), "after_training"]}
    watcher = toys.on(**notes, on_row=lambda _, step, row: rows.append((step, row)))
    loop = MainLoop(toys.Echo(), toys.ones(2), [watcher])
    loop.run(steps=2)
    epoch = ["before_epoch", *["before_batch", "after_batch"] * 2, "after_epoch"]
    assert seen == ["before_training", *epoch, "after_training"]
    seen.clear()
    loop.run(2)
    assert seen == ["before_training", "on_resumption", *epoch, "after_training"]
    plain, last = {"batch/loss": 1.0}, {"batch/loss": 1.0, "train/loss": 1.0}
    assert rows == [(1, plain), (2, last), (3, plain), (4, last)]


def test_a_stop_before_training_runs_no_batch_and_persists():
    loop = MainLoop(
        toys.Echo(), toys.ones(2), [toys.on(before_training=lambda m: m.request_stop("no"))]
    )
    loop.run(1)
    loop.extensions.clear()
    with pytest.warns(UserWarning, match="nothing will train"):
        assert loop.run(2).status["stop_reason"] == "no"
    assert loop.algorithm.model.weight == 0
    loop.status["stop_reason"] = None
    assert loop.run(2).status["iterations_done"] == 4


def test_validate_every_serves_an_endless_stream():
    stream = (torch.full((1,), float(number)) for number in itertools.count(1))
    log = fit(toys.Echo(), stream, toys.ones(1), steps=25, validate_every=10)
    assert toys.points(log, "train/loss") == {10: 5.5, 20: 15.5, 25: 23}
    assert list(toys.points(log, "valid/loss")) == [10, 20, 25]


def test_a_users_error_reaches_on_error_and_then_the_user_unwrapped():
    error, seen = KeyError("mine"), []

    def fail(loop, batch):
        if loop.status["iterations_done"] == 2:
            raise error

    broken = toys.on(on_error=lambda *_: 1 / 0)
    watcher = toys.on(after_batch=fail, on_error=lambda _, error: seen.append(error))
    loop = MainLoop(toys.Echo(), toys.ones(5), [broken, watcher])
    with pytest.warns(UserWarning, match="on_error itself"), pytest.raises(KeyError) as caught:
        loop.run(1)
    assert caught.value is error
    assert seen == [error]
    assert loop.status["state"] == "failed"
    assert list(toys.points(loop.log, "batch/loss")) == [1, 2]


@pytest.mark.parametrize(
    ("signals", "leaves", "steps"),
    [
        ([signal.SIGINT], KeyboardInterrupt, 1),
        ([signal.SIGTERM], SystemExit, 1),
        ([signal.SIGINT] * 2, KeyboardInterrupt, 0),
    ],
)
def test_a_signal_lets_the_step_end_but_a_second_ctrl_c_does_not(signals, leaves, steps):
    seen, handler = [], signal.getsignal(signal.SIGINT)
    watcher = toys.on(
        before_batch=lambda *_: [signal.raise_signal(number) for number in signals],
        on_interrupt=lambda loop: seen.append(loop.status["iterations_done"]),
        after_training=lambda _: seen.append("finished"),
    )
    loop = MainLoop(toys.Echo(), toys.ones(5), [watcher])
    with pytest.raises(leaves) as caught:
        loop.run()
    assert getattr(caught.value, "code", 143) == 143
    assert (seen, loop.algorithm.model.weight) == ([1] * steps, steps)
    assert loop.status["state"] == "interrupted"
    assert signal.getsignal(signal.SIGINT) is handler


def test_two_descents_make_a_hand_written_gans_weights():
    def build():
        torch.manual_seed(0)
        maker, critic = nn.Linear(2, 6), nn.Linear(6, 1)
        return maker, critic, *(torch.optim.Adam(one.parameters()) for one in (maker, critic))

    def critic_loss(critic, batch):
        return (critic(maker(torch.randn(8, 2)).detach()) - critic(batch[0])).mean(), {}, None

    def maker_loss(maker, batch):
        return -critic(maker(torch.randn(8, 2))).mean(), {}, None

    maker, critic, maker_optimizer, critic_optimizer = build()
    turns = [(critic, critic_loss, critic_optimizer), (maker, maker_loss, maker_optimizer)]
    for batch, (model, loss, optimizer) in itertools.product(list(toys.loader()), turns):
        optimizer.zero_grad()
        loss(model, batch)[0].backward()
        optimizer.step()
    expected = nn.ModuleDict({"critic": critic, "maker": maker})

    class GAN(Algorithm):
        def __init__(self):
            self.critic = GradientDescent(
                Pipeline(critic, critic_loss), critic_optimizer, device="cpu"
            )
            self.maker = GradientDescent(Pipeline(maker, maker_loss), maker_optimizer, device="cpu")

        def process_batch(self, batch):
            self.critic.process_batch(batch)
            return self.maker.process_batch(batch)

    maker, critic, maker_optimizer, critic_optimizer = build()
    gan = GAN()
    log = fit(gan, toys.loader(), epochs=1)
    assert toys.same_weights(gan.model, expected)
    assert log.last("batch/lr/critic") == 1e-3
    with pytest.raises(TypeError, match="no evaluate_batch"):
        fit(gan, toys.loader(), toys.loader(), epochs=1)
    assert toys.same_weights(gan.model, expected)


def test_the_log_takes_numbers_and_text_and_pickles():
    values = {"nan": float("nan"), "np": np.float32(0.5), "tensor": torch.ones(1), "text": "é"}
    loop = MainLoop(
        toys.Echo(), toys.ones(2), [toys.on(after_epoch=lambda m: m.log.current_row.update(values))]
    )
    log = pickle.loads(pickle.dumps(loop.run(2)))
    assert np.isnan(log.series("nan").values).tolist() == [True, True]
    assert [toys.points(log, key)[2] for key in ("np", "tensor", "text")] == [0.5, 1, "é"]
    with pytest.raises(TypeError, match=r"array of shape \(3,\)"):
        log.current_row["array"] = np.zeros(3)
    with pytest.raises(KeyError, match="Did you mean 'train/loss'"):
        log.last("train/los")


def test_importing_stoker_does_not_import_torch():
    code = "import stoker, sys; stoker.open_run, stoker.records; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_validate_every_also_serves_the_users_own_validations():
    sets = [Validation(toys.ones(1)), Validation(toys.ones(1), "rare", every_n_batches=4)]
    log = fit(toys.Echo(), toys.ones(9), steps=5, validate_every=2, extensions=sets)
    assert list(toys.points(log, "valid/loss")) == [2, 4, 5]
    assert list(toys.points(log, "rare/loss")) == [4, 5]


def test_validation_does_not_set_the_epoch_of_a_dataset_that_training_shares():
    class Epochs(Dataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return float(self.epoch)

    data = DataLoader(Epochs())
    log = fit(toys.Echo(), data, data, epochs=2, validate_every=2, doctor=False)
    assert log.series("batch/loss").values.tolist() == [0, 0, 0, 1, 1, 1]


def test_parameters_outside_the_model_are_resumed_too(tmp_path):
    def train(folder, epochs):
        model, scale = toys.network(), torch.ones((), requires_grad=True)

        def evaluator(model, batch):
            return nn.functional.cross_entropy(scale * model(batch[0]), batch[1]), {}, None

        optimizer = torch.optim.Adam([*model.parameters(), scale], 0.1)
        algorithm = GradientDescent(Pipeline(model, evaluator), optimizer, device="cpu")
        fit(algorithm, toys.loader(), epochs=epochs, run_dir=tmp_path / folder)
        return scale.item()

    assert train("parts", 1) != train("parts", 2) == train("whole", 2)


def test_an_algorithm_may_be_a_module_if_it_is_an_algorithm_first():
    class Both(toys.Echo, nn.Module):
        def __init__(self):
            nn.Module.__init__(self)
            super().__init__()

    algorithm = Both()
    fit(algorithm, toys.ones(2), epochs=1)
    assert algorithm.model.weight == 2
    with pytest.raises(TypeError, match="Algorithm before nn.Module"):
        type("Wrong", (nn.Module, toys.Echo), {})


def test_an_error_while_setting_up_reaches_the_caller(monkeypatch):
    def fail(*_):
        raise KeyError("in the set-up")

    monkeypatch.setattr("stoker._loop.main_loop.StepRunner", fail)
    model = nn.Linear(6, 3)
    algorithm = GradientDescent(
        Pipeline(model, Classification(3)), torch.optim.SGD(model.parameters(), 0.1)
    )
    with pytest.raises(KeyError, match="in the set-up"):
        MainLoop(algorithm, DataLoader(toys.dataset(8), 4)).run(1)
