"""The doctor as an extension."""

from typing import Any

from stoker._training.extension import TrainingExtension
from stoker.doctor import examine


class Doctor(TrainingExtension):
    """Examines the run before its first step."""

    def before_batch(self, batch: Any) -> None:
        loop = self.main_loop
        if not loop.log._step:
            for finding in examine(loop.algorithm, [batch]).findings:
                loop.log._add_finding(finding)
