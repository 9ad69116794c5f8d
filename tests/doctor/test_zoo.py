"""A quick slice of the fault zoo. `python -m benchmarks.doctor` runs all of it."""

import re
from pathlib import Path

import pytest

from benchmarks.doctor import CASES
from stoker.doctor._catalog import CODES, UNCHECKED
from stoker.doctor._causes import loops

SLOW = ("distilgpt2", "process", "workers")
HEALTHY = """
    frozen_backbone lora_with_its_zero_matrix ema_teacher_inside_the_model unrouted_experts
    gan_with_gradient_penalty lazy_layers log_softmax_before_cross_entropy pairwise_ranking
    contrastive_with_in_batch_negatives time_first_lstm stock_encoder_and_decoder prompts_masked
    zero_gates_and_zero_head missing_values_filled_inside warm_restarts one_shot_stream
    two_tasks_in_turn fp16_with_its_scaler augmentation_in_training_only slow_plain_sgd
""".split()  # noqa: SIM905
QUICK = [
    name
    for name, case in CASES.items()
    if case.code not in (None, "data-starved") and case.processes == 1
    if not any(part in name for part in SLOW) and case.group == "faults"
]


@pytest.mark.parametrize("name", QUICK + HEALTHY)
def test_verdict(name):
    case = CASES[name]
    findings = case.findings()
    assert case.is_right(findings), findings
    assert not [one for one in findings if "failed with" in one.message]


@pytest.mark.parametrize("code", sorted(CODES.keys() - loops.CODES.keys() - {UNCHECKED}))
def test_each_code_has_two_cases_and_a_line_in_the_manual(code):
    assert sum(case.code == code for case in CASES.values()) >= 2
    manual = (Path(__file__).parents[2] / "docs" / "findings.md").read_text()
    assert re.search(rf"^### `{code}`$", manual, re.MULTILINE)
