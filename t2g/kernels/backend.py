"""The interface of a training step, and the learned graph within one."""

from abc import ABC, abstractmethod
from typing import ClassVar, Protocol

from torch import Tensor

from data_pipeline.dataset.loader import Batches
from data_pipeline.dataset.order import worker_share
from t2g.embeddings.row_optimizers import RowAdagrad
from t2g.learner import TableLearner
from t2g.reward import Probes, plan_probes, printed_reward, relative_rewards


class StepBackend(ABC):
    """Takes a learner's steps. All back ends keep the same state, so a checkpoint of one resumes under any other."""

    name: ClassVar[str]
    most_steps_at_once = 1
    most_codes_at_once = 1 << 26
    """One worker's limit for one call. It bounds the input buffers, and how long a signal waits for the call to end."""
    fallback_reason: str | None = None
    """Why no faster back end was chosen."""

    def __init__(self, learner: TableLearner, precision: str) -> None:
        """precision: '32' or 'bf16'."""
        self.learner = learner
        self.precision = precision

    def steps_at_once(self, batch_size: int) -> int:
        """How many steps a call of `train` should have, so that the host keeps ahead of the device."""
        _, own_rows = worker_share(batch_size, 0, self.learner.store.world_size)
        affordable = self.most_codes_at_once // (own_rows * self.learner.network.nodes)
        return max(1, min(self.most_steps_at_once, affordable))

    def table_optimizer(self, table: Tensor, rate: float) -> RowAdagrad:
        return RowAdagrad(table, rate, padded=self.learner.asynchronous)

    @abstractmethod
    def start(self, batch_size: int) -> None:
        """Get ready for global batches of this size. The weights and the optimisers' state are in place by now."""

    @abstractmethod
    def train(self, batches: Batches) -> dict[str, Tensor]:
        """One step for each batch, without waiting for a GPU.

        Returns `loss` and `stop`, and with sampled graphs `reward` and `reward_average`. Each is (steps,).
        """


class StepGraph(Protocol):
    """The learned graph within one step. `matrix` and `edges` are None for a model that learns no graph."""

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
        self.probes = plan_probes(batch_size, learner.sampled_graphs if probed else 0)
        if self.log_weights is not None:
            adjacency = self.log_weights.detach().exp()
            self.matrix = learner.network.with_loops(adjacency).requires_grad_()
            graphs = min(1, learner.sampled_graphs) if self.as_printed else len(self.probes.rows)
            self.edges = learner.sample_graphs(adjacency, graphs)

    def backward(self, loss: Tensor, probe_losses: Tensor) -> dict[str, Tensor]:
        if self.log_weights is None:
            return {}
        assert self.matrix is not None and self.matrix.grad is not None and self.edges is not None
        rewards = printed_reward(loss) if self.as_printed else relative_rewards(*probe_losses)
        return self.learner.graph_backward(
            self.log_weights, self.matrix.grad, self.edges, rewards, loss, self.as_printed
        )
