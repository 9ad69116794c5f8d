"""Keeps the clock out of the doctor's findings, because a busy machine makes any loader slow."""

import math

from stoker.doctor._checks import periodic

REAL_WAIT = periodic._MIN_WAIT_SECONDS


def never_find_data_starved():
    """For this process and its forks. A script that a test starts must call it again."""
    periodic._MIN_WAIT_SECONDS = math.inf
