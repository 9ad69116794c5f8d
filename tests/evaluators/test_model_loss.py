import pytest
import torch
import toys
from evaluators import own_losses
from evaluators.own_losses import Plain, batch, build, by_hand, descent
from interruptions import Send, run_until_stopped
from processes import launching
from torch import nn
from torchmetrics.text import Perplexity

from stoker import NonFiniteError, Pipeline, StokerError, StokerWarning, evaluate, fit, make_loop
from stoker._utils import trees
from stoker.evaluation import Classification, LanguageModeling, ModelLoss, Regression
from stoker.evaluation._evaluator import check_on_host
from stoker.extensions import ActivationMonitor

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
WEIGHTS = dict.fromkeys(("gpt2", "llama", "peft", "mixtral", "plain next_tokens"), 18)
WEIGHTS |= dict.fromkeys(("t5", "masked", "plain tokens"), 23)
WEIGHTS |= dict.fromkeys(("classifier", "plain examples"), 5)
QUIET = {"progress": False, "doctor": False}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", WEIGHTS)
def test_the_weight_is_what_the_loss_is_the_mean_over(name, dtype):
    assert Pipeline(build(name).to(dtype), ModelLoss()).weight(batch(name)) == WEIGHTS[name]


@pytest.mark.parametrize("name", [name for name in WEIGHTS if name != "mixtral"])
def test_micro_batches_and_validation_give_the_whole_batchs_numbers(name):
    model, plain, batches = build(name), build(name), [batch(name, seed) for seed in range(2)]
    algorithm = descent(model, micro_batch_size=2, clip_norm=0.3)
    log = fit(algorithm, batches, trees.split(batches[0], 3), epochs=1, **QUIET)
    assert log.series("batch/loss").values == pytest.approx(by_hand(plain, batches, 0.3), rel=1e-5)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert log.last("valid/loss") == pytest.approx(plain(**batches[0])["loss"].item(), rel=1e-5)


@pytest.mark.parametrize("name", ["gpt2", "t5", "plain next_tokens"])
def test_with_the_doctor_and_a_resume_it_is_the_hand_written_loop(name, tmp_path):
    batches = [batch(name, seed) for seed in range(4)]
    uncached = {"use_cache": False} if name == "gpt2" else {}  # A cache changes the rounding.
    by_hand(plain := build(name, 0.1), [each | uncached for each in batches])
    options = {"run_dir": tmp_path, "progress": False}
    stop = [Send(after_n_batches=2)]
    first = make_loop(descent(build(name, 0.1)), batches, batches, extensions=stop, **options)
    run_until_stopped(first, epochs=1)
    log = fit(descent(model := build(name, 0.1)), batches, batches, epochs=1, **options)
    assert toys.same_weights(model, plain)
    assert log.status["resume_check"] == "exact"
    # The random texts lack an end token, which is no concern here.
    assert {f.code for f in log.findings if f.severity != "note"} <= {"no-end-token"}


def test_accumulated_batches_count_by_their_tokens():
    model, plain = build("llama"), build("llama")
    log = fit(descent(model, accumulate=3), trees.split(batch(), 3), epochs=1, progress=False)
    assert log.series("batch/loss").values == pytest.approx(by_hand(plain, [batch()]), rel=1e-5)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_two_ranks_give_the_whole_batchs_numbers(tmp_path):
    launching.run(tmp_path, 2, own_losses.__file__, tmp_path)
    for name in ("plain next_tokens", "plain tokens"):
        by_hand(plain := build(name), [batch(seed=seed) for seed in range(3)])
        weights, score = torch.load(tmp_path / f"{name}.pt")
        torch.testing.assert_close(weights, plain.state_dict())
        assert score == pytest.approx(plain(**batch())["loss"].item(), rel=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_full_precision(precision):
    algorithm = descent(build("llama"), precision=precision, micro_batch_size=2)
    log = fit(algorithm, [batch()], epochs=1, **QUIET)
    assert log.last("train/loss") == pytest.approx(by_hand(build("llama"), [batch()])[0], rel=0.01)


def test_a_batch_without_targets_is_skipped_and_a_nan_is_an_error():
    empty = batch() | {"labels": torch.full((5, 9), -100)}
    log = fit(descent(model := build("llama")), [empty, batch()], epochs=1, **QUIET)
    by_hand(plain := build("llama"), [batch()])
    assert log.status["skipped_steps"] == 1
    assert toys.same_weights(model, plain)
    broken = build("plain tokens")
    broken.layers[2].bias.data[0] = torch.nan
    with pytest.raises(NonFiniteError):
        fit(descent(broken), [batch()], epochs=1, **QUIET)


def test_one_evaluator_weighs_for_each_model_and_leaves_it_as_it_was():
    evaluator, models = ModelLoss(), [build("plain next_tokens", 0.5), build("plain tokens", 0.5)]
    with pytest.raises(StokerError, match=r"pipeline\.weight"):
        evaluator.weight(batch())
    state = torch.get_rng_state()
    assert [Pipeline(model, evaluator).weight(batch()) for model in models] == [18, 23]
    assert torch.equal(state, torch.get_rng_state())
    assert models[0].training
    evaluator(models[0], batch())
    assert evaluator.weight(batch()) == 18
    assert Pipeline(models[0], evaluator).weight((batch()["input_ids"], batch()["labels"])) == 18


def test_measuring_moves_no_counter_and_reaches_no_monitor():
    class Counting(Plain):
        calls = 0

        def forward(self, **inputs):
            self.calls += 1
            return super().forward(**inputs)

    def watched(over):
        torch.manual_seed(0)
        algorithm = descent(Counting("next_tokens"), ModelLoss(over=over), micro_batch_size=2)
        monitor = ActivationMonitor(every_n_batches=1)
        log = fit(algorithm, [batch()], epochs=1, extensions=[monitor], **QUIET)
        return algorithm.model.calls, log.to_pandas().filter(like="activations").to_csv()

    assert watched("auto") == watched("next_tokens")


def test_a_weight_that_cannot_be_measured_is_a_warning_and_can_be_given():
    with pytest.warns(StokerWarning, match="it is a sum"):
        Pipeline(Plain("sum"), ModelLoss()).weight(batch())
    model = Plain("next_tokens", ignored=0)
    padded = batch() | {"labels": batch()["labels"].clamp(min=0)}
    with pytest.warns(StokerWarning, match="IndexError.*over='next_tokens'"):
        Pipeline(model, ModelLoss()).weight(padded)
    assert Pipeline(model, ModelLoss(ignore_index=0)).weight(padded) == 18
    assert ModelLoss(over="next_tokens").weight(batch()) == 18
    with pytest.raises(StokerError, match="target="):
        ModelLoss(over="tokens", target="y").weight(batch())


@pytest.mark.parametrize(
    ("form", "loss", "named"),
    [
        (lambda a, b: {"box": a, "kind": b, "boxes": a.expand(4)}, 3, {"box": 1, "kind": 2}),
        (lambda a, b: {"loss": a, "kl": b}, 1, {"kl": 2}),
        (lambda a, b: {"loss": {"box": a, "kind": b}}, 3, {"box": 1, "kind": 2}),
        (lambda a, b: (a.expand(4), b), 2, {}),
        (lambda a, b: a, 1, {}),
    ],
)
def test_the_forms_of_a_loss(form, loss, named):
    class Model(nn.Module):
        def forward(self, x):
            return form(x.mean(), 2 * x.mean())

    scores = evaluate(Pipeline(Model(), ModelLoss()), [{"x": torch.ones(4)}])
    assert scores == {"loss": loss} | {f"loss/{name}": value for name, value in named.items()}


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_a_batch_without_labels_is_an_error(name):
    with pytest.raises(StokerError, match="only if the batch has 'labels'"):
        ModelLoss()(build(name), {"input_ids": batch()["input_ids"]})


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_metrics_get_the_labels_that_the_logits_predict(name):
    metrics = {"perplexity": Perplexity(ignore_index=-100)}
    scores = evaluate(Pipeline(build(name), ModelLoss()), [batch()], metrics=metrics)
    assert scores["metric/perplexity"] == pytest.approx(torch.e ** scores["loss"], rel=1e-5)


@pytest.mark.parametrize("evaluator", [ModelLoss(), LanguageModeling()])
def test_a_mixture_of_experts_trains_on_its_router_loss_too(evaluator):
    log = fit(descent(model := build("mixtral"), evaluator), [batch()], epochs=2, **QUIET)
    losses = by_hand(plain := build("mixtral"), [batch()] * 2)
    assert log.series("batch/loss").values == pytest.approx(losses)
    assert log.last("train/loss/aux_loss") > 0
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("name", ["t5", "masked"])
def test_language_modeling_refuses_a_model_that_is_not_causal(name):
    shifted = {"decoder_input_ids": batch()["input_ids"].roll(1, 1)}
    for each in (batch(), batch() | shifted):
        with pytest.raises(StokerError, match="ModelLoss"):
            LanguageModeling()(build(name), each)


def test_language_modeling_takes_a_decoder_that_is_fed_the_labels():
    model, fed = build("t5"), batch() | {"decoder_input_ids": batch()["input_ids"]}
    own = model(**fed | {"labels": nn.functional.pad(fed["labels"][:, 1:], (0, 1), value=-100)})
    torch.testing.assert_close(LanguageModeling()(model, fed)[0], own.loss)


@pytest.mark.parametrize("evaluator", [ModelLoss(), LanguageModeling()])
@pytest.mark.parametrize("name", ["gpt2", "peft"])
def test_no_cache_is_built_unless_the_batch_asks(name, evaluator):
    assert evaluator(build(name), batch())[2].past_key_values is None
    assert evaluator(build(name), batch() | {"use_cache": True})[2].past_key_values is not None


def test_an_unknown_aux_loss_is_a_warning_and_an_attribute_dict_is_a_config():
    class Fields(dict):
        __getattr__ = dict.__getitem__

    class Model(nn.Embedding):
        config = Fields()

        def forward(self, input_ids, attention_mask):
            return Fields(logits=super().forward(input_ids), aux_loss=torch.ones(()))

    with pytest.warns(StokerWarning, match="aux_loss.*ModelLoss"):
        loss, diagnostics, _ = LanguageModeling()(Model(24, 24), batch())
    assert loss == diagnostics["loss"]["nll"].value


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["plain next_tokens", "plain tokens"])
def test_the_weight_is_measured_on_an_accelerator_if_that_is_safe(name, accelerator):
    assert Pipeline(build(name).to(accelerator), ModelLoss()).weight(batch()) == WEIGHTS[name]
    unpadded = batch() | {"labels": batch()["input_ids"]}
    with pytest.warns(StokerWarning, match="no label is -100"):
        assert Pipeline(build(name).to(accelerator), ModelLoss()).weight(unpadded) == 45


def test_classification_takes_a_mapping():
    model, plain, batches = build("classifier"), build("classifier"), [batch("classifier")] * 2
    algorithm = descent(model, Classification(2, target="labels"), micro_batch_size=2)
    log = fit(algorithm, batches, epochs=1, progress=False)
    assert log.series("batch/loss").values == pytest.approx(by_hand(plain, batches), rel=1e-5)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("make", [lambda **key: Classification(3, **key), Regression])
def test_a_mapping_gives_a_tuples_numbers_and_resumes_exactly(make, tmp_path):
    pairs = [(x, x[:, :3] if make is Regression else y) for x, y in toys.loader()]
    mappings = [{"y": y, "features": x} for x, y in pairs]
    fit(plain := toys.descent(evaluator=make()), pairs, epochs=2, **QUIET)
    options = {"run_dir": tmp_path, "progress": False}
    first = toys.descent(evaluator=make(target="y"))
    stop = [Send(after_n_batches=3)]
    run_until_stopped(make_loop(first, mappings, extensions=stop, **options), epochs=2)
    log = fit(algorithm := toys.descent(evaluator=make(target="y")), mappings, epochs=2, **options)
    assert toys.same_weights(algorithm.model, plain.model)
    assert log.status["resume_check"] == "exact"
    output = algorithm.model(pairs[0][0])
    assert torch.equal(make(target="y").metric_inputs(mappings[0], output)[1], pairs[0][1])
    for evaluator in (make(), make(target="labels")):
        with pytest.raises(StokerError, match=r"\['y', 'features'\].*target="):
            evaluator(algorithm.model, mappings[0])


def test_bad_labels_are_found_on_the_host():
    classifier = (Classification(3), nn.Identity())
    check_on_host(*classifier, (None, torch.tensor([0, 2, -100])))
    with pytest.raises(StokerError, match="from 0 to 3"):
        check_on_host(*classifier, (None, torch.tensor([0, 3, -100])))
    language = (LanguageModeling(), build("peft"))
    check_on_host(*language, batch())
    with pytest.raises(StokerError, match="outside the model's 24 tokens"):
        check_on_host(*language, batch() | {"labels": batch()["input_ids"] + 20})


@pytest.mark.parametrize("term", [torch.ones(1), [torch.tensor(1.0)]])
def test_a_named_loss_that_is_no_scalar_is_not_dropped(term):
    class Detector(torch.nn.Module):
        def forward(self, inputs):
            return {"loss_class": inputs.mean(), "loss_box": term}

    with pytest.raises(TypeError, match="leave out 'loss_box'"):
        ModelLoss()(Detector(), torch.ones(2))
