import functools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchmetrics
import toys
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from torch import distributions, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from stoker import Pipeline, StokerError, evaluate, predict
from stoker.evaluation import (
    Classification,
    LanguageModeling,
    Reconstruction,
    Regression,
    VariationalInference,
)


def scores(evaluator, *tensors, model=None, batch_size=7, **options):
    data = DataLoader(TensorDataset(*tensors), batch_size)
    return evaluate(Pipeline(model or nn.Identity(), evaluator), data, **options)


@given(
    size=st.integers(1, 12),
    pixels=st.sampled_from([(), (2, 3)]),
    weighted=st.booleans(),
    smoothing=st.sampled_from([0.0, 0.2]),
    ignored=st.sampled_from([-100, 0, 255]),
)
def test_classification_in_batches_is_that_of_the_whole_set(
    size, pixels, weighted, smoothing, ignored
):
    torch.manual_seed(size)
    logits, targets = torch.randn(23, 4, *pixels), torch.randint(4, (23, *pixels))
    targets[:3] = ignored
    weights = torch.tensor([1.0, 2.0, 0.5, 4.0]) if weighted else None
    # With smoothing, torch divides by the targets' weights alone, so batches add up all the same.
    options = {"label_smoothing": smoothing, "ignore_index": ignored}
    evaluator = Classification(4, class_weights=weights, **options)
    got = scores(evaluator, logits, targets, batch_size=size)
    counted = targets != ignored
    chances = logits.movedim(1, -1)[counted].double().softmax(1)
    assert got == pytest.approx(
        {
            "loss": functional.cross_entropy(logits, targets, weights, **options).item(),
            "loss/nll": metrics.log_loss(targets[counted], chances, labels=range(4)),
            "metric/accuracy": metrics.accuracy_score(targets[counted], chances.argmax(1)),
        },
        rel=1e-5,
    )


def test_soft_labels():
    logits, targets = torch.randn(9, 3), torch.rand(9, 3).softmax(1)
    expected = -(targets * logits.log_softmax(1)).sum(1).mean().item()
    assert scores(Classification(3), logits, targets)["loss"] == pytest.approx(expected)


def test_torchmetrics_see_the_whole_set_without_ignored_targets():
    logits, targets = torch.randn(50, 3), torch.arange(50) % 3
    targets[::7] = -100
    f1 = {
        avg: torchmetrics.F1Score("multiclass", num_classes=3, average=avg)
        for avg in ("macro", "none")
    }
    got = scores(Classification(3), logits, targets, metrics=f1)
    pair = targets[targets >= 0], logits[targets >= 0].argmax(1)
    assert got["metric/macro"] == pytest.approx(metrics.f1_score(*pair, average="macro"))
    assert got["metric/none/2"] == pytest.approx(metrics.f1_score(*pair, average=None)[2])


@pytest.mark.parametrize(
    ("logits", "targets", "words"),
    [
        (torch.zeros(4, 5), torch.zeros(4).long(), r"categories=3.*\(4, 5\)"),
        (torch.zeros(4, 3), torch.tensor([1, 2, 3, 3]), "from 1 to 3"),
        (torch.zeros(4, 3), torch.zeros(4), r"\.long\(\)"),
        (torch.zeros(4, 3), torch.zeros(4, 1).long(), r"shape \(4, 1\)"),
    ],
)
def test_classification_explains_what_does_not_fit(logits, targets, words):
    with pytest.raises(ValueError, match=words):
        scores(Classification(3), logits, targets)


@pytest.mark.parametrize("shapes", [[(20, 1), (20,)], [(20,), (20, 1)], [(20, 3), (20, 3)]])
def test_regression_never_broadcasts(shapes):
    outputs, targets = torch.randn(shapes[0]), torch.randn(shapes[1]).double()
    got = scores(Regression(), outputs, targets, batch_size=19)
    assert got["loss/mse"] == pytest.approx(metrics.mean_squared_error(targets, outputs), 1e-5)
    assert got["metric/mae"] == pytest.approx(metrics.mean_absolute_error(targets, outputs), 1e-5)
    with pytest.raises(ValueError, match="Reshape"):
        scores(Regression(), outputs, torch.randn(20, 2))


def test_reconstruction_is_scored_against_the_clean_input():
    assert scores(Reconstruction(lambda x: x.add_(2)), torch.zeros(9, 4))["loss/mse"] == 4


class Bigram(nn.Embedding):
    def forward(self, tokens, scale):
        return SimpleNamespace(logits=super().forward(tokens) * scale)


def test_language_modeling_is_a_mean_over_target_tokens():
    model, tokens = Bigram(5, 5), torch.randint(5, (4, 6))
    labels = tokens.clone()
    labels[0, 2:], labels[3] = -100, -100
    data = [{"input_ids": tokens[[i]], "labels": labels[[i]], "scale": 2} for i in range(4)]
    table = (2 * model.weight).log_softmax(1).tolist()
    pairs = [(tokens[i, t], labels[i, t + 1]) for i in range(4) for t in range(5)]
    expected = -np.mean([table[now][then] for now, then in pairs if then >= 0])
    got = evaluate(Pipeline(model, LanguageModeling()), data)
    assert got == pytest.approx({"loss": expected, "loss/nll": expected})
    assert evaluate(Pipeline(model, functools.partial(LanguageModeling())), data) == got
    with pytest.raises(ValueError, match="no example counts"):
        evaluate(Pipeline(model, LanguageModeling()), data[3:])


class LinearGaussian(nn.Module):
    """z ~ N(0, 1) and x | z ~ N(z, 1), so x ~ N(0, 2) and z | x ~ N(x/2, 1/2)."""

    def __init__(self, gain, spread):
        super().__init__()
        self.gain, self.spread = gain, spread

    def forward(self, x):
        posterior = distributions.Normal(self.gain * x, self.spread)
        z = posterior.rsample()
        return z, z, posterior


def test_the_importance_weighted_bound_closes_in_on_the_true_likelihood():
    torch.manual_seed(0)
    x = torch.randn(2000, 2) * math.sqrt(2)
    truth = distributions.Normal(0, math.sqrt(2)).log_prob(x).sum(1).mean().item()

    def bound(model, samples):
        evaluator = VariationalInference("normal", iw_samples=samples)
        got = scores(evaluator, x, model=model, batch_size=900)
        assert got["loss"] == pytest.approx(-got["loss/elbo"])
        return got["loss/elbo"]

    assert bound(LinearGaussian(0.5, math.sqrt(0.5)), 2) == pytest.approx(truth, abs=1e-4)
    poor = LinearGaussian(0.1, 1.0)
    assert (
        bound(poor, 1) + 0.3 < bound(poor, 5) < bound(poor, 200) == pytest.approx(truth, abs=0.02)
    )


def test_beta_and_free_bits_change_the_loss_but_not_the_report():
    x = torch.tensor([[0.0, 4.0]])  # the KL of N(x, 1) is x²/2 in each dimension
    evaluator = VariationalInference("normal", beta=0.5, free_bits=1.0)
    got = scores(evaluator, x, model=LinearGaussian(1.0, 1.0))
    assert got["loss/kl"] == 8
    assert got["loss"] == pytest.approx(got["loss/nll"] + 0.5 * (1 + 8))
    assert got["loss/elbo"] == pytest.approx(-got["loss/nll"] - 8)


def test_a_bernoulli_likelihood_takes_grey_levels():
    x = torch.rand(5, 3)
    _, report, (logits, *_) = VariationalInference("bernoulli")(LinearGaussian(1.0, 1.0), x)
    expected = functional.binary_cross_entropy_with_logits(logits, x, reduction="none").sum(1)
    torch.testing.assert_close(report["loss"]["nll"], expected)


@pytest.mark.parametrize(
    ("evaluator", "words"),
    [
        (lambda model, batch: torch.zeros(()), r"must return \(loss, diagnostics, output\)"),
        (lambda model, batch: (torch.zeros(3), {}, None), r"loss\.mean\(\)"),
        (lambda model, batch: (torch.zeros(()), {"a": {"b": {"c": 1}}}, None), "two levels"),
        (nn.CrossEntropyLoss(), "not an evaluator"),
        (Regression, "make an instance"),
        (LanguageModeling(), "input_ids"),
        (VariationalInference("normal"), "posterior"),
    ],
)
def test_a_wrong_evaluator_is_explained(evaluator, words):
    with pytest.raises(StokerError, match=words):
        scores(evaluator, torch.zeros(3, 2))


def test_predict_gives_eval_outputs_in_order_and_leaves_all_as_it_was():
    model, data = toys.network(), toys.loader(21)
    random_state = torch.get_rng_state()
    got = predict(model, data)
    assert model.training
    assert torch.equal(random_state, torch.get_rng_state())
    assert not got.requires_grad
    torch.testing.assert_close(got, model.eval()(data.dataset.tensors[0]))


def test_predict_joins_trees_and_lists_what_is_ragged():
    class Pair(nn.Module):
        def forward(self, x):
            return {"sum": x.sum(1), "same": x}

    got = predict(Pair(), [torch.ones(2, 3), torch.ones(1, 4)])
    assert got["sum"].tolist() == [3, 3, 4]
    assert [len(row) for row in got["same"]] == [3, 3, 4]


def test_predict_keeps_each_examples_output_with_that_example():
    class Model(nn.Module):
        def forward(self, texts):
            lengths = torch.tensor([len(text) for text in texts])
            return [{"boxes": torch.ones(n, 4)} for n in lengths], lengths.squeeze(), lengths[None]

    found, squeezed, state = predict(Model(), DataLoader(["a" * n for n in range(1, 6)], 2))
    assert [len(one["boxes"]) for one in found] == squeezed.tolist() == [1, 2, 3, 4, 5]
    assert state.tolist() == [[1, 2, 3, 4, 5]]


def test_lists_of_examples_weigh_their_length_and_trailing_dimensions_may_vary():
    def evaluator(model, batch):
        images = torch.stack(batch[0])
        return images.mean(), {"each": {"pixel": images.flatten(1)}}, None

    def batch(examples, value, width):
        return [torch.full((3, width), value)] * examples, [torch.ones(7, 4)] * examples

    data = [batch(4, 0.0, 2), batch(4, 0.0, 5), batch(1, 9.0, 1)]
    assert evaluate(Pipeline(nn.Identity(), evaluator), data) == {"loss": 1, "each/pixel": 1}


def test_a_built_in_report_reads_like_numbers_and_can_be_added_to():
    _, report, _ = Classification(2)(nn.Identity(), (torch.eye(2), torch.tensor([0, 0])))
    accuracy = report["metric"]["accuracy"]
    assert (accuracy.item(), f"{accuracy:.0%}") == (0.5, "50%")
    report.setdefault("info", {})["x"] = 1
    joined = report | {"metric": {"own": 2}}
    assert (joined["info"]["x"], list(joined["metric"])) == (1, ["accuracy", "own"])
