"""A network in the form that the kernels take, and its forward pass through them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_pipeline.dataset.order import TILE
from t2g.backends.fused import network as kernels
from t2g.backends.fused import rows as table_rows
from t2g.backends.fused.correction import UNIT_BLOCK
from t2g.backends.fused.curves import values_at_knots
from t2g.backends.fused.layout import NODE_BLOCK, Constants, Sizes, Weights
from t2g.backends.fused.threads import KernelThreads, Workspace
from t2g.backends.fused.vectors import LANES
from t2g.nn.network import Network

TILES_AT_ONCE = 32
"""What a thread predicts in one call of the kernel."""
STRIP_ROWS = 8
MOST_NODES_IN_STRIPS = 128
"""A larger graph outgrows the cache itself, so it is read once for a whole tile."""
NOTHING = np.empty(0, np.float32)
NO_DROPOUT = (NOTHING, np.uint64(0), 0)


def fused_outputs(network: Network, codes: Tensor, numbers: Tensor) -> Tensor:
    """For `Network.kernel_outputs`. A network that has since been moved to a GPU takes plain PyTorch."""
    if not codes.is_cpu:
        return network.reference_outputs(codes, numbers)
    return FusedNetwork(network).outputs(codes, numbers)


def _flat(weights: Tensor) -> np.ndarray:
    return weights.detach().numpy().astype(np.float32).ravel()


def _padded(weights: Tensor, shape: tuple[int, ...], scale: float = 1.0) -> np.ndarray:
    """Flat, scaled, and filled up with zeros."""
    padded = np.zeros(shape, np.float32)
    used = padded[tuple(map(slice, weights.shape))]
    np.multiply(weights.detach().numpy(), scale, out=used, casting="same_kind")
    return padded.ravel()


class FusedNetwork:
    """A Table2Graph that `support.fused_fallback_reason` allows, with the threads that compute it."""

    def __init__(self, network: Any) -> None:
        self.network = network
        self.threads = KernelThreads()
        embedding = network.embedding
        curves = embedding.curves
        nodes = -(-network.nodes // NODE_BLOCK) * NODE_BLOCK
        self.sizes = Sizes(
            columns=network.nodes,
            nodes=nodes,
            vectors=tuple(range(0, network.width, LANES)),
            layers=network.options.layers,
            outputs=network.outputs,
            rows=TILE if network.options.hidden or network.nodes > MOST_NODES_IN_STRIPS else STRIP_ROWS,
            stride=(nodes + 1) * network.width,
            node_of=network.embedding.node_of,
            units=-(-(network.options.hidden or 0) // UNIT_BLOCK) * UNIT_BLOCK,
            curved=network.embedding.curved.numpy(),
            intervals=network.options.knots or 0,
            knots=_flat(curves.knots) if curves else NOTHING,
        )
        self.entries = table_rows.Entries(
            starts=embedding.held_starts[embedding.node_of].astype(np.int32),
            sizes=np.diff(embedding.held_starts)[embedding.node_of].astype(np.int32),
            kept_codes=embedding.kept_codes.numpy(),
            numeric=embedding.numeric.numpy(),
            node_of=embedding.node_of,
            nodes=network.nodes,
        )

    def kernel_weights(self, graphs: np.ndarray) -> Weights:
        """The network's present weights, with these graphs (graphs, m, m)."""
        network = self.network
        sizes = self.sizes
        padded_graphs = np.zeros((len(graphs), sizes.nodes, sizes.nodes), np.float32)
        padded_graphs[:, : sizes.columns, : sizes.columns] = graphs
        curves = network.embedding.curves
        head = network.head.weight.detach().numpy().T * network.head.scale
        return Weights(
            slope=_flat(network.embedding.slope),
            offset=_flat(network.embedding.offset),
            layers=_flat(network.layers),
            head=head.astype(np.float32, order="C").ravel(),
            graphs=padded_graphs.ravel(),
            bias=network.bias.detach().numpy(),
            curves=values_at_knots(curves).astype(np.float32).ravel() if curves else NOTHING,
            **self._unit_weights(),
        )

    def _unit_weights(self) -> dict[str, np.ndarray]:
        correction = self.network.correction
        if correction is None:
            return dict.fromkeys(("first_units", "second_units", "unit_biases", "unit_head"), NOTHING)
        sizes = self.sizes
        first, second = correction.hidden
        return {
            "first_units": _padded(first.weight, (sizes.nodes * self.network.width, sizes.units), first.scale),
            "second_units": _padded(second.weight, (sizes.units, sizes.units), second.scale),
            "unit_biases": _padded(torch.stack([first.bias, second.bias]), (2, sizes.units)),
            "unit_head": _padded(correction.head.weight.T, (sizes.outputs, sizes.units), correction.head.scale),
        }

    def constants(self, weights: Weights) -> Constants:
        sizes = self.sizes
        layers = weights.layers.reshape(self.network.layers.shape).transpose(0, 2, 1).ravel()
        graphs = weights.graphs.reshape(-1, sizes.nodes, sizes.nodes).transpose(0, 2, 1).ravel()
        if not sizes.units:
            return Constants(layers, graphs, NOTHING, NOTHING, NOTHING)
        first, second = (
            each.reshape(-1, sizes.units).T.ravel() for each in (weights.first_units, weights.second_units)
        )
        return Constants(layers, graphs, first, second, _padded(self.network.correction.masks, (2, TILE, sizes.units)))

    def flat_table(self) -> np.ndarray:
        return self.network.embedding.table.numpy().ravel()

    def lay_out(
        self, space: Workspace, codes: Tensor, numbers: Tensor, tiles: np.ndarray, dropout: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """The table's rows and the numbers of these tiles, each (tiles, 32, entries) and flat."""
        size = len(tiles) * self.network.entries * TILE
        rows = space.array("rows", size, np.int32)
        tiled_numbers = space.array("numbers", size)
        code_array = codes.int().contiguous().numpy()
        number_array = numbers.float().contiguous().numpy()
        table_rows.lay_out(code_array, number_array, self.entries, tiles, dropout, rows, tiled_numbers)
        return rows, tiled_numbers

    def activations(self, space: Workspace) -> np.ndarray:
        return space.array("activations", kernels.activation_floats(self.sizes))

    def outputs(self, codes: Tensor, numbers: Tensor) -> Tensor:
        """As `Network.own_outputs`."""
        weights = self.kernel_weights(self.network.graph().detach().numpy()[None])
        table = self.flat_table()
        tile_count = -(-len(codes) // TILE)
        outputs = np.empty((tile_count, TILE * self.sizes.outputs))

        def predict(space: Workspace, thread: int, threads: int) -> None:
            for start in range(thread * TILES_AT_ONCE, tile_count, threads * TILES_AT_ONCE):
                tiles = np.arange(start, min(tile_count, start + TILES_AT_ONCE))
                rows, tiled_numbers = self.lay_out(space, codes, numbers, tiles, NO_DROPOUT)
                work = self.activations(space)
                kernels.predict_tiles(self.sizes, weights, table, rows, tiled_numbers, work, outputs[start:].ravel())

        self.threads.run("predict", tile_count // TILES_AT_ONCE, predict)
        return torch.from_numpy(outputs.reshape(-1, self.sizes.outputs)[: len(codes)])
