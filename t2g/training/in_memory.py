"""Prepare and train on a table in memory, within this process."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from data_pipeline.dataset.datamodule import TableDataModule
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.lineage import lineages
from data_pipeline.dataset.schema import Split
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.errors import InputError
from data_pipeline.options import PrepareOptions
from data_pipeline.preparation.pipeline import prepare
from data_pipeline.progress import no_bars
from t2g.discovery.sample import is_large_log
from t2g.explain.reference import reference_of
from t2g.explain.shapley import RowInputs
from t2g.metrics.definitions import LOSS, require_metric
from t2g.metrics.scores import HeadScores, plain_scores
from t2g.model.network import Network, score_rows
from t2g.options import ModelOptions
from t2g.torch_devices import local_device
from t2g.training.calibration import shrinkage_of
from t2g.training.carry_over import WarmStart, refit_options
from t2g.training.fit import KeepBest, StepDataModule, fit
from t2g.training.module import Table2GraphModule
from t2g.training.schedule import Schedule
from t2g.training.stepping import WorkerGroup, WorkerStrategy

MIN_TO_SPLIT = 100


def fit_table(
    table: pa.Table,
    valid: pa.Table | None,
    preparing: PrepareOptions,
    model: ModelOptions,
    schedule: Schedule,
    device: str,
    refit: bool,
) -> tuple[Encoder, Network, dict[str, Any], Split, RowInputs]:
    """The table's encoder, its network on the CPU, the validation scores, the split, and the reference rows.

    The scores are on `valid`, or on a part of the table. refit: whether a last pass then takes that part.
    """
    with TemporaryDirectory(prefix="t2g-") as scratch, no_bars():
        dataset = _prepare_table(table, valid, preparing, Path(scratch))
        require_metric("best_by", schedule.best_by, dataset.schema.target)
        group = WorkerGroup(local_device(device))
        schedule = schedule.for_table(dataset.rows, int(group.device.type == "cuda"), is_large_log(dataset))
        module, network, scores = _train(dataset, model, schedule, group)
        scores = _hold_to_base_rate(network, dataset, scores)
        coded = dataset
        if refit and not dataset.split["given"]:
            coded = dataset.held_out()
            squares = module.learner.store.squares.cpu()
            start = WarmStart(network, lineages(coded, dataset.schema), module.findings, squares.__getitem__)
            options = refit_options(network.options, dataset.split)
            _, network, _ = _train(coded, options, schedule.for_refit(coded.rows["train"]), group, start)
            network.shrinkage = start.network.shrinkage
        return Encoder.load(coded.folder), network, scores, dataset.split, reference_of(coded)


def _train(
    dataset: Dataset, options: ModelOptions, schedule: Schedule, group: WorkerGroup, start: WarmStart | None = None
) -> tuple[Table2GraphModule, Network, dict[str, Any]]:
    """Train, and return the module, its best network on the CPU, and that network's validation scores."""
    data = StepDataModule(dataset, schedule, options.seed)
    module = Table2GraphModule(data, options, start=start, seed=options.seed)
    kept: dict[str, Network] = {}
    best = KeepBest(schedule.steps(module.rows), schedule, lambda _: kept.update(best=deepcopy(module.average)))
    fit(module, data, WorkerStrategy(group), best)
    return module, kept["best"].cpu().eval(), best.scores or {}


def _hold_to_base_rate(network: Network, dataset: Dataset, scores: dict[str, Any]) -> dict[str, Any]:
    """Shrink a network that is worse than the base rate, and return its validation scores after that."""
    network.shrinkage = shrinkage_of(network, dataset, scores[LOSS])
    if not network.shrinkage:
        return scores
    totals = HeadScores(network.heads, loss=network.row_losses, sync_on_compute=False)
    for batch in TableDataModule(dataset).val_dataloader():
        totals.update(score_rows(network, batch.codes, batch.numbers), batch.target, batch.weight.prod(dim=1))
    return plain_scores(totals.compute())


def _prepare_table(table: pa.Table, valid: pa.Table | None, options: PrepareOptions, scratch: Path) -> Dataset:
    """Prepare a dataset. Without `valid`, a tenth of the rows validate, or all the rows of a tiny table."""
    source = scratch / "X"
    pq.write_table(table, source)
    options = replace(options, fractions=(9, 1, 0))
    if valid is not None or len(table) < MIN_TO_SPLIT:
        pq.write_table(table if valid is None else valid, scratch / "eval_set")
        options = replace(options, valid=(str(scratch / "eval_set"),))
    try:
        prepare(source, scratch / "dataset", options)
    except InputError as error:
        raise InputError(str(error).replace(f"{scratch}/", "")) from None
    return Dataset(scratch / "dataset")
