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
    return job | {"slurm_state": queue_state(job["slurm_job"])} if job.pop("run") == absolute(run) else None


def status(folder: Path) -> dict[str, Any]:
    """Of a run, or of a sweep."""
    kind = SweepRecord if (folder / SWEEP_FILE).is_file() else RunRecord
    kind.load(folder)
    job = submitted_job(folder)
    # Asked on both sides of the reading, so that a job that starts or ends meanwhile is not taken for a dead one.
    held, record = is_held(folder), kind.load(folder)
    alive = (held or is_held(folder)) and record.state != "finished"
    opened = bool(record.job if isinstance(record, RunRecord) else record.fingerprint)
    waits = bool(job and job["slurm_state"]) and not alive and record.state in ("running", "stopped")
    queued = waits and job is not None and (job["slurm_state"] != "UNKNOWN" or not opened)
    if queued:
        record.state = "running"
    elif record.state == "running" and not alive:
        what = "job" if isinstance(record, RunRecord) else "sweep"
        record.state, record.error = "failed", f"the {what} was killed, or its machine was lost."
        if job and not opened and isinstance(record, RunRecord):
            record.error = f"SLURM job {job['slurm_job']} ended before it opened the run. Can its nodes see the folder?"
    if isinstance(record, RunRecord):
        record.checkpoint_step = next(iter(checkpoint_steps(folder)), None)
    result = record.result(folder)
    for trial in (trial for trial in result.get("trials", []) if trial["state"] == "running" and not alive):
        trial["state"] = "waiting"
    return result | {"alive": alive, "queued": queued} | (job or {})
