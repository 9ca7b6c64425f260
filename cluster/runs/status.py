"""`t2g status`: a run's record, set against whether its job is alive."""

from pathlib import Path
from typing import Any

from cluster.core.checkpoints import checkpoint_steps
from cluster.core.run_folder import SUBMISSION_FILE, RunRecord
from cluster.launchers.slurm import queue_state
from cluster.runs.sweep_record import SWEEP_FILE, SweepRecord
from data_pipeline.storage.atomic import read_record
from data_pipeline.storage.locations import absolute
from data_pipeline.storage.locks import is_held

SUBMISSION_VERSION = 1


def submitted_job(run: Path) -> dict[str, Any] | None:
    """The SLURM job last submitted for this folder, and not for one that it was copied from."""
    if not (run / SUBMISSION_FILE).exists():
        return None
    job = read_record(run / SUBMISSION_FILE, "submission", SUBMISSION_VERSION)
    if job.pop("run") != absolute(run):
        return None
    return job | {"slurm_state": queue_state(job["slurm_job"])}


def status(folder: Path) -> dict[str, Any]:
    """Of a run, or of a sweep."""
    record_type = SweepRecord if (folder / SWEEP_FILE).is_file() else RunRecord
    record_type.load(folder)  # which refuses a folder that holds neither
    job = submitted_job(folder)
    # The lock is tried on both sides of the reading, so a job that starts or ends meanwhile is not taken for dead.
    was_held = is_held(folder)
    record = record_type.load(folder)
    alive = (was_held or is_held(folder)) and record.state != "finished"
    queued = not alive and _is_queued(record, job)
    if queued:
        record.state = "running"
    elif record.state == "running" and not alive:
        record.state = "failed"
        record.error = _cause_of_death(record, job)
    if isinstance(record, RunRecord):
        record.checkpoint_step = max(checkpoint_steps(folder), default=None)
    result = record.result(folder)
    for trial in result.get("trials", []):
        if trial["state"] == "running" and not alive:
            trial["state"] = "waiting"
    return result | {"alive": alive, "queued": queued} | (job or {})


def _was_opened(record: RunRecord | SweepRecord) -> bool:
    """Whether a job has got as far as writing to the folder."""
    return bool(record.job if isinstance(record, RunRecord) else record.fingerprint)


def _is_queued(record: RunRecord | SweepRecord, job: dict[str, Any] | None) -> bool:
    if not job or not job["slurm_state"] or record.state not in ("running", "stopped"):
        return False
    return job["slurm_state"] != "UNKNOWN" or not _was_opened(record)


def _cause_of_death(record: RunRecord | SweepRecord, job: dict[str, Any] | None) -> str:
    if isinstance(record, SweepRecord):
        return "the sweep was killed, or its machine was lost."
    if job and not _was_opened(record):
        return f"SLURM job {job['slurm_job']} ended before it opened the run. Can its nodes see the folder?"
    return "the job was killed, or its machine was lost."
