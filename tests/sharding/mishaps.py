"""What `torchrun` starts for test_mishaps.py: ordinary models and losses that FSDP2 gets wrong."""

import functools
import sys
import warnings
from pathlib import Path
from unittest import mock

import fsspec
import torch
import untimed
from sharding import jobs
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy

import stoker
from stoker import extensions
from stoker._checkpoint import shared_folder, weights
from stoker._parallel import passes, ranks
from stoker.evaluation import Classification


class Loss(nn.Module):
    def __init__(self, function, teacher=None):
        super().__init__()
        self.function, self.teacher = function, teacher

    def forward(self, model, batch):
        return self.function(model, *batch), {}, None


class AfterBatch(extensions.SimpleExtension):
    def __init__(self, function):
        super().__init__(after_batch=True)
        self._function = function

    def do(self, *_):
        with torch.no_grad():
            self._function()


def network():
    stoker.seed_everything(0)
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))


def batches():
    inputs = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0))
    return [(each, each.argmax(1)) for each in inputs]


def descent(model, loss=None, **options):
    pipeline = stoker.Pipeline(model, loss or Classification(3))
    return stoker.GradientDescent(pipeline, torch.optim.SGD(model.parameters(), 0.1), **options)


def trained(model, loss=None, used=(), data=None, **options):
    stoker.MainLoop(descent(model, loss, **options), data or batches(), used).run(1)
    return jobs.weights_of(model)


def halved_logits(model, inputs, targets):
    return cross_entropy(model(inputs[:, None]).div_(2)[:, 0], targets)


def output_changed_in_place():
    return trained(stoker.shard_model(network(), []), Loss(halved_logits))


def weights_changed_after_a_sample():
    def shrink():
        model(torch.ones(1, 3))
        for parameter in model.parameters():
            parameter.mul_(0.9)

    model = stoker.shard_model(network(), [])
    return trained(model, used=[AfterBatch(shrink)])


def momentum_teacher():
    def follow():
        for mean, new in zip(teacher.parameters(), model.parameters(), strict=True):
            mean.lerp_(new, 0.5)

    model, teacher = (stoker.shard_model(network(), []) for _ in range(2))
    loss = Loss(lambda _, x, y: cross_entropy(model(x) + teacher(x), y), teacher)
    teacher.requires_grad_(False)
    return trained(model, loss, [AfterBatch(follow)])


def unfrozen_in_bf16():
    model = stoker.shard_model(network(), precision="bf16")
    model[0].requires_grad_(False)
    return trained(model, used=[AfterBatch(model[0].requires_grad_)], precision="bf16")


def own_shards_with_output_changed():
    return trained(fully_shard(network()), Loss(halved_logits))


def penalty(gathers):
    def penalised(model, inputs, targets):
        loss, weight = cross_entropy(model(inputs), targets), model[0].weight
        return loss + (weight.full_tensor() if gathers else weight).square().sum()

    trained(stoker.shard_model(network()), Loss(penalised))


class Routed(nn.Module):
    """From its pass `first` on, each rank runs the layers that `route` gives it."""

    def __init__(self, route, first):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))
        self.route, self.first, self.passes = route, first, 0

    def forward(self, x):
        self.passes += 1
        for index in self.route[ranks.rank() if self.passes >= self.first else 0]:
            x = self.layers[index](x)
        return x


def dropped_layer():
    trained(stoker.shard_model(Routed([[0, 1], [0]], first=1)))


def other_order_later():
    with mock.patch.object(passes, "_CAREFUL_PASSES", 1):
        trained(stoker.shard_model(Routed([[0, 1], [1, 0]], first=2)))


def other_block_in_scoring():
    stoker.evaluate(descent(stoker.shard_model(Routed([[0], [1]], first=1))), batches())


def renormalised_embedding():
    model = stoker.shard_model(nn.Sequential(nn.Embedding(3, 3, max_norm=0.1)))
    trained(model, data=[(targets, targets) for _, targets in batches()])


def drawn_from(seed):
    with torch.device("meta"):
        model = nn.Linear(3, 4)
    stoker.shard_model(model)
    torch.manual_seed(seed)
    model.reset_parameters()
    trained(model, Classification(4))


def partly_sharded(**options):
    model = network()
    stoker.shard_model(model[0])
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    stoker.GradientDescent(stoker.Pipeline(model, Classification(3)), optimizer)
    return optimizer.param_groups[0]["foreach"]


def tied_block():
    model = network()
    model[2].weight = model[0].weight
    stoker.shard_model(model, nn.Linear)


def watched_weights():
    model = stoker.shard_model(network())
    used = [extensions.WeightMonitor()]
    stoker.watch(model, torch.optim.SGD(model.parameters()), extensions=used)


def forgotten_layer():
    model = stoker.shard_model(network())
    pipeline = stoker.Pipeline(model, Classification(3))
    algorithm = stoker.GradientDescent(pipeline, torch.optim.SGD(model[0].parameters()))
    log = stoker.fit(algorithm, batches(), epochs=1, progress=False)
    return {finding.code: finding.where for finding in log.findings}


def from_an_address():
    """First the ranks share a disk. Then neither sees the other's temporary files."""
    folder = Path(sys.argv[1])
    for epochs in (1, 2):
        model, used = stoker.shard_model(network()), [extensions.Checkpoint()]
        stoker.MainLoop(descent(model), batches(), used, run_dir=folder / "run").run(epochs)
    ranks.all_gather("saved")
    fsspec.filesystem("memory").put(str(folder / "run"), "/run", recursive=True)
    found = {"saved": jobs.weights_of(model), "loaded": [], "downloads": []}
    is_own = [rank == ranks.rank() for rank in range(2)]
    for is_listed in (shared_folder._is_listed, mock.Mock(side_effect=is_own)):
        with (
            mock.patch.object(shared_folder, "_is_listed", is_listed),
            mock.patch.object(weights, "downloaded", wraps=weights.downloaded) as download,
        ):
            stoker.load_weights(fresh := stoker.shard_model(network()), "memory://run")
        found["loaded"].append(jobs.weights_of(fresh))
        found["downloads"].append(download.call_count)
    return found | {"missing": outcome(lambda: stoker.load_weights(model, "memory://run", 7))}


def outcome(trial):
    try:
        return trial()
    except stoker.StokerError as error:
        return str(error)


REPEATABLE = (
    output_changed_in_place,
    weights_changed_after_a_sample,
    momentum_teacher,
    unfrozen_in_bf16,
)
TRIALS = {
    **{function.__name__: function for function in REPEATABLE},
    "own shards": own_shards_with_output_changed,
    "penalty": functools.partial(penalty, gathers=False),
    "gathered penalty": functools.partial(penalty, gathers=True),
    "dropped layer": dropped_layer,
    "other order": other_order_later,
    "other block": other_block_in_scoring,
    "max_norm": renormalised_embedding,
    "one seed": lambda: drawn_from(0),
    "own seeds": lambda: drawn_from(ranks.rank()),
    "mixed group": partly_sharded,
    "mixed foreach": lambda: partly_sharded(foreach=True),
    "tied": tied_block,
    "sparse": lambda: stoker.shard_model(nn.Embedding(3, 3, sparse=True)),
    "batch norm": lambda: stoker.shard_model(nn.BatchNorm1d(3), precision="bf16"),
    "watch": watched_weights,
    "forgotten": forgotten_layer,
    "address": from_an_address,
}


def main():
    ranks.join()
    results = {}
    for name, trial in TRIALS.items():
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always", stoker.StokerWarning)
            result = outcome(trial)
        said = [str(each.message) for each in warned if each.category is stoker.StokerWarning]
        results[name] = (result, " ".join(said))
    torch.save(results, Path(sys.argv[1], f"mishaps-{ranks.rank()}-of-2.pt"))


if __name__ == "__main__":
    untimed.never_find_data_starved()
    main()
