"""Run by torchrun: trains with and without monitors, over a batch with one bad example."""

import json
import sys
from pathlib import Path

import torch
from torch import nn

from stoker import GradientDescent, MainLoop
from stoker.doctor._nonfinite import explain
from stoker.evaluation import Classification, Pipeline
from stoker.extensions import ActivationMonitor, GradientMonitor, SystemMonitor, WeightMonitor


def train(folder):
    torch.manual_seed(0)
    data = [(torch.randn(8, 4), torch.randint(3, (8,))) for _ in range(4)]
    data[1][0][6, 0] = torch.nan
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Dropout(), nn.Linear(6, 3))
    optimizer = torch.optim.Adam(model.parameters())
    descent = GradientDescent(
        Pipeline(model, Classification(3)), optimizer, on_nonfinite="skip", device="cpu"
    )
    findings, kinds = [], [WeightMonitor, GradientMonitor, ActivationMonitor] if folder else []
    if folder:
        kinds.append(SystemMonitor)
        descent.register_nonfinite_hook(lambda error: findings.append(explain(error, folder)))
    log = MainLoop(descent, data, [kind() for kind in kinds]).run(1)
    return {
        "weights": [one.tolist() for one in model.parameters()],
        "findings": [(one.severity, one.message) for one in findings],
        "norm": log.current_row.get("grads/total/norm"),
        "rates": [log.current_row.get(f"system/{x}_per_second") for x in ("examples", "steps")],
        "true norm": torch.cat([one.grad.flatten() for one in model.parameters()]).norm().item(),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    results = {"watched": train(folder), "plain": train(None)}
    (folder / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(results))
