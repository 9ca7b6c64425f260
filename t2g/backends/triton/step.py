"""One training step as a fixed list of launches on fixed buffers, which is what a CUDA graph can replay."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from data_pipeline.dataset.order import TILE
from t2g.backends.dense_vectors import ALIGNMENT
from t2g.backends.triton.adagrad import row_launches
from t2g.backends.triton.columns import column_arguments
from t2g.backends.triton.dense_weights import DenseWeights
from t2g.backends.triton.kernels import embedding, graph, network, optimizers, plan
from t2g.backends.triton.launching import Launch
from t2g.backends.triton.messages import Messages
from t2g.backends.triton.plans import plan_fields
from t2g.backends.triton.sizes import model_constants, training_products
from t2g.nn.sparse import RowGradients
from t2g.optimization.table_learner import TableLearner
from t2g.reward import TILES_PER_GRAPH
from t2g.tasks import tweedie_power


class KernelStep:
    """`before_exchange` leaves this worker's gradients in its message, and `after_exchange` applies all workers'."""

    def __init__(
        self, learner: TableLearner, dense: DenseWeights, precision: str, capability: int, own_rows: int, steps: int
    ) -> None:
        """own_rows: the most that any worker has in a step. steps: how many the input buffers hold."""
        self.learner = learner
        self.own_tiles = cdiv(own_rows, TILE)
        self.tiles = self.own_tiles + min(self.own_tiles, learner.options.graphs * TILES_PER_GRAPH)
        self.activation_type = torch.bfloat16 if precision == "bf16" else torch.float32
        self.arguments = model_constants(learner.network, training_products(precision), capability)
        self.arguments |= column_arguments(learner.network)
        arguments = self.arguments

        counters = cdiv(int(plan.PROBE_LOSSES) + 2 * learner.options.graphs, ALIGNMENT) * ALIGNMENT
        self.messages = Messages(
            sums=counters + dense.size,
            entries=self.tiles * arguments["ENTRIES"] * TILE,
            width=arguments["PADDED_WIDTH"],
            like=self._zeros(0, dtype=self.activation_type),
            workers=1 if learner.store.is_sharded else learner.store.world_size,
        )
        arguments["FIRST_WEIGHT_SUM"] = counters
        arguments |= self.messages.arguments()
        arguments |= dense.arguments(self.messages.own_sums[counters:])
        arguments |= self._inputs(steps)
        arguments |= self._activations()
        arguments |= self._loss()
        arguments |= self._graph()
        arguments |= self._optimizers()

    def before_exchange(self) -> list[Launch]:
        arguments = self.arguments
        node_groups = cdiv(arguments["NODES"], arguments["NODE_GROUP"])
        return [
            Launch(plan.begin_step, (1,), arguments),
            Launch(graph.sample_graphs, (1 + self.learner.options.graphs,), arguments),
            Launch(embedding.embed, (self.tiles, node_groups), arguments),
            Launch(network.train_tiles, (self.tiles,), arguments),
            Launch(embedding.embed_backward, (self.tiles, node_groups), arguments),
        ]

    def after_exchange(self) -> list[Callable[[], None]]:
        arguments = self.arguments
        workers = len(self.messages.received)
        return [
            *([self.messages.add_up_sums] if workers > 1 else []),
            *([] if self.learner.store.is_sharded else row_launches(arguments, workers)),
            Launch(graph.reward_graphs, (1,), arguments),
            Launch(graph.graph_backward, (1,), arguments),
            Launch(optimizers.update_weights, (cdiv(arguments["WEIGHTS"], arguments["WEIGHT_BLOCK"]),), arguments),
        ]

    def row_gradients(self) -> RowGradients:
        """Those in this worker's message. An unused entry becomes a zero, and those are spread over many rows."""
        messages = self.messages
        window = self.learner.network.embedding.window
        assert window
        is_unused = messages.own_rows == int(embedding.NO_ROW)
        spread = torch.arange(len(is_unused), device=is_unused.device) % len(window.resident_places)
        rows = torch.where(is_unused, window.resident_places[spread], messages.own_rows)
        values = messages.own_values.view(len(rows), -1)[:, : self.arguments["WIDTH"]]
        return RowGradients(rows, values.masked_fill(is_unused[:, None], 0))

    def _zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Never of no size, for a kernel needs an address even where it reads nothing."""
        return torch.zeros([max(1, size) for size in shape], dtype=dtype, device=self.learner.device)

    def _inputs(self, steps: int) -> dict[str, Any]:
        rows = steps * self.own_tiles * TILE
        fields = plan_fields(self.learner.options.graphs)
        return {
            "codes": self._zeros(rows, self.arguments["ENTRIES"], dtype=torch.int32),
            "numbers": self._zeros(rows, self.arguments["NUMBERS"]),
            "labels": self._zeros(rows),
            "row_weights": self._zeros(rows),
            "plans": self._zeros(steps, fields, dtype=torch.int64),
            "plan": self._zeros(fields, dtype=torch.int64),
            "cursor": self._zeros(1, dtype=torch.int32),
            "results": self._zeros(steps, len(graph.RESULTS)),
            "own_tiles": self.own_tiles,
            "PLAN_FIELDS": fields,
            "TRAINING": True,
        }

    def _activations(self) -> dict[str, Any]:
        arguments = self.arguments
        shape = (self.tiles, arguments["NODES"], TILE, arguments["PADDED_WIDTH"])
        return {
            "first_nodes": self._zeros(*shape, dtype=self.activation_type),
            "last_nodes": self._zeros(*shape, dtype=self.activation_type),
            "node_gradients": self._zeros(*shape, dtype=self.activation_type),
            "table_rows": self._zeros(self.messages.entries, dtype=torch.int32),
            "output_gradients": self._zeros(self.tiles, TILE, arguments["OUTPUTS"]),
            "row_losses": self._zeros(self.tiles, TILE),
        }

    def _loss(self) -> dict[str, Any]:
        model: Any = self.learner.network
        loss = self.learner.loss
        return {
            "TASK": model.schema.target.task,
            "POWER": tweedie_power(model.schema.target),
            "head_scale": float(model.head.scale),
            "class_shifts": loss.shifts().float() if len(loss.weights) else self._zeros(1),
            "class_weights": loss.weights.float() if len(loss.weights) else self._zeros(1),
            "drop_chances": self.learner.dropout.chances,
        }

    def _graph(self) -> dict[str, Any]:
        options = self.learner.options
        reward = self.learner.reward
        padded = self.arguments["PADDED_NODES"]
        padded_graphs = next_power_of_2(max(1, options.graphs))
        return {
            "adjacency": self._zeros(padded, padded),
            "graphs": self._zeros(1 + options.graphs, padded, padded),
            "edge_counts": self._zeros(options.graphs, padded, padded),
            "advantages": self._zeros(padded_graphs),
            "score_gradients": self._zeros(self.arguments["WEIGHTS"] - self.arguments["FIRST_SCORE"]),
            "reward_average": reward.average,
            "reward_variance": reward.variance,
            "reward_updates": reward.updates,
            "lambda1": float(options.lambda1),
            "lambda2": float(options.lambda2),
            "lambda3": float(options.lambda3),
            "SELF_LOOPS": options.self_loops,
            "GRAPH_INTERVAL": options.graph_interval,
            "SAMPLED_EDGES": options.links,
            "PADDED_GRAPHS": padded_graphs,
        }

    def _optimizers(self) -> dict[str, Any]:
        table = self.learner.store.table
        adam = self.learner.dense_optimizer.param_groups[0]
        beta1, beta2 = adam["betas"]
        all_entries = len(self.messages.received) * self.messages.entries
        return {
            "table": self.learner.network.embedding.table.detach(),
            "table_squares": self.learner.table_optimizer.state[table]["squares"],
            "leaders": self._zeros(len(table), dtype=torch.int32),
            "leader_sums": self._zeros(all_entries, self.arguments["PADDED_WIDTH"], dtype=torch.int64),
            "beta1_rest": 1 - beta1,
            "beta2_rest": 1 - beta2,
            "epsilon": adam["eps"],
        }
