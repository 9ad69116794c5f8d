"""Extensions watch and steer a run, and talk to each other through its log."""

from stoker._loop.extension import TrainingExtension
from stoker._loop.triggers import SimpleExtension
from stoker.extensions._activation_monitor import ActivationMonitor
from stoker.extensions._checkpoint import Checkpoint
from stoker.extensions._doctor import Doctor
from stoker.extensions._ema import EMA
from stoker.extensions._example_monitor import ExampleMonitor
from stoker.extensions._gradient_monitor import GradientMonitor
from stoker.extensions._printing import Printing
from stoker.extensions._profiler.extension import Profiler
from stoker.extensions._progress import ProgressBar
from stoker.extensions._recover.extension import Recover
from stoker.extensions._scheduling import Schedule, StepScheduler
from stoker.extensions._stopping import EarlyStopping, FinishAfter, TrackTheBest
from stoker.extensions._system_monitor import SystemMonitor
from stoker.extensions._tensorboard import TensorBoard
from stoker.extensions._timing import Timing
from stoker.extensions._trackers import MLflow, WandB
from stoker.extensions._validation import Validation
from stoker.extensions._weight_monitor import WeightMonitor

__all__ = [
    "EMA",
    "ActivationMonitor",
    "Checkpoint",
    "Doctor",
    "EarlyStopping",
    "ExampleMonitor",
    "FinishAfter",
    "GradientMonitor",
    "MLflow",
    "Printing",
    "Profiler",
    "ProgressBar",
    "Recover",
    "Schedule",
    "SimpleExtension",
    "StepScheduler",
    "SystemMonitor",
    "TensorBoard",
    "Timing",
    "TrackTheBest",
    "TrainingExtension",
    "Validation",
    "WandB",
    "WeightMonitor",
]
