"""A network in the form that the kernels take, and its forward pass through them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_pipeline.dataset.order import TILE
from t2g.backends.fused import network as kernels
from t2g.backends.fused import rows as table_rows
from t2g.backends.fused.correction import UNIT_BLOCK
from t2g.backends.fused.layout import NODE_BLOCK, Sizes
from t2g.backends.fused.threads import KernelThreads, Workspace, aligned_zeros
from t2g.backends.fused.vectors import LANES
from t2g.backends.fused.weights import KernelWeights, WeightLayout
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
            knots=curves.knots.numpy().ravel() if curves else NOTHING,
        )
        self.entries = table_rows.Entries(
            starts=embedding.held_starts[embedding.node_of].astype(np.int32),
            sizes=np.diff(embedding.held_starts)[embedding.node_of].astype(np.int32),
            kept_codes=embedding.kept_codes.numpy(),
            numeric=embedding.numeric.numpy(),
            node_of=embedding.node_of,
            nodes=network.nodes,
        )
        self.layout = WeightLayout(network, self.sizes)

    def kernel_weights(self) -> KernelWeights:
        return KernelWeights(self.layout, aligned_zeros(self.layout.size, np.float32))

    def flat_table(self) -> np.ndarray:
        return self.network.embedding.table.numpy().ravel()

    def row_arrays(self, codes: Tensor, numbers: Tensor) -> tuple[np.ndarray, np.ndarray]:
        return np.ascontiguousarray(codes.numpy(), np.int32), np.ascontiguousarray(numbers.numpy(), np.float32)

    def tile_arrays(self, space: Workspace, tiles: int) -> tuple[np.ndarray, np.ndarray]:
        """For `rows.lay_out` to fill."""
        size = tiles * TILE * self.network.entries
        return space.array("rows", size, np.int32), space.array("numbers", size)

    def activations(self, space: Workspace) -> np.ndarray:
        return space.array("activations", kernels.activation_floats(self.sizes))

    def outputs(self, codes: Tensor, numbers: Tensor) -> Tensor:
        """As `Network.own_outputs`."""
        weights = self.kernel_weights()
        weights.refresh()
        nodes = self.network.nodes
        weights.shaped.graphs[:nodes, :nodes] = self.network.graph().detach().numpy()
        given = self.row_arrays(codes, numbers.detach())
        table = self.flat_table()
        tile_count = -(-len(codes) // TILE)
        outputs = np.empty((tile_count, TILE * self.sizes.outputs))

        def predict(space: Workspace, thread: int, threads: int) -> None:
            for start in range(thread * TILES_AT_ONCE, tile_count, threads * TILES_AT_ONCE):
                tiles = np.arange(start, min(tile_count, start + TILES_AT_ONCE))
                rows, tiled_numbers = self.tile_arrays(space, len(tiles))
                table_rows.lay_out(*given, self.entries, tiles, NO_DROPOUT, rows, tiled_numbers)
                work = self.activations(space)
                kernels.predict_tiles(
                    self.sizes, weights.flat, table, rows, tiled_numbers, work, outputs[start:].ravel()
                )

        self.threads.run("predict", tile_count // TILES_AT_ONCE, predict)
        return torch.from_numpy(outputs.reshape(-1, self.sizes.outputs)[: len(codes)])
