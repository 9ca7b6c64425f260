"""From a row's codes and numbers to the nodes of its graph, through the whole embedding table or a window on it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from data_pipeline.dataset.schema import MISSING, RARE, Schema
from data_pipeline.errors import InputError
from t2g.model.history import History
from t2g.model.layers import (
    MAX_TABLE_ROWS,
    RAMP_HEIGHT,
    SHORTEST_RAMP,
    curved_features,
    for_each_tile,
    kept_codes,
    tiled,
)

LOWEST_FREQUENCY = 0.5
HIGHEST_FREQUENCY = 16.0
"""Frequencies are in radians for each deviation of the number."""


class RowSource(Protocol):
    """Fills the slots of a `Window` with the table's rows."""

    def row_ranges(self, rows: int) -> list[int]:
        """The lengths of consecutive ranges of so many rows of data, each of which fits the window."""

    def plan(self, codes: Tensor, lengths: Sequence[int]) -> Tensor:
        """The window's codes for consecutive row ranges of these lengths."""

    def fetch(self) -> None:
        """Put into the window what the next of those ranges reads."""


class Located(NamedTuple):
    """Rows of data, as a window holds them."""

    wanted: Tensor
    """(rows, entries with slots): rows of the table. -1 stands for a resident one."""
    places: Tensor
    """The place of each wanted row in the window, or that of the slot for it."""


class Window(nn.Module):
    """A working part of the table: each column's resident rows, then a slot for each entry in `capacity` rows of data.

    A column's resident rows keep their order, and begin with MISSING and RARE. A wholly resident column has no slots.
    """

    resident: Tensor
    """The table's rows that the window always holds, ascending."""
    resident_places: Tensor
    slotted: Tensor
    """The entries whose columns have slots."""
    table_starts: Tensor
    window_starts: Tensor
    first_slots: Tensor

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
        buffers = {
            "resident": resident,
            "resident_places": np.arange(len(resident)) + shifts,
            "slotted": slotted,
            "table_starts": table_starts[nodes],
            "window_starts": self.starts[nodes],
            "first_slots": first_slots,
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.from_numpy(np.array(values, np.int32)), persistent=False)

    def split(self, rows: int, ranges: int = 1) -> list[int]:
        """The lengths of the row ranges that fit, followed by empty ones if that gives fewer than `ranges`."""
        starts = self.capacity * np.arange(max(ranges, -(-rows // self.capacity)))
        return np.clip(rows - starts, 0, self.capacity).tolist()

    def find(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each of the table's rows is resident, and if so its position among those."""
        positions = torch.searchsorted(self.resident, rows.contiguous()).clamp(max=len(self.resident) - 1)
        return self.resident[positions] == rows, positions

    def locate(self, codes: Tensor, lengths: Sequence[int]) -> Located:
        """Locate codes, (rows, entries), in consecutive ranges of these lengths. Each has the slots to itself."""
        if max(lengths) > self.capacity:
            raise ValueError(f"{max(lengths):,} rows do not fit a window of {self.capacity:,}.")
        within = torch.cat([torch.arange(length, dtype=torch.int32, device=codes.device) for length in lengths])
        rows = codes.index_select(1, self.slotted).int() + self.table_starts
        is_resident, positions = self.find(rows)
        slots = self.first_slots + within[:, None]
        places = torch.where(is_resident, self.resident_places[positions], slots)
        return Located(rows.masked_fill(is_resident, -1), places)

    def own_codes(self, codes: Tensor, places: Tensor) -> Tensor:
        """The codes that index the window. places: as `Located` has them."""
        return codes.int().index_copy(1, self.slotted.long(), places - self.window_starts)


class PeriodicEmbedding(nn.Module):
    """A smooth function from a column's number to a vector: a learned sum of fixed cosines for each column."""

    frequencies: Tensor
    phases: Tensor

    def __init__(self, columns: int, width: int, frequencies: int) -> None:
        super().__init__()
        spectrum = np.geomspace(LOWEST_FREQUENCY, HIGHEST_FREQUENCY, frequencies)
        self.register_buffer("frequencies", torch.from_numpy(spectrum).float())
        self.register_buffer("phases", 2 * torch.pi * torch.rand(columns, 1, frequencies))
        self.weights = nn.Parameter(torch.zeros(columns, frequencies, width, dtype=torch.float64))

    def forward(self, numbers: Tensor, dtype: torch.dtype) -> Tensor:
        """Embed numbers, (tiles, columns, rows, 1), as (tiles, columns, rows, d)."""
        cosines = 0.3 * (numbers * self.frequencies + self.phases).cos()
        return cosines.to(dtype) @ for_each_tile(self.weights, numbers.shape[0], dtype)


class PiecewiseLinearEmbedding(nn.Module):
    """A function from a column's number to a vector: a learned sum of ramps between the column's quantiles.

    A ramp's weights move all larger numbers alike, so neighbouring intervals learn together.
    """

    knots: Tensor
    """(columns, intervals + 1), ascending. Two that are equal have no ramp between them."""

    def __init__(self, columns: int, width: int, intervals: int) -> None:
        super().__init__()
        self.register_buffer("knots", torch.linspace(-3, 3, intervals + 1).repeat(columns, 1))
        self.weights = nn.Parameter(torch.zeros(columns, intervals, width, dtype=torch.float64))

    def forward(self, numbers: Tensor, dtype: torch.dtype) -> Tensor:
        """Embed numbers, (tiles, columns, rows, 1), as (tiles, columns, rows, d)."""
        starts = self.knots[:, None, :-1]
        lengths = self.knots[:, None, 1:] - starts
        climbed = ((numbers - starts) / lengths.clamp(min=SHORTEST_RAMP)).clamp(0, 1)
        ramps = RAMP_HEIGHT * (climbed - 0.5) * (lengths >= SHORTEST_RAMP)
        return ramps.to(dtype) @ for_each_tile(self.weights, numbers.shape[0], dtype)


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

    starts: Tensor
    """Where each entry's column starts in `table`."""
    numeric: Tensor
    number_places: Tensor
    curved: Tensor
    kept_codes: Tensor
    list_nodes: Tensor
    largest_codes: Tensor | None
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
        self.register_buffer("list_nodes", torch.tensor(list(self.lists), dtype=torch.int64), persistent=False)
        self.register_buffer("starts", torch.tensor(starts[self.node_of], dtype=torch.int32), persistent=False)
        self.register_buffer("numeric", torch.tensor(schema.numeric, dtype=torch.int64), persistent=False)
        number_places = torch.full((len(schema.features),), len(schema.numeric))
        number_places[self.numeric] = torch.arange(len(schema.numeric))
        number_places[list(direct)] = len(schema.numeric)
        largest_codes = np.where(np.isin(schema.feature_of, direct), RARE, MAX_TABLE_ROWS).astype(np.int32)
        self.register_buffer("largest_codes", torch.from_numpy(largest_codes) if direct else None, persistent=False)
        self.register_buffer("number_places", number_places, persistent=False)
        self.table = nn.Parameter(torch.zeros(width).expand(int(starts[-1]), -1), requires_grad=False)
        shape = (len(schema.features), 1, width)
        self.slope = nn.Parameter(0.3 * torch.randn(shape).double())
        self.offset = nn.Parameter(0.3 * torch.randn(shape).double())
        sequences = [node for node in self.lists if schema.features[node].item]
        self.histories: Any = nn.ModuleDict({str(node): History(schema, node, width) for node in sequences})

        curved = curved_features(schema, bool(frequencies or intervals))
        self.curves: PeriodicEmbedding | PiecewiseLinearEmbedding | None = None
        if curved:
            curve = PeriodicEmbedding if frequencies else PiecewiseLinearEmbedding
            self.curves = curve(len(curved), width, frequencies or intervals)
        self.register_buffer("curved", torch.tensor(curved, dtype=torch.int64), persistent=False)
        self.register_buffer("kept_codes", torch.from_numpy(kept_codes(schema, curved)), persistent=False)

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
        if self.source is None:
            yield codes, numbers
            return
        lengths = self.source.row_ranges(len(codes))
        for some in zip(self.source.plan(codes, lengths).split(lengths), numbers.split(lengths), strict=True):
            self.source.fetch()
            yield some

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

    def used_codes(self, codes: Tensor) -> Tensor:
        """The codes, (rows, e), with RARE in place of the bins that a curve replaces."""
        return codes if self.curves is None else codes.masked_fill(codes >= self.kept_codes, RARE)

    def table_rows(self, codes: Tensor) -> Tensor:
        return self.starts + self.used_codes(codes)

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
            vectors = self._pooled(vectors, numbers)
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

    def _pooled(self, vectors: Tensor, weights: Tensor) -> Tensor:
        """One vector for each node: that of its own entry, plus the weighted ones of its values."""
        weights = weights.unsqueeze(-1).to(vectors.dtype)
        sums = []
        for node, entries in self.lists.items():
            if str(node) in self.histories:
                sums.append(self.histories[str(node)](vectors, weights))
            else:
                sums.append((vectors[:, entries] * weights[:, entries]).sum(dim=1))
        return _added_at(vectors[:, : len(self.slope)], self.list_nodes, torch.stack(sums, dim=1))


def drop_chances(counts: Tensor, strength: float) -> Tensor:
    """K / (K + n), for a code that n rows hold. With this chance, training replaces the code by RARE.

    That trains RARE, and keeps rare values from being memorised.
    """
    return strength / (strength + counts) if strength else torch.zeros_like(counts)
