"""Table2Graph as a LightningModule: equation 7, one step at a time, on any number of workers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from data_pipeline.datamodule import TableDataModule
from data_pipeline.errors import InputError
from data_pipeline.loader import Batch
from data_pipeline.order import TILE, worker_share
from t2g.averaging import Averaging, twin_of
from t2g.embedding import drop_values
from t2g.fused.choice import obstacle, with_fused_outputs
from t2g.fused.free_graph import FreeGraph
from t2g.gradients import Share, accumulate_gradients
from t2g.metrics import Scores
from t2g.network import Network, build_network
from t2g.options import ModelOptions
from t2g.precision import choose_precision
from t2g.reward import Probes, plan_probes, relative_rewards
from t2g.sparse import RowAdagrad
from t2g.stepping import USUAL_LOSS, SteppedModule, scheduled
from t2g.tasks import predictions
from t2g.weighting import TrainingLoss
from t2g.weights import save_network

GRAPH_RATE = 10.0
"""A free graph learns this many times as fast as the other weights."""


class Table2GraphModule(SteppedModule):
    """Trains on a `TableDataModule`, under one device or DDP. It sums gradients over the workers itself.

    Logs `valid_loss` and the task's scores as `valid_*` and `test_*`. Leave the Trainer's precision at its default,
    and set `options.precision`.
    """

    code_counts: Tensor
    options: ModelOptions
    network: Network

    def __init__(self, data: TableDataModule, options: ModelOptions | None = None, kernel: str = "auto") -> None:
        """kernel: as `--kernel`."""
        super().__init__()
        self.kernel, self.fused = kernel, cast(Any, None)
        dataset = data.dataset
        if dataset.schema.is_log:
            raise InputError(f"{dataset.folder} holds a log of users and items, not a table.")
        self.rows = dataset.rows["train"]
        self.options = (options or ModelOptions()).for_table(self.rows, len(dataset.schema.features))
        self.network = build_network(dataset.schema, self.options)
        self.average = twin_of(self.network)
        """The model to use: it validates, tests and predicts."""
        self.loss = TrainingLoss(dataset.schema.target, self.options.class_weight)
        self.scores = Scores(dataset.schema.target)
        self.register_buffer("code_counts", torch.from_numpy(dataset.code_counts()), persistent=False)

    @property
    def precision_in_use(self) -> str:
        return choose_precision(self.options.precision, self.rows, self.device) if self.obstacle else "32"

    @property
    def obstacle(self) -> str | None:
        """Why the fused kernel is not used, if it is not."""
        return obstacle(self.network, self.device) if self.kernel == "auto" else f"--kernel is {self.kernel}"

    def adjacency(self) -> Tensor:
        """The learned graph (m, m), in the order of the schema's features. Each row sums to 1."""
        if (logarithms := self.average.log_adjacency()) is None:
            raise InputError(f"the model {self.options.model!r} learns no graph.")
        return logarithms.detach().exp()

    def save_model(self, path: Path) -> None:
        save_network(path, self.average)

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        return self.average.eval()(codes, numbers)

    def configure_optimizers(self) -> Any:
        rate, links, others = self.options.learning_rate, self._dense(links=True), self._dense(links=False)
        link_rate = rate * GRAPH_RATE if self.options.graph == "free" else rate
        groups: list[dict[str, Any]] = [{"params": others}]
        groups += [{"params": links, "lr": link_rate}] if links else []
        assert self.options.embedding_learning_rate is not None
        kind: Callable[..., RowAdagrad] = RowAdagrad
        self.fused, self.asynchronous = None, self.asynchronous or self.device.type == "cuda"
        if not self.obstacle:
            from t2g.fused.step import FusedAdagrad, FusedTraining

            self.fused = FusedTraining(self.network, self.loss, self.code_counts)
            kind = partial(FusedAdagrad, team=self.fused.team)
            with_fused_outputs(self.average)
        elif self.kernel == "compiled":
            self.network.tile_outputs = torch.compile(self.network.tile_outputs)  # type: ignore[method-assign]
        table = kind(self.network.embedding.table, self.options.embedding_learning_rate)
        table.padded = self.asynchronous
        return scheduled([torch.optim.Adam(groups, rate, fused=True), table])

    def on_train_start(self) -> None:
        super().on_train_start()
        self.averaging = Averaging(self.average, self.network)
        self.arithmetic = torch.bfloat16 if self.precision_in_use == "bf16" else torch.float32

    def training_step(self, batch: Batch, batch_index: int) -> dict[str, Tensor]:
        """Returns the global batch's `loss`, `reward` and `reward_average`, and whether any worker said `stop`."""
        if not self.fused:
            return self._step(batch)
        with self.fused.team.alone():
            return self._step(batch)

    def _step(self, batch: Batch) -> dict[str, Tensor]:
        network, options, paper = self.network, self.options, self.options.reward == "paper"
        graph = links = free = log_weights = None
        if self.fused and options.graph == "free" and not paper and network.nodes > 1:
            probes = plan_probes(batch.size, options.graphs)
            draws = self._draws(0, network.nodes, len(probes.rows) * options.links, "links")
            graph, links = (free := FreeGraph(self._dense(links=True)[0], options, draws)).tensors()
        else:
            log_weights = network.log_adjacency()
            probes = plan_probes(batch.size, 0 if paper or log_weights is None else options.graphs)
        if log_weights is not None:
            graph = network.with_loops(adjacency := log_weights.detach().exp()).requires_grad_()
            links = self._sample(adjacency, min(1, options.graphs) if paper else len(probes.rows))
        summed = [*self._dense(links=False), *([] if graph is None else [graph])]
        for weights in self._dense(links=True):
            weights.grad = None
        share, room = self._share(batch, summed, graph, links, probes), None
        gradients = [cast(Tensor, weights.grad) for weights in summed]
        stop = share.loss.new_full((), self.wants_stop)
        if self.asynchronous:
            rows = worker_share(batch.size, 0, self.trainer.world_size)[1]
            room = (rows + TILE * (1 + len(probes.tile))) * network.nodes
        touched = self.exchange([share.loss, share.probe_losses, stop, *gradients], share.touched, room)

        # From here on every worker holds the same numbers, and repeats the same arithmetic.
        torch._foreach_div_([share.loss, *gradients], batch.size)
        self._check_finite(torch.cat([each.flatten() for each in (share.loss, *gradients)]).sum())
        results = {"loss": (loss := share.loss), "stop": stop}
        if links is not None:
            rewards = 1 / (loss[None] + 1e-12) if paper else relative_rewards(*share.probe_losses)
        if free:
            advantages, rewarded = self._rewarded(rewards[: len(free.links)], standardise=True)
            free.backward(gradients[-1], advantages.numpy(), min(1, float(loss) / USUAL_LOSS))
            results |= rewarded
        elif log_weights is not None and links is not None:
            results |= self._graph_backward(log_weights, gradients[-1], links, rewards, loss, paper)
        step = self.step
        self._update(touched)
        self.averaging.follow(step)
        return results

    def _share(self, batch: Batch, summed: list[Tensor], graph: Any, links: Any, probes: Probes) -> Share:
        """Sets the `grad` of each of `summed`."""
        if self.fused:
            return self.fused.accumulate_gradients(batch, graph, links, probes, self.step)
        for weights in summed:
            weights.grad = torch.zeros_like(weights)
        batch = self._with_dropout(batch)
        share = accumulate_gradients(self.network, self.loss, batch, graph, links, probes, self.arithmetic)
        return share if self.asynchronous else share._replace(touched=[share.touched[0].summed()])

    def _with_dropout(self, batch: Batch) -> Batch:
        if not self.options.value_dropout:
            return batch
        rows, nodes = batch.codes.shape
        counts = self.code_counts.index_select(0, (batch.codes + self.network.embedding.starts).flatten())
        draws = self._draws(batch.start, rows, nodes, "dropout")
        return batch._replace(
            codes=drop_values(batch.codes, counts.view(rows, nodes), draws, self.options.value_dropout)
        )

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        self.scores.update(self(batch.codes, batch.numbers), batch.target, batch.weight.prod(dim=1))

    def test_step(self, batch: Batch, batch_index: int) -> None:
        self.validation_step(batch, batch_index)

    def predict_step(self, batch: Batch, batch_index: int) -> Tensor:
        return predictions(self(batch.codes, batch.numbers), self.network.schema.target)
