import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from speed.small_runs import batches, descent, history, mlp
from torch import nn, optim
from torch.nn import functional

from stoker import fit
from stoker.evaluation import Classification, LanguageModeling


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def still(model, evaluator=None, **options):
    return descent(model, optim.SGD(model.parameters(), lr=0), evaluator, **options)


@given(st.integers(1, 53), st.integers(1, 20), st.booleans(), st.integers(0, 52))
def test_the_gradient_and_diagnostics_are_the_whole_batchs(size, micro, weighted, ignored):
    ((inputs, targets),) = batches(size)
    targets[: min(ignored, size - 1)] = -100  # whole parts may weigh nothing
    weights = torch.tensor([0.2, 1.0, 5.0]) if weighted else None
    plain, model, sizes = mlp(), mlp(), []
    logits = plain(inputs)
    expected = functional.cross_entropy(logits, targets, weights)
    expected.backward()
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    algorithm = still(model, Classification(3, class_weights=weights), micro_batch_size=micro)
    loss, diagnostics, output = algorithm.process_batch((inputs, targets))
    assert sum(sizes) == size
    assert max(sizes) <= min(micro, min(sizes) + 1)
    torch.testing.assert_close((loss, output), (expected, logits))
    torch.testing.assert_close(gradients(model), gradients(plain))
    right = (logits.argmax(1) == targets)[targets >= 0]
    assert float(diagnostics["metric"]["accuracy"]) == pytest.approx(right.double().mean().item())
    nll = functional.cross_entropy(logits, targets).item()
    assert float(diagnostics["loss"]["nll"]) == pytest.approx(nll, rel=1e-5)


def test_parts_count_by_their_target_tokens():
    tokens = torch.randint(7, (4, 17), generator=torch.Generator().manual_seed(0))
    labels = tokens.clone()
    for row, count in zip(labels, (16, 8, 4, 2), strict=True):
        row[1 + count :] = -100
    plain, model = nn.Embedding(7, 7), nn.Embedding(7, 7)
    model.load_state_dict(plain.state_dict())
    functional.cross_entropy(plain(tokens)[:, :-1].transpose(1, 2), labels[:, 1:]).backward()
    algorithm = still(model, LanguageModeling(), micro_batch_size=1)
    algorithm.process_batch({"input_ids": tokens, "labels": labels})
    torch.testing.assert_close(gradients(model), gradients(plain))


def test_a_run_logs_the_same_with_and_without_them():
    data = batches(53, 53, 7)
    logs = [
        fit(descent(mlp(), micro_batch_size=micro, clip_norm=0.1), data, data, epochs=2)
        for micro in (None, 16)
    ]
    torch.testing.assert_close(*map(history, logs), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("size", "micro"), [(5, 2), (17, 16), (4, 1)])
def test_batch_norm_never_gets_one_example(size, micro):
    model, sizes = mlp(nn.BatchNorm1d(8)), []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    descent(model, micro_batch_size=micro).process_batch(batches(size)[0])
    assert min(sizes) >= 2
    assert sum(sizes) == size


@pytest.mark.parametrize(
    "option",
    [
        {"micro_batch_size": 0},
        {"micro_batch_size": 2.5},
        {"precision": "16"},
        {"precision": 16},
        {"compile": "max-autotune"},
        {"tune": "no"},
        {"on_nonfinite": None},
        {"clip_norm": 0},
        {"clip_norm": "1"},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        descent(mlp(), **option)
