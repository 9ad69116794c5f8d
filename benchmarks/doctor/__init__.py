"""The fault zoo: runs with one known fault, and healthy runs that look suspicious."""

from benchmarks.doctor import faults, healthy, later  # noqa: F401 (they register their cases)
from benchmarks.doctor.cases import CASES

__all__ = ["CASES"]
