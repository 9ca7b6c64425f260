"""When a checkpoint is due."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import isfinite
from pathlib import Path
from time import perf_counter

from cluster.core.options import JobOptions
from cluster.core.run_folder import RunRecord

DEFAULT_SECONDS = 60
TRAINING_PER_SAVE = 100
"""By default, training continues for at least this many times as long as the last save took."""


class Cadence:
    """Follows `--checkpoint-every` and `--checkpoint-minutes`, and records how long saving takes."""

    def __init__(self, options: JobOptions) -> None:
        self.options = options
        self.saved_at = perf_counter()
        self.save_seconds = 0.0

    def due(self, step: int) -> bool:
        every = self.options.checkpoint_every
        if every and step % every == 0:
            return True
        return perf_counter() - self.saved_at >= self._seconds_between_saves()

    @property
    def follows_the_clock(self) -> bool:
        """If so, workers would not agree by themselves on when a checkpoint is due."""
        return isfinite(self._seconds_between_saves())

    def _seconds_between_saves(self) -> float:
        if self.options.checkpoint_minutes is not None:
            return 60 * self.options.checkpoint_minutes
        if self.options.checkpoint_every:
            return float("inf")
        return max(DEFAULT_SECONDS, TRAINING_PER_SAVE * self.save_seconds)

    @contextmanager
    def saving(self, run: Path, record: RunRecord) -> Iterator[None]:
        """Write the checkpoint of `record.step` inside this block."""
        started = perf_counter()
        yield
        self.saved_at = perf_counter()
        self.save_seconds = self.saved_at - started
        record.checkpoint_step = record.step
        record.checkpoint_seconds += self.save_seconds
        record.save(run)
