"""One pipeline on several GPUs of one process."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from stoker._errors import InvalidTypeError
from stoker._utils import trees
from stoker._utils.devices import choose_device
from stoker._utils.modules import fewest_examples
from stoker.evaluation._evaluator import Result, describe
from stoker.evaluation._parts import cut, gather
from stoker.evaluation._pipeline import Pipeline


class DataParallelPipeline(Pipeline):
    """A pipeline that splits each batch across several GPUs in one process.

    It returns the loss, the diagnostics and the output of the whole batch. The model is moved to
    the first device. With one GPU or none, calls go straight to `pipeline`. DDP under `torchrun` is
    faster, because it does not copy the model in every step.

    Args:
        pipeline: The pipeline to replicate.
        device_ids: The GPUs to use, by default all that are visible.

    Attributes:
        devices: The GPUs in use.
    """

    def __init__(
        self, pipeline: Pipeline, device_ids: Sequence[int | str | torch.device] | None = None
    ) -> None:
        if not isinstance(pipeline, Pipeline):
            raise InvalidTypeError(
                f"DataParallelPipeline takes Pipeline(model, evaluator), not {describe(pipeline)}."
            )
        nn.Module.__init__(self)
        self.pipeline = pipeline
        if device_ids is None or not torch.cuda.is_available():
            device_ids = range(torch.cuda.device_count())
        self.devices = [choose_device(device) for device in device_ids]
        if self.devices:
            pipeline.to(self.devices[0])

    @property
    def model(self) -> nn.Module:  # type: ignore[override]
        """The pipeline's model."""
        return self.pipeline.model

    @property
    def evaluator(self) -> Any:  # type: ignore[override]
        """The pipeline's evaluator."""
        return self.pipeline.evaluator

    def forward(self, batch: Any, **kwargs: Any) -> Result:
        if not self.devices:
            return self.pipeline(batch, **kwargs)
        parts = min(len(self.devices), trees.count_examples(batch) // fewest_examples([self]))
        if parts <= 1:
            return self.pipeline(trees.move(batch, self.devices[0]), **kwargs)
        shards, weights = cut(self.pipeline, batch, parts)
        return gather(self._apply_to_shards(shards, kwargs), shards, weights, self.devices[0])

    def _apply_to_shards(self, shards: list[Any], kwargs: dict[str, Any]) -> list[Result]:
        devices = self.devices[: len(shards)]
        replicas = nn.parallel.replicate(self.pipeline, devices, not torch.is_grad_enabled())
        inputs = [(trees.move(shard, to),) for shard, to in zip(shards, devices, strict=True)]
        keywords = [trees.move(kwargs, to) for to in devices]
        # parallel_apply hands its threads autocast's switch, but not its type.
        autocast = functools.partial(
            torch.autocast, "cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled()
        )
        calls: list[Any] = [autocast()(replica.forward) for replica in replicas]
        return nn.parallel.parallel_apply(calls, inputs, keywords, devices)
