"""A network as a function of columns that can be swapped between rows. A date's features move together."""

from collections.abc import Sequence

import numpy as np
import torch

from data_pipeline.dataset.folder import Rows
from t2g.nn.network import Network

WORK = 1e11
"""Multiplications that one stage of an explanation may take: about 15 s on two cores."""
Pair = tuple[int, int]


class Probe:
    def __init__(self, network: Network) -> None:
        self.network, self.schema, self.device = network, network.schema, network.bias.device
        self.columns, self.column_of = self.schema.columns, self.schema.column_of
        self.affordable_rows = int(WORK / (network.nodes * network.width * (network.width + network.nodes)))

    def features_of(self, column: int) -> list[int]:
        return np.flatnonzero(self.column_of == column).tolist()

    def swapped(self, rows: Rows, donors: Rows, columns: Sequence[int]) -> Rows:
        """The rows, with these columns taken from the donors. Either may be a single row, which then serves all."""
        taken = np.isin(self.column_of, columns)
        numbers = np.where(taken[self.schema.numeric], donors.numbers, rows.numbers)
        return rows._replace(codes=np.where(taken, donors.codes, rows.codes), numbers=numbers)

    def outputs(self, rows: Rows, donors: Rows | None = None, columns: Sequence[int] = ()) -> np.ndarray:
        """(rows, outputs): logits, or values in deviations of the target."""
        rows = rows if donors is None else self.swapped(rows, donors, columns)
        with torch.no_grad():
            return self.network(*self._tensors(rows)).cpu().numpy()

    def slopes(self, rows: Rows, direction: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """The nodes, and the gradient by them of the outputs along a direction. Both are (m, rows, d)."""
        network, graph = self.network, self.network.graph()
        codes, numbers = network.embedding.tiles(*self._tensors(rows))
        with torch.enable_grad():
            nodes = network.embedding(network.embedding.look_up(codes, torch.float32), numbers).requires_grad_()
            outputs = network.read(nodes, None if graph is None else graph.expand(len(nodes), -1, -1))
            (gradient,) = torch.autograd.grad((outputs * outputs.new_tensor(direction)).sum(), nodes)
        nodes, gradient = (x.detach().transpose(0, 1).flatten(1, 2)[:, : len(rows.codes)] for x in (nodes, gradient))
        return nodes, gradient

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
        chances, change = self.chances(outputs), self.logits(change)
        spread = (chances * np.square(change - (chances * change).sum(axis=1, keepdims=True))).sum()
        return float(np.sqrt(2 * spread / max((chances * (1 - chances)).sum(), 1e-300)))

    def _tensors(self, rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.tensor(rows.codes, device=self.device), torch.tensor(rows.numbers, device=self.device)
