"""The step on GPUs: Triton kernels, replayed from CUDA graphs for many steps in one call."""

import torch
from torch import Tensor

from data_pipeline.dataset.order import worker_share
from data_pipeline.loading.loader import Batches
from data_pipeline.loading.transfer import upload
from t2g.backends.backend import StepBackend
from t2g.backends.triton.adagrad import KernelAdagrad
from t2g.backends.triton.dense_weights import DenseWeights
from t2g.backends.triton.kernels.graph import RESULTS
from t2g.backends.triton.launching import Replay
from t2g.backends.triton.plans import plan_steps
from t2g.backends.triton.prediction import checked_outputs
from t2g.backends.triton.sizes import INTERPRETER, capability_of
from t2g.backends.triton.step import KernelStep
from t2g.distributed.replicated import ReplicatedStore
from t2g.nn.sparse import RowAdagrad
from t2g.optimization.table_learner import TableLearner

MOST_STEPS_AT_ONCE = 256
INTERPRETED_STEPS_AT_ONCE = 4


class TritonBackend(StepBackend):
    """For a model that `support.triton_fallback_reason` allows."""

    name = "triton"

    def __init__(self, learner: TableLearner, precision: str) -> None:
        super().__init__(learner, precision)
        self.capability = capability_of(learner.device)
        self.most_steps_at_once = INTERPRETED_STEPS_AT_ONCE if self.capability == INTERPRETER else MOST_STEPS_AT_ONCE

    def table_optimizer(self, table: Tensor, rate: float) -> RowAdagrad:
        self.adagrad = KernelAdagrad(table, rate)
        return self.adagrad

    def start(self, batch_size: int) -> None:
        self.learner.average.kernel_outputs = checked_outputs
        self.dense = DenseWeights(self.learner)
        self._build(batch_size)

    def _build(self, batch_size: int) -> None:
        learner = self.learner
        self.batch_size = batch_size
        _, own_rows = worker_share(batch_size, 0, learner.store.world_size)  # no worker has more than the first
        steps = self.steps_at_once(batch_size)
        self.step = KernelStep(learner, self.dense, self.precision, self.capability, own_rows, steps)
        self.adagrad.arguments = self.step.arguments
        # The collective stays between two graphs, so that it needs nothing of NCCL that an ordinary job does not.
        self.compute_gradients = Replay(self.step.before_exchange(), learner.device)
        self.apply_gradients = Replay(self.step.after_exchange(), learner.device)

    def train(self, batches: Batches) -> dict[str, Tensor]:
        learner = self.learner
        batch_size = max(place.size for place in batches.places)
        if batch_size > self.batch_size:
            self._build(batch_size)
        self.dense.refresh()
        calls = batches.split(self.steps_at_once(self.batch_size))
        results = torch.cat([self._take_steps(some) for some in calls])
        self.dense.end_call()
        learner.watch(results.sum())
        reported = RESULTS if learner.options.graphs else ("loss", "stop")
        return {name: results[:, RESULTS.index(name)] for name in reported}

    def _take_steps(self, batches: Batches) -> Tensor:
        """Returns (steps, RESULTS)."""
        self._load_inputs(batches)
        take_step = self._sharded_step if self.learner.store.is_sharded else self._whole_step
        for _ in batches.places:
            take_step()
        self.learner.step += len(batches.places)
        return self.step.arguments["results"][: len(batches.places)].clone()

    def _whole_step(self) -> None:
        store = self.learner.store
        self.compute_gradients()
        if isinstance(store, ReplicatedStore):
            store.exchange_packed(self.step.messages.own, self.step.messages.received)
        self.apply_gradients()

    def _sharded_step(self) -> None:
        """The dense weights are updated while the rows' gradients travel."""
        store = self.learner.store
        messages = self.step.messages
        store.fetch()
        self.compute_gradients()
        touched = store.exchange([messages.own_sums], [self.step.row_gradients()], messages.entries)
        self.apply_gradients()
        store.update(touched)

    def _load_inputs(self, batches: Batches) -> None:
        buffers = self.step.arguments
        target = self.learner.network.schema.target
        rows = len(batches.target)
        buffers["codes"][:rows].copy_(batches.codes)
        buffers["numbers"][:rows, : batches.numbers.shape[1]].copy_(batches.numbers)
        buffers["labels"][:rows].copy_(target.standardise(batches.target))
        buffers["row_weights"][:rows].copy_(batches.weight.prod(dim=1) / target.mean_weight)
        plans = plan_steps(self.learner, batches.places)
        buffers["plans"][: len(plans)].copy_(upload(plans, self.learner.device))
        buffers["cursor"].zero_()
