"""Ending a run, and knowing its best score."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from stoker._algorithms.base import schedule_free_of
from stoker._algorithms.schedule_free import at_evaluation_point
from stoker._errors import require_count
from stoker._loop.triggers import SimpleExtension
from stoker._utils.modules import load_plain_state_dict, plain_state_dict
from stoker._utils.shards import has_shards, laid_out_like
from stoker.extensions._best_weights import on_host, tensors_beside_model
from stoker.extensions._scores import Best, Decider
from stoker.extensions._validation import scored_models


class FinishAfter(SimpleExtension):
    """Stops the run when a trigger fires, as in `FinishAfter(after_n_epochs=5)`."""

    _logs_custom_keys = False

    def do(self, which_callback: str, *args: Any) -> None:
        self.main_loop.request_stop(f"{self.name} fired in {which_callback}")


class TrackTheBest(Decider):
    """Logs the best score so far as `best/<key>`, and in `log.status["best_scores"][key]`.

    Args:
        key: The key of the log to follow, such as `"valid/loss"`.
        mode: `"min"` if a lower score is better, or `"max"`. It is required unless the key is a
            loss or an ELBO.
        name: The extension's name, by default that of its class.
    """

    per_process_state = False
    _resets_state = True

    _scores: Best

    def __init__(self, key: str, mode: str | None = None, *, name: str | None = None) -> None:
        super().__init__(name)
        self._scores = Best(key, mode)

    @property
    def best(self) -> float | None:
        """The best score so far."""
        return self._scores.value

    @property
    def best_step(self) -> int | None:
        """The step of the best score."""
        return self._scores.step

    def state_dict(self) -> dict[str, Any]:
        return self._scores.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._scores.load_state_dict(state)

    def _decide(self, score: float) -> None:
        self._scores.offer(score, self.main_loop)
        if self.best is not None:
            self.main_loop.log.current_row[f"best/{self._scores.key}"] = self.best


class EarlyStopping(TrackTheBest):
    """Stops the run when a score has stopped improving. NaN never counts as an improvement.

    Args:
        key: The key of the log to follow, such as `"valid/loss"`.
        patience: Stop after this many scores in a row that do not beat the best.
        mode: `"min"` if a lower score is better, or `"max"`. It is required unless the key is a
            loss or an ELBO.
        min_delta: A score must beat the best by more than this amount.
        restore_best: If true, the model and the evaluator end with the weights of the best score,
            whether the run stops early or reaches its limit. The final checkpoint keeps the last
            weights, so that the run can be resumed.
        name: The extension's name, by default that of its class.

    Example:
        ```python
        fit(algorithm, train, valid, epochs=99, extensions=[EarlyStopping("valid/loss", 5)])
        ```
    """

    per_process_state = _logs_custom_keys = False
    _resets_state = True

    def __init__(
        self,
        key: str,
        patience: int,
        mode: str | None = None,
        min_delta: float = 0,
        restore_best: bool = False,
        *,
        name: str | None = None,
    ) -> None:
        Decider.__init__(self, name)
        self._scores = Best(key, mode, min_delta)
        self.patience = require_count("patience", patience, least=0)
        self.restore_best = restore_best
        self._best_weights: list[dict[str, Any]] | None = None
        self._last_weights: list[dict[str, Any]] | None = None

    def before_training(self) -> None:
        # A second run() continues from the last weights, which the optimizer's state belongs to.
        if self._last_weights:
            self._load_weights(self._last_weights)
        self._last_weights = None

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._scores.state_dict(), "weights": self._best_weights}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._last_weights = None
        if self._scores.load_state_dict(state["best"]):
            self._best_weights = state["weights"] and self._kept(state["weights"])

    def _kept(self, weights: list[dict[str, Any]]) -> list[dict[str, Any]]:
        # Of weights that were saved whole, a rank of a sharded run keeps only its shards.
        live = [plain_state_dict(model) if has_shards([model]) else {} for model in self._models()]
        return [
            on_host({name: laid_out_like(x, own.get(name)) for name, x in state.items()})
            for state, own in zip(weights, [*live, {}, {}], strict=False)
        ]

    def _decide(self, score: float) -> None:
        loop, best = self.main_loop, self._scores
        if best.offer(score, loop):
            self._best_weights = self._copy_weights() if self.restore_best else None
        elif best.since >= self.patience:
            loop.request_stop(f"{best.key} has not improved for {best.since} scores")

    def after_last_checkpoint(self) -> None:
        super().after_last_checkpoint()
        if self.restore_best and self._best_weights is not None:
            self._last_weights = self._copy_weights()
            self._load_weights(self._best_weights)

    def _models(self) -> list[nn.Module]:
        """The trained model, and the one that earns the scores if that is another, as an EMA is."""
        loop = self.main_loop
        return [loop.algorithm.model, *scored_models(loop.extensions, self._scores.key)]

    def _copy_weights(self) -> list[dict[str, Any]]:
        algorithm = self.main_loop.algorithm
        with at_evaluation_point(schedule_free_of(algorithm)):
            weights = [on_host(plain_state_dict(model)) for model in self._models()]
            others = on_host(tensors_beside_model(algorithm))
        return [*weights, others] if others else weights

    def _load_weights(self, weights: list[dict[str, Any]]) -> None:
        models, others = self._models(), tensors_beside_model(self.main_loop.algorithm)
        for model, state in zip(models, weights, strict=False):
            load_plain_state_dict(model, state)
        for state in weights[len(models) :]:
            for name in others.keys() & state.keys():
                if others[name].shape == state[name].shape:
                    others[name].detach().copy_(laid_out_like(state[name], others[name]))
                else:
                    others[name].data = state[name].to(others[name].device, copy=True)
