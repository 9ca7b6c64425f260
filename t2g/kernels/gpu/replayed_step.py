"""The reference step with Triton's sparse convolution and row update, replayed from two CUDA graphs.

The head, the loss, the reward and Adam are the reference's own, so a new head or task needs no kernel. The exchange
stays between the two graphs, where it needs nothing of NCCL that an ordinary job does not.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from data_pipeline.dataset.loader import Batch, Batches, upload
from data_pipeline.randomness import stream
from t2g.embeddings.row_optimizers import RowAdagrad
from t2g.kernels.gpu.adagrad import KernelAdagrad
from t2g.kernels.gpu.nodes import CODES_IN_A_BLOCK, NumberEmbedding, drop_values
from t2g.kernels.gpu.trunk import EdgeList
from t2g.kernels.reference import OwnGradients, TorchBackend, plan_tiles
from t2g.learner import TableLearner, averaging_weight
from t2g.model.embedding import PeriodicEmbedding
from t2g.numerics import signed

MAX_STEPS_AT_ONCE = 256
INTERPRETED_STEPS_AT_ONCE = 4
RANDOM_STREAMS = ("dropout", "links")
Result = TypeVar("Result")


class Replay(Generic[Result]):
    """Work on fixed tensors. On a GPU the first call runs it, and all later ones replay it as a CUDA graph."""

    def __init__(self, work: Callable[[], Result], stream: torch.cuda.Stream | None) -> None:
        self.work = work
        self.stream = stream
        self.graph: torch.cuda.CUDAGraph | None = None
        self.is_warm = False

    def __call__(self) -> Result:
        if not (self.stream and self.is_warm):
            self.is_warm = True
            return self.work()
        self.graph = self.graph or self._capture()
        self.graph.replay()
        return self.result

    def _capture(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # freeing another graph would break the capture
        try:
            # The loader's and NCCL's threads keep calling CUDA meanwhile.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                self.result = self.work()
        finally:
            gc.enable()
        return graph


class TritonBackend(TorchBackend):
    """The step through Triton's kernels, for a model that `support.triton_fallback_reason` allows."""

    name = "triton"

    def __init__(self, learner: TableLearner, precision: str) -> None:
        learner.asynchronous = True
        super().__init__(learner, precision)
        self.stream = torch.cuda.Stream(learner.device) if learner.device.type == "cuda" else None
        self.most_steps_at_once = MAX_STEPS_AT_ONCE if self.stream else INTERPRETED_STEPS_AT_ONCE

    def table_optimizer(self, table: Tensor, rate: float) -> RowAdagrad:
        return KernelAdagrad(table, rate)

    def start(self, batch_size: int) -> None:
        learner = self.learner
        self.batch_size = batch_size
        self.fixed: Batch | None = None
        """The tensors from which the graphs read a full batch."""
        embedding = learner.network.embedding
        self.embed = None if isinstance(embedding.curves, PeriodicEmbedding) else NumberEmbedding(embedding)
        self._capture_anew()

        # What changes from step to step lies on the device, since a graph would keep a number of the host's.
        groups = learner.dense_optimizer.param_groups
        self.keys = torch.zeros(len(RANDOM_STREAMS), dtype=torch.int64, device=learner.device)
        self.rates = torch.zeros(len(groups) + 1, device=learner.device)
        """Each group's learning rate, and then the weight of the average."""
        for group, rate in zip(groups, self.rates, strict=False):
            group.update(lr=rate, capturable=bool(self.stream))

    def _capture_anew(self) -> None:
        learner: Any = self.learner
        self.edge_list = EdgeList.of(learner.network.links.kept) if learner.is_settled else None
        self.replay_gradients = Replay(self._fixed_gradients, self.stream)
        self.replay_update = Replay(lambda: self._update_dense(self.summed, self.batch_size), self.stream)

    def train(self, batches: Batches) -> dict[str, Tensor]:
        """A caller that gives one batch at a time may have autograd hooks, such as DDP's, which no graph can hold."""
        replays = len(batches.places) > 1
        with self._kernels():
            steps = [self._planned_step(*each, replays) for each in zip(batches, *self._plans(batches), strict=True)]
            results = {name: torch.stack([step[name] for step in steps]) for name in steps[-1]}
            self.learner.watch(results.pop("total").sum())
        return results

    @contextmanager
    def _kernels(self) -> Iterator[None]:
        """Within the block, work on the stream on which the graphs are captured."""
        self.learner.keys = dict(zip(RANDOM_STREAMS, self.keys, strict=True))
        self.learner.network.embedding.kernel = self.embed
        if self.stream:
            self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            self.learner.network.edge_list = None
            self.learner.network.embedding.kernel = None
            self.learner.keys = {}
            if self.stream:
                torch.cuda.current_stream().wait_stream(self.stream)

    def _plans(self, batches: Batches) -> tuple[Tensor, Tensor]:
        """The `keys` and the `rates` of each step."""
        learner = self.learner
        steps = range(learner.step, learner.step + len(batches.places))
        initial_rates = np.array([group["initial_lr"] for group in learner.dense_optimizer.param_groups])
        keys = [[signed(stream(learner.options.seed, name, step)) for name in RANDOM_STREAMS] for step in steps]
        rates = [[*initial_rates * learner.decay(step), averaging_weight(step)] for step in steps]
        return upload(np.array(keys), learner.device), upload(np.array(rates, np.float32), learner.device)

    def _planned_step(self, batch: Batch, keys: Tensor, rates: Tensor, replays: bool) -> dict[str, Tensor]:
        self.keys.copy_(keys)
        self.rates.copy_(rates)
        self.learner.begin_step()
        if self.learner.is_settled and not self.edge_list:
            self._capture_anew()
        self.learner.network.edge_list = self.edge_list
        replays = replays and batch.size == self.batch_size
        if replays:
            inputs = {name: getattr(batch, name) for name in ("codes", "numbers", "target", "weight")}
            self.fixed = self.fixed or batch._replace(**{name: each.clone() for name, each in inputs.items()})
            torch._foreach_copy_([getattr(self.fixed, name) for name in inputs], list(inputs.values()))
        self.summed = self.replay_gradients() if replays else self.own_gradients(batch)
        stop, touched = self.exchange(self.summed, batch)
        results = self.replay_update() if replays else self._update_dense(self.summed, batch.size)
        self.learner.update_table(touched)
        copies = torch.stack(list(results.values()))  # the next replay overwrites its results
        return dict(zip(results, copies, strict=True)) | {"stop": stop}

    def dropped(self, batch: Batch) -> Tensor:
        embedding = self.learner.network.embedding
        codes = batch.codes.contiguous()
        kept = torch.empty_like(codes)
        sizes = (batch.start * codes.shape[1], codes.numel(), codes.shape[1], CODES_IN_A_BLOCK)
        grid = (-(-codes.numel() // CODES_IN_A_BLOCK),)
        drop_values[grid](codes, embedding.starts, embedding.drop_chances, self.learner.keys["dropout"], kept, *sizes)
        return kept

    def _fixed_gradients(self) -> OwnGradients:
        assert self.fixed
        own = self.own_gradients(self.fixed)
        interval = self.learner.options.graph_interval
        # The graph reads these, so they must outlive their cache.
        self.tiles = plan_tiles(self.fixed.place, len(own.graph.probes.rows), interval, self.learner.device)
        return own

    def _update_dense(self, summed: OwnGradients, batch_size: int) -> dict[str, Tensor]:
        results = self.finish_gradients(summed, batch_size)
        self.learner.dense_optimizer.step()
        self.learner.update_average(self.rates[-1].double())
        return results
