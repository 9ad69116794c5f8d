"""What `test_under_torchrun` starts. The main process prints the results."""

import json

import torch
import torch.distributed as dist
import untimed
from torch import nn
from torch.nn import functional as F

from benchmarks.doctor import CASES
from benchmarks.doctor.data import digits, loader
from benchmarks.doctor.models import ByHand, descent
from stoker import fit, seed_everything


def network():
    return nn.Sequential(
        nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 10)
    )


def wrapped():
    model = nn.parallel.DistributedDataParallel(network())
    return ByHand(model, torch.optim.Adam(model.parameters()))


def gathering(model, batch):
    total = batch[0].mean()
    dist.all_reduce(total)
    return F.cross_entropy(model(batch[0] - total), batch[1]), {}, None


def weights(build, doctor):
    seed_everything(0)
    algorithm = build()
    log = fit(algorithm, loader(*digits()), steps=52, doctor=doctor, progress=False)
    assert all(one.severity == "note" for one in log.findings), log.findings
    return torch.cat([x.flatten().float() for x in algorithm.model.state_dict().values()])


def with_experiments():
    """Whether the weights are as without the doctor, and the codes that this rank has."""
    results = []
    for doctor in (False, True):
        seed_everything(0)
        algorithm = descent(network(), lr=1e-7, device="cpu")
        log = fit(algorithm, loader(*digits()), steps=90, doctor=doctor, progress=False)
        results.append(torch.cat([x.flatten() for x in algorithm.model.state_dict().values()]))
    return [torch.equal(*results), [one.code for one in log.findings]]


if __name__ == "__main__":
    untimed.never_find_data_starved()
    dist.init_process_group("gloo")
    builds = {
        "plain": lambda: descent(network(), precision="bf16", device="cpu"),
        "wrapped": wrapped,
        "gathering": lambda: descent(network(), gathering, device="cpu"),
    }
    same = {name: torch.equal(weights(b, True), weights(b, False)) for name, b in builds.items()}
    codes = [None, None]
    findings = CASES["weights_clamped_on_one_process"].findings()
    dist.all_gather_object(codes, [one.code for one in findings])
    tried = [None, None]
    dist.all_gather_object(tried, with_experiments())
    if dist.get_rank() == 0:
        print(json.dumps({"same": same, "codes": codes, "tried": tried}))
    dist.destroy_process_group()
