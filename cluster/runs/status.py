"""`t2g status`: a run's record, set against whether its job is alive, and that record as text for people."""

from pathlib import Path
from typing import Any

from cluster.checkpoints import checkpoint_steps
from cluster.launch.slurm import queue_state
from cluster.report.summaries import describe_scores
from cluster.run_folder import SUBMISSION_FILE, RunRecord
from cluster.runs.configuration import Configuration
from cluster.runs.sweep_record import SWEEP_FILE, SweepRecord
from data_pipeline.storage.atomic import read_record
from data_pipeline.storage.locations import absolute, location
from data_pipeline.storage.locks import is_held

SUBMISSION_VERSION = 1


def submitted_job(run: Path) -> dict[str, Any]:
    """The SLURM job last submitted for this folder, if any, and not for one that it was copied from."""
    if not (run / SUBMISSION_FILE).exists():
        return {}
    job = read_record(run / SUBMISSION_FILE, "submission", SUBMISSION_VERSION)
    if job.pop("run") != absolute(run):
        return {}
    return job | {"slurm_state": queue_state(job["slurm_job"])}


def status(folder: Path) -> dict[str, Any]:
    """The record of a run or of a sweep, with whether its job is alive or queued."""
    record_type = SweepRecord if (folder / SWEEP_FILE).is_file() else RunRecord
    record_type.load(folder)  # which refuses a folder that holds neither
    job = submitted_job(folder)
    # The lock is tried on both sides of the reading, so a job that starts or ends meanwhile is not taken for dead.
    was_held = is_held(folder)
    record = record_type.load(folder)
    alive = (was_held or is_held(folder)) and record.state != "finished"
    has_begun = record.job if isinstance(record, RunRecord) else record.fingerprint
    is_listed = bool(job.get("slurm_state")) and not (job["slurm_state"] == "UNKNOWN" and has_begun)
    queued = is_listed and not alive and record.state in ("running", "stopped")
    if queued:
        record.state = "running"
    elif record.state == "running" and not alive:
        record.state = "failed"
        record.error = "the job was killed, or its machine was lost."
        if job and not has_begun:
            record.error = f"SLURM job {job['slurm_job']} ended before it began to train. Can its nodes see the folder?"
    if isinstance(record, RunRecord):
        record.checkpoint_step = max(checkpoint_steps(folder), default=None)
    result = record.result(folder)
    for trial in result.get("trials", []):
        if trial["state"] == "running" and not alive:
            trial["state"] = "waiting"
    return result | {"alive": alive, "queued": queued} | job


def describe_run(run: dict[str, Any]) -> str:
    if run["state"] != "finished":
        return _describe_unfinished(run)
    lines = [_describe_ending(run)]
    if run["valid"]:
        lines.append(f"validation: {describe_scores(run['valid'], run['split'], 'valid')}")
    if run["test"]:
        lines.append(f"test:       {describe_scores(run['test'], run['split'])}")
    if run["refit_rows"]:
        lines.append(f"the model that predicts has since trained on the {run['refit_rows']:,} held-out rows too")
    stages = run["stages"]
    if "steps" in stages:
        busy = sum(stages.get(name, 0) for name in ("steps", "validation", "last pass")) / sum(stages.values())
        seconds = ", ".join(f"{name} {value:,.1f}" for name, value in stages.items())
        lines.append(f"seconds:    {seconds}; the devices had work for at most {busy:.0%} of that")
    lines.append(f"model and metrics in {run['run']}")
    return "\n".join(lines)


def _describe_ending(run: dict[str, Any]) -> str:
    if run["fit"]:
        family = Configuration.load(location(run["run"])).family
        return family.describe_fit(run["fit"])
    if run["best_step"] is None:
        return "saved from a fitted model"
    return (
        f"finished after {run['step']:,} steps at {run['rows_per_second']:,.0f} rows/s; "
        f"the best model is that of step {run['best_step']:,}"
    )


def _describe_unfinished(run: dict[str, Any]) -> str:
    state = "queued" if run.get("queued") else run["state"]
    planned = f" of {run['steps']:,}" if run["steps"] else ""
    saved = f"newest checkpoint at step {run['checkpoint_step']:,}" if run["checkpoint_step"] else "no checkpoint"
    progress = f"{state} at step {run['step']:,}{planned}; {saved}"
    lines = [progress if run["fingerprint"] else f"{state}; the dataset is not prepared yet"]
    if run["loss"] is not None:
        workers = f"{run['workers']} {run['device'].upper()} worker(s) on each of {run['nodes']} node(s)"
        lines.append(f"{run['rows_per_second']:,.0f} rows/s with {workers}; training loss {run['loss']:.4f}")
    if run["valid"]:
        scores = describe_scores(run["valid"], run["split"], "valid")
        lines.append(f"best validation, at step {run['best_step']:,}: {scores}")
    lines += describe_job(run)
    if run["state"] != "running":
        lines.append("resume it with 't2g resume'")
    return "\n".join(lines)


def describe_job(result: dict[str, Any]) -> list[str]:
    """The lines on the SLURM job of a run or a sweep, and on the cause of its failure."""
    lines = []
    if "slurm_job" in result:
        slurm_state = (result["slurm_state"] or "over").lower()
        lines.append(f"SLURM job {result['slurm_job']} is {slurm_state}; its log is {result['log']}")
    if result["error"]:
        lines.append(f"cause: {result['error']}")
    return lines
