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
    "doctor": ["examine"],
    "evaluation": ["DataParallelPipeline", "Evaluator", "Pipeline"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
_SUBMODULES = ("doctor", "evaluation", "extensions", "records", "trends")

__all__ = sorted(_HOME_OF)

if typing.TYPE_CHECKING:
    from stoker._basics.models import create_model as create_model
    from stoker._basics.models import model_str as model_str
    from stoker._basics.randomness import seed_everything as seed_everything
    from stoker._basics.schedules import cosine_rampdown as cosine_rampdown
    from stoker._basics.schedules import linear_rampup as linear_rampup
    from stoker._basics.schedules import sigmoid_rampup as sigmoid_rampup
    from stoker._basics.tensor_tuples import combine_tensor_tuple as combine_tensor_tuple
    from stoker._basics.tensor_tuples import split_tensor_tuple as split_tensor_tuple
    from stoker._basics.versions import pytorch_support as pytorch_support
    from stoker._diagnostics.aggregator import Aggregator as Aggregator
    from stoker._diagnostics.diagnostic import Diagnostic as Diagnostic
    from stoker._diagnostics.diagnostic import Mean as Mean
    from stoker._history.errors import NonFiniteError as NonFiniteError
    from stoker._history.errors import ResumeError as ResumeError
    from stoker._history.errors import RunFolderError as RunFolderError
    from stoker._history.errors import StokerError as StokerError
    from stoker._history.errors import StokerWarning as StokerWarning
    from stoker._history.findings import Finding as Finding
    from stoker._history.log import Log as Log
    from stoker._history.stored import open_run as open_run
    from stoker._presets.fitting import fit as fit
    from stoker._presets.fitting import make_loop as make_loop
    from stoker._presets.inference import evaluate as evaluate
    from stoker._presets.inference import predict as predict
    from stoker._training.algorithm import Algorithm as Algorithm
    from stoker._training.checkpoints.weights import load_weights as load_weights
    from stoker._training.gradient_descent import GradientDescent as GradientDescent
    from stoker._training.main_loop import MainLoop as MainLoop
    from stoker.doctor import examine as examine
    from stoker.evaluation import DataParallelPipeline as DataParallelPipeline
    from stoker.evaluation import Evaluator as Evaluator
    from stoker.evaluation import Pipeline as Pipeline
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
