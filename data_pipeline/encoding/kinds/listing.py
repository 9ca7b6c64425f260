"""Columns of lists, such as tags or a text's words. Each value is coded as a category, and the model pools them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import ClassVar

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE, Feature
from data_pipeline.encoding.kinds.category import CategoryCoder, CategoryKind, pinned_if_constant, text_input
from data_pipeline.encoding.kinds.feature_kind import Coder, FeatureStatistics
from data_pipeline.encoding.onnx_graph import INT64, OnnxGraph, Value
from data_pipeline.encoding.values.column_survey import ColumnSurvey
from data_pipeline.encoding.values.lists import JOINT, flattened, split_values, split_words, without_missing
from data_pipeline.encoding.values.notations import ReadContext
from data_pipeline.encoding.values.vocabulary import SHORT_INTEGER, ZERO_FRACTION
from data_pipeline.errors import InputError
from data_pipeline.options import PrepareOptions
from data_pipeline.progress import warn
from data_pipeline.readers.record_batch import CellWarnings, RecordBatch

HEADROOM = 1.25
"""A new row may be this many times as long as the longest of training, within `--max-list-length`."""


class ListCoder(CategoryCoder):
    """Gives a list the code of its length, and those of its first values."""

    def codes(self, batch: RecordBatch, values: pl.Series, warnings: CellWarnings) -> np.ndarray:
        most = self.feature.length
        lengths = values.list.len().fill_null(0).to_numpy().astype(np.int64)
        what = "words" if self.feature.form == "words" else "values"
        remark = f"of which only the first {most} {what} are used. See --max-list-length."
        warnings.add(batch, self.column, (lengths > most) & (self.feature.item is None), remark)
        lengths = lengths.clip(max=most)

        kept = flattened(values.list.head(most))
        positions, _ = self.vocabulary.match(kept)
        codes = np.full((len(values), 1 + most), MISSING, np.int32)
        codes[:, 0] = np.where(lengths > 0, self.feature.codes - most + lengths - 1, MISSING)
        codes[:, 1:][np.arange(most) < lengths[:, None]] = self.codes_at(kept, positions)
        return codes

    def in_known_spelling(self, values: pl.Series) -> pl.Series:
        respelled = super().in_known_spelling(flattened(values))
        offsets = np.r_[0, values.list.len().fill_null(0).to_numpy().cumsum()].astype(np.int64)
        return pl.Series(pa.LargeListArray.from_arrays(offsets, respelled.to_arrow(), mask=values.is_null().to_arrow()))


class ListKind(CategoryKind):
    """Takes lists in brackets, which is how the readers give typed ones, and values that are clearly joined."""

    forms: ClassVar[tuple[str, ...]] = ("list",)
    forced_by: ClassVar[tuple[str, ...]] = ("list",)
    needs_survey = True
    coder = ListCoder

    def infer(self, column: ColumnSurvey, options: PrepareOptions) -> list[Feature] | None:
        lists = column.lists
        if not column.forced_by and (column.is_nearly_plain or not lists.holds_lists):
            return None
        if lists.has_fractions and not column.forced_by:
            message = "holds lists of numbers that differ in length, so each number is read as a category."
            warn(f"column {column.name!r} {message} Lists of one length would be read as numbers.", column.name)
        pooled = Feature(column.name, column.name, "list", lists.separator())
        whole = replace(pooled, name=f"{column.name}:whole", form="whole")
        return [pooled, whole] if lists.repeats_whole else [pooled]

    def split(self, text: pl.Series, feature: Feature) -> pl.Series:
        return split_values(text, str(feature.spelling))

    def read(self, batch: RecordBatch, features: Sequence[Feature], context: ReadContext) -> Iterator[pl.Series]:
        """A list without values is missing."""
        for feature in features:
            lists = self.split(without_missing(batch.text(feature.column), context.missing), feature)
            yield pl.select(pl.when(lists.list.len() > 0).then(lists)).to_series()

    def countable(self, values: pl.Series, counts: np.ndarray) -> tuple[pl.Series, np.ndarray]:
        """A value counts once in a row."""
        distinct = values.list.unique(maintain_order=True)
        return super().countable(flattened(distinct), counts.repeat(distinct.list.len().fill_null(0).to_numpy()))

    def fit(self, feature: Feature, statistics: FeatureStatistics, options: PrepareOptions) -> Feature:
        length = min(options.max_list_length, int(HEADROOM * max(0, statistics.high)) + 1)
        return super().fit(replace(feature, length=length, mean_length=statistics.counted), statistics, options)

    def to_onnx(self, graph: OnnxGraph, coder: Coder) -> Value:
        return _list_input(graph, coder, coder.column, "the values of a list")


def _list_input(graph: OnnxGraph, coder: Coder, name: str, meaning: str) -> Value:
    """Add an input of padded lists to the graph. Give the code of each one's length, and those of its first values."""
    padding = ["", *coder.printed_missing]
    meaning += ", then empty strings up to one width"
    codes = text_input(graph, coder, padding, name, meaning, f"width of {name}")
    if coder.never_varied:
        codes = codes * MISSING
    most = coder.feature.length
    padded = codes.apply("Pad", [0, 0, 0, most], MISSING)
    kept = padded.apply("Slice", [0], [most], [1])
    if coder.feature.item:  # a negative index lies in the padding
        given = (codes > MISSING).cast(INT64).apply("ReduceSum", [1])
        kept = padded.apply("GatherElements", given - np.arange(1, most + 1), axis=1)
    length = (kept > MISSING).cast(INT64).apply("ReduceSum", [1])
    before_lengths = coder.feature.codes - most - 1
    return (length > 0).choose(length + before_lengths, MISSING).apply("Concat", kept, axis=1)


class SequenceKind(ListKind):
    """A history of another column's values. It is read latest first, so a long one keeps its latest values."""

    forms = ("sequence",)
    forced_by = ("sequence",)

    def infer(self, column: ColumnSurvey, options: PrepareOptions) -> list[Feature] | None:
        if not column.forced_by:
            return None
        lists = column.lists
        if lists.sample.is_empty() or column.holds_dates or column.holds_numbers:
            raise InputError(f"--sequence takes a list, such as a|b|c, but no cell of column {column.name!r} is one.")
        return [Feature(column.name, column.name, "sequence", lists.separator())]

    def split(self, text: pl.Series, feature: Feature) -> pl.Series:
        return super().split(text, feature).list.reverse()

    def to_onnx(self, graph: OnnxGraph, coder: Coder) -> Value:
        return _list_input(graph, coder, coder.column, "the values of a history, oldest first")


class TextKind(ListKind):
    """Takes a column of sentences that hardly repeat. Those that do repeat, as titles do, are better as categories."""

    forms = ("words",)
    forced_by = ("text",)
    needs_survey = False

    def infer(self, column: ColumnSurvey, options: PrepareOptions) -> list[Feature] | None:
        if column.forced_by or (column.lists.holds_sentences and not column.is_nearly_plain):
            return [Feature(column.name, column.name, "words")]
        return None

    def split(self, text: pl.Series, feature: Feature) -> pl.Series:
        return split_words(text)

    def to_onnx(self, graph: OnnxGraph, coder: Coder) -> Value:
        name = graph.unused_name(f"{coder.column}:words")
        cause = f"column {coder.column!r} is text, and ONNX cannot split it into words."
        warn(f"{cause} So pipeline.onnx takes {name!r}.", coder.column)
        meaning = "the distinct words of a text in lower case, in the order in which they first come"
        return _list_input(graph, coder, name, meaning)


class WholeListKind(CategoryKind):
    """A list's values together, as one category. Unlike a pooled list, that has one code, so it can be crossed.

    It comes last, and so takes no column: `ListKind` adds its feature where whole lists repeat, as a film's genres do.
    """

    forms = ("whole",)
    forced_by = ()

    def read(self, batch: RecordBatch, features: Sequence[Feature], context: ReadContext) -> Iterator[pl.Series]:
        """The values in sorted order, so that neither their order nor the list's spelling counts."""
        for feature in features:
            lists = split_values(without_missing(batch.text(feature.column), context.missing), str(feature.spelling))
            plain = pl.element().str.replace(ZERO_FRACTION, "${1}")
            yield lists.list.eval(plain).list.sort().list.join(JOINT).replace("", None)

    def fit(self, feature: Feature, statistics: FeatureStatistics, options: PrepareOptions) -> Feature:
        """Rare ones are not hashed, since the pooled list stands for them."""
        return replace(super().fit(feature, statistics, options), buckets=feature.buckets)

    def to_onnx(self, graph: OnnxGraph, coder: Coder) -> Value:
        """ONNX cannot sort or join strings. So a list is known by the sum of a random number for each of its values."""
        lists = [whole.split(JOINT) for whole in coder.known]
        numbers = {value: _random_number(value) for values in lists for value in values}
        codes = {sum(numbers[value] for value in values): FIRST_VALUE + i for i, values in enumerate(lists)}
        numbers |= {f"{value}.0": numbers[value] for value in numbers if SHORT_INTEGER.fullmatch(value)}
        values = Value(graph, coder.column)  # the input of the pooled list, which comes first
        padding = dict.fromkeys(["", *coder.printed_missing], 0)
        drawn = values.look_up_in_any_case(numbers, _random_number(""), padding)
        sums = drawn.apply("ReduceSum", [1], keepdims=0)
        return pinned_if_constant(sums.look_up(codes | {0: MISSING}, RARE), coder)


def _random_number(value: str) -> int:
    """The number has 46 bits, so that sums stay exact where a runtime adds them as doubles."""
    return int.from_bytes(blake2b(value.encode(), digest_size=6).digest()) >> 2
