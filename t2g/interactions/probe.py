"""A network as a function of columns that can be swapped between rows. A date's features move together."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch

from data_pipeline.dataset.folder import Rows
from data_pipeline.loading.transfer import send
from t2g.nn.network import Network
from t2g.scoring import score_rows
from t2g.tasks import task_of

WORK = 1e11
"""Multiplications that one stage of an explanation may take: about 15 s on two cores."""
Pair = tuple[int, int]
Columns = tuple[int, ...]


def subsets(columns: Columns) -> list[Columns]:
    """All but the empty one, smallest first."""
    return [part for size in range(1, len(columns) + 1) for part in combinations(columns, size)]


class Probe:
    """Asks a network what it would give if some columns came from other rows."""

    def __init__(self, network: Network, work_per_row: int | None = None) -> None:
        """work_per_row: for any other `RowModel` with a `schema`, the multiplications that it takes to score a row."""
        self.network = network
        self.schema = network.schema
        self.task = task_of(self.schema.target)
        self.columns = self.schema.columns
        self.column_of = self.schema.column_of
        self.feature_of = self.schema.feature_of
        work_per_row = work_per_row or network.nodes * network.width * (network.width + network.nodes)
        self.affordable_rows = int(WORK / work_per_row)

    def features_of(self, column: int) -> list[int]:
        return np.flatnonzero(self.column_of == column).tolist()

    def swapped(self, rows: Rows, donors: Rows, columns: Sequence[int]) -> Rows:
        """The rows, with these columns taken from the donors. Either may be a single row, which then serves all."""
        taken = np.isin(self.column_of, columns)
        numbers = np.where(taken[self.schema.numeric], donors.numbers, rows.numbers)
        codes = np.where(taken[self.feature_of], donors.codes, rows.codes)
        return rows._replace(codes=codes, numbers=numbers)

    def outputs(self, rows: Rows, donors: Rows | None = None, columns: Sequence[int] = ()) -> np.ndarray:
        """(rows, outputs): logits, or values in deviations of the target."""
        if donors is not None:
            rows = self.swapped(rows, donors, columns)
        return score_rows(self.network, rows.codes, rows.numbers).cpu().numpy()

    def slopes(self, rows: Rows, direction: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """The features' nodes, and the gradient by them of the outputs along a direction. Both are (m, rows, d)."""
        network = self.network
        graph = network.graph()
        device = network.bias.device
        numbers = send(rows.numbers, device)
        codes = network.node_codes(send(rows.codes, device), numbers)
        vectors, numbers = network.embedding.tiled_vectors(codes, numbers)
        with torch.enable_grad():
            nodes = network.embedding(vectors, numbers).requires_grad_()
            outputs = network.read(nodes, None if graph is None else graph.expand(len(nodes), -1, -1))
            (gradient,) = torch.autograd.grad((outputs * outputs.new_tensor(direction)).sum(), nodes)
        features = len(self.schema.features)
        return _untiled(nodes, len(rows.codes))[:features], _untiled(gradient, len(rows.codes))[:features]


def _untiled(values: torch.Tensor, rows: int) -> torch.Tensor:
    """(tiles, m, 32, d) as (m, rows, d)."""
    return values.detach().transpose(0, 1).flatten(1, 2)[:, :rows]
