"""Tells a run's compilation from the rest of it, in the same way for every contender.

Compilation happens in a run's first steps and on an epoch's short last batch. Those steps are
timed. What they take beyond the mean of the other steps is the time to compile.
"""

from stoker.extensions import TrainingExtension

FIRST_STEPS = 5


class Stopwatch:
    """A contender that compiles calls `start` and `stop` around each step."""

    def __init__(self, job, now):
        self.now = now
        self.steps, self.done = job.steps, 0
        self.first_steps = min(FIRST_STEPS, job.steps // 2)
        epoch = len(job.data)
        short = range(epoch - 1, job.steps, epoch) if job.short_batch else ()
        self.compiling = {*range(self.first_steps), *short}
        self.timed = self.compiling | {job.steps - 1}
        self.started, self.stopped = {}, {}

    def start(self):
        if self.done in self.timed:
            self.started[self.done] = self.now()

    def stop(self):
        if self.done in self.timed:
            self.stopped[self.done] = self.now()
        self.done += 1

    def _seconds(self, steps):
        return sum(self.stopped[step] - self.started[step] for step in steps)

    @property
    def step_seconds(self):
        """The mean of the other steps, with all that happens between them."""
        span = self.stopped[self.steps - 1] - self.stopped[self.first_steps - 1]
        span -= self._seconds(step for step in self.compiling if step >= self.first_steps)
        return span / (self.steps - len(self.compiling))

    @property
    def compile_seconds(self):
        return max(0.0, self._seconds(self.compiling) - len(self.compiling) * self.step_seconds)


class _Timer(TrainingExtension):
    def __init__(self, watch):
        self.watch = watch


class _Start(_Timer):
    stage, uses_rng, _logs_custom_keys = "save", False, False

    def before_batch(self, batch):
        self.watch.start()


class _Stop(_Timer):
    stage, leads_stage, uses_rng, _logs_custom_keys = "measure", True, False, False

    def after_batch(self, batch):
        self.watch.stop()


def timers(watch):
    """Extensions that time the update alone, so that the doctor and checkpoints stay counted."""
    return [_Start(watch), _Stop(watch)]
