"""The learner of a table: beside the network it has the loss, the running average and the dropout of rare values."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from t2g.distributed.store import EmbeddingStore
from t2g.nn.embedding import drop_chances
from t2g.nn.network import Network
from t2g.nn.sparse import RowAdagrad
from t2g.optimization.averaging import copy_sharing_table
from t2g.optimization.learner import Learner
from t2g.optimization.weighting import TrainingLoss

CAUTIOUS_EPSILON = 0.01
"""Adam's, where the rows lack a known class. Steps then shrink with the gradient. Otherwise the classes that are there
would keep widening their margins, into the region of those that are not.
"""


class ValueDropout(nn.Module):
    """For each row of the network's table, its `drop_chances`. A module, so that they follow the network's device."""

    chances: Tensor

    def __init__(self, chances: Tensor) -> None:
        super().__init__()
        self.register_buffer("chances", chances, persistent=False)


class TableLearner(Learner):
    """What every `StepBackend` works on."""

    network: Network

    def __init__(self, network: Network, store: EmbeddingStore | None = None) -> None:
        """store: one that is not to hold the whole table."""
        super().__init__(network, network.embedding.table)
        self.store = store or self.store
        self.average = copy_sharing_table(network)
        options = network.options
        self.loss = TrainingLoss(network.schema.target, options.class_weight, network.row_losses, options.negative_rate)
        self.dropout = ValueDropout(torch.empty(0))

    def count_codes(self, counts: Tensor) -> None:
        """Set the dropout from the training rows that hold each code of the whole table."""
        strength = self.options.value_dropout
        self.dropout.chances = self.store.hold_drop_chances(lambda rows: drop_chances(counts[rows], strength))

    def make_optimizers(self, table_optimizer: Callable[[Tensor, float], RowAdagrad]) -> None:
        options = self.options
        groups = [{"params": self.network_weights, "lr": options.learning_rate}]
        if self.network.links:
            rate = options.learning_rate * self.network.links.learning_rate_factor
            groups.append({"params": self.graph_weights, "lr": rate})
        epsilon = CAUTIOUS_EPSILON if self.network.schema.target.absent else 1e-8
        dense = torch.optim.Adam(groups, options.learning_rate, eps=epsilon, fused=True)
        self.use_optimizers(dense, table_optimizer(self.store.table, options.embedding_learning_rate))
