"""A network in the form that the kernels take, and its forward pass through them. This module does not import torch."""

from functools import cached_property

import numpy as np

from data_pipeline.dataset.order import TILE
from data_pipeline.dataset.schema import Schema
from t2g.backends.fused.correction import UNIT_BLOCK
from t2g.backends.fused.layout import NODE_BLOCK, Sizes, Weights
from t2g.backends.fused.network import activation_floats, predict_tiles
from t2g.backends.fused.rows import Entries, lay_out
from t2g.backends.fused.threads import KernelThreads, Workspace, aligned_zeros
from t2g.backends.fused.vectors import LANES
from t2g.backends.fused.weights import KNOTS, Arrays, KernelWeights, WeightLayout
from t2g.nn.rules import TABLE, curved_features, kept_codes
from t2g.options import ModelOptions
from t2g.tasks import softmax

TILES_AT_ONCE = 32
"""What a thread predicts in one call of the kernel."""
STRIP_ROWS = 8
MOST_NODES_IN_STRIPS = 128
"""A larger graph outgrows the cache itself, so it is read once for a whole tile."""
NOTHING = np.empty(0, np.float32)
NO_DROPOUT = (NOTHING, np.uint64(0), 0)


class FusedNetwork:
    """A Table2Graph that `support.fused_fallback_reason` allows."""

    def __init__(self, schema: Schema, options: ModelOptions, arrays: Arrays, starts: np.ndarray) -> None:
        """schema: with a feature for each node. starts: of each node's rows in the table, and then its end."""
        assert options.width
        if arrays[TABLE].shape != (starts[-1], options.width):
            raise ValueError(f"its table has the shape {arrays[TABLE].shape}")
        self.options = options
        self.arrays = arrays
        self.table = np.ascontiguousarray(arrays[TABLE], np.float32).ravel()
        columns = len(schema.features)
        nodes = -(-columns // NODE_BLOCK) * NODE_BLOCK
        curved = curved_features(schema, bool(options.knots))
        self.sizes = Sizes(
            columns=columns,
            nodes=nodes,
            vectors=tuple(range(0, options.width, LANES)),
            layers=options.layers,
            outputs=schema.target.outputs,
            rows=TILE if options.hidden or columns > MOST_NODES_IN_STRIPS else STRIP_ROWS,
            stride=(nodes + 1) * options.width,
            node_of=schema.feature_of,
            units=-(-(options.hidden or 0) // UNIT_BLOCK) * UNIT_BLOCK,
            curved=np.array(curved, np.int64),
            intervals=options.knots or 0,
            knots=np.asarray(arrays[KNOTS], np.float32).ravel() if curved else NOTHING,
        )
        self.entries = Entries(
            starts=starts[schema.feature_of].astype(np.int32),
            sizes=np.diff(starts)[schema.feature_of].astype(np.int32),
            kept_codes=kept_codes(schema, curved),
            numeric=np.array(schema.numeric, np.int64),
            node_of=schema.feature_of,
            nodes=columns,
        )
        self.layout = WeightLayout(arrays, self.sizes)

    def kernel_weights(self) -> KernelWeights:
        return KernelWeights(self.layout, aligned_zeros(self.layout.size, np.float32))

    def tile_arrays(self, space: Workspace, tiles: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The two that `lay_out` fills, and the activations."""
        size = tiles * TILE * len(self.sizes.node_of)
        activations = space.array("activations", activation_floats(self.sizes))
        return space.array("rows", size, np.int32), space.array("numbers", size), activations

    @cached_property
    def final_weights(self) -> Weights:
        """As they are when this is first read."""
        weights = self.kernel_weights()
        weights.refresh()
        columns = self.sizes.columns
        weights.shaped.graphs[:columns, :columns] = self._graph()
        return weights.flat

    def _graph(self) -> np.ndarray:
        """As `Network.graph`."""
        if self.options.graph == "free":
            scores = (self.arrays["links.scores"] + self.arrays["links.scores"].T) / 2
        else:
            left, right = (self.arrays["links.columns"] @ self.arrays[f"links.{side}"] for side in ("left", "right"))
            scores = left.clip(0) @ right.clip(0).T
        if self.options.self_loops and len(scores) > 1:
            np.fill_diagonal(scores, -np.inf)
        return softmax(scores).astype(np.float32) + self.options.self_loops * np.eye(len(scores), dtype=np.float32)

    def outputs(self, codes: np.ndarray, numbers: np.ndarray, threads: KernelThreads) -> np.ndarray:
        """As `Network.own_outputs`."""
        weights = self.final_weights
        given = row_arrays(codes, numbers)
        tile_count = -(-len(codes) // TILE)
        outputs = np.empty((tile_count, TILE * self.sizes.outputs))
        first_tiles = iter(range(0, tile_count, TILES_AT_ONCE))

        def predict(space: Workspace, thread: int, threads: int) -> None:
            for first in first_tiles:  # whichever thread is free takes the next
                tiles = np.arange(first, min(tile_count, first + TILES_AT_ONCE))
                rows, tiled_numbers, work = self.tile_arrays(space, len(tiles))
                lay_out(*given, self.entries, tiles, NO_DROPOUT, rows, tiled_numbers)
                predict_tiles(self.sizes, weights, self.table, rows, tiled_numbers, work, outputs[first:].ravel())

        threads.run("predict", tile_count // TILES_AT_ONCE, predict)
        return outputs.reshape(-1, self.sizes.outputs)[: len(codes)]


def row_arrays(codes: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In the one form for which the kernels are compiled."""
    return np.require(codes, np.int32, ["C", "W"]), np.require(numbers, np.float32, ["C", "W"])
