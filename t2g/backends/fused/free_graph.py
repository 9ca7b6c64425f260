"""A free graph's adjacency, samples and gradient in closed form.

Autograd's many small operations cost more than their arithmetic. Against `AutogradGraph`, this saves 20% of a step's
CPU time at 8 columns and 1,024 rows, and 3% at 39 columns and 4,096 rows.
"""

import numpy as np
import torch
from torch import Tensor

from t2g.objective import USUAL_LOSS
from t2g.optimization.table_learner import TableLearner
from t2g.reward import plan_probes, relative_rewards


class FreeGraph:
    """A `StepGraph` in NumPy, for a free graph of two or more nodes under the sampled reward."""

    def __init__(self, learner: TableLearner, batch_size: int) -> None:
        self.learner = learner
        options = learner.options
        nodes = learner.network.nodes
        self.probes = plan_probes(batch_size, options.graphs)
        (self.scores,) = learner.graph_weights

        # Equation 1.
        scores = self.scores.detach().numpy()
        self.loops = np.eye(nodes) * options.self_loops
        logits = (scores + scores.T) / 2
        logits[self.loops > 0] = -np.inf
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        self.adjacency = weights / weights.sum(axis=1, keepdims=True)

        # Equation 4.
        graphs = len(self.probes.rows)
        draws = learner.edge_draws(nodes, graphs).numpy()
        cumulative = self.adjacency.cumsum(axis=1)
        thresholds = draws * cumulative[:, -1:]
        neighbours = (cumulative[:, None, :-1] <= thresholds[..., None]).sum(axis=2)
        self.edge_array = neighbours.reshape(nodes, graphs, options.links).transpose(1, 0, 2)

        self.matrix: Tensor | None = torch.from_numpy(self.adjacency + self.loops)
        self.edges: Tensor | None = torch.from_numpy(self.edge_array)

    def backward(self, loss: Tensor, probe_losses: Tensor) -> dict[str, Tensor]:
        assert self.matrix is not None and self.matrix.grad is not None
        options = self.learner.options
        adjacency = self.adjacency
        nodes = len(adjacency)
        advantages, results = self.learner.take_rewards(relative_rewards(*probe_losses), standardise=True)

        # The gradients of equations 6 and 5 by log A, times m.
        penalties = 2 * options.lambda3 * adjacency**2 - 2 * options.lambda2 * (1 - self.loops)
        if len(advantages):
            reinforcement = options.lambda1 / len(advantages) * advantages.numpy()
            np.subtract.at(penalties, (np.arange(nodes)[:, None], self.edge_array), reinforcement[:, None, None])

        # That of equation 7, and then back through the softmax and the symmetry.
        shrink = min(1, float(loss) / USUAL_LOSS)
        by_logarithm = adjacency * self.matrix.grad.numpy() + shrink / nodes * penalties
        by_logit = by_logarithm - adjacency * by_logarithm.sum(axis=1, keepdims=True)
        self.scores.grad = torch.from_numpy((by_logit + by_logit.T) / 2)
        return results
