"""When a checkpoint is due."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter

from cluster.core.options import JobOptions
from cluster.core.run_folder import RunRecord

USUAL_SECONDS = 60
TRAINING_PER_SAVE = 100
"""By default, training goes on for at least this many times as long as the last save took."""


class Cadence:
    def __init__(self, options: JobOptions) -> None:
        self.options, self.saved_at, self.save_seconds = options, perf_counter(), 0.0

    def due(self, step: int) -> bool:
        every, minutes = self.options.checkpoint_every, self.options.checkpoint_minutes
        usual = float("inf") if every else max(USUAL_SECONDS, TRAINING_PER_SAVE * self.save_seconds)
        late = perf_counter() - self.saved_at >= (usual if minutes is None else 60 * minutes)
        return late or bool(every and step % every == 0)

    @contextmanager
    def saving(self, run: Path, record: RunRecord) -> Iterator[None]:
        """Around the writing of the checkpoint of `record.step`."""
        started = perf_counter()
        yield
        self.saved_at = perf_counter()
        self.save_seconds = self.saved_at - started
        record.checkpoint_step = record.step
        record.checkpoint_seconds += self.save_seconds
        record.save(run)
