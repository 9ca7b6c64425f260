"""What a model family is given to train with, on one worker."""

from pathlib import Path
from typing import Any

from cluster.core.options import TrainOptions
from cluster.core.run_folder import RunRecord
from cluster.launchers.plan import Plan, WorkerInfo
from data_pipeline.dataset.folder import Dataset
from data_pipeline.storage.locations import location


class TrainingTask:
    """One worker's part in a training job.

    The family resumes from the run's newest checkpoint, if there is one, and trains to the end. Rank 0 then leaves
    model.npz and metrics.csv in the run folder, and `step`, `best_step` and `valid` in the record.
    To stop early, on a signal or at `plan.pause_at`, the family saves a checkpoint and raises `JobStopped`.
    """

    def __init__(
        self,
        plan: Plan,
        worker: WorkerInfo,
        scratch: Path,
        signals: list[int],
        model_options: Any,
        warm_starts: dict[Any, Any],
    ) -> None:
        self.plan = plan
        self.worker = worker
        self.scratch = scratch
        """A temporary folder that the workers of this node share."""
        self.signals = signals
        """The numbers of the signals that have asked this worker to stop. The list grows while it trains."""
        self.model_options = model_options
        self.warm_starts = warm_starts
        """What the family has left here in an earlier run of the same job of a sweep. Otherwise it is empty."""
        self.options = TrainOptions(**plan.training)
        self.run = location(plan.run)
        self.record = RunRecord.load(self.run)
        self.dataset = Dataset(plan.dataset, self.options)
