"""A network in the form that the kernels take, and its forward pass through them."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from data_pipeline.dataset.order import TILE
from t2g.kernels.cpu.buffers import NODE_BLOCK, Sizes, Weights
from t2g.kernels.cpu.correction import BLOCK_COLUMNS
from t2g.kernels.cpu.tiles import activation_floats, predict_tiles
from t2g.kernels.cpu.touched_rows import Entries, KernelThreads, Workspace, aligned_zeros, lay_out
from t2g.kernels.cpu.vectors import LANES
from t2g.kernels.cpu.weights import KNOTS, KernelWeights, WeightLayout, padded_knots
from t2g.model.layers import TABLE, curved_features, kept_codes
from t2g.model.network import Network

TILES_AT_ONCE = 16
"""What a thread predicts in one call of the kernel."""
STRIP_ROWS = 8
MAX_NODES_IN_STRIPS = 128
"""A larger graph outgrows the cache itself, so it is read once for a whole tile."""
NOTHING = np.empty(0, np.float32)
NO_DROPOUT = (NOTHING, np.uint64(0), 0)


class FusedNetwork:
    """A Table2Graph that `support.fused_fallback_reason` allows."""

    def __init__(self, network: Network) -> None:
        """Share the network's memory. Under an unusual head the kernels end with the trunk, and have 0 outputs."""
        schema = network.node_schema
        options = network.options
        starts = network.embedding.held_starts
        arrays = {name: values.numpy() for name, values in network.state_dict().items()}
        units = (options.hidden or 0) if network.has_usual_head else 0
        self.network = network
        self.threads = KernelThreads(1)
        self.table = np.ascontiguousarray(arrays[TABLE], np.float32).ravel()
        columns = len(schema.features)
        nodes = -(-columns // NODE_BLOCK) * NODE_BLOCK
        curved = curved_features(schema, bool(options.knots))
        self.sizes = Sizes(
            columns=columns,
            nodes=nodes,
            vectors=tuple(range(0, network.width, LANES)),
            layers=options.layers,
            outputs=network.outputs if network.has_usual_head else 0,
            rows=TILE if units or columns > MAX_NODES_IN_STRIPS else STRIP_ROWS,
            stride=(nodes + 1) * network.width,
            node_of=schema.feature_of,
            units=-(-units // BLOCK_COLUMNS) * BLOCK_COLUMNS,
            curved=np.array(curved, np.int64),
            intervals=options.knots or 0,
            knots=padded_knots(arrays[KNOTS]) if curved else NOTHING,
            edge_starts=np.empty(0, np.int64),
            neighbours=np.empty(0, np.int64),
        )
        self.follow_graph()
        self.entries = Entries(
            starts=starts[schema.feature_of].astype(np.int32),
            sizes=np.diff(starts)[schema.feature_of].astype(np.int32),
            kept_codes=kept_codes(schema, curved),
            numeric=np.array([-1 if i in network.direct else i for i in schema.numeric], np.int64),
            node_of=schema.feature_of,
            nodes=columns,
        )
        self.layout = WeightLayout(arrays, self.sizes)

    def follow_graph(self) -> None:
        """List the graph's edges, if it has settled."""
        graph = self.network.links
        if graph and graph.kept is not None and graph.is_settled and not len(self.sizes.neighbours):
            columns, neighbours = graph.kept.numpy().nonzero()
            edge_starts = np.searchsorted(columns, np.arange(self.sizes.columns + 1))
            self.sizes = self.sizes._replace(edge_starts=edge_starts, neighbours=neighbours.copy())

    def kernel_weights(self) -> KernelWeights:
        return KernelWeights(self.layout, aligned_zeros(self.layout.size, np.float32))

    def tile_arrays(self, space: Workspace, tiles: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The two that `lay_out` fills, and the activations."""
        size = tiles * TILE * len(self.sizes.node_of)
        activations = space.array("activations", activation_floats(self.sizes))
        return space.array("rows", size, np.int32), space.array("numbers", size), activations

    @cached_property
    def _weights(self) -> Weights:
        held = self.kernel_weights()
        held.refresh()
        held.shaped.graphs[: self.sizes.columns, : self.sizes.columns] = self.network.graph()
        return held.flat

    @torch.no_grad()
    def outputs(self, codes: Tensor, numbers: Tensor) -> Tensor:
        """Compute `Network.own_outputs` through the kernels, with the dense weights as they were at the first call."""
        weights = self._weights
        self.threads.count = torch.get_num_threads()
        given = row_arrays(codes.numpy(), numbers.detach().numpy())
        tile_count = -(-len(codes) // TILE)
        outputs = np.empty((tile_count, TILE * self.sizes.outputs))
        first_tiles = iter(range(0, tile_count, TILES_AT_ONCE))

        def predict(space: Workspace, thread: int, threads: int) -> None:
            for first in first_tiles:  # whichever thread is free takes the next
                tiles = np.arange(first, min(tile_count, first + TILES_AT_ONCE))
                rows, tiled_numbers, work = self.tile_arrays(space, len(tiles))
                lay_out(*given, self.entries, tiles, NO_DROPOUT, rows, tiled_numbers)
                predict_tiles(self.sizes, weights, self.table, rows, tiled_numbers, work, outputs[first:].ravel())

        self.threads.run("predict", tile_count // TILES_AT_ONCE, predict)
        return torch.from_numpy(outputs.reshape(-1, self.sizes.outputs)[: len(codes)])


def row_arrays(codes: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes and numbers in the one layout for which the kernels are compiled."""
    return np.require(codes, np.int32, ["C", "W"]), np.require(numbers, np.float32, ["C", "W"])
