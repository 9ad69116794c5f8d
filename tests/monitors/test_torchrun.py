import json
from pathlib import Path

import pytest
from processes import launching


def test_monitors_and_forensics_change_nothing_on_two_processes(tmp_path):
    script = Path(__file__).with_name("two_processes.py")
    launching.run(tmp_path, 2, script, tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first["watched"]["weights"] == first["plain"]["weights"] == second["watched"]["weights"]
    assert first["watched"]["norm"] == pytest.approx(first["plain"]["true norm"])
    examples, steps = first["watched"]["rates"]
    assert examples / steps == pytest.approx(8)
    [(unsure, _)], [(sure, message)] = first["watched"]["findings"], second["watched"]["findings"]
    assert (unsure, sure) == ("warning", "error")
    assert "example 2 of the batch's 4" in message
    assert "rank 1's shard" in message
    assert (tmp_path / "nonfinite" / "step-00000002-process-1.safetensors").exists()
