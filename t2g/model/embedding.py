"""From a row's codes and numbers to the nodes of its graph, through the whole embedding table or a window on it."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE, Schema
from data_pipeline.errors import InputError
from t2g.model.layers import constant, for_each_tile, has_many_values, tiled

MAX_TABLE_ROWS = 2**31 - 1
RAMP_HEIGHT = 0.5
SHORTEST_RAMP = 1e-6
UNUSED_SCORE = -1e4
LOWEST_FREQUENCY = 0.5
HIGHEST_FREQUENCY = 16.0
"""Frequencies are in radians for each deviation of the number."""


class RowSource(Protocol):
    """Fills the slots of a `Window` with the table's rows."""

    def held_rows(self, codes: Tensor, numbers: Tensor) -> Iterator[tuple[Tensor, Tensor]]: ...


class Window(nn.Module):
    """A working part of the table: each column's resident rows, then a slot for each entry in `capacity` rows of data.

    A column's resident rows keep their order, and begin with MISSING and RARE. A wholly resident column has no slots.
    """

    def __init__(self, table_starts: np.ndarray, node_of: np.ndarray, resident: np.ndarray, capacity: int) -> None:
        """table_starts: of each column, and then the table's end. node_of: the column of each entry."""
        super().__init__()
        self.capacity = capacity
        resident = np.union1d(resident, table_starts[:-1, None] + [MISSING, RARE])
        resident_starts = np.searchsorted(resident, table_starts)
        resident_counts = np.diff(resident_starts)
        has_slots = resident_counts < np.diff(table_starts)
        self.starts = np.cumsum([0, *(resident_counts + has_slots * np.bincount(node_of) * capacity)])
        """Where each column starts within the window, and then the window's end."""

        slotted = np.flatnonzero(has_slots[node_of])
        nodes = node_of[slotted]
        next_slots = self.starts[:-1] + resident_counts
        first_slots = []
        for node in nodes:
            first_slots.append(next_slots[node])
            next_slots[node] += capacity
        shifts = np.repeat(self.starts[:-1] - resident_starts[:-1], resident_counts)
        self.resident = constant(resident, torch.int32)
        """The table's rows that the window always holds, ascending."""
        self.resident_places = constant(np.arange(len(resident)) + shifts, torch.int32)
        self.slotted = constant(slotted, torch.int32)
        """The entries whose columns have slots."""
        self.table_starts = constant(table_starts[nodes], torch.int32)
        self.window_starts = constant(self.starts[nodes], torch.int32)
        self.first_slots = constant(first_slots, torch.int32)

    def split(self, rows: int, ranges: int = 1) -> list[int]:
        """The lengths of the row ranges that fit, followed by empty ones if that gives fewer than `ranges`."""
        starts = self.capacity * np.arange(max(ranges, -(-rows // self.capacity)))
        return np.clip(rows - starts, 0, self.capacity).tolist()

    def find(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each of the table's rows is resident, and if so its position among those."""
        positions = torch.searchsorted(self.resident, rows.contiguous()).clamp(max=len(self.resident) - 1)
        return self.resident[positions] == rows, positions

    def locate(self, codes: Tensor, lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Locate codes, (rows, entries), in consecutive ranges of these lengths. Each has the slots to itself.

        For the entries that have slots, it returns the table's row (-1 if resident) and the place in the window.
        """
        if max(lengths) > self.capacity:
            raise ValueError(f"{max(lengths):,} rows do not fit a window of {self.capacity:,}.")
        within = torch.cat([torch.arange(length, dtype=torch.int32, device=codes.device) for length in lengths])
        rows = codes.index_select(1, self.slotted).int() + self.table_starts
        is_resident, positions = self.find(rows)
        slots = self.first_slots + within[:, None]
        places = torch.where(is_resident, self.resident_places[positions], slots)
        return rows.masked_fill(is_resident, -1), places

    def own_codes(self, codes: Tensor, places: Tensor) -> Tensor:
        """The codes that index the window. places: as `locate` gives them."""
        return codes.int().index_copy(1, self.slotted.long(), places - self.window_starts)


class PeriodicEmbedding(nn.Module):
    """A smooth function from a column's number to a vector: a learned sum of fixed cosines for each column."""

    def __init__(self, columns: int, width: int, frequencies: int) -> None:
        super().__init__()
        spectrum = np.geomspace(LOWEST_FREQUENCY, HIGHEST_FREQUENCY, frequencies)
        self.frequencies = nn.Buffer(torch.from_numpy(spectrum).float())
        self.phases = nn.Buffer(2 * torch.pi * torch.rand(columns, 1, frequencies))
        self.weights = nn.Parameter(torch.zeros(columns, frequencies, width, dtype=torch.float64))

    def forward(self, numbers: Tensor, dtype: torch.dtype) -> Tensor:
        """Embed numbers, (tiles, columns, rows, 1), as (tiles, columns, rows, d)."""
        cosines = 0.3 * (numbers * self.frequencies + self.phases).cos()
        return cosines.to(dtype) @ for_each_tile(self.weights, numbers.shape[0], dtype)


class PiecewiseLinearEmbedding(nn.Module):
    """A function from a column's number to a vector: a learned sum of ramps between the column's quantiles.

    A ramp's weights move all larger numbers alike, so neighbouring intervals learn together.
    """

    def __init__(self, columns: int, width: int, intervals: int) -> None:
        super().__init__()
        self.knots = nn.Buffer(torch.linspace(-3, 3, intervals + 1).repeat(columns, 1))
        """(columns, intervals + 1), ascending. Two that are equal have no ramp between them."""
        self.weights = nn.Parameter(torch.zeros(columns, intervals, width, dtype=torch.float64))

    def forward(self, numbers: Tensor, dtype: torch.dtype) -> Tensor:
        """Embed numbers, (tiles, columns, rows, 1), as (tiles, columns, rows, d)."""
        starts = self.knots[:, None, :-1]
        lengths = self.knots[:, None, 1:] - starts
        climbed = ((numbers - starts) / lengths.clamp(min=SHORTEST_RAMP)).clamp(0, 1)
        ramps = RAMP_HEIGHT * (climbed - 0.5) * (lengths >= SHORTEST_RAMP)
        return ramps.to(dtype) @ for_each_tile(self.weights, numbers.shape[0], dtype)


class History(nn.Module):
    """A history of items, latest first, over which the row's own item attends.

    summary = sum_k softmax(item W . value_k + recency_k) value_k. The node gets it, and its product with the item.
    No short vector tells one item from all others, so the node's own code says how lately the very same item has come.
    """

    def __init__(self, schema: Schema, node: int, width: int) -> None:
        super().__init__()
        feature = schema.features[node]
        self.node = node
        self.item = schema.item_of(feature)
        self.entries = schema.lists[node]
        self.first_position = feature.codes - feature.length
        self.recency = nn.Parameter(-torch.arange(1, feature.length + 1).double().log().view(-1, 1) / 2)
        self.query = nn.Parameter(torch.eye(width).double())
        self.reading = nn.Parameter(torch.eye(width).repeat(2, 1).double())

    def own_codes(self, codes: Tensor) -> Tensor:
        """(rows,): the position of the item's latest coming, or RARE if it has not come, or MISSING for no history."""
        items = codes[:, self.item]
        is_same = (codes[:, self.entries] == items[:, None]) & (items[:, None] >= FIRST_VALUE)
        earlier = (is_same.long().cumsum(dim=1) == 0).long().sum(dim=1)
        found = torch.where(earlier < is_same.shape[1], self.first_position + earlier, RARE)
        return torch.where(codes[:, self.node] == MISSING, MISSING, found).to(codes.dtype)

    def forward(self, vectors: Tensor, weights: Tensor) -> Tensor:
        """What the node gets, (tiles, 32, d). vectors: (tiles, e, 32, d). weights: (tiles, e, 32, 1), 0 if unused."""
        recency, query, reading = (
            for_each_tile(each, vectors.shape[0], vectors.dtype) for each in (self.recency, self.query, self.reading)
        )
        item = vectors[:, self.item]
        values = vectors[:, self.entries]
        is_used = weights[:, self.entries] > 0
        scores = (values * (item @ query)[:, None]).sum(dim=-1, keepdim=True) + recency[..., None]
        attention = scores.masked_fill(~is_used, UNUSED_SCORE).softmax(dim=1) * is_used
        summary = (attention * values).sum(dim=1)
        return torch.cat([summary, summary * item], dim=-1) @ reading


def _added_at(nodes: Tensor, places: Tensor, terms: Tensor) -> Tensor:
    """ONNX Script's optimiser takes an `index_add` at every place for a replacement, so that is a plain sum here."""
    return nodes + terms if len(places) == nodes.shape[1] else nodes.index_add(1, places, terms)


class ColumnEmbedding(nn.Module):
    """node = table[code] + number * slope + offset + curve(number). Each column has its own of the last three.

    A list's node also gets the sum of its n values' rows, over the root of n. So a row of the data has e entries: one
    for each of the m nodes, and then the values of the lists.

    The table takes no dense gradient: training looks rows up, and updates only those. It takes no memory before
    `hold_table` or `look_through_window`.
    """

    kernel: Any = None
    """The GPU kernels' `with_numbers`, while they take a step."""

    def __init__(
        self, schema: Schema, width: int, frequencies: int, intervals: int = 0, direct: Sequence[int] = ()
    ) -> None:
        """frequencies, intervals: of a periodic curve, or of a piecewise-linear one. direct: features to pass over."""
        super().__init__()
        starts = np.cumsum([0, *(feature.codes for feature in schema.features)])
        if starts[-1] > MAX_TABLE_ROWS:
            raise InputError(
                f"the embedding table would have {starts[-1]:,} rows, and {MAX_TABLE_ROWS:,} is the most. "
                "Prepare the dataset with a lower --max-vocabulary or --hash-buckets."
            )
        self.table_starts = starts
        """Where each column starts in the whole table, and then its end."""
        self.held_starts = starts
        """Where each column starts in `table`, which may be a window, and then its end."""
        self.window: Window | None = None
        self.source: RowSource | None = None
        self.node_of = schema.embedded_as
        self.lists = schema.lists
        self.list_nodes = constant(list(self.lists), torch.int64)
        self.starts = constant(starts[self.node_of], torch.int32)
        """Where each entry's column starts in `table`."""
        self.numeric = constant(schema.numeric, torch.int64)
        self.number_places = constant(np.full(len(schema.features), len(schema.numeric)))
        self.number_places[self.numeric] = torch.arange(len(schema.numeric))
        self.number_places[list(direct)] = len(schema.numeric)
        largest_codes = np.where(np.isin(schema.feature_of, direct), RARE, MAX_TABLE_ROWS)
        self.largest_codes = constant(largest_codes, torch.int32) if direct else None
        self.drop_chances = constant([])
        """In training, the probability that each row of `table` counts as unseen in a step."""
        self.table = nn.Parameter(torch.zeros(width).expand(int(starts[-1]), -1), requires_grad=False)
        shape = (len(schema.features), 1, width)
        self.slope = nn.Parameter(0.3 * torch.randn(shape).double())
        self.offset = nn.Parameter(0.3 * torch.randn(shape).double())
        sequences = [node for node in self.lists if schema.features[node].item]
        self.histories: Any = nn.ModuleDict({str(node): History(schema, node, width) for node in sequences})

        curved = [i for i in schema.numeric if (frequencies or intervals) and has_many_values(schema.features[i])]
        self.curves: PeriodicEmbedding | PiecewiseLinearEmbedding | None = None
        if curved:
            curve = PeriodicEmbedding if frequencies else PiecewiseLinearEmbedding
            self.curves = curve(len(curved), width, frequencies or intervals)
        self.curved = constant(curved, torch.int64)
        limits = [FIRST_VALUE + schema.features[i].values if i in curved else MAX_TABLE_ROWS for i in schema.feature_of]
        self.kept_codes = constant(limits, torch.int32)
        """The first code of each entry that counts as RARE. A curve does what a number's bins do, with less noise."""

    def hold_table(self) -> None:
        """A code starts as no different from its column, so one that training never met means nothing."""
        self.table.data = torch.zeros(int(self.held_starts[-1]), self.table.shape[1])

    def look_through_window(self, source: RowSource, resident: np.ndarray, capacity: int) -> Window:
        """Make `table` a window with at least these resident rows, for `capacity` rows of data at a time."""
        curved = [np.arange(*self.table_starts[node : node + 2]) for node in self.curved.tolist()]
        self.window = Window(self.table_starts, self.node_of, np.concatenate([resident, *curved]), capacity)
        self.source = source
        self.held_starts = self.window.starts
        self.starts = torch.tensor(self.held_starts[self.node_of], dtype=torch.int32)
        self.hold_table()
        return self.window

    def held_rows(self, codes: Tensor, numbers: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Consecutive ranges of these rows, with codes that index `table` until the next range is asked for."""
        return self.source.held_rows(codes, numbers) if self.source else iter([(codes, numbers)])

    def tiled_vectors(self, codes: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """What `forward` takes for these rows, in float32."""
        vectors = [self.look_up(self.tiles(*some)[0], torch.float32) for some in self.held_rows(codes, numbers)]
        return torch.cat(vectors), tiled(self.entry_numbers(codes, numbers))

    def place_knots(self, quantiles: Tensor) -> None:
        """Put the piecewise-linear curves' knots at the quantiles, (numeric features, intervals + 1)."""
        if isinstance(self.curves, PiecewiseLinearEmbedding):
            self.curves.knots.copy_(quantiles[torch.isin(self.numeric, self.curved)])

    def of_numbers(self, node: int, numbers: Tensor) -> Tensor:
        """What each of some numbers (n,) adds to one node, (n, d)."""
        vectors = numbers[:, None] * self.slope[node].float()
        if self.curves is None or node not in self.curved:
            return vectors
        curves = self.curves(numbers.expand(1, len(self.curved), -1).unsqueeze(-1), torch.float32)
        return vectors + curves[0, self.curved == node][0]

    def own_codes(self, codes: Tensor) -> Tensor:
        """The codes, (rows, e), of which a direct feature tells only whether it is missing, and a history its match."""
        for history in self.histories.values():
            own = history.own_codes(codes)[:, None]
            codes = torch.cat([codes[:, : history.node], own, codes[:, history.node + 1 :]], dim=1)
        return codes if self.largest_codes is None else codes.minimum(self.largest_codes)

    def table_rows(self, codes: Tensor) -> Tensor:
        """The rows of `table` for codes, (rows, e), with RARE's in place of the bins that a curve replaces."""
        used = codes if self.curves is None else codes.masked_fill(codes >= self.kept_codes, RARE)
        return self.starts + used

    def tiles(self, codes: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Rows of the table, and numbers, both (tiles, e, 32)."""
        return tiled(self.table_rows(codes)), tiled(self.entry_numbers(codes, numbers))

    def entry_numbers(self, codes: Tensor, numbers: Tensor) -> Tensor:
        """(rows, e): each node's number, with 0 for a category, and after them the weight of each value of a list."""
        zeros = torch.zeros_like(codes[:, :1], dtype=numbers.dtype)
        numbers = torch.cat([numbers, zeros], dim=1).index_select(1, self.number_places)
        used = [(codes[:, entries] != MISSING).to(numbers.dtype) for entries in self.lists.values()]
        weights = [each / each.sum(dim=1, keepdim=True).clamp(min=1).sqrt() for each in used]
        return torch.cat([numbers, *weights], dim=1) if weights else numbers

    def look_up(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return nn.functional.embedding(rows, self.table).to(dtype)

    def forward(self, vectors: Tensor, numbers: Tensor) -> Tensor:
        """The nodes, (tiles, m, 32, d). vectors: (tiles, e, 32, d), from `look_up`. numbers: (tiles, e, 32)."""
        if self.lists:
            weights = numbers.unsqueeze(-1).to(vectors.dtype)
            sums = []
            for node, entries in self.lists.items():
                if str(node) in self.histories:
                    sums.append(self.histories[str(node)](vectors, weights))
                else:
                    sums.append((vectors[:, entries] * weights[:, entries]).sum(dim=1))
            vectors = _added_at(vectors[:, : len(self.slope)], self.list_nodes, torch.stack(sums, dim=1))
            numbers = numbers[:, : len(self.slope)]
        return (self.kernel or self.with_numbers)(vectors, numbers)

    def with_numbers(self, vectors: Tensor, numbers: Tensor) -> Tensor:
        """Add each node's offset, and its number's slope and curve."""
        tiles = vectors.shape[0]
        dtype = vectors.dtype
        numbers = numbers.unsqueeze(-1)
        slope = for_each_tile(self.slope, tiles, dtype)
        offset = for_each_tile(self.offset, tiles, dtype)
        nodes = torch.addcmul(vectors + offset, numbers.to(dtype), slope)
        if self.curves is None:
            return nodes
        return _added_at(nodes, self.curved, self.curves(numbers.index_select(1, self.curved), dtype))


def drop_chances(counts: Tensor, strength: float) -> Tensor:
    """K / (K + n), for a code that n rows hold. With this chance, training replaces the code by RARE.

    That trains RARE, and keeps rare values from being memorised.
    """
    return strength / (strength + counts) if strength else torch.zeros_like(counts)
