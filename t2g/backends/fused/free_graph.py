"""A free graph's adjacency, samples and gradient in closed form. Under autograd they would take a tenth of a step."""

import numpy as np
import torch
from torch import Tensor

from t2g.optimization.learner import USUAL_LOSS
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

        scores = self.scores.detach().numpy()
        self.loops = np.eye(nodes) * options.self_loops
        logits = (scores + scores.T) / 2
        logits[self.loops > 0] = -np.inf
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        self.adjacency = weights / weights.sum(axis=1, keepdims=True)

        graphs = len(self.probes.rows)
        draws = learner.draws(0, nodes, graphs * options.links, "links").numpy()
        cumulative = self.adjacency.cumsum(axis=1)
        neighbours = (cumulative[:, None, :-1] <= (draws * cumulative[:, -1:])[..., None]).sum(axis=2)
        self.edges = neighbours.reshape(nodes, graphs, options.links).transpose(1, 0, 2)
        self.matrix: Tensor | None = torch.from_numpy(self.adjacency + self.loops)
        self.links: Tensor | None = torch.from_numpy(self.edges)

    def backward(self, loss: Tensor, probe_losses: Tensor) -> dict[str, Tensor]:
        assert self.matrix is not None and self.matrix.grad is not None
        options = self.learner.options
        adjacency = self.adjacency
        nodes = len(adjacency)
        advantages, results = self.learner.take_rewards(relative_rewards(*probe_losses), standardise=True)

        penalties = 2 * options.lambda3 * adjacency**2 - 2 * options.lambda2 * (1 - self.loops)
        if len(advantages):
            each = (options.lambda1 / len(advantages) * advantages.numpy())[:, None, None]
            np.subtract.at(penalties, (np.arange(nodes)[:, None], self.edges), each)
        scale = min(1, float(loss) / USUAL_LOSS)
        by_logarithm = adjacency * self.matrix.grad.numpy() + scale / nodes * penalties
        by_logit = by_logarithm - adjacency * by_logarithm.sum(axis=1, keepdims=True)
        self.scores.grad = torch.from_numpy((by_logit + by_logit.T) / 2)
        return results
