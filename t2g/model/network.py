"""What every network shares: embeddings, bounds, monotone curves, offsets, the additive blend, and scoring."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from data_pipeline.dataset.loader import send
from data_pipeline.dataset.order import TILE
from data_pipeline.dataset.schema import Schema, Target
from data_pipeline.errors import InputError
from t2g.crosses import Cross, code_starts, with_crossed_features
from t2g.graph import ColumnGraph, log_adjacency
from t2g.heads import Heads
from t2g.loss_options import fitting_loss
from t2g.model.cross_codes import CrossCodes
from t2g.model.embedding import SHORTEST_RAMP, ColumnEmbedding
from t2g.model.layers import chunks, constant, number_ranges
from t2g.options import ModelOptions
from t2g.tasks import UNBOUNDED, Binary, LogRegression, Multiclass, Regression, Shrinkage, Task, task_of

INTERVALS = 32
FIRST_RISE = 0.5
"""What a monotone curve rises by over its whole range, before training."""
PACE = 3.0
"""A ramp's logarithmic height moves this much faster than other weights, so that a sharp step is soon learned."""


class Bounds(nn.Module):
    """A number past its training range counts as the end of that range, and so does a regression's output."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.of_numbers = constant(number_ranges(schema))
        self.of_outputs = nn.Buffer(torch.tensor([-UNBOUNDED, UNBOUNDED], dtype=torch.float64))

    def numbers(self, numbers: Tensor) -> Tensor:
        return numbers.clamp(self.of_numbers[0], self.of_numbers[1]) if self.of_numbers.numel() else numbers


class MonotoneCurves(nn.Module):
    """For each head and monotone column, a sum of ramps of positive heights between the column's quantiles.

    The graph, the crosses, the aggregates and the blend never see these columns. So a monotone column moves an output
    only through its curve, which cannot fall, times a positive gate that the other columns set.
    """

    def __init__(self, schema: Schema, options: ModelOptions, heads: Heads) -> None:
        super().__init__()
        signs = options.monotone_features(schema)
        places = [schema.numeric.index(feature) for feature in signs]
        intervals = options.knots or INTERVALS
        low, high = number_ranges(schema)[:, places]
        self.places = constant(places)
        self.signs = constant(list(signs.values()))
        self.head_of = constant([i for i, head in enumerate(heads) for _ in range(head.task.outputs)])
        self.knots = nn.Buffer(torch.tensor(np.linspace(low, high, intervals + 1, axis=1), dtype=torch.float32))
        self.log_heights = nn.Parameter(torch.zeros(len(heads), len(signs), intervals, dtype=torch.float64))
        self.gates = len(heads) * len(signs)

    def forward(self, gates: Tensor, numbers: Tensor) -> Tensor:
        """What the curves add to the outputs. gates: (..., heads * columns). numbers: (..., numeric features)."""
        starts = self.knots[:, :-1]
        lengths = self.knots[:, 1:] - starts
        values = numbers.index_select(-1, self.places).unsqueeze(-1)
        climbed = ((values - starts) / lengths.clamp(min=SHORTEST_RAMP)).clamp(0, 1)
        at_mean = (-starts / lengths.clamp(min=SHORTEST_RAMP)).clamp(0, 1)
        ramps = ((climbed - at_mean) * (lengths >= SHORTEST_RAMP)).unsqueeze(-3)
        curves = (ramps * (PACE * self.log_heights).exp()).sum(dim=-1) * (FIRST_RISE / starts.shape[1])
        terms = (self.signs * curves * softplus(1 + gates).view_as(curves)).sum(dim=-1)
        return terms.index_select(-1, self.head_of)


class AdditiveBlend(nn.Module):
    """A fixed effect for each code of each feature and cross, and a slope for each number.

    It is fitted in closed form before training, and takes no gradient. The network trains without it, so the two make
    different errors, and their weighted mean is better than either.
    """

    def __init__(self, schema: Schema, crosses: Sequence[Cross]) -> None:
        super().__init__()
        outputs = schema.target.outputs
        starts = code_starts(schema, crosses)
        self.features = len(schema.features)
        self.cross_codes = CrossCodes(schema, crosses) if crosses else None
        self.starts = constant(starts[:-1])
        self.effects = nn.Buffer(torch.zeros(starts[-1], outputs))
        self.slopes = nn.Buffer(torch.zeros(len(schema.numeric), outputs))
        self.intercept = nn.Buffer(torch.zeros(outputs))
        self.share = nn.Buffer(torch.zeros((), dtype=torch.float64))

    def forward(self, codes: Tensor, numbers: Tensor, bounded: Tensor) -> Tensor:
        """The additive outputs, (rows, outputs). codes, numbers: a dataset's. bounded: what the slopes take."""
        dtype = self.share.dtype
        own_codes = codes[:, : self.features]
        if self.cross_codes:
            own_codes = torch.cat([own_codes, self.cross_codes(codes, numbers).to(codes.dtype)], dim=1)
        effects = nn.functional.embedding(self.starts + own_codes, self.effects)
        outputs = effects.to(dtype).sum(dim=1) + self.intercept
        return outputs + bounded.to(dtype) @ self.slopes.to(dtype) if len(self.slopes) else outputs


class Network(nn.Module):
    """A model subclasses this with `build` and `read`. Dense weights are held in float64, and cast for each tile."""

    most_columns: int | None = None
    """A limit for a model whose memory for each row grows with the square of the columns."""
    kernels: Callable[["Network", torch.device], Callable[[Tensor, Tensor], Tensor] | None] | None = None
    """Gives a faster `reference_outputs` without gradients, if the device has one. See `with_kernels`."""
    edge_list: Any = None
    """The GPU kernels' form of a settled graph, while they take a step."""
    shrinkage: Shrinkage | None = None
    shown: slice = slice(None)
    """The outputs that it gives. See `for_target`."""

    def __init__(self, schema: Schema, options: ModelOptions, crosses: Sequence[Cross] = ()) -> None:
        """options: as `ModelOptions.for_table` returns them."""
        super().__init__()
        assert options.width is not None
        self.schema = self.with_tasks(schema, options)
        self.task = task_of(self.schema.target)
        self.heads = Heads(self.schema, options.quantiles)
        self.direct = options.direct_features(schema)
        self.monotone = MonotoneCurves(schema, options, self.heads) if options.monotone_features(schema) else None
        units = np.concatenate([np.full(head.task.outputs, head.task.output_unit) for head in self.heads])
        self.offsets = constant(schema.offset_factors[:, None] / units) if schema.offset_factors.any() else None
        """What each number adds to each output, in that output's unit: the exposure's logarithm, and the offset."""
        self.options = options
        self.crossed = tuple(crosses)
        with_nodes = [cross for cross in crosses if cross.has_node]
        self.node_schema = with_crossed_features(self.schema, with_nodes)
        """A feature for each node: those of the dataset, and then the crosses."""
        self.nodes = len(self.node_schema.features)
        self.entries = len(self.node_schema.feature_of)
        """The table rows that a row of the data reads: one for each node, and the values of its lists."""
        self.width = options.width
        gates = self.monotone.gates if self.monotone else 0
        self.outputs = self.heads.outputs + gates
        """What `read` gives for a row: the heads' outputs, and then the gates of any monotone curves."""
        self.links: ColumnGraph | None = None
        """The learned graph, under the name that saved models give it."""
        if self.most_columns and self.nodes > self.most_columns:
            raise InputError(f"--model {options.model} takes {self.most_columns} columns at most, not {self.nodes:,}.")
        self.values_in_tile = max(
            self.entries * TILE * self.width, self.nodes * max(self.nodes, self.width * self.outputs)
        )
        """The size of the largest activation, which decides how many tiles are computed together."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(options.seed)
            self.embedding = ColumnEmbedding(
                self.node_schema, self.width, options.frequencies or 0, options.knots or 0, self.direct
            )
            self.build()
        self.bias = nn.Parameter(pad(self.heads.prior(), (0, gates)))
        self.shifts = nn.Buffer(torch.zeros(self.heads.outputs).double()) if options.quantiles else None
        """What validation adds to each output that is a quantile. A last pass trains with it, and so keeps it true."""
        self.cross_codes = CrossCodes(schema, with_nodes) if with_nodes else None
        self.bounds = None if options.extrapolate else Bounds(schema)
        self.additive = AdditiveBlend(schema, crosses) if options.blend else None

    @classmethod
    def build_task(cls, target: Target, options: ModelOptions) -> Task:
        """Decide what the outputs mean, and what training minimises."""
        return task_of(target, options.power)

    @classmethod
    def with_tasks(cls, schema: Schema, options: ModelOptions) -> Schema:
        def own_options(target: Target) -> ModelOptions:
            is_open = schema.further and options.regression_loss == "auto"
            return replace(options, regression_loss=fitting_loss(target)) if is_open else options

        return schema.with_targets(cls.build_task(target, own_options(target)) for target in schema.targets)

    def for_target(self, position: int = 0) -> "Network":
        """A view that gives one target's outputs alone, without its quantiles."""
        if len(self.heads) == 1:
            return self
        view = copy(self)
        view.task, _, view.shown = self.heads.all[position]
        view.schema = self.schema.with_targets([view.task])
        return view

    def build(self) -> None:
        """Make the model's own weights."""
        raise NotImplementedError

    def read(self, nodes: Tensor, graphs: Tensor | None) -> Tensor:
        """Map nodes, (tiles, m, rows, d), and any graphs, (tiles, m, m), to outputs, (tiles, rows, outputs)."""
        raise NotImplementedError

    def row_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """What training minimises for each row. outputs: (..., outputs). labels: (...), as values or class indices."""
        return self.heads.losses(outputs, labels)

    @property
    def has_trunk(self) -> bool:
        """Whether `read` is equation 2 on the learned graph and then a head, so that kernels can take the former."""
        return False

    @property
    def has_usual_head(self) -> bool:
        """Whether the CPU kernels know the head too."""
        return False

    @property
    def has_usual_loss(self) -> bool:
        """Whether they also know what follows the head."""
        are_usual = all(type(head.task) in (Binary, Multiclass, Regression, LogRegression) for head in self.heads)
        return self.has_usual_head and are_usual and not self.direct and type(self).row_losses is Network.row_losses

    def log_adjacency(self) -> Tensor | None:
        """log A, (m, m), for a model that learns one graph for all rows."""
        return self.links.log_adjacency() if self.links else None

    def silence(self, nodes: Tensor) -> None:
        """Let these nodes, which a warm start has added, begin without an effect on the outputs."""
        self.embedding.slope.data[nodes] = 0
        self.embedding.offset.data[nodes] = 0
        if self.links:
            self.links.silence(nodes)

    def feature_graph(self) -> Tensor | None:
        """A among the dataset's features, without the crosses. Each row sums to 1."""
        logarithms = self.log_adjacency()
        features = len(self.schema.features)
        if logarithms is None:
            return None
        if self.cross_codes:
            logarithms = log_adjacency(logarithms[:features, :features].clamp(min=-1e30), self.options.self_loops)
        return logarithms.detach().exp()

    def with_loops(self, adjacency: Tensor) -> Tensor:
        """What equation 2 multiplies by, for graphs (..., m, m)."""
        if not self.options.self_loops:
            return adjacency
        return adjacency + torch.eye(adjacency.shape[-1], dtype=adjacency.dtype, device=adjacency.device)

    def graph(self) -> Tensor | None:
        """The graph, (m, m) in float32, as `read` takes it for prediction."""
        logarithms = self.log_adjacency()
        return None if logarithms is None else self.with_loops(logarithms.exp().float())

    def tile_outputs(self, vectors: Tensor, numbers: Tensor, graphs: Tensor | None) -> Tensor:
        """The outputs, (tiles, 32, outputs) in float64. vectors: (tiles, e, 32, d). numbers: (tiles, e, 32)."""
        return self.read(self.embedding(vectors, numbers), graphs).double() + self.bias

    def node_codes(self, codes: Tensor, numbers: Tensor) -> Tensor:
        """A dataset's codes with those of the crosses, (rows, entries). The embedding and the kernels take these."""
        if self.cross_codes is not None:
            features = len(self.schema.features)
            crossed = self.cross_codes(codes, numbers).to(codes.dtype)
            codes = torch.cat([codes[:, :features], crossed, codes[:, features:]], dim=1)
        return self.embedding.own_codes(codes)

    def finished(self, outputs: Tensor, numbers: Tensor) -> Tensor:
        """The outputs that training's loss takes, from those of `tile_outputs`. numbers: (..., numeric features)."""
        return self._shifted(self._with_curves(outputs, numbers), numbers)

    def _shifted(self, outputs: Tensor, numbers: Tensor) -> Tensor:
        if self.shifts is not None:
            outputs = outputs + self.shifts
        return outputs if self.offsets is None else outputs + numbers.to(outputs.dtype) @ self.offsets.to(outputs.dtype)

    def _with_curves(self, outputs: Tensor, numbers: Tensor) -> Tensor:
        if self.monotone is None:
            return outputs
        own, gates = outputs.split([self.heads.outputs, self.monotone.gates], dim=-1)
        return own + self.monotone(gates, numbers)

    def forward(self, codes: Tensor, numbers: Tensor) -> Tensor:
        """Logits, or standardised values, (rows, outputs) in float64, for a dataset's rows."""
        return self.blended(*self.own_and_additive(codes, numbers, self.own_outputs), numbers)

    def own_and_additive(
        self, codes: Tensor, numbers: Tensor, own_outputs: Callable[[Tensor, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """The two outputs that are blended. own_outputs: the method of that name, or another form of it."""
        bounded = self.bounds.numbers(numbers) if self.bounds else numbers
        own = own_outputs(self.node_codes(codes, numbers), bounded)
        return own, self.additive(codes, numbers, bounded) if self.additive else None

    def blended(self, own: Tensor, additive: Tensor | None, numbers: Tensor) -> Tensor:
        """The last outputs. The blend, the shrinkage and the bounds are the first target's."""
        count = self.heads.all[0].task.outputs
        if self.additive and additive is not None:
            own = _with_first(own, own[:, :count] + self.additive.share * (additive - own[:, :count]))
        own = self._with_curves(own, numbers)
        if self.shrinkage:
            own = _with_first(own, self.shrinkage.trust * own[:, :count] + own.new_tensor(self.shrinkage.offsets))
        if self.bounds and isinstance(self.heads.all[0].task, Regression):
            own = _with_first(own, own[:, :count].clamp(self.bounds.of_outputs[0], self.bounds.of_outputs[1]))
        return self._shifted(own, numbers)[:, self.shown]

    def own_outputs(self, codes: Tensor, numbers: Tensor) -> Tensor:
        """The outputs of the trained weights alone, for `node_codes`. The arithmetic is float32."""
        needs_gradients = torch.is_grad_enabled() and self.bias.requires_grad
        kernels = self.kernels(self, codes.device) if self.kernels and not needs_gradients else None
        outputs = [(kernels or self.reference_outputs)(*some) for some in self.embedding.held_rows(codes, numbers)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def reference_outputs(self, codes: Tensor, numbers: Tensor) -> Tensor:
        """`own_outputs` in plain PyTorch, for codes that index the embedding's own `table`."""
        rows, spread = self.embedding.tiles(codes, numbers)
        graph = self.graph()
        outputs = self.bias.new_empty(len(rows), TILE, self.outputs)
        for chunk in chunks(len(rows), self.values_in_tile, rows.device):
            vectors = self.embedding.look_up(rows[chunk], torch.float32)
            graphs = None if graph is None else graph.expand(len(vectors), -1, -1)
            outputs[chunk] = self.tile_outputs(vectors, spread[chunk], graphs)
        return outputs.flatten(0, 1)[: len(codes)]


def _with_first(outputs: Tensor, first: Tensor) -> Tensor:
    """The outputs with these as their first columns."""
    return first if first.shape[1] == outputs.shape[1] else torch.cat([first, outputs[:, first.shape[1] :]], dim=1)


class RowModel(Protocol):
    """A `Network`, or any other model of a table's rows."""

    @property
    def bias(self) -> Tensor:
        """A tensor on the model's device."""

    def __call__(self, codes: Tensor, numbers: Tensor) -> Tensor: ...


@torch.no_grad()
def score_rows(model: RowModel, codes: np.ndarray | Tensor, numbers: np.ndarray | Tensor) -> Tensor:
    """Logits, or standardised values, (rows, outputs) on the model's device. The host does not wait for a GPU."""
    device = model.bias.device
    return model(send(codes, device), send(numbers, device))
