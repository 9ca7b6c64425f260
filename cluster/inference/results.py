"""What a finished run leaves beside its model: the test scores, the test rows' predictions and the graph."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from cluster.core.run_folder import (
    COMMUNITIES_FILE,
    GRAPH_FILE,
    INTERACTIONS_FILE,
    NEIGHBOURS_FILE,
    REPORT_FILE,
    TEST_PREDICTIONS_FILE,
)
from cluster.families.items.evaluation import write_ranks
from cluster.inference.scoring import (
    Trained,
    batch_rows,
    label_column,
    load_model,
    outputs_for,
    prediction_columns,
    test_outputs,
)
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.order import VALIDATION_ROWS
from data_pipeline.dataset.schema import Schema
from data_pipeline.loading.loader import BatchLoader
from data_pipeline.loading.transfer import send
from data_pipeline.readers.writing import write_tables
from t2g.graph import heaviest_pairs
from t2g.items.network import ItemNetwork
from t2g.nn.network import Network
from t2g.training.metrics import Scores, plain_scores

MOST_PAIRS = 100_000


def write_results(run: Path, dataset: Dataset, device: torch.device, scores_test: bool) -> dict[str, Any] | None:
    """Returns the best model's test scores, if there are test rows."""
    network, target = load_model(run, dataset.schema).to(device), dataset.schema.target
    for name in (REPORT_FILE, INTERACTIONS_FILE, COMMUNITIES_FILE, NEIGHBOURS_FILE):
        (run / name).unlink(missing_ok=True)  # of an earlier model, if the run was extended
    if isinstance(network, Network) and (logarithms := network.log_adjacency()) is not None:
        write_tables(run / GRAPH_FILE, [heaviest_links(logarithms.exp().cpu().numpy(), network.schema)], replace=True)
    if not (scores_test and dataset.rows["test"]):
        return None
    if isinstance(network, ItemNetwork):
        return write_ranks(run, network, dataset)
    scores = Scores(target, sync_on_compute=False).to(device)

    def tables() -> Iterator[pa.Table]:
        for batch, outputs in test_outputs(network, dataset):
            scores.update(outputs, send(batch.target, device))
            known = {"row": batch.row.numpy(), "target": label_column(batch.target.numpy(), target)}
            yield pa.table(known | prediction_columns(outputs, target))

    write_tables(run / TEST_PREDICTIONS_FILE, tables(), replace=True)
    return plain_scores(scores.compute())


def validation_scores(model: Trained, dataset: Dataset) -> dict[str, Any]:
    scores = Scores(dataset.schema.target, sync_on_compute=False)
    for batch in BatchLoader(dataset, "valid", batch_rows(dataset.schema), most_rows=VALIDATION_ROWS):
        scores.update(outputs_for(model, batch.codes, batch.numbers), batch.target, batch.weight.prod(dim=1))
    return plain_scores(scores.compute())


def heaviest_links(adjacency: np.ndarray, schema: Schema) -> pa.Table:
    """Pairs of columns by (A_ij + A_ji) / 2, heaviest first."""
    left, right, weights = heaviest_pairs(adjacency, MOST_PAIRS)
    names = pa.array([feature.name for feature in schema.features])
    return pa.table({"left": names.take(left), "right": names.take(right), "weight": weights})
