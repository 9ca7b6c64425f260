"""The kernels in place of `gradients.accumulate_gradients`, `RowAdagrad` and `Network.forward`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_pipeline.core.randomness import stream
from data_pipeline.dataset.order import TILE
from data_pipeline.loading.loader import Batch
from t2g.backends.fused import network as kernels
from t2g.backends.fused import rows as table_rows
from t2g.backends.fused.network import NODES, Loss, Sizes, Weights
from t2g.backends.fused.threads import Room, Team
from t2g.backends.gradients import Share
from t2g.nn.sparse import RowAdagrad, RowGradients
from t2g.optimization.weighting import TrainingLoss
from t2g.reward import Probes, plan_probes

TILES_FOR_A_THREAD = 8
"""Fewer are not worth waking one."""
TASKS = {"binary": kernels.BINARY, "multiclass": kernels.MULTICLASS, "regression": kernels.REGRESSION}
NO_DROPOUT = np.empty(0, np.float32), np.uint64(0), 0


def _flat(weights: Tensor) -> np.ndarray:
    return weights.detach().numpy().astype(np.float32).ravel()


class Fused:
    def __init__(self, network: Any) -> None:
        """network: a Table2Graph that `support.fused_fallback_reason` allows."""
        self.network, self.team, m, d = network, Team(), network.nodes, network.width
        self.sizes = Sizes(m, -(-m // NODES) * NODES, d, network.options.layers, network.outputs, (TILE + 1) * d)
        places = np.full(m, -1, np.int32)
        places[network.schema.numeric] = np.arange(len(network.schema.numeric))
        self.columns = np.r_[network.embedding.starts.numpy(), len(network.embedding.table)], places

    def _weights(self, graphs: np.ndarray) -> Weights:
        network, s = self.network, self.sizes
        padded = np.zeros((len(graphs), s.nodes, s.nodes), np.float32)
        padded[:, : s.columns, : s.columns] = graphs
        head = (network.head.weight.detach().numpy().T * network.head.scale).astype(np.float32, order="C").ravel()
        dense = map(_flat, (network.embedding.slope, network.embedding.offset, network.layers))
        return Weights(*dense, head, padded.ravel(), network.bias.detach().numpy())  # type: ignore[call-arg]

    def _lay_out(self, room: Room, codes: Tensor, numbers: Tensor, tiles: np.ndarray, dropout: Any) -> tuple[Any, ...]:
        s, size = self.sizes, len(tiles) * TILE * self.sizes.columns
        rows, spread = room("rows", size, np.int32), room("numbers", size)
        given = (each.contiguous().numpy() for each in (codes.int(), numbers.float()))
        table_rows.lay_out(*given, self.columns, tiles, dropout, rows, spread)
        return rows, spread, room("work", kernels.planes(s) * s.nodes * s.stride + 2 * TILE * s.outputs)

    def outputs(self, codes: Tensor, numbers: Tensor) -> Tensor:
        """As `Network.forward`."""
        weights, table = (
            self._weights(self.network.graph().detach().numpy()[None]),
            self.network.embedding.table.numpy().ravel(),
        )
        outputs = np.empty((-(-len(codes) // TILE), TILE * self.sizes.outputs))

        def work(room: Room, turn: int, turns: int) -> None:
            for start in range(turn * TILES_FOR_A_THREAD * 4, len(outputs), turns * TILES_FOR_A_THREAD * 4):
                tiles = np.arange(start, min(len(outputs), start + TILES_FOR_A_THREAD * 4))
                laid = self._lay_out(room, codes, numbers, tiles, NO_DROPOUT)
                kernels.predict_tiles(self.sizes, weights, table, *laid, outputs[start:].ravel())

        self.team.run("predict", len(outputs) // (TILES_FOR_A_THREAD * 4), work)
        return torch.from_numpy(outputs.reshape(-1, self.sizes.outputs)[: len(codes)])


class FusedTraining(Fused):
    def __init__(self, network: Any, loss: TrainingLoss, counts: Tensor) -> None:
        super().__init__(network)
        strength = network.options.value_dropout
        self.loss = Loss(TASKS[network.schema.target.task], loss.shifts().numpy(), loss.weights.numpy())
        self.chances = (strength / (strength + counts)).numpy() if strength else NO_DROPOUT[0]
        self._load_kernels()

    def _load_kernels(self) -> None:
        """By a step on no rows, so that compiling them is part of the start and not of the first step."""
        nodes, nothing = self.sizes.columns, torch.empty(0, 0)
        batch = Batch(torch.empty(0, nodes), nothing, torch.empty(0), nothing, nothing, 0, 0)
        self.accumulate_gradients(
            batch, torch.zeros(nodes, nodes).double(), torch.empty(0, nodes, 1).long(), plan_probes(0, 0), 0
        )

    def accumulate_gradients(self, batch: Batch, graph: Tensor, links: Tensor, probes: Probes, step: int) -> Share:
        network, s, target = self.network, self.sizes, self.network.schema.target
        own, (source, which, probe_shares) = -(-len(batch.target) // TILE), probes.within(batch.place)
        sampled = np.zeros((len(probes.rows), s.columns, s.columns), np.float32)
        np.add.at(
            sampled,
            (*np.indices((*sampled.shape[:2], 1), sparse=True)[:2], links.numpy()[: len(sampled)]),
            1 / links.shape[2],
        )
        loops = np.eye(s.columns, dtype=np.float32) * network.options.self_loops
        weights = self._weights(np.concatenate([graph.detach().numpy()[None], sampled + loops]))
        back, table = (
            weights.layers.reshape(-1, s.width, s.width).transpose(0, 2, 1).ravel(),
            network.embedding.table.numpy().ravel(),
        )
        labels, present = np.zeros((2, own * TILE))
        labels[: len(batch.target)] = (batch.target.numpy() - target.mean) / target.deviation
        present[: len(batch.target)] = batch.weight.numpy().prod(axis=1).astype(float) / target.mean_weight
        tiles, graphs = np.concatenate([np.arange(own), source]), np.concatenate([np.zeros(own, int), which + 1])
        shares, losses = np.concatenate([np.ones(own), probe_shares]), np.zeros(len(tiles))
        dropout = self.chances, np.uint64(stream(network.options.seed, "dropout", step)), batch.start

        def work(room: Room, turn: int, turns: int) -> tuple[Weights, RowGradients]:
            part = slice(len(tiles) * turn // turns, len(tiles) * (turn + 1) // turns)
            rows, numbers, scratch = self._lay_out(room, batch.codes, batch.numbers, tiles[part], dropout)
            slots, touched, once, repeated, sums = room.group(rows, s.width)
            values = room("values", (once + 3 * len(repeated)) * s.width)
            dense = Weights(*(np.zeros(len(each)) for each in weights))
            own_rows = (each.reshape(-1, TILE)[tiles[part]].ravel() for each in (labels, present))
            inputs = rows, numbers, *own_rows, graphs[part], shares[part], losses[part]
            kernels.train_tiles(s, weights, back, table, self.loss, inputs, scratch, dense, (slots, values, sums))
            values = values.reshape(-1, s.width)
            count = table_rows.append_exactly(repeated, sums.reshape(-1, s.width), touched, values, once)
            return dense, RowGradients(torch.from_numpy(touched[:count]), torch.from_numpy(values[:count]))

        parts, touched = zip(*self.team.run("train", len(tiles) // TILES_FOR_A_THREAD, work), strict=True)
        self._set_gradients(Weights(*(sum(each[1:], each[0]) for each in zip(*parts, strict=True))), graph)
        probe_losses = np.array(
            [np.bincount(which, each, len(probes.rows)) for each in (losses[source], losses[own:])], float
        )
        return Share(torch.tensor(losses[:own].sum()), torch.from_numpy(probe_losses), list(touched))

    def _set_gradients(self, sums: Weights, graph: Tensor) -> None:
        network, s = self.network, self.sizes
        head = sums.head.reshape(s.outputs, -1).T * network.head.scale
        links = sums.graphs.reshape(-1, s.nodes, s.nodes)[0, : s.columns, : s.columns]
        leaves = (
            network.embedding.slope,
            network.embedding.offset,
            network.layers,
            network.head.weight,
            graph,
            network.bias,
        )
        for leaf, gradient in zip(leaves, sums._replace(head=head, graphs=links), strict=True):
            leaf.grad = torch.from_numpy(np.ascontiguousarray(gradient).reshape(leaf.shape))


class FusedAdagrad(RowAdagrad):
    def __init__(self, table: Tensor, lr: float, team: Team) -> None:
        super().__init__(table, lr)
        self.team = team
        nothing = RowGradients(torch.empty(0, dtype=torch.int32), table[:0].detach())
        self.update(table.detach(), self.state[table], [nothing], lr)  # which loads the kernels

    def update(self, table: Tensor, state: dict[str, Tensor], parts: list[RowGradients], rate: float) -> None:
        rows, width = np.concatenate([part.rows.numpy() for part in parts]), table.shape[1]
        kept = table.numpy().ravel(), state["squares"].numpy()

        def work(room: Room, turn: int, turns: int) -> None:
            (slots, _, _, repeated, sums), start = room.group(rows, width, turn, turns), 0
            for part in parts:
                own = slice(start, start := start + len(part.rows))
                table_rows.update(*kept, rows[own], part.values.numpy(), slots[own], sums, rate)
            (values := room("values", len(sums)))[:] = sums
            table_rows.update(
                *kept, repeated, values.reshape(-1, width), np.full(len(repeated), -1, np.int32), sums, rate
            )

        self.team.run("update", min(4, len(rows) // 8192), work)
