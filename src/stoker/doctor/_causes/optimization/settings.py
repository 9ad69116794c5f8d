"""The optimizer's settings that people get wrong, apart from the rate."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from stoker._algorithms.updater import Updater
from stoker.doctor._checks.schedules import highest_rate
from stoker.doctor._forks import Fork
from stoker.doctor._module_names import listed
from stoker.doctor._patient import TracedPatient

# Decay that is added to the gradient, and the share of each weight that decoupled decay takes.
_COUPLED_DECAY, _DECOUPLED_DECAY = 5e-3, 2e-3
_MOMENTUM, _DAMPENING, _SECOND_MOMENT, _EPS = 0.97, 0.9, 0.5, 1e-3
_TIGHT_CLIP = 0.03  # This is a share of the gradient's norm.
_IDLE_RATE = 1e-4  # This is a share of the highest group's rate.


class Suspect(NamedTuple):
    """A setting that is far from the usual, and what is tried in its place.

    Attributes:
        group: its place among the parameter groups; `None` for the clip.
    """

    group: int | None
    key: str
    usual: Any
    own_text: str
    usual_text: str


def suspects(patient: TracedPatient, updater: Updater, rate: float) -> list[Suspect]:
    groups = updater.optimizer.param_groups
    found = [
        Suspect(place, key, usual, f"`{key}={group[key]!r}`", f"`{key}={usual!r}`")
        for place, group in enumerate(groups)
        for key, usual in _unusual(group, rate)
    ]
    highest = highest_rate(updater.optimizer)
    for place, group in enumerate(groups):
        trained = [p for p in group["params"] if p.requires_grad]
        if trained and float(group["lr"]) < _IDLE_RATE * highest:
            names = listed([patient.index.parameter_names.get(p, "a tensor") for p in trained], 2)
            own = f"a learning rate of {float(group['lr']):.2g} for the group of {names}"
            found.append(
                Suspect(place, "lr", rate, own, f"a learning rate of {rate:.2g} for that group")
            )
    if (clip := updater.clip_norm) and clip < _TIGHT_CLIP * (norm := _gradient_norm(patient)):
        own = f"`clip_norm={clip!r}` on a gradient of norm {norm:.2g}"
        found.append(Suspect(None, "clip_norm", None, own, "no clipping"))
    return found


def _unusual(group: dict[str, Any], rate: float) -> Iterator[tuple[str, Any]]:
    decay = group.get("weight_decay", 0)
    # Only PyTorch's Adam family says which kind of decay it has.
    is_decoupled = group.get("decoupled_weight_decay", False)
    if decay < 0 or (decay * rate >= _DECOUPLED_DECAY if is_decoupled else decay >= _COUPLED_DECAY):
        yield "weight_decay", 0
    if group.get("momentum", 0) > _MOMENTUM:
        yield "momentum", 0.9
    if group.get("dampening", 0) > _DAMPENING:
        yield "dampening", 0
    betas = group.get("betas", ())
    if len(betas) == 2 and (betas[0] > _MOMENTUM or betas[1] < _SECOND_MOMENT):
        yield "betas", (0.9, 0.999)
    if isinstance(group.get("eps"), float | int) and group["eps"] >= _EPS:
        yield "eps", 1e-8
    if group.get("maximize"):
        yield "maximize", False


def _gradient_norm(patient: TracedPatient) -> float:
    sizes = {name: p.numel() for p, name in patient.index.parameter_names.items()}
    gradients = patient.dry_run(patient.batch).gradients
    norms = [found.rms * sizes[name] ** 0.5 for name, found in gradients.items() if found]
    return torch.tensor(norms).norm().item()


@contextlib.contextmanager
def as_usual(found: list[Suspect], fork: Fork, rates: list[float]) -> Iterator[list[float]]:
    for suspect in found:
        if suspect.group is None:
            fork.updater.clip_norm = None
        elif suspect.key == "lr":
            rates[suspect.group] = suspect.usual
        else:
            fork.groups[suspect.group][suspect.key] = suspect.usual
    yield rates
