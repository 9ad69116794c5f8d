"""Stoker trains PyTorch models, keeps an exact record of the run, and says why when it goes wrong.

Names are imported on first use, so `import stoker` does not import torch.
"""

import importlib
import typing

__version__ = "0.2.0"

_HOMES = {
    "_utils.model_summary": ["create_model", "model_str"],
    "_utils.rng": ["seed_everything"],
    "_utils.ramps": ["cosine_rampdown", "linear_rampup", "sigmoid_rampup"],
    "_utils.tensor_tuples": ["combine_tensor_tuple", "split_tensor_tuple"],
    "_utils.versions": ["pytorch_support"],
    "_diagnostics.aggregator": ["Aggregator"],
    "_diagnostics.diagnostic": ["Diagnostic", "Mean"],
    "_errors": [
        "NonFiniteError",
        "ResumeError",
        "RunFolderError",
        "StokerError",
        "StokerWarning",
    ],
    "_run.findings": ["Finding"],
    "_log.log": ["Log"],
    "_log.history": ["open_run"],
    "_log.annotating": ["annotate"],
    "_api.fitting": ["fit", "make_loop"],
    "_forking.replay": ["replay"],
    "_api.inference": ["evaluate", "predict"],
    "_api.range_test": ["find_lr"],
    "_algorithms.base": ["Algorithm"],
    "_checkpoint.weights": ["load_weights"],
    "_algorithms.gradient_descent": ["GradientDescent"],
    "_parallel.shard_model": ["shard_model"],
    "_loop.main_loop": ["MainLoop"],
    "_watch.run": ["watch"],
    "doctor": ["examine"],
    "evaluation": ["DataParallelPipeline", "Evaluator", "Pipeline"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
_SUBMODULES = ("doctor", "evaluation", "extensions", "media", "records", "trends")

__all__ = sorted(_HOME_OF)

if typing.TYPE_CHECKING:
    from stoker._algorithms.base import Algorithm as Algorithm
    from stoker._algorithms.gradient_descent import GradientDescent as GradientDescent
    from stoker._api.fitting import fit as fit
    from stoker._api.fitting import make_loop as make_loop
    from stoker._api.inference import evaluate as evaluate
    from stoker._api.inference import predict as predict
    from stoker._api.range_test import find_lr as find_lr
    from stoker._checkpoint.weights import load_weights as load_weights
    from stoker._diagnostics.aggregator import Aggregator as Aggregator
    from stoker._diagnostics.diagnostic import Diagnostic as Diagnostic
    from stoker._diagnostics.diagnostic import Mean as Mean
    from stoker._errors import NonFiniteError as NonFiniteError
    from stoker._errors import ResumeError as ResumeError
    from stoker._errors import RunFolderError as RunFolderError
    from stoker._errors import StokerError as StokerError
    from stoker._errors import StokerWarning as StokerWarning
    from stoker._forking.replay import replay as replay
    from stoker._log.annotating import annotate as annotate
    from stoker._log.history import open_run as open_run
    from stoker._log.log import Log as Log
    from stoker._loop.main_loop import MainLoop as MainLoop
    from stoker._parallel.shard_model import shard_model as shard_model
    from stoker._run.findings import Finding as Finding
    from stoker._utils.model_summary import create_model as create_model
    from stoker._utils.model_summary import model_str as model_str
    from stoker._utils.ramps import cosine_rampdown as cosine_rampdown
    from stoker._utils.ramps import linear_rampup as linear_rampup
    from stoker._utils.ramps import sigmoid_rampup as sigmoid_rampup
    from stoker._utils.rng import seed_everything as seed_everything
    from stoker._utils.tensor_tuples import combine_tensor_tuple as combine_tensor_tuple
    from stoker._utils.tensor_tuples import split_tensor_tuple as split_tensor_tuple
    from stoker._utils.versions import pytorch_support as pytorch_support
    from stoker._watch.run import watch as watch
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
