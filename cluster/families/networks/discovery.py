"""A run's findings: made once before its first step, kept in its folder, and given to every worker."""

from cluster.core.checkpoints import checkpoint_steps
from cluster.worker.task import TrainingTask
from data_pipeline.core.errors import InputError
from data_pipeline.core.progress import log
from data_pipeline.storage.atomic import make_folder
from data_pipeline.storage.locations import location
from t2g.discovery.discover import discover, findings_key
from t2g.discovery.findings import DISCOVERY_FILE, Findings
from t2g.training.strategy import WorkerGroup
from t2g.training.warm_start import WarmStart


def findings_of(task: TrainingTask, group: WorkerGroup, start: WarmStart | None) -> Findings:
    """All workers call this together. Rank 0 sends them, since another node may not see a new file at once."""
    if not task.model_options.discovers(task.dataset.schema.target):
        return Findings()
    return group.broadcast(_stored_or_found(task, start) if group.rank == 0 else Findings())


def _stored_or_found(task: TrainingTask, start: WarmStart | None) -> Findings:
    path = task.run / DISCOVERY_FILE
    if path.exists():
        return Findings.load(path)
    if checkpoint_steps(task.run):
        raise InputError(f"{path} is gone, and the checkpoints need it. Copy the whole run folder.")
    findings = start.findings(task.dataset, task.model_options) if start else _discover_once(task)
    findings.save(path)
    if findings.factors:
        log.info(f"pairs that the scan found: {len(findings.factors.pairs)}")
    if findings.crosses and not task.is_refit:
        log.info(f"crosses: {'; '.join(cross.name for cross in findings.crosses)}")
    return findings


def _discover_once(task: TrainingTask) -> Findings:
    """A sweep's trials share what the first of them finds."""
    if task.plan.shared_folder is None:
        return discover(task.dataset, task.model_options)
    path = location(task.plan.shared_folder) / f"discovery-{findings_key(task.dataset, task.model_options)}.npz"
    if path.exists():
        return Findings.load(path)
    findings = discover(task.dataset, task.model_options)
    make_folder(path.parent)
    findings.save(path)
    return findings
