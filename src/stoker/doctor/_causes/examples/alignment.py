"""Whether a dense target lies on its image."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stoker._run.findings import Finding
from stoker._utils import trees
from stoker.doctor._causes.roles import Roles, roles_of
from stoker.doctor._patient import TracedPatient, finding
from stoker.doctor._sampling import is_fixed, pick, reachable_indices, reading, tensors_of

_MIN_SIDE, _SIDE, _SCREENED, _CONFIRMED, _ANGLES = 6, 16, 8, 32, 24
# These are correlations between two reads.
_MATCHED, _CONFLICT = 0.8, 0.15
_MIN_APART, _MIN_APART_SHARE = 4, 0.15
_MIN_FIT, _FIT_RATIO, _CONFIRMING_BATCHES = 0.3, 2.0, 4
_TURNS = {
    "transposed": lambda x: x.mT,
    "flipped left to right": lambda x: x.flip(-1),
    "flipped upside down": lambda x: x.flip(-2),
    "rotated by 180 degrees": lambda x: x.flip(-1, -2),
    "rotated by 90 degrees": lambda x: x.mT.flip(-2),
    "rotated by 270 degrees": lambda x: x.mT.flip(-1),
}


def misaligned_targets(patient: TracedPatient) -> Finding | None:
    if sum(x.ndim > 2 for x in tensors_of(patient.batch)) < 2:
        return None
    roles = roles_of(patient.batch, patient.trace)
    if not roles or not roles.is_dense(patient.batch):
        return None
    x, y = roles.inputs(patient.batch), roles.targets(patient.batch)
    if min(x.shape[-2:]) < _MIN_SIDE:
        return None
    if roles.classes is None and len(y[0].unique()) > _SIDE:
        return None  # These may be two views of one image, which are meant to differ.
    return _augmented_apart(patient, roles) or _turned(patient, roles)


def _augmented_apart(patient: TracedPatient, roles: Roles) -> Finding | None:
    """Between two reads of an example, its image and its target must make the same motion."""
    indices = reachable_indices(patient.train)
    if indices is None or is_fixed(patient.train):
        return None
    shapes = roles.inputs(patient.batch).shape, roles.targets(patient.batch).shape
    is_restoration = roles.classes == 0 and shapes[0] == shapes[1]
    size = patient.train.batch_sampler.batch_size
    for count, angles in ((_SCREENED, _ANGLES // 2), (_CONFIRMED, _ANGLES)):
        picks = pick(indices, count)
        batches = [picks[start : start + size] for start in range(0, len(picks), size)]
        with reading(patient.train) as read:
            reads = [[trees.clone(read(batch)) for batch in batches] for _ in range(2)]
        first, second = (torch.cat([_planes(roles, batch) for batch in each], 1) for each in reads)
        # A hole in the input can look like a motion, where the target is the whole image.
        if torch.equal(first, second) or (is_restoration and torch.equal(first[1], second[1])):
            return None
        images, targets = map(_match_by_motion, first, second, [angles] * 2)
        own = torch.stack([images.amax(1), targets.amax(1)])
        conflict = own.sum(0) - (images + targets).amax(1)
        if not (apart := int(((own.amin(0) > _MATCHED) & (conflict > _CONFLICT)).sum())):
            return None
    if apart < max(_MIN_APART, _MIN_APART_SHARE * len(picks)):
        return None
    return finding(
        "misaligned-targets",
        f"The image and its target get different random augmentations. Of {len(picks)} examples "
        f"that were read twice, {apart} came back with the image flipped, rotated or shifted in "
        "one way, and the target in another way or not at all.",
        "Draw each random flip, crop or rotation once, and apply it to both, as "
        "`torchvision.transforms.v2` does when it is called on the pair.",
    )


def _turned(patient: TracedPatient, roles: Roles) -> Finding | None:
    """A target that is always transposed, say, fits its image only once that is undone."""
    for count in (1, _CONFIRMING_BATCHES):
        batches = patient.batches(count) if count > 1 else [patient.batch]
        images, targets = torch.cat([_planes(roles, batch) for batch in batches], 1)
        images, targets = (_unit(x - x.mean(0)) for x in (images, targets))
        fits = {name: (images * turn(targets)).sum((1, 2)).abs() for name, turn in _TURNS.items()}
        own = float((images * targets).sum((1, 2)).abs().mean())
        best, name = max((float(fit.mean()), name) for name, fit in fits.items())
        if best < max(_MIN_FIT, _FIT_RATIO * own):
            return None
    if len(images) < _SCREENED:
        return None
    return finding(
        "misaligned-targets",
        f"The targets are not aligned with their images: in {len(images)} examples they correlate "
        f"with them by {own:.2f}, and by {best:.2f} once they are {name}.",
        "Give both the same axes and orientation. Pillow's sizes are (width, height), and an "
        "array's are (height, width).",
    )


def _planes(roles: Roles, batch: Any) -> Tensor:
    """Images and targets as small gray squares, each with a mean of 0 and a length of 1."""
    planes = []
    for x in (roles.inputs(batch), roles.targets(batch)):
        x = x.float().reshape(len(x), -1, *x.shape[-2:])
        x = functional.adaptive_avg_pool2d(x, min(_SIDE, *x.shape[-2:])).cpu()
        # The weights keep the channels of a one-hot mask from adding up to a constant.
        x = (x * torch.linspace(1, 2, x.shape[1])[:, None, None]).sum(1)
        planes.append(_unit(x))
    return torch.stack(planes)


def _unit(planes: Tensor) -> Tensor:
    flat = planes.flatten(-2)
    return functional.normalize(flat - flat.mean(-1, keepdim=True), dim=-1).view(planes.shape)


def _match_by_motion(first: Tensor, second: Tensor, count: int) -> Tensor:
    """For each example, the correlation after each rotation, flip and shift of `second`."""
    angles = torch.arange(count) * 2 * math.pi / count
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros(count)
    turns = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3).to(second)
    second = second.expand(count, *second.shape)
    grid = functional.affine_grid(turns, list(second.shape), align_corners=False)
    moved = functional.grid_sample(second, grid, padding_mode="border", align_corners=False)
    moved = _unit(torch.cat([moved, moved.flip(-1)]))
    spectrum = torch.fft.rfft2(first) * torch.fft.rfft2(moved).conj()
    matches: Tensor = torch.fft.irfft2(spectrum, first.shape[1:])
    return matches.transpose(0, 1).flatten(1)
