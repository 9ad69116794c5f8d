"""One script with many settings, and the same training written by hand. An epoch has 5 steps."""

import torch
import torch.nn.functional as F
from toys import loader, network

import stoker
from stoker.evaluation import Classification


def build(
    run_dir=None,
    *,
    seed=0,
    lr=0.02,
    weight_decay=0.0,
    dropout=0.2,
    batch_size=8,
    schedule=None,
    descent=(),
    train=None,
    model=None,
    **options,
):
    stoker.seed_everything(seed)
    if model is None:
        model = network(seed)
        model[3].p = dropout
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=weight_decay)
    algorithm = stoker.GradientDescent(
        stoker.Pipeline(model, Classification(3)),
        optimizer,
        scheduler=schedule and schedule(optimizer),
        device="cpu",
        **dict(descent),
    )
    train = loader(40, batch_size, shuffle=True) if train is None else train
    options = {"progress": False, "doctor": False} | options
    return stoker.make_loop(algorithm, train, loader(16), run_dir=run_dir, **options)


def by_hand(steps, settings_at):
    """`settings_at(step)` gives that step's `lr`, `weight_decay`, `clip_norm` and `dropout`."""
    model, data, step = network(), loader(shuffle=True), 0
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        for inputs, labels in data:
            step += 1
            now = {"lr": 0.02, "weight_decay": 0.0, "dropout": 0.2} | settings_at(step)
            optimizer.param_groups[0].update(lr=now["lr"], weight_decay=now["weight_decay"])
            model[3].p = now["dropout"]
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            if "clip_norm" in now:
                torch.nn.utils.clip_grad_norm_(model.parameters(), now["clip_norm"])
            optimizer.step()
            if step == steps:
                return model


def assert_same_model(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=1e-5, atol=1e-6)


def drop_start(run_dir):
    """As a run whose state was too large to keep."""
    (run_dir / "start.safetensors").unlink()
