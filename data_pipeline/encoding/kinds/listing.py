"""Columns of lists, such as tags or a text's words. Each value is coded as a category, and the model pools them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from hashlib import blake2b

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE, Feature
from data_pipeline.encoding.kinds.category import CategoryCoder, CategoryKind, pinned_if_constant, text_input
from data_pipeline.encoding.kinds.feature_kind import Coder, FeatureStatistics
from data_pipeline.encoding.onnx_graph import INT64, OnnxGraph, Value
from data_pipeline.encoding.values.column_survey import ColumnSurvey
from data_pipeline.encoding.values.lists import JOINT, flattened, split_values, split_words
from data_pipeline.encoding.values.notations import ReadContext
from data_pipeline.encoding.values.vocabulary import SHORT_INTEGER, ZERO_FRACTION
from data_pipeline.errors import InputError
from data_pipeline.options import PrepareOptions
from data_pipeline.progress import warn
from data_pipeline.readers.record_batch import CellWarnings, RecordBatch

HEADROOM = 1.25
"""A new row may be this many times as long as the longest of training, within `--max-list-length`."""
MEANINGS = {
    "list": "the values of a list",
    "sequence": "the values of a history, oldest first",
    "words": "the distinct words of a text in lower case, in the order in which they first come",
}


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
    """Takes lists in brackets, as the readers give typed ones, clearly joined values, and sentences that hardly repeat.

    A sequence is a history of another column's values. It is read latest first, so a long one keeps its latest values.
    """

    forms = tuple(MEANINGS)
    forced_by = ("sequence", "list", "text")
    coder = ListCoder

    def infer(self, column: ColumnSurvey, options: PrepareOptions) -> list[Feature] | None:
        name = column.name
        lists = column.lists
        pooled = Feature(name, name, "list", lists.separator())
        if column.forced_by == "sequence":
            if lists.sample.is_empty() or column.holds_dates or column.holds_numbers:
                raise InputError(f"--sequence takes a list, such as a|b|c, but no cell of column {name!r} is one.")
            return [replace(pooled, form="sequence")]
        is_inferred = not column.forced_by and not column.is_nearly_plain
        if column.forced_by == "list" or (is_inferred and lists.holds_lists):
            if is_inferred and lists.has_fractions:
                message = "holds lists of numbers that differ in length, so each number is read as a category."
                warn(f"column {name!r} {message} Lists of one length would be read as numbers.", name)
            return [pooled, replace(pooled, name=f"{name}:whole", form="whole")] if lists.repeats_whole else [pooled]
        if column.forced_by == "text" or (is_inferred and lists.holds_sentences):
            return [Feature(name, name, "words")]
        return None

    def read(self, batch: RecordBatch, features: Sequence[Feature], context: ReadContext) -> Iterator[pl.Series]:
        """A list without values is missing."""
        for feature, text in zip(features, super().read(batch, features, context), strict=True):
            lists = split_words(text) if feature.form == "words" else split_values(text, str(feature.spelling))
            if feature.form == "sequence":
                lists = lists.list.reverse()
            yield pl.select(pl.when(lists.list.len() > 0).then(lists)).to_series()

    def countable(self, values: pl.Series, counts: np.ndarray) -> tuple[pl.Series, np.ndarray]:
        """A value counts once in a row."""
        distinct = values.list.unique(maintain_order=True)
        return super().countable(flattened(distinct), counts.repeat(distinct.list.len().fill_null(0).to_numpy()))

    def fit(self, feature: Feature, statistics: FeatureStatistics, options: PrepareOptions) -> Feature:
        length = min(options.max_list_length, int(HEADROOM * max(0, statistics.high)) + 1)
        return super().fit(replace(feature, length=length, mean_length=statistics.counted), statistics, options)

    def to_onnx(self, graph: OnnxGraph, coder: Coder) -> Value:
        """The input holds padded lists. They give the code of each one's length, and those of its first values."""
        name = coder.column
        if coder.feature.form == "words":
            name = graph.unused_name(f"{name}:words")
            cause = f"column {coder.column!r} is text, and ONNX cannot split it into words."
            warn(f"{cause} So pipeline.onnx takes {name!r}.", coder.column)
        meaning = f"{MEANINGS[coder.feature.form]}, then empty strings up to one width"
        codes = text_input(graph, coder, ["", *coder.printed_missing], name, meaning, f"width of {name}")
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


class WholeListKind(CategoryKind):
    """A list's values together, as one category. Unlike a pooled list, that has one code, so it can be crossed.

    It comes last, and so takes no column: `ListKind` adds its feature where whole lists repeat, as a film's genres do.
    """

    forms = ("whole",)
    forced_by = ()

    def read(self, batch: RecordBatch, features: Sequence[Feature], context: ReadContext) -> Iterator[pl.Series]:
        """The values in sorted order, so that neither their order nor the list's spelling counts."""
        for feature, text in zip(features, super().read(batch, features, context), strict=True):
            lists = split_values(text, str(feature.spelling))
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
