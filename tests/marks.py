"""Choosing the cases of a test that CI runs."""

import pytest


def slow_except(quick, cases):
    """All cases, for `parametrize`. Those that are not among the `quick` ones are marked slow."""
    return [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in cases]
