import time

import pytest


class FakeTime:
    now = 1000.0

    def pass_(self, seconds):
        self.now += seconds


@pytest.fixture
def fake_time(monkeypatch):
    """Time stands still but for `pass_`."""
    clock = FakeTime()
    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: clock.now)
    return clock
