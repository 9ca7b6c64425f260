"""What each worker does, under any launcher."""

import os
from collections.abc import Callable
from pathlib import Path

from cluster.families.train_worker import load_trainer, train_worker
from cluster.launch.machine import threads
from cluster.launch.plan import DoctorPlan, JobPlan, Plan, ScoringPlan, WorkerInfo
from cluster.outcomes import JobStopped, Outcome, outcome_of
from data_pipeline.progress import collected_warnings

MAX_WARNINGS = 20


def preload(plan: JobPlan) -> None:
    """Load what the job's workers share. That is not Polars, which has to start in the process that uses it."""
    if isinstance(plan, Plan):
        load_trainer(plan)


def work(
    plan: JobPlan, worker: WorkerInfo, scratch: Path, signals: list[int], on_loaded: Callable[[], None] = lambda: None
) -> Outcome:
    """Do one worker's part. on_loaded: is called once the libraries are loaded, which holds up all threads."""
    with collected_warnings() as warnings:
        try:
            if isinstance(plan, Plan):
                load_trainer(plan)
                on_loaded()
                train_worker(plan, worker, scratch, signals)
            elif isinstance(plan, ScoringPlan):
                os.environ.setdefault("POLARS_MAX_THREADS", str(threads()))
                from cluster.inference.distributed_predict import score_parts

                on_loaded()
                score_parts(plan, worker, signals)
            else:
                from cluster.doctor.worker import examine

                assert isinstance(plan, DoctorPlan)
                examine(plan, worker, scratch, signals)  # which keeps a deadline of its own
            return Outcome(warnings=warnings[:MAX_WARNINGS])
        except (Exception, JobStopped) as error:
            return outcome_of(error, f"worker {worker.rank}")
