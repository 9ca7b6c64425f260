"""A column of categories. A frequent value has its own code. Past the cap on the vocabulary, the others are hashed."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import polars as pl

from data_pipeline.dataset.drift import Profile
from data_pipeline.dataset.schema import FIRST_VALUE, FLAGS, MISSING, MISSING_TEXT, PRINTED_MISSING, RARE, Feature
from data_pipeline.encoding.kinds.feature_kind import Coder, FeatureKind, FeatureStatistics
from data_pipeline.encoding.onnx_graph import INT64, STRING, OnnxGraph, Value
from data_pipeline.encoding.values.column_survey import ColumnSurvey
from data_pipeline.encoding.values.lists import without_missing
from data_pipeline.encoding.values.notations import ReadContext
from data_pipeline.encoding.values.vocabulary import (
    SHORT_INTEGER,
    ZERO_FRACTION,
    Vocabulary,
    note_lost_digits,
    without_zero_fraction,
)
from data_pipeline.options import PrepareOptions
from data_pipeline.progress import warn
from data_pipeline.readers.record_batch import CellWarning, CellWarnings, RecordBatch

AMBIGUOUS = "which could be another spelling of more than one value of training. Write it as training did."
LOOKALIKE = "lookalike"
MAX_COMPARED_VALUES = 1000
"""A column with more holds ids, among which lookalikes come by chance."""


class CategoryCoder(Coder):
    """Matches text against the vocabulary, also in the spellings that other programs give it."""

    def __init__(self, feature: Feature, profile: Profile, known: pl.Series) -> None:
        super().__init__(feature, profile, known)
        self.vocabulary = Vocabulary(known, of_whole_lists=feature.form == "whole")
        positions = self.vocabulary.flags
        self.flags = {spelling: positions[flag] for spelling, flag in FLAGS.items() if flag in positions}

    @cached_property
    def printed_missing(self) -> list[str]:
        """A printed gap is missing unless training had it as a value: in any letter case, if it had no gaps."""
        texts = pl.Series(PRINTED_MISSING)
        is_exact = self.feature.missing_share and self.feature.form != "words"
        positions = self.vocabulary.exact(texts) if is_exact else self.vocabulary.match(texts)[0]
        return texts.filter(pl.Series(positions < 0)).to_list()

    def as_in_training(self, batch: RecordBatch, values: pl.Series, warnings: CellWarnings) -> pl.Series:
        cells = batch.columns[self.column]
        if cells.dtype == pl.String and (is_missing := cells.is_in(self.printed_missing)).any():
            values = pl.select(pl.when(~is_missing).then(values)).to_series()
        if self.profile.empty_code != MISSING:
            values = values.set(batch.columns[self.column].is_null(), "")
        return super().as_in_training(batch, values, warnings)

    def codes(self, batch: RecordBatch, values: pl.Series, warnings: CellWarnings) -> np.ndarray:
        positions, is_ambiguous = self.vocabulary.match(values)
        codes = self.codes_at(values, positions)
        warnings.add(batch, self.column, is_ambiguous, AMBIGUOUS)
        note_lost_digits(batch, self.column, warnings)
        if (self.column, LOOKALIKE) not in warnings.found and 0 < len(self.known) <= MAX_COMPARED_VALUES:
            self._note_lookalike(batch, values, codes, warnings)
        return codes

    @cached_property
    def _known_normalised(self) -> pl.Series:
        return _normalised(self.known)

    @cached_property
    def _usual_codes(self) -> np.ndarray:
        """The code for missing, and that of the commonest in each set of lookalikes."""
        commonest = self._known_normalised.is_first_distinct().arg_true().to_numpy()
        return np.r_[MISSING, FIRST_VALUE + commonest]

    def _note_lookalike(self, batch: RecordBatch, values: pl.Series, codes: np.ndarray, warnings: CellWarnings) -> None:
        """Note the first value that looks like another of the categories."""
        is_usual = np.isin(codes, self._usual_codes, kind="table")
        if is_usual.all():
            return
        others = values.filter(pl.Series(~is_usual)).unique(maintain_order=True)
        alike = others.filter(_normalised(others).is_in(self._known_normalised.implode()))
        if len(alike):
            usual = self.known.filter(self._known_normalised == _normalised(alike)[0])[0]
            cell = batch.describe_cell(self.column, values == alike[0])
            message = f"{cell}, which counts as another category than {usual!r}. If they are one, spell them alike."
            warnings.note(CellWarning(self.column, LOOKALIKE, message, 0))

    @cached_property
    def _knows_zero_fractions(self) -> bool:
        return self.known.str.contains(ZERO_FRACTION).any()

    def buckets(self, values: pl.Series) -> np.ndarray:
        distinct = values.unique()
        spelled = distinct if self._knows_zero_fractions else without_zero_fraction(distinct)
        # CRC-32, because Polars's own hash changes between versions.
        hashed = [zlib.crc32(value) % self.feature.buckets for value in spelled.cast(pl.Binary).to_list()]
        return values.replace_strict(distinct, pl.Series(hashed)).to_numpy()

    def in_known_spelling(self, values: pl.Series) -> pl.Series:
        positions, _ = self.vocabulary.match(values)
        matched = np.flatnonzero(positions >= 0)
        return values.clone().scatter(matched, self.known.gather(positions[matched]))


def _normalised(values: pl.Series) -> pl.Series:
    return values.str.normalize("NFKC").str.to_lowercase().str.strip_chars_end(".")


class CategoryKind(FeatureKind):
    """Takes any column that the other kinds have left."""

    forms: ClassVar[tuple[str, ...]] = ("text",)
    forced_by: ClassVar[tuple[str, ...]] = ("categorical",)
    coder: ClassVar[type[Coder]] = CategoryCoder

    def infer(self, column: ColumnSurvey, options: PrepareOptions) -> list[Feature] | None:
        if not column.forced_by:
            column.explain_text()
        return [Feature(column.name, column.name, "text")]

    def read(self, batch: RecordBatch, features: Sequence[Feature], context: ReadContext) -> Iterator[pl.Series]:
        for feature in features:
            yield without_missing(batch.text(feature.column), context.missing)

    def countable(self, values: pl.Series, counts: np.ndarray) -> tuple[pl.Series, np.ndarray]:
        kept = (counts > 0) & values.is_not_null().to_numpy()
        return values.filter(pl.Series(kept)), counts[kept]

    def fit(self, feature: Feature, statistics: FeatureStatistics, options: PrepareOptions) -> Feature:
        if statistics.frequent.height > options.max_vocabulary:
            return replace(feature, values=options.max_vocabulary, buckets=options.hash_buckets)
        return replace(feature, values=statistics.frequent.height)

    def to_onnx(self, graph: OnnxGraph, coder: Coder) -> Value:
        missing = [*MISSING_TEXT, *graph.schema.missing, *coder.printed_missing]
        if coder.profile.empty_code == MISSING:
            missing.append("")
        code = text_input(graph, coder, missing, coder.column, "a category; empty if missing")
        return pinned_if_constant(code, coder)


def text_input(graph: OnnxGraph, coder: Coder, missing: list[str], name: str, meaning: str, *width: str) -> Value:
    """Add an input of strings to the graph, and give the code of each."""
    column = coder.column
    text = graph.input(column, STRING, f"{meaning}; trimmed, and in Unicode's form NFC", *width, name=name)
    code = text.look_up_in_any_case(_codes_by_spelling(coder), RARE, dict.fromkeys(missing, MISSING))
    if not coder.feature.buckets:
        return code
    checksum_name = graph.unused_name(f"{name}:crc32")
    warn(
        f"column {column!r} has hashed values, and ONNX cannot hash text. "
        f"So pipeline.onnx also takes {checksum_name!r}: the CRC-32 of the text's UTF-8 bytes.",
        column,
    )
    checksum = graph.input(column, INT64, "the unsigned CRC-32 of that input's UTF-8", *width, name=checksum_name)
    return code.equals(RARE).choose(checksum.apply("Mod", coder.feature.buckets) + coder.first_bucket, code)


def _codes_by_spelling(coder: Coder) -> dict[str, int]:
    """The known values, and the spellings of flags and whole numbers that languages differ in."""
    known = {value: FIRST_VALUE + position for position, value in enumerate(coder.known)}
    respelled = {spelling: FIRST_VALUE + position for spelling, position in coder.flags.items()}
    for value, code in known.items():
        if integer := SHORT_INTEGER.fullmatch(value):
            respelled[integer[1] if integer[2] else f"{value}.0"] = code
    return respelled | known


def pinned_if_constant(code: Value, coder: Coder) -> Value:
    """The ONNX form of `Coder.as_in_training`, for the code of a category."""
    if coder.never_varied:
        pinned = MISSING if coder.profile.constant is None else FIRST_VALUE
        code = code.equals(MISSING).choose(MISSING if coder.feature.missing_share else pinned, pinned)
    return code.apply("Unsqueeze", [1])
