"""`t2g status`: a run's record, set against whether its job is alive."""

from pathlib import Path
from typing import Any

from cluster.checkpoints import checkpoint_steps
from cluster.launchers.slurm import queue_state
from cluster.run_folder import SUBMISSION_FILE, RunRecord
from cluster.sweep.record import SWEEP_FILE, SweepRecord
from data_pipeline.locations import absolute
from data_pipeline.locks import is_held
from data_pipeline.storage import read_record

SUBMISSION_VERSION = 1


def submitted_job(run: Path) -> dict[str, Any] | None:
    """The SLURM job last submitted for this folder, and not for one that it was copied from."""
    if not (run / SUBMISSION_FILE).exists():
        return None
    job = read_record(run / SUBMISSION_FILE, "submission", SUBMISSION_VERSION)
    return job | {"slurm_state": queue_state(job["slurm_job"])} if job.pop("run") == absolute(run) else None


def _sweep_status(folder: Path) -> dict[str, Any]:
    job, held, record = submitted_job(folder), is_held(folder), SweepRecord.load(folder)
    alive = (held or is_held(folder)) and record.state != "finished"
    queued = bool(job and job["slurm_state"]) and not alive and record.state in ("running", "stopped")
    if queued:
        record.state = "running"
    elif record.state == "running" and not alive:
        record.state, record.error = "failed", "the sweep was killed, or its machine was lost."
    result = record.result(folder)
    for trial in (trial for trial in result["trials"] if trial["state"] == "running" and not alive):
        trial["state"] = "waiting"
    return result | {"alive": alive, "queued": queued} | (job or {})


def status(run: Path) -> dict[str, Any]:
    if (run / SWEEP_FILE).is_file():
        return _sweep_status(run)
    RunRecord.load(run)
    job = submitted_job(run)
    # Asked on both sides of the reading, so that a job that starts or ends meanwhile is not taken for a dead one.
    held, record = is_held(run), RunRecord.load(run)
    alive = (held or is_held(run)) and record.state != "finished"
    waits = bool(job and job["slurm_state"]) and not alive and record.state in ("running", "stopped")
    queued = waits and job is not None and (job["slurm_state"] != "UNKNOWN" or record.job is None)
    if queued:
        record.state = "running"
    elif record.state == "running" and not alive:
        record.state, record.error = "failed", "the job was killed, or its machine was lost."
        if job and record.job is None:
            record.error = f"SLURM job {job['slurm_job']} ended before it opened the run. Can its nodes see the folder?"
    record.checkpoint_step = next(iter(checkpoint_steps(run)), None)
    return record.result(run) | {"alive": alive, "queued": queued} | (job or {})
