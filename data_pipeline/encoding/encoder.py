"""Turn rows into codes and numbers. The one encoder serves training, evaluation and prediction."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from data_pipeline.core.options import ReadOptions
from data_pipeline.dataset.folder import read_mapped
from data_pipeline.dataset.profiles import Profile, profiles_of
from data_pipeline.dataset.schema import ENCODER_FILE, FLAGS, MISSING, MISSING_TEXT, Feature, Schema
from data_pipeline.encoding.coders import Coder, NumberCoder, TextCoder
from data_pipeline.encoding.lookalikes import Lookalikes
from data_pipeline.encoding.respelling import as_flags
from data_pipeline.encoding.spellings import DATES, NUMBERS, read_values
from data_pipeline.readers.cell_warnings import CellWarnings
from data_pipeline.readers.layout import Expected
from data_pipeline.readers.record_batch import RecordBatch
from data_pipeline.storage.atomic import replacing
from data_pipeline.storage.cache import checksum

BLOCK_ROWS = 10_000
DATE_PARTS = ("time", "month", "day", "weekday", "hour")


def bars_bucket(values: np.ndarray) -> np.ndarray:
    """floor(ln(x)^2) above 2, and the whole part of x otherwise, as in the BARS benchmark."""
    return np.where(values > 2, np.floor(np.log(np.maximum(values, 2)) ** 2), np.trunc(values))


def extract(
    piece: RecordBatch,
    features: Sequence[Feature],
    missing: tuple[str, ...],
    options: ReadOptions,
    oddities: CellWarnings | None = None,
) -> Iterator[pl.Series]:
    """The values of each feature's entries: String for text, otherwise Float64. Missing is null."""
    dates: dict[str, pl.Series] = {}
    for feature in features:
        column = feature.column
        if feature.form == "text":
            text = piece.text(column)
            absent = text.is_in([*MISSING_TEXT, *missing])
            yield text.set(absent, None) if absent.any() else text
        elif feature.form in DATE_PARTS:
            if column not in dates:
                dates[column] = read_values(piece, column, DATES, feature.spelling, missing, options, oddities)
            yield _date_part(dates[column], feature.form)
        else:
            digits = _with_flags_as_digits(piece, column, missing) if feature.is_flag else piece
            values = read_values(digits, column, NUMBERS, feature.spelling, missing, options, oddities)
            yield pl.Series(bars_bucket(values.to_numpy()), nan_to_null=True) if feature.form == "bars" else values


def _with_flags_as_digits(piece: RecordBatch, column: str, missing: tuple[str, ...]) -> RecordBatch:
    text = piece.columns[column]
    if text.dtype != pl.String or text.cast(pl.Float64, strict=False).null_count() == text.null_count():
        return piece
    declared = text.str.to_lowercase().is_in(list(map(str.lower, missing))).fill_null(False)
    return replace(piece, columns={column: text.zip_with(declared, as_flags(text).fill_null(text))})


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
    """A schema with its vocabularies."""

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
    def profiles(self) -> list[Profile]:
        return profiles_of(self.schema, self.vocabulary.to_arrow(compat_level=pl.CompatLevel.oldest()))

    @cached_property
    def coders(self) -> list[Coder]:
        return [
            TextCoder(*each, self.lookalikes) if each[0].form == "text" else NumberCoder(*each)
            for each in zip(self.schema.features, self.profiles, self.known, strict=True)
        ]

    def save(self, folder: Path) -> None:
        with replacing(folder / ENCODER_FILE) as partial:
            # Plain strings, which every PyArrow reads.
            self.vocabulary.rechunk().write_ipc(partial, compat_level=pl.CompatLevel.oldest())
            sha256 = checksum(partial)
        replace(self.schema, encoder_sha256=sha256).save(folder)

    @classmethod
    def load(cls, folder: Path) -> "Encoder":
        schema = Schema.load(folder)
        return cls(schema, pl.DataFrame(read_mapped(folder / ENCODER_FILE, schema.encoder_sha256)))

    @property
    def expected(self) -> Expected:
        schema = self.schema
        return Expected((*schema.columns, schema.target.name), schema.positional, schema.target.name)

    def describe_features(self) -> list[dict[str, Any]]:
        """Each feature's entry in an export's encoder.json."""
        return list(map(_feature_facts, self.coders))

    def encode(
        self, piece: RecordBatch, options: ReadOptions, oddities: CellWarnings | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Codes (rows, features) as int32, and numbers (rows, numeric features) as float32.

        oddities: gathers what to warn of. Without it, the warnings are given at once.
        """
        found, codes, numbers = oddities or CellWarnings(), [], []
        columns = extract(piece, self.schema.features, (*self.schema.missing, *options.missing), options, found)
        for coder, extracted in zip(self.coders, columns, strict=True):
            values, places = coder.as_in_training(piece, extracted, found), piece.places.get(coder.column)
            codes.append((coder.codes(piece, values, found), places))
            if scale := coder.feature.scale:
                numbers.append((scale.apply(values.to_numpy()).astype(np.float32), places))
        found.rows += len(piece)
        if oddities is None:
            found.report()
        return _matrix(codes, len(piece), np.int32), _matrix(numbers, len(piece), np.float32)


def _flags(coder: Coder) -> dict[str, int]:
    """For a column of true and false, what each spelling means: a place among its values, or its number."""
    if isinstance(coder, TextCoder):
        meanings = coder.vocabulary.flags
    else:
        meanings = {"0": 0, "1": 1} if coder.feature.is_flag else {}
    return {spelling: meanings[flag] for spelling, flag in FLAGS.items() if flag in meanings}


def _feature_facts(coder: Coder) -> dict[str, Any]:
    return asdict(coder.feature) | {
        "values": coder.known.to_list(),
        "constant": coder.profile.constant,
        "empty_is_value": coder.profile.empty_code != MISSING,
        "flags": _flags(coder),
    }


def _matrix(columns: list[tuple[np.ndarray, np.ndarray | None]], rows: int, dtype: Any) -> np.ndarray:
    """columns: each one's entries, and the places of the rows in them. It is turned in blocks that a cache holds."""
    matrix, block = np.empty((rows, len(columns)), dtype), np.empty((len(columns), min(rows, BLOCK_ROWS)), dtype)
    for start in range(0, rows, BLOCK_ROWS):
        own, size = slice(start, start + BLOCK_ROWS), min(BLOCK_ROWS, rows - start)
        for line, (entries, places) in zip(block, columns, strict=True):
            line[:size] = entries[own] if places is None else entries.take(places[own])
        matrix[own] = block[:, :size].T
    return matrix
