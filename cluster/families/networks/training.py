"""One worker's part in training a network."""

from pathlib import Path

import torch.distributed as dist

from cluster.core.run_folder import DISCOVERY_FILE
from cluster.worker.feeding import StepDataModule
from cluster.worker.task import TrainingTask
from cluster.worker.training import train_module
from data_pipeline.core.errors import InputError
from data_pipeline.core.progress import log
from data_pipeline.storage.atomic import copy_file, make_folder
from data_pipeline.storage.locations import location
from t2g.discovery.discover import discover, findings_key
from t2g.discovery.findings import Findings
from t2g.training.module import Table2GraphModule


def train(task: TrainingTask) -> None:
    def build_module(data: StepDataModule) -> Table2GraphModule:
        findings = [_findings_of_run(task) if task.worker.rank == 0 else None]
        if task.plan.world_size > 1:
            dist.broadcast_object_list(findings)  # another node may not see a new file at once
        return Table2GraphModule(data, task.model_options, task.options.kernel, findings[0])

    train_module(task, build_module)


def _findings_of_run(task: TrainingTask) -> Findings:
    """The run's first job finds them, or takes them from another trial of its sweep. Later jobs read its file."""
    path = task.run / DISCOVERY_FILE
    shared = _shared_path(task)
    if not task.model_options.discovers(task.dataset.schema.target):
        return Findings()
    if not path.exists() and shared and shared.exists():
        copy_file(shared, path)
    if path.exists():
        return Findings.load(path)
    if task.record.checkpoint_step:
        raise InputError(f"{path} is gone, and the checkpoints need it. Copy the whole run folder.")

    findings = discover(task.dataset, task.model_options)
    findings.save(path)
    if shared:
        make_folder(shared.parent)
        findings.save(shared)
    if findings.factors:
        log.info(f"the pair scan starts {len(findings.factors.pairs)} edges of the graph")
    if findings.crosses:
        log.info(f"crosses: {'; '.join(cross.name for cross in findings.crosses)}")
    return findings


def _shared_path(task: TrainingTask) -> Path | None:
    if task.plan.shared_folder is None:
        return None
    return location(task.plan.shared_folder) / f"discovery-{findings_key(task.dataset, task.model_options)}.npz"
