"""One worker's part in training a network: its findings, its steps and its last pass."""

import gc
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from cluster.checkpoints import Damaged, checkpoint_steps, opened
from cluster.families.networks.trained import TrainedNetwork
from cluster.worker.task import TrainingTask
from cluster.worker.train_module import process_group, train_module
from data_pipeline.dataset.lineage import continued_folder, lineages
from data_pipeline.dataset.negative_sample import with_sampled_negatives
from data_pipeline.dataset.order import default_interleave
from data_pipeline.dataset.schema import Schema
from data_pipeline.errors import InputError
from data_pipeline.progress import log, warn
from data_pipeline.storage.archives import MODEL_FILE, stored_options
from data_pipeline.storage.atomic import make_folder
from data_pipeline.storage.locations import is_url, location, names_in
from t2g.crosses import code_starts
from t2g.discovery.aggregates import keys_of
from t2g.discovery.discover import discover, findings_key
from t2g.discovery.findings import DISCOVERY_FILE, Findings
from t2g.embeddings.placement import choose_embeddings
from t2g.embeddings.store import ReadRows
from t2g.explain.reference import write_reference
from t2g.metrics.definitions import LOSS
from t2g.model_file import SHRINKAGE, load_network, read_model_file, write_model_file
from t2g.own_models import naming
from t2g.tasks import Shrinkage
from t2g.training.calibration import shrinkage_of
from t2g.training.carry_over import WarmStart, refit_options
from t2g.training.fit import StepDataModule
from t2g.training.module import TABLE_SQUARES, Table2GraphModule
from t2g.training.stepping import WorkerGroup


def findings_of(task: TrainingTask, group: WorkerGroup, start: WarmStart | None) -> Findings:
    """The same findings on all workers, which call this together. Another node may not see a new file at once."""
    if not task.model_options.discovers(task.dataset.schema.target):
        return Findings()
    paths = [task.run / DISCOVERY_FILE]
    if task.plan.shared_folder and not start:  # a sweep's trials share what the first of them finds
        key = findings_key(task.dataset, task.model_options)
        paths.append(location(task.plan.shared_folder) / f"discovery-{key}.npz")
    findings = group.broadcast(_stored_or_found(task, start, paths) if group.rank == 0 else Findings())
    findings = findings.followed(task.dataset, group.spread)
    if group.rank == 0 and not paths[0].exists():
        for path in [path for path in paths if not path.exists()]:
            make_folder(path.parent)
            findings.save(path)
        crosses = [cross for cross in findings.crosses if not cross.memory]
        for title, found in {"crosses": crosses, "past aggregates": keys_of(findings.crosses)}.items():
            if found and not task.is_refit:
                log.info(f"{title}: {'; '.join(cross.name for cross in found)}")
    return findings


def _stored_or_found(task: TrainingTask, start: WarmStart | None, paths: list[Path]) -> Findings:
    if checkpoint_steps(task.run) and not paths[0].exists():
        raise InputError(f"{paths[0]} is gone, and the checkpoints need it. Copy the whole run folder.")
    for path in paths:
        if path.exists():
            return Findings.load(path)
    return (start.findings if start else discover)(task.dataset, task.model_options)


def train(task: TrainingTask) -> None:
    with process_group(task) as group:
        _train(task, group)
        if task.worker.rank == 0:
            _hold_to_base_rate(task, group.device)
        if task.refits:
            with task.record.timing("last pass"):
                _refit(task, group)


def _train(task: TrainingTask, group: WorkerGroup, shrinkage: Shrinkage | None = None) -> None:
    def build_module(data: StepDataModule) -> Table2GraphModule:
        options = task.model_options
        start = _warm_start(task)
        with task.record.timing("discovery"):
            findings = findings_of(task, group, start)
        shard_on = group.device if _shards(task, findings) else None
        module = Table2GraphModule(
            data, options, task.options.kernel, start=start, findings=findings, shard_on=shard_on, seed=options.seed
        )
        module.average.shrinkage = shrinkage
        return module

    train_module(task, group, build_module)
    gc.collect()  # the trainer and the module refer to each other, and hold this worker's rows of the table


def _hold_to_base_rate(task: TrainingTask, device: torch.device) -> None:
    assert task.record.valid
    path = task.run / MODEL_FILE
    model = TrainedNetwork(task.run, device)
    network = model.module
    loss = task.record.valid[LOSS]
    network.shrinkage = shrinkage_of(network, task.dataset, loss)
    if network.shrinkage:
        with read_model_file(path) as stored:
            write_model_file(path, stored._replace(shrinkage=network.shrinkage))
        task.record.valid = model.validation_scores(task.dataset)


def _refit(main: TrainingTask, group: WorkerGroup) -> None:
    """The last pass: a warm start from the scored model, on the rows that it was scored on."""
    task = main.for_refit(main.dataset.held_out(main.options))
    continued_folder(task.dataset, main.run)  # which refuses the held-out rows of another dataset
    task.model_options = refit_options(main.model_options, main.dataset.split)
    sampled = with_sampled_negatives(task.dataset, task.model_options.negative_rate, task.model_options.seed)
    interleave = default_interleave(len(sampled.shards["train"]), is_url(sampled.folder))
    task.options = replace(main.options.for_refit(sampled.rows["train"]), interleave=interleave)
    if main.worker.rank == 0:
        main.record.save(main.run)
        write_reference(task.run, task.dataset)
    group.barrier()
    names_in(main.run)  # a listing makes NFS look again
    shrinkage = stored_options(main.run / MODEL_FILE).get(SHRINKAGE)
    _train(task, group, shrinkage and Shrinkage(*shrinkage))
    main.record.refit_rows = task.dataset.rows["train"]


def _shards(task: TrainingTask, findings: Findings) -> bool:
    plan = task.plan
    asked = task.options.embeddings
    rows = code_starts(task.dataset.schema, [cross for cross in findings.crosses if cross.has_node])[-1]
    shares_memory = plan.nodes == 1 and plan.device == "cpu"
    chosen, reason = choose_embeddings(asked, int(rows), task.model_options.width, plan.world_size, shares_memory)
    if task.worker.rank == 0 and not task.is_refit and (plan.world_size > 1 or asked == "sharded"):
        log.info(f"the embedding table is {chosen}: {reason}.")
    return chosen == "sharded"


def _warm_start(task: TrainingTask) -> WarmStart | None:
    """The start of a last pass or of `--init`. Its folder is only read, and only until the first checkpoint."""
    if checkpoint_steps(task.run) or not (task.is_refit or task.options.init):
        return None
    folder = task.run.parent
    if not task.is_refit:
        run = location(str(task.options.init))
        if not (run / MODEL_FILE).exists():
            raise InputError(f"this run starts from {run}, which no longer holds a model.")
        folder = continued_folder(task.dataset, run)
    schema = Schema.load(folder)
    with naming([task.model_options.model]):
        network = load_network(folder / MODEL_FILE, schema)
    squares = _table_squares(folder)
    if squares is None and task.worker.rank == 0:
        warn(f"{folder} has no intact checkpoint, so its weights are kept, but not its optimiser's state.")
    findings = Findings.load(folder / DISCOVERY_FILE) if network.crossed else Findings()
    return WarmStart(network, lineages(task.dataset, schema), findings, squares)


def _table_squares(run: Path) -> ReadRows | None:
    for step in checkpoint_steps(run):
        with suppress(Damaged), opened(run, step, check=True) as checkpoint:
            return checkpoint.tensors(TABLE_SQUARES)[TABLE_SQUARES].__getitem__
    return None
