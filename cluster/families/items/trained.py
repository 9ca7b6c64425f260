"""A trained item model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from cluster.core.options import EvaluateOptions, PredictOptions
from cluster.scoring.trained import ExplainRequest, Explanation, Resampled, TrainedModel
from data_pipeline.core.options import ReadOptions
from data_pipeline.dataset.catalogue import Catalogue
from data_pipeline.dataset.folder import Dataset
from data_pipeline.storage.archives import MODEL_FILE
from t2g.items.network import ItemNetwork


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

    def explain(self, request: ExplainRequest) -> Explanation:
        from cluster.families.items.explanation import explain

        request.warn_of_all_but("names", "neighbours")
        return explain(self.run, self.catalogue, self.network, request)

    def export(self, folder: Path) -> None:
        from cluster.families.items.vectors import write_vectors

        write_vectors(self.catalogue, self.network, folder)
