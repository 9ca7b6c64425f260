"""The Table2Graph network: embeddings, the graph, equation 2 and a linear head. It knows nothing of workers."""

import numpy as np
import torch
from torch import Tensor, nn

from data_pipeline.order import TILE
from data_pipeline.schema import Schema, Target
from t2g.embedding import ColumnEmbedding
from t2g.graph import FactorizedLinks, FreeLinks, log_adjacency
from t2g.options import ModelOptions
from t2g.tiles import chunks, for_each_tile


def convolve(first: Tensor, last: Tensor, adjacency: Tensor, weights: Tensor) -> Tensor:
    """Equation 2: X_0 + relu(A X W), for every row of every tile.

    first (X_0), last (X): (tiles, m, 32, d). adjacency: (tiles, m, m). weights: (tiles, d, d).
    """
    tiles, nodes, _, width = last.shape
    messages = torch.bmm(last.view(tiles, -1, width), weights).view(tiles, nodes, -1)
    return first + torch.bmm(adjacency, messages).relu_().view_as(first)


def prior_output(target: Target) -> Tensor:
    """The best output for a row of which nothing is known."""
    if target.task == "regression":
        return torch.zeros(1, dtype=torch.float64)
    logarithms = torch.from_numpy(np.log(np.array(target.counts) + 0.5))
    return logarithms.diff() if target.task == "binary" else logarithms - logarithms.mean()


class Table2GraphNetwork(nn.Module):
    """Dense weights are held in float64, and cast for each tile."""

    def __init__(self, schema: Schema, options: ModelOptions) -> None:
        """options: as `ModelOptions.for_table` returns them."""
        super().__init__()
        assert options.width is not None
        nodes, width, generator = len(schema.features), options.width, torch.Generator().manual_seed(options.seed)
        self.schema, self.self_loops = schema, options.self_loops
        self.embedding = ColumnEmbedding(schema, width, generator)
        self.links = (
            FreeLinks(nodes) if options.graph == "free" else FactorizedLinks(nodes, width, generator)
        ).double()
        self.layers = nn.Parameter(torch.randn(options.layers, width, width, generator=generator).double() / width**0.5)
        self.head = nn.Parameter(torch.randn(nodes * width, schema.target.outputs, generator=generator).double() * 0.03)
        self.bias = nn.Parameter(prior_output(schema.target))
        # Adam moves every weight of the head alike, so without this its steps would grow with the columns.
        self.head_scale = min(1.0, 320 / (nodes * width))
        self.values_in_tile = nodes * max(TILE * width, nodes, width * schema.target.outputs)

    def log_adjacency(self) -> Tensor:
        return log_adjacency(self.links(), without_diagonal=self.self_loops)

    def with_loops(self, adjacency: Tensor) -> Tensor:
        """What equation 2 multiplies by, for graphs (..., m, m)."""
        if not self.self_loops:
            return adjacency
        return adjacency + torch.eye(adjacency.shape[-1], dtype=adjacency.dtype, device=adjacency.device)

    def tile_outputs(self, vectors: Tensor, numbers: Tensor, graphs: Tensor) -> Tensor:
        """vectors: (tiles, m, 32, d). numbers: (tiles, m, 32). graphs: (tiles, m, m). Returns (tiles, 32, outputs)."""
        tiles, dtype = len(vectors), vectors.dtype
        first = nodes = self.embedding(vectors, numbers)
        for weights in for_each_tile(self.layers, tiles, dtype).unbind(1):
            nodes = convolve(first, nodes, graphs, weights)
        joined = nodes.transpose(1, 2).reshape(tiles, TILE, -1)
        return torch.bmm(joined, for_each_tile(self.head, tiles, dtype)).double() * self.head_scale + self.bias

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        """Logits, or standardised values, (rows, outputs) in float64. The arithmetic is float32."""
        rows, spread = self.embedding.tiles(codes, numbers)
        graph = self.with_loops(self.log_adjacency().exp().float())
        outputs = self.bias.new_empty(len(rows), TILE, len(self.bias))
        for chunk in chunks(len(rows), self.values_in_tile, rows.device):
            vectors = self.embedding.look_up(rows[chunk], torch.float32)
            outputs[chunk] = self.tile_outputs(vectors, spread[chunk], graph.expand(len(vectors), -1, -1))
        return outputs.flatten(0, 1)[: len(codes)]
