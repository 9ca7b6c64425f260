"""Tables with known interactions. A row depends only on the seed and its number, so any length streams."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from data_pipeline.progress import progress_bar
from data_pipeline.randomness import bits, uniform
from data_pipeline.readers.writing import text_suffix, write_tables

CHUNK_ROWS = 1 << 16


def equation8(rows: np.ndarray, seed: int) -> pa.Table:
    """Equation 8 of the Table2Graph paper, on inputs from U(-1, 1)."""
    x = [2 * uniform(rows, seed, "x", i) - 1 for i in range(10)]
    y = 1 / (1 + x[0] ** 2 + x[1] ** 2 + x[2] ** 2) + np.exp((x[3] + x[4]) / 2) + abs(x[5] + x[6]) + x[7] * x[8] * x[9]
    return pa.table({f"x{i}": values for i, values in enumerate(x)} | {"y": y})


# Distinct values in the columns of Criteo's Kaggle file, to two digits.
VOCABULARIES = (
    *(1500, 580, 10_000_000, 2_200_000, 300, 24, 13_000, 630, 3, 93_000, 5700, 8_400_000, 3200),
    *(27, 15_000, 5_500_000, 10, 5700, 2200, 4, 7_000_000, 18, 15, 290_000, 100, 140_000),
)
CRITEO_ROWS = 45_840_617
REPEATING = 90_000
"""Only this many of a large column's ids come more than once, under a long tail."""
EMPTY_SHARES = {"I1": 0.45, "I3": 0.2, "I4": 0.2, "I6": 0.2, "I10": 0.45, "I12": 0.75, "I13": 0.2, "C3": 0.03}
EMPTY_SHARES |= {"C12": 0.03, "C19": 0.45, "C20": 0.45, "C22": 0.75, "C25": 0.45, "C26": 0.45}
PLANTED = (("C6", "C14"), ("C9", "C17"), ("C2", "C23"), ("C5", "C8"), ("I2", "C1"), ("I5", "I8"))


class Drawn(NamedTuple):
    """A column before it is spelled out."""

    values: np.ndarray
    """Counts from 0, or a category's ranks from 1."""
    empty: np.ndarray


def draw_clicks(rows: np.ndarray, seed: int, long_tail: bool = False) -> tuple[dict[str, Drawn], np.ndarray]:
    """Criteo-shaped columns and the log-odds of a click: an effect for each column, plus the planted products.

    The effects are the same for every seed, so a file with another seed holds new rows of the same task.
    long_tail: the largest columns mostly hold ids that come once and mean nothing, as Criteo's own do.
    """
    columns = {}
    factors = {}
    odds = np.full(len(rows), -1.6)
    for name in [f"I{i}" for i in range(1, 14)] + [f"C{i}" for i in range(1, 27)]:
        if name[0] == "I":
            values, effect, factor = _draw_counts(name, rows, seed)
        else:
            values, effect, factor = _draw_categories(name, rows, seed, long_tail)
        empty = uniform(rows, seed, name, "empty") < EMPTY_SHARES.get(name, 0)
        columns[name] = Drawn(values, empty)
        factors[name] = factor
        odds += np.where(empty, 0, effect)
    return columns, odds + sum(0.6 * factors[left] * factors[right] for left, right in PLANTED)


def _draw_counts(name: str, rows: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Log-normal counts, their effect on the log-odds, and their factor in a planted product."""
    position = int(name[1:])
    location = 1.0 + position % 4
    spread = 1.0 + position % 3 / 3
    radius = np.sqrt(-2 * np.log1p(-uniform(rows, seed, name, "radius")))
    normal = radius * np.cos(2 * np.pi * uniform(rows, seed, name, "angle"))
    counts = np.floor(np.exp(location + spread * normal)).astype(np.int64)
    factor = (np.log(counts + 0.5) - location) / spread
    return counts, factor * 0.15 * (-1) ** position, factor


def _draw_categories(
    name: str, rows: np.ndarray, seed: int, long_tail: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw categories as `_draw_counts` does counts. Their ranks follow Zipf's law: their logarithm is uniform."""
    size = VOCABULARIES[int(name[1:]) - 1]
    has_tail = long_tail and size > 1e6
    largest_rank = REPEATING if has_tail else size
    ranks = ((largest_rank + 1.0) ** uniform(rows, seed, name)).astype(np.int64)
    factor = 1 - 2.0 * (ranks % 2)
    effect = 0.6 * (uniform(ranks, name, "effect") - 0.5)
    if has_tail:
        comes_once = uniform(rows, seed, name, "once") < size / CRITEO_ROWS
        ranks = np.where(comes_once, REPEATING + 1 + rows, ranks)
        effect = np.where(comes_once, 0, effect)
    return ranks, effect, factor


def _spelled(name: str, column: Drawn) -> pa.Array:
    """A count as it is, and a category as eight hexadecimal digits, as in Criteo's logs."""
    if name[0] == "I":
        return pa.array(column.values - (name == "I2"), mask=column.empty)
    # An odd multiplier keeps the ranks distinct in 32 bits.
    ids = column.values * 0x9E3779B1 + int(bits(np.zeros(1), name)[0] >> 32)
    digits = ids.astype(">u4").tobytes().hex().encode()
    offsets = np.arange(0, len(digits) + 1, 8, dtype=np.int32)
    valid = np.packbits(~column.empty, bitorder="little")
    return pa.StringArray.from_buffers(len(ids), pa.py_buffer(offsets), pa.py_buffer(digits), pa.py_buffer(valid))


def click_odds(rows: np.ndarray, seed: int, long_tail: bool = False) -> tuple[dict[str, pa.Array], np.ndarray]:
    """The columns and log-odds of `draw_clicks`, with the values that a log would hold."""
    columns, odds = draw_clicks(rows, seed, long_tail)
    return {name: _spelled(name, column) for name, column in columns.items()}, odds


def draw_labels(rows: np.ndarray, seed: int, odds: np.ndarray) -> np.ndarray:
    return uniform(rows, seed, "label") < 1 / (1 + np.exp(-odds))


def clicks(rows: np.ndarray, seed: int, long_tail: bool = False) -> pa.Table:
    columns, odds = click_odds(rows, seed, long_tail)
    return pa.table({"label": draw_labels(rows, seed, odds).astype(np.int8)} | columns)


@dataclass(frozen=True)
class Kind:
    make: Callable[[np.ndarray, int], pa.Table]
    target: str
    pairs: tuple[tuple[str, str], ...]
    """The columns that interact."""
    criteo_layout: bool = False


_GROUPS = (("x0", "x1", "x2"), ("x3", "x4"), ("x5", "x6"), ("x7", "x8", "x9"))
KINDS = {
    "equation8": Kind(equation8, "y", tuple(pair for group in _GROUPS for pair in combinations(group, 2))),
    "clicks": Kind(clicks, "label", PLANTED, criteo_layout=True),
    "criteo": Kind(partial(clicks, long_tail=True), "label", PLANTED, criteo_layout=True),
}


def generate(kind: str, rows: int, out: Path, seed: int = 0) -> None:
    """Write a table. Clicks in a .txt file get Criteo's layout, which has no header."""

    def tables() -> Iterator[pa.Table]:
        with progress_bar("generate", rows, unit=" rows", unit_scale=True) as bar:
            for start in range(0, rows, CHUNK_ROWS):
                yield KINDS[kind].make(np.arange(start, min(rows, start + CHUNK_ROWS)), seed)
                bar.update(min(CHUNK_ROWS, rows - start))

    is_headerless = KINDS[kind].criteo_layout and text_suffix(out) == ".txt"
    write_tables(out, tables(), header=not is_headerless, quote=False)
