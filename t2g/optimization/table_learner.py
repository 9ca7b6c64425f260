"""The learner of a table: beside the network it has the loss, the running average and the dropout of rare values."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from t2g.nn.network import Network
from t2g.nn.sparse import RowAdagrad
from t2g.optimization.averaging import copy_sharing_table
from t2g.optimization.learner import Learner
from t2g.optimization.weighting import TrainingLoss

GRAPH_RATE = 10.0
"""A free graph learns this many times as fast as the other weights."""


class CodeCounts(nn.Module):
    """How many training rows hold each row of the table. A module, so that the counts follow the network's device."""

    counts: Tensor

    def __init__(self, counts: Tensor) -> None:
        super().__init__()
        self.register_buffer("counts", counts, persistent=False)

    def drop_chances(self, strength: float) -> Tensor:
        """As in `embedding.drop_values`."""
        return strength / (strength + self.counts) if strength else torch.zeros_like(self.counts)


class TableLearner(Learner):
    """What every `StepBackend` works on."""

    network: Network

    def __init__(self, network: Network, code_counts: Tensor) -> None:
        super().__init__(network, network.embedding.table)
        self.average = copy_sharing_table(network)
        options = network.options
        self.loss = TrainingLoss(network.schema.target, options.class_weight, network.row_losses, options.negative_rate)
        self.code_counts = CodeCounts(code_counts)

    def make_optimizers(self, table_optimizer: Callable[[Tensor, float], RowAdagrad]) -> None:
        options = self.options
        groups = [{"params": self.network_weights, "lr": options.learning_rate}]
        if self.graph_weights:
            speed = GRAPH_RATE if options.graph == "free" else 1
            groups.append({"params": self.graph_weights, "lr": options.learning_rate * speed})
        dense = torch.optim.Adam(groups, options.learning_rate, fused=True)
        self.use_optimizers(dense, table_optimizer(self.store.table, options.embedding_learning_rate))
