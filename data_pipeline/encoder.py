"""Turn rows into codes and numbers. The one encoder serves training, evaluation and prediction."""

import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from data_pipeline.errors import InputError
from data_pipeline.layout import Expected
from data_pipeline.lookalikes import Lookalikes
from data_pipeline.lookup import Lookup
from data_pipeline.options import ReadOptions
from data_pipeline.pieces import Piece
from data_pipeline.schema import ENCODER_FILE, FIRST_VALUE, MISSING, MISSING_TEXT, RARE, Feature, Schema
from data_pipeline.spellings import DATES, NUMBERS, read_values
from data_pipeline.storage import replacing

BLOCK_ROWS = 10_000
DATE_PARTS = ("time", "month", "day", "weekday", "hour")


def bars_bucket(values: np.ndarray) -> np.ndarray:
    """floor(ln(x)^2) above 2, and the whole part of x otherwise, as in the BARS benchmark."""
    return np.where(values > 2, np.floor(np.log(np.maximum(values, 2)) ** 2), np.trunc(values))


def extract(
    piece: Piece, features: Sequence[Feature], missing: tuple[str, ...], options: ReadOptions
) -> Iterator[pl.Series]:
    """The values of each feature's entries: String for text, otherwise Float64. Missing is null."""
    dates: dict[str, pl.Series] = {}
    for feature in features:
        if feature.form == "text":
            text = piece.text(feature.column)
            absent = text.is_in([*MISSING_TEXT, *missing])
            yield text.set(absent, None) if absent.any() else text
        elif feature.form in DATE_PARTS:
            if feature.column not in dates:
                dates[feature.column] = read_values(piece, feature.column, DATES, feature.spelling, missing, options)
            yield _date_part(dates[feature.column], feature.form)
        else:
            values = read_values(piece, feature.column, NUMBERS, feature.spelling, missing, options)
            yield pl.Series(bars_bucket(values.to_numpy()), nan_to_null=True) if feature.form == "bars" else values


def _date_part(seconds: pl.Series, part: str) -> pl.Series:
    if part == "time":
        return seconds
    return getattr((seconds * 1000).cast(pl.Int64).cast(pl.Datetime("ms")).dt, part)().cast(pl.Float64)


def countable(values: pl.Series, counts: np.ndarray) -> tuple[pl.Series, np.ndarray]:
    """The values that may earn a code: text, and whole numbers, since those are so often ids or levels."""
    if values.dtype == pl.String:
        kept = (counts > 0) & values.is_not_null().to_numpy()
        return values.filter(pl.Series(kept)), counts[kept]
    numbers = values.to_numpy()
    kept = (counts > 0) & (numbers == np.floor(numbers)) & (np.abs(numbers) < 2**53)
    return pl.Series(numbers[kept].astype(np.int64)).cast(pl.String), counts[kept]


class Encoder:
    def __init__(self, schema: Schema, vocabulary: pl.DataFrame) -> None:
        """vocabulary: `value` and `count` of each feature's own values, feature after feature, in code order."""
        self.schema, self.vocabulary = schema, vocabulary
        self.known, start = [], 0
        for feature in schema.features:
            values = vocabulary["value"].slice(start, feature.values)
            self.known.append(values if feature.form == "text" else values.cast(pl.Float64))
            start += feature.values
        self.lookalikes = Lookalikes()

    @cached_property
    def lookups(self) -> list[Lookup]:
        return list(map(Lookup, self.known))

    def save(self, folder: Path) -> None:
        self.schema.save(folder)
        # Plain strings, which every PyArrow reads.
        with replacing(folder / ENCODER_FILE) as partial:
            self.vocabulary.rechunk().write_ipc(partial, compat_level=pl.CompatLevel.oldest())

    @classmethod
    def load(cls, folder: Path) -> "Encoder":
        schema = Schema.load(folder)
        try:
            return cls(schema, pl.read_ipc((folder / ENCODER_FILE).read_bytes()))
        except (OSError, pl.exceptions.PolarsError) as error:
            raise InputError(f"{folder / ENCODER_FILE} is missing or damaged: {error}") from None

    @property
    def expected(self) -> Expected:
        schema = self.schema
        return Expected((*schema.columns, schema.target.name), schema.positional, schema.target.name)

    def encode(
        self, piece: Piece, options: ReadOptions, lookalikes: Lookalikes | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Codes (rows, features) as int32, and numbers (rows, numeric features) as float32."""
        features, codes, numbers = self.schema.features, [], []
        for i, values in enumerate(extract(piece, features, self.schema.missing, options)):
            own, column = _codes(features[i], self.lookups[i], values), features[i].column
            codes.append((own, piece.places.get(column)))
            if features[i].form == "text":
                (lookalikes or self.lookalikes).check(piece, column, values, own, self.known[i])
            if scale := features[i].scale:
                numbers.append((scale.apply(values.to_numpy()).astype(np.float32), piece.places.get(column)))
        return _matrix(codes, len(piece), np.int32), _matrix(numbers, len(piece), np.float32)


def _matrix(columns: list[tuple[np.ndarray, np.ndarray | None]], rows: int, dtype: Any) -> np.ndarray:
    """columns: each one's entries, and the places of the rows in them. It is turned in blocks that a cache holds."""
    matrix, block = np.empty((rows, len(columns)), dtype), np.empty((len(columns), min(rows, BLOCK_ROWS)), dtype)
    for start in range(0, rows, BLOCK_ROWS):
        own, size = slice(start, start + BLOCK_ROWS), min(BLOCK_ROWS, rows - start)
        for line, (entries, places) in zip(block, columns, strict=True):
            line[:size] = entries[own] if places is None else entries.take(places[own])
        matrix[own] = block[:, :size].T
    return matrix


def _codes(feature: Feature, lookup: Lookup, values: pl.Series) -> np.ndarray:
    places = lookup(values)
    codes = np.where(places < 0, RARE, FIRST_VALUE + places)
    codes[values.is_null().to_numpy()] = MISSING
    if feature.buckets and (rest := codes == RARE).any():
        others = values.filter(pl.Series(rest))
        if feature.form == "text":
            # CRC-32, because Polars's own hash changes between versions.
            distinct = others.unique()
            hashed = [zlib.crc32(value) % feature.buckets for value in distinct.cast(pl.Binary).to_list()]
            shared = others.replace_strict(distinct, pl.Series(hashed)).to_numpy()
        else:
            shared = np.searchsorted(feature.edges, others.to_numpy(), side="right")
        codes[rest] = FIRST_VALUE + feature.values + shared
    return codes
