"""A trained network."""

from pathlib import Path

import pyarrow as pa
import torch
from torch import Tensor, nn

from cluster.run_folder import GRAPH_FILE
from cluster.scoring.table_model import TableModel
from cluster.scoring.trained import ExplainRequest, ModelExplanation, refuse_log_options
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.schema import Schema
from data_pipeline.readers.writing import write_tables
from data_pipeline.storage.archives import MODEL_FILE
from t2g.graph import heaviest_pairs
from t2g.kernels.support import with_kernels
from t2g.model.network import Network
from t2g.model_file import load_network

MAX_EDGES = 100_000
"""The most edges that graph.csv lists."""


class TrainedNetwork(TableModel):
    """The best weights of Table2Graph or of a baseline."""

    module: Network

    def __init__(self, run: Path, device: torch.device) -> None:
        network = load_network(run / MODEL_FILE, Schema.load(run))
        super().__init__(run, with_kernels(network, is_final=True), device)
        self.schema = network.schema  # whose target tells what the outputs mean
        self.heads = network.heads
        self.row_losses = network.row_losses

    def of_target(self, position: int) -> tuple[Network, Schema]:
        view = self.module.for_target(position)
        return view, view.schema

    def write_extra_files(self, dataset: Dataset) -> None:
        """Also write the learned graph, if any: its pairs of columns by (A_ij + A_ji) / 2, heaviest first."""
        super().write_extra_files(dataset)
        graph = self.module.feature_graph()
        if graph is None:
            return
        left, right, weights = heaviest_pairs(graph.cpu().numpy(), MAX_EDGES)
        names = pa.array([feature.name for feature in self.schema.features])
        edges = pa.table({"left": names.take(left), "right": names.take(right), "weight": weights})
        write_tables(self.run / GRAPH_FILE, [edges], replace=True)

    def explain(self, request: ExplainRequest) -> ModelExplanation:
        from cluster.families.networks.explanation import explain

        refuse_log_options(request.options, "names")
        request.warn_of_all_but("error_rate", "group_by", "dataset", "of_target")
        return explain(self.run, self.module, request)

    def exportable(self) -> nn.Module:
        if self.module.embedding.window is None:
            return _OneTile(self.module)
        return _OneTile(load_network(self.run / MODEL_FILE, Schema.load(self.run), whole=True))


class _OneTile(nn.Module):
    """The network in the form that ONNX can hold: all rows as one tile, in float32."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.adjacency = network.graph()
        self.network = network.float()

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        return self.network.blended(*self.network.own_and_additive(codes, numbers, self._own_outputs), numbers)

    def _own_outputs(self, codes: Tensor, numbers: Tensor) -> Tensor:
        embedding = self.network.embedding
        vectors = embedding.look_up(embedding.table_rows(codes).T[None], torch.float32)
        graphs = None if self.adjacency is None else self.adjacency[None]
        numbers = embedding.entry_numbers(codes, numbers)
        return self.network.tile_outputs(vectors, numbers.T[None], graphs)[0]
