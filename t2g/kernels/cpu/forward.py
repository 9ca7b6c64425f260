"""A network and its weights in the form that the kernels take, and its forward pass through them.

The ramps' weights are summed up to each knot once in a step. A number then costs two vectors, however many ramps.
"""

from functools import cached_property
from math import prod

import numpy as np
import torch
from torch import Tensor

from data_pipeline.dataset.order import TILE
from t2g.kernels.cpu.buffers import NODE_BLOCK, Sizes, Weights
from t2g.kernels.cpu.layers import BLOCK_COLUMNS
from t2g.kernels.cpu.tiles import activation_floats, forward_tiles
from t2g.kernels.cpu.touched_rows import Entries, KernelThreads, Workspace, aligned_zeros, lay_out
from t2g.kernels.cpu.vectors import LANES
from t2g.model.embedding import RAMP_HEIGHT, SHORTEST_RAMP
from t2g.model.layers import TABLE, layer_scale
from t2g.model.network import Network

CURVES = "embedding.curves.weights"
KNOTS = "embedding.curves.knots"
TILES_AT_ONCE = 16
"""What a thread predicts in one call of the kernel."""
STRIP_ROWS = 8
MAX_NODES_IN_STRIPS = 128
"""A larger graph outgrows the cache itself, so it is read once for a whole tile."""
NOTHING = np.empty(0, np.float32)
NO_DROPOUT = (NOTHING, np.uint64(0), 0)


def values_at_knots(weights: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """The curves' vectors at their knots, (columns, intervals + 1, d)."""
    climbed = np.cumsum(weights * heights, axis=1)
    at_first = -climbed[:, -1:] / 2
    return np.concatenate([at_first, at_first + climbed], axis=1)


def ramp_gradients(at_knots: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """The gradient of the ramps' weights, given that of `values_at_knots`."""
    up_to = np.cumsum(at_knots, axis=1)
    return (up_to[:, -1:] / 2 - up_to[:, :-1]) * heights


class KernelWeights:
    """A float32 copy of the weights, with one graph. They have to stay where they are in memory while it is used."""

    def __init__(self, arrays: dict[str, np.ndarray], sizes: Sizes) -> None:
        """arrays: a network's weights and buffers, under the names that its file gives them."""
        self.arrays = arrays
        self.heights = RAMP_HEIGHT * (np.diff(arrays[KNOTS]) >= SHORTEST_RAMP)[..., None] if KNOTS in arrays else None
        """Each ramp's height, (curves, intervals, 1)."""
        d = LANES * len(sizes.vectors)
        self.shapes = Weights(
            slope=(sizes.columns, 1, d),
            offset=(sizes.columns, 1, d),
            layers=(sizes.layers, d, d),
            head=(sizes.outputs, sizes.columns * d),
            graphs=(sizes.nodes, sizes.nodes),
            bias=(sizes.outputs,),
            curves=(len(sizes.curved), sizes.intervals + 1, d),
            first_units=(sizes.nodes * d, sizes.units),
            second_units=(sizes.units, sizes.units),
            unit_biases=(2, sizes.units),
            unit_head=(sizes.outputs, sizes.units),
        )
        self.starts = np.cumsum([0, *(-(-prod(shape) // LANES) * LANES for shape in self.shapes)]).tolist()
        self.size = self.starts[-1]
        self.flat = self.split(aligned_zeros(self.size, np.float32))._replace(bias=np.zeros(sizes.outputs))
        self.copies = self.views(self.flat)
        self.scales = {name: layer_scale(len(arrays[name])) if name.endswith(".weight") else 1 for name in self.copies}
        """The copy of a linear layer's weight includes that layer's scale."""

    def refresh(self) -> None:
        """Copy all weights but the graph from the network again."""
        for name, copy in self.copies.items():
            np.multiply(self.arrays[name], self.scales[name], out=copy, casting="same_kind")
        if self.heights is not None:
            self.flat.curves[:] = values_at_knots(self.arrays[CURVES], self.heights).ravel()

    def split(self, vector: np.ndarray) -> Weights:
        """Views of a vector's first `size` numbers."""
        places = zip(self.starts, self.shapes, strict=False)
        return Weights(*(vector[start : start + prod(shape)] for start, shape in places))

    def shaped(self, flat: Weights) -> Weights:
        """Views of the same arrays."""
        return Weights(*(values[: prod(shape)].reshape(shape) for values, shape in zip(flat, self.shapes, strict=True)))

    def views(self, flat: Weights) -> dict[str, np.ndarray]:
        """Each weight in its own shape, but for the graph and the curves, which the kernels take in another form."""
        shaped = self.shaped(flat)
        padded = {"embedding.slope": shaped.slope, "embedding.offset": shaped.offset, "layers": shaped.layers}
        if shaped.head.size:
            padded |= {"bias": shaped.bias, "head.weight": shaped.head.T}
        if shaped.unit_head.size:
            padded["correction.head.weight"] = shaped.unit_head.T
            for layer, matrix in enumerate((shaped.first_units, shaped.second_units)):
                padded[f"correction.hidden.{layer}.weight"] = matrix
                padded[f"correction.hidden.{layer}.bias"] = shaped.unit_biases[layer]
        return {name: values[*map(slice, self.arrays[name].shape)] for name, values in padded.items()}


class FusedNetwork:
    """A Table2Graph that `support.fused_fallback_reason` allows."""

    def __init__(self, network: Network) -> None:
        """Share the network's memory. Under an unusual head the kernels end with the trunk, and have 0 outputs."""
        schema = network.node_schema
        options = network.options
        embedding = network.embedding
        arrays = {name: values.numpy() for name, values in network.state_dict().items()}
        units = (options.hidden or 0) if network.has_usual_head else 0
        self.network = network
        self.threads = KernelThreads()
        self.table = np.ascontiguousarray(arrays[TABLE], np.float32).ravel()
        columns = len(schema.features)
        nodes = -(-columns // NODE_BLOCK) * NODE_BLOCK
        knots = arrays.get(KNOTS, np.empty((0, 0))).astype(np.float32)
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
            curved=embedding.curved.numpy(),
            intervals=options.knots or 0,
            knots=np.pad(knots, ((0, 0), (0, -knots.shape[1] % LANES)), constant_values=np.inf).ravel(),
            edge_starts=np.empty(0, np.int64),
            neighbours=np.empty(0, np.int64),
        )
        self.follow_graph()
        self.entries = Entries(
            starts=embedding.starts.numpy(),
            sizes=np.diff(embedding.held_starts)[schema.feature_of].astype(np.int32),
            kept_codes=embedding.kept_codes.numpy(),
            numeric=np.array([-1 if i in network.direct else i for i in schema.numeric], np.int64),
            node_of=schema.feature_of,
            nodes=columns,
        )
        self.weights = KernelWeights(arrays, self.sizes)

    def follow_graph(self) -> None:
        """List the graph's edges, if it has settled."""
        graph = self.network.links
        if graph and graph.kept is not None and graph.is_settled and not len(self.sizes.neighbours):
            columns, neighbours = graph.kept.numpy().nonzero()
            edge_starts = np.searchsorted(columns, np.arange(self.sizes.columns + 1))
            self.sizes = self.sizes._replace(edge_starts=edge_starts, neighbours=neighbours.copy())

    def tile_arrays(self, space: Workspace, tiles: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The two that `lay_out` fills, and the activations."""
        size = tiles * TILE * len(self.sizes.node_of)
        activations = space.array("activations", activation_floats(self.sizes))
        return space.array("rows", size, np.int32), space.array("numbers", size), activations

    @cached_property
    def _weights(self) -> Weights:
        self.weights.refresh()
        self.weights.shaped(self.weights.flat).graphs[: self.sizes.columns, : self.sizes.columns] = self.network.graph()
        return self.weights.flat

    @torch.no_grad()
    def outputs(self, codes: Tensor, numbers: Tensor) -> Tensor:
        """Compute `Network.own_outputs` through the kernels, with the dense weights as they were at the first call."""
        weights = self._weights
        self.threads.count = torch.get_num_threads()
        given = row_arrays(codes.numpy(), numbers.detach().numpy())
        tile_count = -(-len(codes) // TILE)
        outputs = np.empty((tile_count, TILE * self.sizes.outputs))
        first_tiles = iter(range(0, tile_count, TILES_AT_ONCE))

        def predict(space: Workspace) -> None:
            for first in first_tiles:  # whichever thread is free takes the next
                tiles = np.arange(first, min(tile_count, first + TILES_AT_ONCE))
                arrays = self.tile_arrays(space, len(tiles))
                lay_out(*given, self.entries, tiles, NO_DROPOUT, *arrays[:2])
                graphs = np.zeros_like(tiles)
                forward_tiles(self.sizes, weights, NOTHING, self.table, graphs, arrays, outputs[first:].ravel())

        self.threads.run(tile_count // TILES_AT_ONCE, predict)
        return torch.from_numpy(outputs.reshape(-1, self.sizes.outputs)[: len(codes)])


def row_arrays(codes: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes and numbers in the one layout for which the kernels are compiled."""
    return np.require(codes, np.int32, ["C", "W"]), np.require(numbers, np.float32, ["C", "W"])
