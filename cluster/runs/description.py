"""The results of `train`, `status`, `explain` and `demo` as text for people, with the lines that a family adds."""

from typing import Any

from cluster.families.registry import family_of
from cluster.report.summaries import describe_pairs, describe_scores
from cluster.runs.configuration import Configuration
from data_pipeline.storage.locations import location


def describe_run(run: dict[str, Any]) -> str:
    if run["state"] != "finished":
        return _describe_unfinished(run)
    lines = [_describe_ending(run), f"validation: {describe_scores(run['valid'], run['split'], 'valid')}"]
    if run["test"]:
        lines.append(f"test:       {describe_scores(run['test'], run['split'])}")
    if run["refit_rows"]:
        lines.append(f"the model that predicts has since trained on the {run['refit_rows']:,} held-out rows too")
    lines.append(f"model and metrics in {run['run']}")
    return "\n".join(lines)


def _describe_ending(run: dict[str, Any]) -> str:
    if run["fit"]:
        family = Configuration.load(location(run["run"])).family
        return family.describe_fit(run["fit"])
    return (
        f"finished after {run['step']:,} steps at {run['rows_per_second']:,.0f} rows/s; "
        f"the best model is that of step {run['best_step']:,}"
    )


def _describe_unfinished(run: dict[str, Any]) -> str:
    lines = [_describe_progress(run)]
    if run["loss"] is not None:
        workers = f"{run['workers']} {run['device'].upper()} worker(s) on each of {run['nodes']} node(s)"
        lines.append(f"{run['rows_per_second']:,.0f} rows/s with {workers}; training loss {run['loss']:.4f}")
    if run["valid"]:
        scores = describe_scores(run["valid"], run["split"], "valid")
        lines.append(f"best validation, at step {run['best_step']:,}: {scores}")
    if "slurm_job" in run:
        slurm_state = (run["slurm_state"] or "over").lower()
        lines.append(f"SLURM job {run['slurm_job']} is {slurm_state}; its log is {run['log']}")
    if run["error"]:
        lines.append(f"cause: {run['error']}")
    if run["state"] != "running":
        lines.append("resume it with 't2g resume'")
    return "\n".join(lines)


def _describe_progress(run: dict[str, Any]) -> str:
    state = "queued" if run.get("queued") else run["state"]
    if run["fingerprint"] is None:
        return f"{state}; the dataset is not prepared yet"
    planned = f" of {run['steps']:,}" if run["steps"] else ""
    saved = f"newest checkpoint at step {run['checkpoint_step']:,}" if run["checkpoint_step"] else "no checkpoint"
    return f"{state} at step {run['step']:,}{planned}; {saved}"


def describe_explanation(explanation: dict[str, Any]) -> str:
    return family_of(explanation["model"]).describe_explanation(explanation)


def describe_demo(demo: dict[str, Any]) -> str:
    lines = [
        describe_run(demo),
        f"predictions for new rows in {demo['predictions']}",
        f"planted pairs: {describe_pairs(demo['planted'])}",
        describe_explanation(demo),
    ]
    return "\n".join(lines)
