"""A network as a function of columns that can be swapped between rows. A date's features move together."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch

from data_pipeline.dataset.folder import Rows
from data_pipeline.loading.transfer import send
from t2g.nn.network import Network
from t2g.scoring import score_rows
from t2g.tasks import regression_derivatives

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

    def chances(self, outputs: np.ndarray) -> np.ndarray:
        """Each class's probability, (rows, classes)."""
        return torch.from_numpy(self.logits(outputs)).softmax(dim=1).numpy()

    def logits(self, outputs: np.ndarray) -> np.ndarray:
        """With a column for every class, also where there are two."""
        return np.pad(outputs, ((0, 0), (1, 0))) if self.schema.target.task == "binary" else outputs

    def size(self, change: np.ndarray, outputs: np.ndarray) -> float:
        """The root mean square of a change in the outputs.

        A logit counts by how much it moves the probabilities, since no label holds back one that is saturated.
        """
        if self.schema.target.task == "regression":
            return float(np.sqrt(np.square(change).mean()))
        chances = self.chances(outputs)
        uncertainty = max((chances * (1 - chances)).sum(axis=1).mean(), 1e-300)
        return float(np.sqrt(2 * self.curvature(change, outputs) / uncertainty))

    def curvature(self, change: np.ndarray, outputs: np.ndarray) -> float:
        """The mean loss's second derivative along a change in the outputs."""
        if self.schema.target.task == "regression":
            _, curvatures = regression_derivatives(outputs[:, 0], np.zeros(len(outputs)), self.schema.target)
            return float(curvatures @ np.square(change[:, 0]) / len(outputs))
        chances = self.chances(outputs)
        change = self.logits(change)
        centred = change - (chances * change).sum(axis=1, keepdims=True)
        return float((chances * np.square(centred)).sum(axis=1).mean())

    def residuals(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Minus the derivative of each row's loss by its outputs, (rows, outputs)."""
        if self.schema.target.task == "regression":
            return -regression_derivatives(outputs[:, 0], labels, self.schema.target)[0][:, None]
        chances = self.chances(outputs)
        residuals = (labels[:, None] == np.arange(chances.shape[1])) - chances
        return residuals[:, -outputs.shape[1] :]


def _untiled(values: torch.Tensor, rows: int) -> torch.Tensor:
    """(tiles, m, 32, d) as (m, rows, d)."""
    return values.detach().transpose(0, 1).flatten(1, 2)[:, :rows]
