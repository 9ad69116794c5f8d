"""`compile="step"` on models and batches as users write them."""

import dataclasses

import pytest
import torch
from speed.small_runs import assert_same, batches, descent, mlp, state_of
from torch import nn, optim
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from stoker import StokerWarning, fit
from stoker._algorithms.whole_step import program

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
DATA = batches(*[8] * 6)


class Calling(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, inputs):
        return self.function(inputs, *self.layers)


def around(function, *builders):
    """What builds an MLP with `function(hidden, *layers)` in its middle."""
    return lambda: mlp(Calling(function, *(build() for build in builders)))


def train(build, mode, data=DATA, **options):
    torch.manual_seed(0)
    model = build()
    algorithm = descent(model, optim.SGD(model.parameters(), 0.1), compile=mode, **options)
    fit(algorithm, data, epochs=1, progress=False, doctor=False)
    return state_of(algorithm)


def assert_captured(programs, build, **options):
    torch.testing.assert_close(train(build, "step", **options), train(build, False, **options))
    assert len(programs) == 1


def assert_falls_back(reason, build, **options):
    with pytest.warns(StokerWarning, match=f"fell back .*{reason}"):
        found = train(build, "step", **options)
    assert_same(found, train(build, False, **options))


def test_sgd_on_16_bit_weights_never_gets_the_fused_kernel(programs, speed_up):
    build, data = lambda: mlp().bfloat16(), [(x.bfloat16(), y) for x, y in DATA]
    assert_falls_back("16-bit", build, data=data)
    assert_same(train(build, False, data, tune=True), train(build, False, data))


def recomputed(hidden, layer):
    return hidden + 0.01 * checkpoint(layer, hidden, use_reentrant=False)


def with_fixed_noise(hidden):
    with torch.random.fork_rng():
        torch.manual_seed(3)
        return hidden + 1e-5 * torch.randn(8)


@pytest.mark.parametrize(
    "build",
    [
        around(recomputed, lambda: nn.Sequential(nn.Dropout(0.1), nn.Linear(8, 8))),
        around(with_fixed_noise),
    ],
)
def test_random_numbers_that_are_drawn_twice_fall_back(build, programs):
    assert_falls_back("rewinds", build)


def test_checkpointed_attention_without_dropout_is_captured(programs):
    def forward(hidden):
        attend = lambda x: functional.scaled_dot_product_attention(x, x, x)  # noqa: E731
        heads = functional.dropout(hidden, 0.1).view(8, 1, 2, 4)
        return functional.dropout(recomputed(heads, attend).flatten(1), 0.1)

    assert_captured(programs, around(forward))


CHECKED_LOSSES = {
    "num_classes": lambda x, y: functional.mse_loss(x, functional.one_hot(y, 3).float()),
    "between 0 and 1": lambda x, y: functional.binary_cross_entropy(x[:, 0].sigmoid(), y / 2),
    "support": lambda x, y: -torch.distributions.Bernoulli(logits=x[:, 0]).log_prob(y // 2.0).sum(),
}


@pytest.mark.parametrize("error", CHECKED_LOSSES)
def test_torchs_checks_of_values_are_captured_and_still_raise(error, programs, monkeypatch):
    # Any call of torch.compile, as in another test, turns these checks off for the process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)

    def evaluator(model, batch):
        return CHECKED_LOSSES[error](model(batch[0]), batch[1]), {}, None

    assert_captured(programs, mlp, evaluator=evaluator)
    bad = (DATA[0][0], torch.full((8,), 5))
    with pytest.raises((RuntimeError, ValueError), match=error):
        train(mlp, "step", [*DATA, bad], evaluator=evaluator)


def test_an_lstm_is_captured_and_its_biases_are_clipped_once(programs, monkeypatch):
    monkeypatch.setattr(program, "with_strides_of", lambda _, x: x)  # Inductor drops these copies.
    last = lambda inputs, lstm: lstm(inputs.view(8, 2, 3))[0][:, -1]  # noqa: E731
    build = lambda: Calling(last, nn.LSTM(3, 3, batch_first=True))  # noqa: E731
    assert_captured(programs, build, clip_norm=0.01)


def test_a_transformer_with_a_causal_mask_and_no_hint_is_captured(programs):
    def forward(hidden, encoder):
        mask = nn.Transformer.generate_square_subsequent_mask(2)
        return encoder(hidden.view(8, 2, 4), mask).flatten(1)

    layer = lambda: nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True)  # noqa: E731
    assert_captured(programs, around(forward, lambda: nn.TransformerEncoder(layer(), 1)))


@dataclasses.dataclass(repr=False)
class Weighted:
    inputs: torch.Tensor
    targets: torch.Tensor
    weight: float

    def __repr__(self):
        return "a batch"


def test_a_batchs_form_does_not_depend_on_its_repr(programs):
    def evaluator(model, batch):
        return functional.cross_entropy(model(batch.inputs), batch.targets) * batch.weight, {}, None

    data = [Weighted(*batch, 1.0) for batch in DATA] + [Weighted(*DATA[0], 2.0)]
    assert_captured(programs, mlp, data=data, evaluator=evaluator)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_batch_without_strides_falls_back(programs):
    data = [(inputs.to_sparse_csr(), targets) for inputs, targets in DATA]
    assert_falls_back("not a plain tensor", mlp, data=data)


NAMED = [{"x": x, "y": y, "names": [f"{n}.png"] * 8} for n, (x, y) in enumerate(DATA * 2)]


def by_names(scale):
    def evaluator(model, batch):
        loss = functional.cross_entropy(model(batch["x"]), batch["y"])
        return loss * scale(batch["names"]), {}, None

    return {"data": NAMED, "evaluator": evaluator}


def test_texts_that_nothing_reads_share_one_graph(programs):
    assert_captured(programs, mlp, **by_names(len))


@pytest.mark.parametrize(
    "scale",
    [
        lambda names: 1 + ("7.png" in names),
        lambda names: 1 + names[0].startswith("7"),
        lambda names: 1 + ("7" in "".join(names)),
        lambda names: {"7.png": 2}.get(names[0], 1),
    ],
)
def test_texts_that_are_read_fall_back(scale, programs):
    assert_falls_back("(texts|HiddenText)", mlp, **by_names(scale))
