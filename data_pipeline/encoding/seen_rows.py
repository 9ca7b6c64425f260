"""Rows as 64-bit hashes, by which a run recognises rows that it was trained on, in a file of any format."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.dataset.folder import SEEN_ROWS_FILE, SPLITS, shipped
from data_pipeline.encoding.labels import as_one_label
from data_pipeline.encoding.values.vocabulary import MOMENT
from data_pipeline.progress import warn
from data_pipeline.randomness import bits
from data_pipeline.readers.record_batch import RecordBatch
from data_pipeline.storage.archives import read_archive, write_archive
from data_pipeline.storage.locations import location

VERSION = 1
MAX_ROWS = 200_000
MAX_CELLS = 4_000_000
"""A larger table has only a sample of its rows hashed."""
CHECK_INTERVAL = 64
"""Past that size, one in so many of a file's rows is looked up."""
HASHED_BYTES = 256
"""A longer text is hashed by its start and its length."""
BYTE_WEIGHTS = bits(np.arange(HASHED_BYTES), "text")
TRAIN = SPLITS.index("train")
COLUMNS = pl.Schema({"hashes": pl.UInt64, "splits": pl.UInt8, "weights": pl.Float32})
"""A seen row has a hash, its split's position in SPLITS, and the number of rows that it stands for."""


def sample_size(columns: int) -> int:
    return min(MAX_ROWS, MAX_CELLS // columns)


def _text_hashes(text: pl.Series) -> np.ndarray:
    """Polars's own hash changes between versions."""
    starts = text.cast(pl.Binary).bin.head(HASHED_BYTES).rechunk().to_arrow().cast(pa.large_binary())
    _, offsets, data = starts.buffers()
    ends = np.frombuffer(offsets, np.int64, len(starts) + 1, 8 * starts.offset)
    positions = np.arange(ends[0], ends[-1]) - ends[:-1].repeat(np.diff(ends))
    terms = np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]] * BYTE_WEIGHTS[positions]
    return np.diff(np.r_[np.uint64(0), terms.cumsum()][ends - ends[0]]) + text.str.len_bytes().to_numpy()


def cell_hashes(batch: RecordBatch, name: str) -> np.ndarray:
    """(rows,) uint64. A number or a date has one hash however it is written, and a fraction counts as a float32."""
    column = batch.columns[name]
    numbers = column.cast(pl.Float64, strict=False).to_numpy()
    with np.errstate(over="ignore"):
        hashes = np.where(numbers == np.floor(numbers), numbers, numbers.astype(np.float32)).view(np.uint64)
    is_null = column.is_null().to_numpy()
    hashes[is_null] = 0  # as the empty text
    is_text = ~((np.abs(numbers) < 2.0**53) | is_null)
    if is_text.any():
        text = column.filter(pl.Series(is_text)).cast(pl.String)
        if text.str.contains(":|True|False").any():
            text = text.str.replace(MOMENT, "${1} ${2}${3}").str.strip_suffix(" 00:00:00")
            text = text.replace({"True": "true", "False": "false"})
        hashes[is_text] = _text_hashes(text)
    return batch.by_row(name, bits(hashes, name))


def row_hashes(batch: RecordBatch, names: Sequence[str], targets: np.ndarray | None = None) -> np.ndarray:
    start = np.zeros(len(batch), np.uint64)
    if targets is not None:
        start = bits(as_one_label(targets).astype(np.float32).view(np.uint32))
    return sum((cell_hashes(batch, name) for name in names), start)


def save_seen_rows(
    folder: Path, sample: list[tuple[int, int]], rows: int, init: str | None, refit_splits: list[str]
) -> None:
    """Store the hash and the split of a sample of a dataset's rows, beside those that the run `init` has trained on."""
    weight = rows / max(1, len(sample))
    seen = pl.DataFrame([(*row, weight) for row in sample], COLUMNS, orient="row")
    if init:
        earlier, _ = _trained_rows(location(init))
        step = 2 if earlier.height > MAX_ROWS else 1  # so that a long chain does not grow
        thinned = earlier.gather_every(step).with_columns(splits=TRAIN, weights=step * pl.col("weights"))
        seen = pl.concat([thinned.cast(COLUMNS), seen])
    arrays = {column.name: column.to_numpy() for column in seen}
    write_archive(folder / SEEN_ROWS_FILE, VERSION, {"refit_splits": refit_splits}, arrays)


def _trained_rows(run: Path) -> tuple[pl.DataFrame, np.ndarray]:
    """The seen rows of the model that a run ships, and for each held-out row whether a training row equals it."""
    seen = COLUMNS.to_frame()
    splits = [TRAIN]
    if (run / SEEN_ROWS_FILE).exists():
        with read_archive(run / SEEN_ROWS_FILE, VERSION) as (header, arrays):
            seen = pl.DataFrame(dict(arrays))
            splits += map(SPLITS.index, header["refit_splits"] if shipped(run) != run else [])
    hashes = seen["hashes"].to_numpy()
    is_training = seen["splits"].to_numpy() == TRAIN
    return seen.filter(pl.col("splits").is_in(splits)), np.isin(hashes[~is_training], hashes[is_training])


class Overlap:
    """Counts the labelled rows that a run was trained on, and warns if chance does not explain them."""

    def __init__(self, run: Path, columns: Sequence[str]) -> None:
        self.columns = columns
        trained, self.by_chance = _trained_rows(run)
        self.hashes, first = np.unique(trained["hashes"].to_numpy(), return_index=True)
        self.weights = trained["weights"].to_numpy()[first]
        self.totals = np.zeros(4)
        """The rows that were looked up and those that were found. Then all rows, and the trained ones among them."""

    def add(self, batch: RecordBatch, targets: np.ndarray) -> None:
        is_early = batch.rows < sample_size(len(self.columns))
        is_checked = is_early | (batch.rows % CHECK_INTERVAL == 0)
        if not (len(self.hashes) and is_checked.any()):
            return
        hashes = row_hashes(batch.filter(is_checked), self.columns, targets[is_checked])
        positions = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        is_found = self.hashes[positions] == hashes
        stands_for = self.weights[positions] * np.where(is_early[is_checked], 1, CHECK_INTERVAL)
        self.totals += [len(hashes), is_found.sum(), len(batch), stands_for[is_found].sum()]

    def findings(self) -> list[float]:
        return self.totals.tolist()

    def merge(self, findings: list[float]) -> None:
        self.totals += findings

    def report(self) -> None:
        rows, found, all_rows, trained = self.totals
        held_out = len(self.by_chance) + 1
        chance = (self.by_chance.sum() + 0.5) / held_out
        noise = 4 * (rows * chance * (1 - chance) * (1 + rows / held_out)) ** 0.5
        excess = found - rows * chance
        if excess > noise + rows * min(chance, 1 - chance) / 2:
            share = min(1.0, excess / (1 - chance) * trained / found / all_rows)
            warn(
                f"the model was trained on about {max(share, 0.01):.0%} of these rows, so these scores flatter it. "
                "Evaluate it on new rows, or name no file for its test scores."
            )
