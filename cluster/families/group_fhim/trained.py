"""A trained Group FHIM."""

from pathlib import Path

import torch

from cluster.scoring.table_model import TableModel
from cluster.scoring.trained import ExplainRequest, ModelExplanation, refuse_log_options
from data_pipeline.dataset.schema import Schema
from data_pipeline.storage.archives import MODEL_FILE
from fhim.dataset.scoring import Scorer
from fhim.dataset.stored_model import Model


class TrainedGroupFhim(TableModel):
    """The chosen fit of a run's path."""

    def __init__(self, run: Path, device: torch.device) -> None:
        self.model = Model.load(run / MODEL_FILE, Schema.load(run))
        super().__init__(run, Scorer(self.model), device)

    def explain(self, request: ExplainRequest) -> ModelExplanation:
        from cluster.families.group_fhim.explanation import explain

        refuse_log_options(request.options, "names")
        request.warn_of_all_but("error_rate", "resamples", "group_by", "dataset")
        return explain(self.run, self.model, request)
