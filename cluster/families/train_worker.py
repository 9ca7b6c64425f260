"""One worker's part in a training job, for a model of any family."""

import atexit
import gc
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from cluster.families.family import ModelFamily
from cluster.families.registry import family_of
from cluster.launch.machine import cores
from cluster.launch.plan import Plan, WorkerInfo
from cluster.outcomes import JobStopped
from cluster.run_folder import COMMUNITIES_FILE, INTERACTIONS_FILE, NEIGHBOURS_FILE, REPORT_FILE
from cluster.worker.task import TrainingTask
from data_pipeline.errors import deferred
from t2g.own_models import naming

EXPLANATION_FILES = (REPORT_FILE, INTERACTIONS_FILE, COMMUNITIES_FILE, NEIGHBOURS_FILE)


def load_trainer(plan: Plan) -> Callable[[TrainingTask], None]:
    """Load the libraries that the plan's model trains with, and return its family's training function."""
    return _load_trainer(family_of(plan.model["model"]))


@cache
def _load_trainer(family: ModelFamily) -> Callable[[TrainingTask], None]:
    # The libraries make a million objects that stay. Looking through those for garbage would slow the start.
    gc.disable()
    try:
        # torchmetrics would load this, for half a second, only to give it `hamming` for one metric of audio.
        with deferred("scipy.signal", hamming=None):
            return family.load_trainer()
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or the caller's objects are never finalised, and Triton reports leaks
        gc.enable()


def train_worker(
    plan: Plan, worker: WorkerInfo, scratch: Path, signals: list[int], warm_starts: dict[Any, Any] | None = None
) -> None:
    """Train to the end or to a signal. Rank 0 then scores the test rows and marks the run as finished."""
    family = family_of(plan.model["model"])
    train = load_trainer(plan)
    warm_starts = {} if warm_starts is None else warm_starts
    task = TrainingTask(plan, worker, scratch, signals, family.options(**plan.model), warm_starts)
    with naming([plan.model["model"]]):  # whoever made the plan has required the user to name it
        try:
            train(task)
        except JobStopped:
            if worker.rank == 0:  # a scheduler may not leave the launching process the time to record this
                task.record.state = "stopped"
                task.record.save(task.run)
            raise
        if worker.rank == 0:
            _finish(family, task)


def _finish(family: ModelFamily, task: TrainingTask) -> None:
    import torch

    from t2g.torch_devices import open_device

    # The other workers have ended, so this one can use their cores too.
    if task.plan.workers > 1:
        torch.set_num_threads(min(cores(), torch.get_num_threads() * task.plan.workers))
    model = family.load(task.run, open_device(task.plan.device, task.worker.local_rank))
    for name in EXPLANATION_FILES:
        (task.run / name).unlink(missing_ok=True)  # they explain an earlier model, if the run was extended
    model.write_extra_files(task.dataset)
    has_test = task.plan.scores_test and task.dataset.rows["test"]
    with task.record.timing("test"):
        task.record.test = model.write_test_predictions(task.dataset) if has_test else None
    task.record.state = "finished"
    task.record.save(task.run)
