"""A free graph's adjacency, samples and gradient in closed form. Under autograd they would take a tenth of a step."""

import numpy as np
import torch
from torch import Tensor

from t2g.options import ModelOptions


class FreeGraph:
    """One step's. It gives what `graph.log_adjacency`, `graph.sample_links` and `SteppedModule._graph_backward` do."""

    def __init__(self, scores: Tensor, options: ModelOptions, draws: Tensor) -> None:
        """scores: (m, m), the parameter of `FreeLinks`. draws: (m, g s)."""
        self.scores, self.options, nodes = scores, options, len(scores)
        own = scores.detach().numpy()
        logits, self.loops = (own + own.T) / 2, np.eye(nodes) * options.self_loops
        logits[self.loops > 0] = -np.inf
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        self.adjacency = weights / weights.sum(axis=1, keepdims=True)
        cumulative = self.adjacency.cumsum(axis=1)
        links = (cumulative[:, None, :-1] <= (draws.numpy() * cumulative[:, -1:])[..., None]).sum(axis=2)
        self.links = links.reshape(nodes, links.shape[1] // options.links, options.links).transpose(1, 0, 2)

    def tensors(self) -> tuple[Tensor, Tensor]:
        """What equation 2 multiplies by, and the sampled links (g, m, s)."""
        return torch.from_numpy(self.adjacency + self.loops), torch.from_numpy(self.links)

    def backward(self, gradient: Tensor, advantages: np.ndarray, scale: float) -> None:
        """gradient: the task loss's, by the adjacency. scale: of the graph's own terms."""
        options, adjacency, nodes = self.options, self.adjacency, len(self.scores)
        assert options.lambda1 is not None and options.lambda2 is not None and options.lambda3 is not None
        own = 2 * options.lambda3 * adjacency**2 - 2 * options.lambda2 * (1 - self.loops)
        if len(advantages):
            each = (options.lambda1 / len(advantages) * advantages)[:, None, None]
            np.subtract.at(own, (np.arange(nodes)[:, None], self.links), each)
        by_logarithm = adjacency * gradient.numpy() + scale / nodes * own
        by_logit = by_logarithm - adjacency * by_logarithm.sum(axis=1, keepdims=True)
        self.scores.grad = torch.from_numpy((by_logit + by_logit.T) / 2)
