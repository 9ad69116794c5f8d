"""The doctor finds bugs in a training set-up, and says how to fix them.

Call `examine` before training. During `fit` and `watch`, the `Doctor` extension makes the same
checks, and also follows the run.
"""

from stoker.doctor._examine import examine
from stoker.doctor._patient import Patient
from stoker.doctor._report import Report

__all__ = ["Patient", "Report", "examine"]
