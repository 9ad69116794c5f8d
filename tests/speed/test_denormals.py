import pytest
import torch
from speed.small_runs import batches, by_hand, descent, mlp
from torch import optim

from stoker import fit
from stoker._algorithms.tuning import tuner

TINY = torch.finfo(torch.float32).tiny


@pytest.mark.parametrize("options", [{"tune": True}, {"compile": "step"}])
def test_the_momentum_of_an_idle_weight_never_becomes_denormal(options, programs, monkeypatch):
    monkeypatch.setattr(tuner, "best_times", lambda usual, other: (usual() + other() + 2.0, 1.0))
    data = batches(*[8] * 140)
    for inputs, _ in data[1:]:
        inputs[:, 0] = 0

    def denormals(optimizer):
        momentum = optimizer.state[optimizer.param_groups[0]["params"][0]]["momentum_buffer"]
        return int(((momentum != 0) & (momentum.abs() < TINY)).sum())

    plain, model = mlp(), mlp()
    usual, own = (optim.SGD(each.parameters(), 0.01, momentum=0.5) for each in (plain, model))
    by_hand(plain, usual, data)
    fit(descent(model, own, **options), data, epochs=1, progress=False, doctor=False)
    assert (denormals(usual), denormals(own)) == (8, 0)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
