"""The interface of a training step."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor

from data_pipeline.dataset.order import worker_share
from data_pipeline.loading.loader import Batches
from t2g.nn.sparse import RowAdagrad
from t2g.optimization.table_learner import TableLearner


class StepBackend(ABC):
    """Takes a learner's steps. All back ends keep the same state, so a checkpoint of one resumes under any other."""

    name: ClassVar[str]
    most_steps_at_once = 1
    most_codes_at_once = 1 << 26
    """Of one worker in one call. It bounds the input buffers, and how long a signal waits for the call to end."""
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
