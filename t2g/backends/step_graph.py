"""The learned graph within one step: what the network multiplies by, the sampled graphs, and the way back."""

from typing import Protocol

from torch import Tensor

from t2g.optimization.table_learner import TableLearner
from t2g.reward import Probes, plan_probes, printed_reward, relative_rewards


class StepGraph(Protocol):
    """`matrix` and `edges` are None for a model that learns no graph."""

    matrix: Tensor | None
    """(m, m) float64: what equation 2 multiplies by. It is a leaf, which takes the task loss's gradient."""
    edges: Tensor | None
    """(g, m, s): the edges of the sampled graphs."""
    probes: Probes

    def backward(self, loss: Tensor, probe_losses: Tensor) -> dict[str, Tensor]:
        """Set the `grad` of the graph's own weights, by equation 7. Returns what the step reports of the reward."""


class AutogradGraph:
    """A `StepGraph` for any graph and either reward, whose gradient is that of `objective` itself."""

    def __init__(self, learner: TableLearner, batch_size: int) -> None:
        self.learner = learner
        self.as_printed = learner.options.reward == "paper"
        self.log_weights = learner.network.log_adjacency()
        self.matrix: Tensor | None = None
        self.edges: Tensor | None = None
        probed = not self.as_printed and self.log_weights is not None
        self.probes = plan_probes(batch_size, learner.options.graphs if probed else 0)
        if self.log_weights is not None:
            adjacency = self.log_weights.detach().exp()
            self.matrix = learner.network.with_loops(adjacency).requires_grad_()
            graphs = min(1, learner.options.graphs) if self.as_printed else len(self.probes.rows)
            self.edges = learner.sample_graphs(adjacency, graphs)

    def backward(self, loss: Tensor, probe_losses: Tensor) -> dict[str, Tensor]:
        if self.log_weights is None:
            return {}
        assert self.matrix is not None and self.matrix.grad is not None and self.edges is not None
        rewards = printed_reward(loss) if self.as_printed else relative_rewards(*probe_losses)
        return self.learner.graph_backward(
            self.log_weights, self.matrix.grad, self.edges, rewards, loss, self.as_printed
        )
