"""The step on CPUs: the reference step, with its heavy parts in fused kernels."""

from torch import Tensor

from data_pipeline.loading.loader import Batch, Batches
from t2g.backends.fused.free_graph import FreeGraph
from t2g.backends.fused.step import FusedAdagrad, FusedTraining
from t2g.backends.gradients import Share
from t2g.backends.inference import with_kernels
from t2g.backends.reference import TorchBackend
from t2g.backends.step_graph import StepGraph
from t2g.nn.sparse import RowAdagrad
from t2g.optimization.table_learner import TableLearner


class FusedBackend(TorchBackend):
    """For a model that `support.fused_fallback_reason` allows."""

    name = "fused"

    def __init__(self, learner: TableLearner) -> None:
        super().__init__(learner, "32")
        self.kernels = FusedTraining(learner.network, learner.loss, learner.code_counts.counts)

    def table_optimizer(self, table: Tensor, rate: float) -> RowAdagrad:
        return FusedAdagrad(table, rate, self.kernels.team)

    def start(self, batch_size: int) -> None:
        super().start(batch_size)
        with_kernels(self.learner.average)

    def train(self, batches: Batches) -> dict[str, Tensor]:
        with self.kernels.team.alone():
            return super().train(batches)

    def step_graph(self, batch_size: int) -> StepGraph:
        options = self.learner.options
        if options.graph == "free" and options.reward == "sampled" and self.learner.network.nodes > 1:
            return FreeGraph(self.learner, batch_size)
        return super().step_graph(batch_size)

    def accumulate_gradients(self, batch: Batch, graph: StepGraph) -> Share:
        assert graph.matrix is not None and graph.links is not None
        return self.kernels.accumulate_gradients(batch, graph.matrix, graph.links, graph.probes, self.learner.step)
