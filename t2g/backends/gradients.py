"""One worker's part of a step: forward and backward over its tiles, on the dense graph and on sampled ones."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_pipeline.loading.loader import Batch
from data_pipeline.loading.transfer import upload
from t2g.graph import sampled_adjacency
from t2g.nn.network import Network
from t2g.nn.sparse import RowGradients
from t2g.nn.tiles import chunks, for_each_tile, tiled
from t2g.optimization.weighting import TrainingLoss
from t2g.reward import Probes


class Share(NamedTuple):
    """Sums over one worker's rows. Over all workers they add up to those of the global batch."""

    loss: Tensor
    """() on the dense graph."""
    probe_losses: Tensor
    """(2, g): on each sampled graph's rows, the loss of the dense graph and that of the sampled one."""
    touched: list[RowGradients]


def accumulate_gradients(
    network: Network,
    loss: TrainingLoss,
    batch: Batch,
    graph: Tensor | None,
    links: Tensor | None,
    probes: Probes,
    dtype: torch.dtype,
) -> Share:
    """Add to the `grad` of the dense weights and of `graph` this worker's part of the task loss's gradient.

    The loss is a sum over the rows of the global batch: divide by their number for the mean.
    graph: (m, m) float64, a leaf. links: (g, m, s), of the sampled graphs. Both are None for a model with no graph.
    The rows' gradients come back as they fall, with repeats.
    """
    rows, numbers = network.embedding.tiles(batch.codes, batch.numbers)
    labels, present = tiled(batch.target), tiled(batch.weight.prod(dim=1).double() / network.schema.target.mean_weight)
    own = len(rows)

    # A probe is one more tile: a copy of one of the worker's own, under a sampled graph.
    tiles, graph_of, shares = probes.within(batch.place)
    source, which, weights = (upload(each, rows.device) for each in (tiles, graph_of, np.r_[np.ones(own), shares]))
    rows, numbers, labels, present = (torch.cat([each, each[source]]) for each in (rows, numbers, labels, present))

    losses = torch.zeros_like(weights)
    gradient_type = torch.float64 if dtype == torch.float32 and rows.is_cpu else torch.float32
    gradients = rows.new_empty(*rows.shape, network.embedding.table.shape[1], dtype=gradient_type)
    for chunk in chunks(len(rows), network.values_in_tile, rows.device):
        graphs = None if graph is None else for_each_tile(graph, max(0, min(own, chunk.stop) - chunk.start), dtype)
        if chunk.stop > own:
            assert graphs is not None and links is not None
            sampled = links[which[max(0, chunk.start - own) : chunk.stop - own]]
            graphs = torch.cat([graphs, network.with_loops(sampled_adjacency(sampled, dtype))])
        vectors = network.embedding.look_up(rows[chunk], dtype).requires_grad_()
        outputs = network.tile_outputs(vectors, numbers[chunk], graphs)
        each_row = loss(outputs, labels[chunk]) * present[chunk]
        each_tile = each_row.masked_fill(present[chunk] == 0, 0).sum(dim=1)
        each_tile.backward(weights[chunk])
        assert vectors.grad is not None
        losses[chunk], gradients[chunk] = each_tile.detach(), vectors.grad

    probe_losses = losses.new_zeros(2, len(probes.rows))
    probe_losses.index_add_(1, which, torch.stack([losses[source], losses[own:]]))
    return Share(losses[:own].sum(), probe_losses, [RowGradients(rows.flatten(), gradients.flatten(0, 2))])
