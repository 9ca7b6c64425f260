"""A trained item model, and its export as vectors."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from cluster.options import EvaluateOptions, PredictOptions
from cluster.scoring.trained import ExplainRequest, ModelExplanation, Resampled, TrainedModel
from data_pipeline.dataset.catalogue import UNKNOWN, Catalogue, Lists
from data_pipeline.dataset.folder import Dataset
from data_pipeline.options import ReadOptions
from data_pipeline.progress import warn
from data_pipeline.readers.writing import write_tables
from data_pipeline.storage.archives import MODEL_FILE
from t2g.items.item_layers import GAIN
from t2g.items.item_network import DIRECT_GAIN, ItemNetwork

VERSION = 1
ROWS_AT_ONCE = 1 << 14


def write_vectors(catalogue: Catalogue, network: ItemNetwork, folder: Path) -> None:
    write_tables(folder / "items.parquet", _item_tables(catalogue, network))
    write_tables(folder / "users.parquet", _user_tables(catalogue, network))
    (folder / "model.json").write_text(json.dumps(_describe(network), indent=1))
    if network.attends:
        warn("NAIS weighs a history anew for each item, so the users' vectors only approximate its scores.")


def _batches(count: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(count, start + ROWS_AT_ONCE)) for start in range(0, count, ROWS_AT_ONCE))


def _vector_column(vectors: Tensor) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.float().numpy().ravel(), vectors.shape[1])


def _item_tables(catalogue: Catalogue, network: ItemNetwork) -> Iterator[pa.Table]:
    ids = catalogue.items.combine_chunks().cast(pa.string())
    for codes in _batches(len(ids)):
        targets = network.final_targets(torch.from_numpy(codes))
        has_edge = (targets.neighbours != UNKNOWN).numpy()
        edges = Lists.of_sizes(has_edge.sum(axis=1), targets.neighbours.numpy()[has_edge])
        offsets = edges.offsets.astype(np.int32)
        bonuses = np.empty(0, np.float32)
        if targets.weights is not None:
            bonuses = (DIRECT_GAIN * network.direct * targets.weights).numpy()[has_edge]
        columns = {
            "item": ids.take(codes),
            "bias": targets.bias.numpy(),
            "vector": _vector_column(targets.vectors),
            "history_vector": _vector_column(network.table[codes]),
            "neighbours": pa.ListArray.from_arrays(offsets, ids.take(edges.values)),
            "bonuses": pa.ListArray.from_arrays(offsets, bonuses),
        }
        yield pa.table(columns)


def _user_tables(catalogue: Catalogue, network: ItemNetwork) -> Iterator[pa.Table]:
    item_ids = catalogue.items.combine_chunks().cast(pa.string())
    for codes in _batches(len(catalogue.users)):
        histories = catalogue.histories(codes)
        starts = network.tensor(histories.offsets[:-1])
        sums = embedding_bag(network.tensor(histories.values), network.table, starts, mode="sum")
        scales = network.tensor(histories.sizes).clamp(min=1) ** -float(network.options.history_power)
        columns = {
            "user": catalogue.users.slice(int(codes[0]), len(codes)).cast(pa.string()),
            "vector": _vector_column(sums * scales[:, None]),
            "history": pa.ListArray.from_arrays(histories.offsets.astype(np.int32), item_ids.take(histories.values)),
        }
        yield pa.table(columns)


def _describe(network: ItemNetwork) -> dict[str, Any]:
    attention = None
    if network.attention is not None and network.attends:
        attention = {
            "weights": (GAIN * network.attention.weights[:, 0]).tolist(),
            "bias": network.attention.bias.flatten().tolist(),
            "head": network.attention.head.tolist(),
        }
    return {
        "format": "table2graph item vectors",
        "version": VERSION,
        "model": network.options.model,
        "history_power": network.options.history_power,
        "attention": attention,
    }


class TrainedItemModel(TrainedModel):
    """The best weights of FISM or NAIS, with the run's users, items and histories.

    Each method imports its own module, since these need Polars, Matplotlib or torchmetrics, and no command needs all.
    """

    def __init__(self, run: Path, device: torch.device) -> None:
        super().__init__(run)
        self.catalogue = Catalogue(run)
        self.network = ItemNetwork.load(run / MODEL_FILE, self.catalogue).to(device)

    def write_test_predictions(self, dataset: Dataset) -> dict[str, Any]:
        from cluster.families.items.evaluation import write_ranks

        return write_ranks(self.run, self.catalogue, self.network, dataset)

    def evaluate(
        self, source: Dataset | Sequence[str], reading: ReadOptions, options: EvaluateOptions
    ) -> dict[str, Any]:
        from cluster.families.items.evaluation import evaluate

        return evaluate(self.catalogue, self.network, source, reading, options)

    def resample(
        self, source: Dataset | Sequence[str], reading: ReadOptions, options: EvaluateOptions, weighted: bool
    ) -> Resampled:
        from cluster.families.items.evaluation import resample

        return resample(self.catalogue, self.network, source, reading, options)

    def predict(self, sources: Sequence[str], out: Path, reading: ReadOptions, options: PredictOptions) -> int:
        from cluster.families.items.prediction import predict

        return predict(self.catalogue, self.network, sources, out, reading, options)

    def explain(self, request: ExplainRequest) -> ModelExplanation:
        from cluster.families.items.explanation import explain

        request.warn_of_all_but("names", "neighbours")
        return explain(self.run, self.catalogue, self.network, request)

    def export(self, folder: Path) -> None:

        write_vectors(self.catalogue, self.network, folder)
