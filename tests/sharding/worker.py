"""What `torchrun` starts: many scenarios in each launch, because starting ranks is slow."""

import contextlib
import os
import shutil
import signal
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import untimed
from sharding import jobs
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import stoker
from stoker import extensions
from stoker._checkpoint import store
from stoker._compat.fsdp import units_of
from stoker._parallel import ranks
from stoker._run import outage
from stoker._utils.shards import local_part

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
IS_LAST = int(os.environ["WORLD_SIZE"]) - 1 == RANK


def raised(function, *args, **options):
    try:
        function(*args, **options)
    except (stoker.StokerError, ZeroDivisionError) as error:
        return " ".join([str(error), *getattr(error, "__notes__", ())])
    return "nothing was raised"


def numbers(layout):
    return {name: jobs.JOBS[name](layout) for name in jobs.jobs_for(dist.get_world_size())}


def interrupted(layout):
    """A signal to one rank amid an epoch, with dropout, shuffling and both options of saving."""

    def run(name, *more):
        model, options = jobs.build(layout, 0.2, frozen=True), {"background": True}
        folder = FOLDER / f"{name}-{layout}"
        return jobs.full_run(model, folder, 2, more, shuffle=True, trainable_only=True, **options)

    unbroken = run("unbroken")
    with contextlib.suppress(SystemExit):
        run("broken", jobs.Signal(after_n_batches=3))
    dist.barrier()
    stopped = stoker.open_run(FOLDER / f"broken-{layout}").status
    return {"unbroken": unbroken, "stopped": stopped, "resumed": run("broken")}


def saves(layout):
    jobs.full_run(jobs.build(layout), FOLDER / f"saved-{layout}", epochs=1)


def resumes(layout, origin):
    """The model is on the meta device, so all its weights must come from the folder."""
    copy = FOLDER / f"{origin}-as-{layout}-{dist.get_world_size()}"
    ranks.run_on_main(lambda: shutil.copytree(FOLDER / f"saved-{origin}", copy))
    return jobs.full_run(jobs.build(layout, device="meta"), copy)


def loads(layout):
    found = {
        "empty": raised(
            stoker.fit, jobs.descent(jobs.build(layout, device="meta")), [1], steps=1, doctor=False
        )
    }
    for name in ("pretrained", "saved-whole", "saved-fsdp"):
        model = jobs.build(layout, device="meta")
        algorithm = jobs.descent(model)
        stoker.load_weights(model, FOLDER / name)
        found[name] = jobs.weights_of(model)
    stoker.MainLoop(algorithm, DataLoader(jobs.examples(), 7)).run(steps=1)
    return found | {"trained": jobs.weights_of(model)}


def shares(layout):
    """How much of the model the rank has gathered whenever a block runs, and holds in between."""
    model, gathered = jobs.build(layout), []
    for block in model.blocks:
        block.up.register_forward_hook(
            lambda *_: gathered.append([type(b.up.weight) is nn.Parameter for b in model.blocks])
        )
    with mock.patch.object(type(model.gain), "full_tensor", side_effect=AssertionError):
        for epochs in (1, 2):
            data = DataLoader(jobs.examples(), 7)
            options = {"run_dir": FOLDER / "shares", "progress": False}
            stoker.fit(jobs.descent(model), data, data, epochs=epochs, **options)
    return {
        "blocks at once": max(map(sum, gathered)),
        "held": sum(local_part(p).numel() for p in model.parameters()),
        "units": [type(unit.modules[0]).__name__ for unit in units_of(model)],
    }


def own_data(layout):
    """The first rank has no batch at all."""
    batches = list(DataLoader(jobs.examples(), 7))
    return jobs.scores(layout, [[], batches[:1], batches[1:]][RANK], shard=False)


def unseeded(layout):
    torch.manual_seed(RANK)
    return jobs.weights_of(jobs.LAYOUTS[layout](jobs.Model().double()))


def low_precision(layout):
    stoker.seed_everything(0)
    model, seen = stoker.shard_model(jobs.Model(), jobs.Block, precision="bf16"), set()
    model.blocks[0].up.register_forward_hook(lambda layer, *_: seen.add(layer.weight.dtype))
    algorithm = jobs.descent(model, precision="bf16")
    log = stoker.MainLoop(algorithm, DataLoader(jobs.examples(), 7)).run(1)
    return {"history": jobs.history_of(log), "gathered": seen, "kept": model.gain.dtype}


def doctor(layout, steps):
    class Drift(extensions.SimpleExtension):
        def do(self, *_):
            local_part(model.blocks[1].norm.weight).detach().add_(IS_LAST)

    def weights_check(patient):
        patient.model.embedding.weight.full_tensor()

    model = jobs.build(layout)
    used = [Drift(after_n_batches=2), extensions.ActivationMonitor()]
    used.append(extensions.Doctor(thorough=True, checks=[weights_check]))
    data = DataLoader(jobs.examples(), 7)
    log = stoker.fit(jobs.descent(model), data, steps=int(steps), extensions=used, progress=False)
    return {"findings": {each.code: each.message for each in log.findings}, "keys": log.keys()}


def model_loss(layout):
    return jobs.own_loss_run(layout, FOLDER / "own-loss")


def refusals(layout):
    class Alone(extensions.SimpleExtension):
        main_process_only = True

        def do(self, *_):
            found["alone"] = raised(model, jobs.examples()[:2][0])

    class Backwards(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: gradient * (torch.nan if IS_LAST else 1))

    class Routed(jobs.Model):
        def forward(self, words):
            return self.head(self.blocks[RANK](self.embedding(words)))

    def trained(model, data=None, **options):
        data = DataLoader(data or jobs.examples(), 7)
        stoker.fit(jobs.descent(model), data, steps=1, progress=False, **options)

    model, found, early = jobs.build(layout), {}, jobs.Model()
    stale = torch.optim.SGD(early.parameters())
    early = stoker.Pipeline(stoker.shard_model(early), jobs.Tokens())
    lbfgs = torch.optim.LBFGS(early.parameters())
    trained(model, extensions=[Alone(after_batch=True)])
    found["nan"] = raised(trained, model, jobs.examples(nan_at=6))
    model.blocks[0].down.register_forward_hook(lambda _, __, output: Backwards.apply(output))
    found["nan gradient"] = raised(trained, model)
    torch.manual_seed(RANK)
    unseeded = jobs.Model().double()
    fully_shard(unseeded, mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("copy", "shard")))
    own = list(DataLoader(jobs.examples(15 + RANK), 7))
    return found | {
        "local": raised(stoker.evaluate, jobs.descent(model), own, local=True),
        "tune": raised(jobs.descent, model, tune=True),
        "auto": raised(jobs.descent, model, micro_batch_size="auto"),
        "fp16": raised(jobs.descent, model, precision="fp16"),
        "stale": raised(stoker.GradientDescent, early, stale),
        "closure": raised(stoker.GradientDescent, early, lbfgs),
        "other model": raised(stoker.shard_model, nn.Linear(2, 2, device=["cpu", "meta"][RANK])),
        "other block": raised(trained, stoker.shard_model(Routed().double())),
        "twice": raised(stoker.shard_model, model),
        "replicas": raised(stoker.shard_model, jobs.Model(), replicas=3),
        "peers": raised(trained, unseeded),
        "other data": raised(stoker.evaluate, jobs.descent(jobs.build("tp")), own, shard=False),
    }


def full_disk(layout):
    """One rank cannot write at step 2, which training survives, nor at the end."""
    save, calls = store.save_tensors, []

    def failing(tensors, path, *rest):
        calls.append(path)
        if IS_LAST and len(calls) != 2:
            raise OSError(28, "No space left on device")
        save(tensors, path, *rest)

    with (
        mock.patch.object(store, "save_tensors", failing),
        mock.patch.object(outage, "_PATIENCE_SECONDS", 0),
        warnings.catch_warnings(record=True) as warned,
    ):
        warnings.simplefilter("always")
        used = [extensions.Checkpoint(every_n_batches=2, background=True)]
        data, folder = DataLoader(jobs.examples(), 7), FOLDER / "full"
        loop = stoker.MainLoop(jobs.descent(jobs.build(layout)), data, used, run_dir=folder)
        return {"error": raised(loop.run, steps=5), "warned": [str(w.message) for w in warned]}


def failing_callback(layout):
    class Fails(extensions.SimpleExtension):
        def do(self, *_):
            raise ZeroDivisionError

    folder = FOLDER / "callback"
    error = raised(jobs.full_run, jobs.build(layout), folder, more=[Fails(after_n_epochs=1)])
    return {"error": error, "resumed": jobs.full_run(jobs.build(layout), folder)}


def dies(layout):
    """The last rank is killed while it writes its shards of step 4."""
    write = store.CheckpointStore.write_shards

    def fatal(self, snapshot, *rest):
        if IS_LAST and snapshot.manifest["step"] == 4:
            signal.raise_signal(signal.SIGKILL)
        return write(self, snapshot, *rest)

    with mock.patch.object(store.CheckpointStore, "write_shards", fatal):
        jobs.full_run(jobs.build(layout), FOLDER / "killed", epochs=9, background=True)


def main(scenarios):
    ranks.join()
    for scenario in scenarios:
        name, *arguments = scenario.split(":")
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always", stoker.StokerWarning)
            result = globals()[name](*arguments)
        said = [str(each.message) for each in warned if each.category is stoker.StokerWarning]
        torch.save(
            (result, said),
            FOLDER / f"{scenario}-{RANK}-of-{dist.get_world_size()}.pt".replace(":", "_"),
        )


if __name__ == "__main__":
    untimed.never_find_data_starved()
    main(sys.argv[2:])
