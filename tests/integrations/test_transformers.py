import importlib
import sys

import pytest
import toys
from torch import nn
from torch.nn import functional
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from stoker import ResumeError, open_run
from stoker.extensions import EarlyStopping, GradientMonitor
from stoker.integrations.transformers import StokerCallback

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = toys.network()

    def forward(self, inputs, labels):
        logits = self.network(inputs)
        return {"loss": functional.cross_entropy(logits, labels), "logits": logits}


def make_trainer(folder, *callbacks, **options):
    defaults = {"save_strategy": "no", "eval_strategy": "epoch", "logging_steps": 1}
    options = {"num_train_epochs": 2} | defaults | options
    arguments = TrainingArguments(
        folder / "trainer",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        learning_rate=0.01,
        **options,
    )
    data = [{"inputs": inputs, "labels": label} for inputs, label in toys.dataset()]
    return Trainer(
        Model(),
        arguments,
        train_dataset=data,
        eval_dataset=data[:8],
        compute_metrics=lambda _: {"accuracy": 0.5, "by_class": [1, 2]},
        callbacks=list(callbacks),
    )


def logged(trainer, key):
    return {entry["step"]: entry[key] for entry in trainer.state.log_history if key in entry}


def test_the_folder_has_its_metrics_and_the_weights_are_the_same(tmp_path):
    callback = StokerCallback(tmp_path / "run", extensions=[GradientMonitor()])
    (trainer := make_trainer(tmp_path, callback, gradient_accumulation_steps=2)).train()
    (plain := make_trainer(tmp_path, gradient_accumulation_steps=2)).train()
    assert toys.same_weights(trainer.model, plain.model)
    assert vars(trainer).keys() == vars(plain).keys()
    run = open_run(tmp_path / "run")
    keys = {"batch/loss": "loss", "train/loss": "loss", "batch/lr": "learning_rate"}
    keys |= {"valid/loss": "eval_loss", "valid/metric/accuracy": "eval_accuracy"}
    for key, theirs in (keys | {"trainer/grad_norm": "grad_norm"}).items():
        assert toys.points(run, key) == pytest.approx(logged(plain, theirs))
    assert run.last("grads/total/norm") > 0
    status = [run.status[name] for name in ("state", "limit_steps", "epochs_done")]
    assert status == ["finished", 6, 2]
    assert (run.config["learning_rate"], "adam_beta1" in run.config) == (0.01, False)


@pytest.mark.slow
def test_a_run_that_fails_in_the_optimizer_goes_on_from_the_trainers_checkpoint(tmp_path):
    def fail(*_):
        if failed.state.global_step == 8:
            raise ValueError("broken")

    options = {"save_strategy": "steps", "save_steps": 3, "logging_steps": 3}
    failed = make_trainer(tmp_path, **options)
    failed.add_callback(StokerCallback(tmp_path / "run"))
    failed.create_optimizer().register_step_pre_hook(fail)
    with pytest.raises(ValueError, match="broken"):
        failed.train()
    status = open_run(tmp_path / "run").status
    assert (status["state"], status["error"]) == ("failed", "ValueError: broken")
    again = make_trainer(tmp_path, StokerCallback(tmp_path / "run"), **options)
    with pytest.raises(ResumeError, match="checkpointed run of 8 steps"):
        again.train()
    again.train(resume_from_checkpoint=True)
    make_trainer(tmp_path / "b", whole := StokerCallback(), **options).train()
    run = open_run(tmp_path / "run")
    for key in ("batch/loss", "train/loss", "valid/loss"):
        assert toys.points(run, key) == pytest.approx(toys.points(whole.run.log, key))
    assert (run.status["state"], run.status["epochs_done"]) == ("finished", 2)


def test_an_extension_can_stop_it(tmp_path):
    stop = EarlyStopping("valid/metric/accuracy", 1, "max")
    trainer = make_trainer(tmp_path, StokerCallback(extensions=[stop]), num_train_epochs=9)
    assert trainer.train().global_step == 10


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "stoker.integrations.transformers")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="pip install transformers"):
        importlib.import_module("stoker.integrations.transformers")


@pytest.mark.parametrize("is_shifted", [False, True])
def test_the_doctor_sees_into_a_language_models_step(tmp_path, is_shifted):
    def example(start):
        ids = [(start + place) % 20 for place in range(9)]
        return {"input_ids": ids[:-1], "labels": ids[1:] if is_shifted else ids[:-1]}

    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": None, "eos_token_id": None}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=8, **sizes))
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "no", "max_steps": 6}
    arguments = make_trainer(tmp_path, **options).args
    data, callback = list(map(example, range(64))), StokerCallback()
    Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()
    findings = callback.run.log.findings
    assert ["shifted twice" in found.message for found in findings] == [True] * is_shifted
