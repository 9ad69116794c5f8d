"""Stoker trains PyTorch models, keeps an exact record of the run, and says why when it goes wrong.

Names are imported on first use, so `import stoker` does not import torch.
"""

import importlib
import typing

__version__ = "0.1.0"

_HOMES = {
    "_basics.models": ["create_model", "model_str"],
    "_basics.randomness": ["seed_everything"],
    "_basics.schedules": ["cosine_rampdown", "linear_rampup", "sigmoid_rampup"],
    "_basics.tensor_tuples": ["combine_tensor_tuple", "split_tensor_tuple"],
    "_basics.versions": ["pytorch_support"],
    "_diagnostics.aggregator": ["Aggregator"],
    "_diagnostics.diagnostic": ["Diagnostic", "Mean"],
    "_history.errors": [
        "NonFiniteError",
        "ResumeError",
        "RunFolderError",
        "StokerError",
        "StokerWarning",
    ],
    "_history.findings": ["Finding"],
    "_history.log": ["Log"],
    "_history.stored": ["open_run"],
    "_presets.fitting": ["fit", "make_loop"],
    "_presets.inference": ["evaluate", "predict"],
    "_training.algorithm": ["Algorithm"],
    "_training.checkpoints.weights": ["load_weights"],
    "_training.gradient_descent": ["GradientDescent"],
    "_training.main_loop": ["MainLoop"],
    "evaluation": ["DataParallelPipeline", "Evaluator", "Pipeline"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
_SUBMODULES = ("evaluation", "extensions", "records", "trends")

__all__ = sorted(_HOME_OF)

if typing.TYPE_CHECKING:
    pass
else:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"stoker.{name}")
        if name not in _HOME_OF:
            raise AttributeError(f"module 'stoker' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"stoker.{_HOME_OF[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES, "__version__"]
