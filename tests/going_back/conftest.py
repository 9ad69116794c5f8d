import tempfile
from pathlib import Path

import pytest
from interruptions import QUICK_DISK


@pytest.fixture
def tmp_path():
    with tempfile.TemporaryDirectory(dir=QUICK_DISK) as folder:
        yield Path(folder)
