import tempfile
from pathlib import Path

import pytest
from interruptions import QUICK_DISK


@pytest.fixture
def tmp_path(monkeypatch):
    with tempfile.TemporaryDirectory(dir=QUICK_DISK) as folder:
        monkeypatch.setenv("STOKER_CACHE", f"{folder}/cache")
        yield Path(folder)
