"""The step on CPUs: the reference step, with its heavy parts in fused kernels."""

from torch import Tensor

from data_pipeline.loading.loader import Batch, Batches
from t2g.backends.fused.adagrad import FusedAdagrad
from t2g.backends.fused.free_graph import FreeGraph
from t2g.backends.fused.gradients import FusedGradients
from t2g.backends.fused.prediction import fused_outputs
from t2g.backends.gradients import WorkerSums
from t2g.backends.reference import TorchBackend
from t2g.backends.step_graph import StepGraph
from t2g.nn.sparse import RowAdagrad
from t2g.optimization.table_learner import TableLearner

MOST_STEPS_AT_ONCE = 20


class FusedBackend(TorchBackend):
    """For a model that `support.fused_fallback_reason` allows."""

    name = "fused"
    most_codes_at_once = 1 << 21

    def __init__(self, learner: TableLearner) -> None:
        super().__init__(learner, "32")
        self.most_steps_at_once = MOST_STEPS_AT_ONCE
        self.kernels = FusedGradients(learner)
        self.threads = self.kernels.fused.threads

    def table_optimizer(self, table: Tensor, rate: float) -> RowAdagrad:
        return FusedAdagrad(table, rate, self.threads)

    def start(self, batch_size: int) -> None:
        super().start(batch_size)
        self.learner.average.kernel_outputs = fused_outputs

    def train(self, batches: Batches) -> dict[str, Tensor]:
        with self.threads.in_place_of_torch():
            return super().train(batches)

    def step_graph(self, batch_size: int) -> StepGraph:
        options = self.learner.options
        if options.graph == "free" and options.reward == "sampled" and self.learner.network.nodes > 1:
            return FreeGraph(self.learner, batch_size)
        return super().step_graph(batch_size)

    def accumulate_gradients(self, batch: Batch, graph: StepGraph) -> WorkerSums:
        assert graph.matrix is not None and graph.edges is not None
        return self.kernels.accumulate_gradients(batch, graph.matrix, graph.edges, graph.probes, self.learner.step)

    def finish_gradients(self) -> None:
        self.kernels.scale_gradients()
