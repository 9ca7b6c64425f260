"""What a model family is given to train with on one worker, and when a checkpoint is due."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

from cluster.launch.plan import Plan, WorkerInfo
from cluster.options import JobOptions, TrainOptions
from cluster.run_folder import RunRecord
from data_pipeline.dataset.folder import REFIT_FOLDER, Dataset
from data_pipeline.dataset.schema import ENCODER_FILE, SCHEMA_FILE
from data_pipeline.storage.archives import MODEL_FILE
from data_pipeline.storage.atomic import copy_file, make_folder
from data_pipeline.storage.locations import absolute, location, remove

DEFAULT_SECONDS = 60
TRAINING_PER_SAVE = 100
"""By default, training continues for at least this many times as long as the last save took."""


@dataclass
class TrainingTask:
    """One worker's part in a training job.

    The family resumes from the run's newest checkpoint, if there is one, and trains to the end. Rank 0 then leaves
    model.npz and metrics.csv in the run folder, and `step`, `best_step` and `valid` in the record.
    If the task `refits`, the family may then leave a model of the held-out rows too in the folder of `for_refit`.
    To stop early, on a signal or at `plan.pause_at`, the family saves a checkpoint and raises `JobStopped`.
    """

    plan: Plan
    worker: WorkerInfo
    scratch: Path
    """A temporary folder that the workers of this node share."""
    signals: list[int]
    """The numbers of the signals that have asked this worker to stop. The list grows while it trains."""
    model_options: Any
    warm_starts: dict[Any, Any]
    """What the family has left here in an earlier run of the same job of a sweep. Otherwise it is empty."""

    def __post_init__(self) -> None:
        self.options = TrainOptions(**self.plan.training)
        self.run = location(self.plan.run)
        self.record = RunRecord.load(self.run)
        self.dataset = Dataset(self.plan.dataset, self.options)
        self.is_refit = False

    @property
    def refits(self) -> bool:
        """Whether the run has a last pass. A sweep leaves that to its winner."""
        return self.options.refit and self.plan.scores_test

    def for_refit(self, dataset: Dataset) -> "TrainingTask":
        """The task of the last pass. It has a run folder of its own within this one's, which rank 0 sets up."""
        task = copy(self)
        task.is_refit = True
        task.dataset = dataset
        task.run = self.run / REFIT_FOLDER
        task.scratch = self.scratch / REFIT_FOLDER
        task.scratch.mkdir(exist_ok=True)
        task.record = replace(self.record, dataset=absolute(dataset.folder), fingerprint=dataset.fingerprint, stages={})
        if self.worker.rank == 0:
            make_folder(task.run)
            for name in (SCHEMA_FILE, ENCODER_FILE):
                copy_file(dataset.folder / name, task.run / name)
        return task

    def discard_refit(self) -> None:
        """Delete the last pass, before the scored model changes. The model file marks it as whole, so it goes first."""
        if self.worker.rank == 0 and not self.is_refit:
            remove(self.run / REFIT_FOLDER / MODEL_FILE)
            remove(self.run / REFIT_FOLDER)


class Cadence:
    """Follows `--checkpoint-every` and `--checkpoint-minutes`, and records how long saving takes."""

    def __init__(self, options: JobOptions) -> None:
        self.options = options
        self.follows_the_clock = options.checkpoint_minutes is not None or not options.checkpoint_every
        """Whether checkpoints are timed, so that workers would not agree by themselves on when one is due."""
        self.saved_at = perf_counter()
        self.save_seconds = 0.0

    def due(self, step: int) -> bool:
        every = self.options.checkpoint_every
        if every and step % every == 0:
            return True
        minutes = self.options.checkpoint_minutes
        interval = max(DEFAULT_SECONDS, TRAINING_PER_SAVE * self.save_seconds) if minutes is None else 60 * minutes
        return self.follows_the_clock and perf_counter() - self.saved_at >= interval

    @contextmanager
    def saving(self, run: Path, record: RunRecord) -> Iterator[None]:
        """Write the checkpoint of `record.step` inside this block."""
        started = perf_counter()
        yield
        self.saved_at = perf_counter()
        self.save_seconds = self.saved_at - started
        record.checkpoint_step = record.step
        record.checkpoint_seconds += self.save_seconds
        record.add_time("checkpoints", self.save_seconds)
        record.save(run)
