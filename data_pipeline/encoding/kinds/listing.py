"""A column of lists, such as tags. Each value is coded as a category is, and the model pools them into one node."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.core.options import PrepareOptions
from data_pipeline.core.warning import warn
from data_pipeline.dataset.profiles import Profile
from data_pipeline.dataset.schema import MISSING, Feature
from data_pipeline.encoding.kinds.category import CategoryCoder, CategoryKind, text_input
from data_pipeline.encoding.kinds.interface import Coder, FeatureStatistics, FittedFeature, ReadContext, SurveyedColumn
from data_pipeline.encoding.onnx_graph import INT64, Graph, OnnxFeature
from data_pipeline.encoding.values.lists import flattened, split_values, without_missing
from data_pipeline.readers.cell_warnings import CellWarnings
from data_pipeline.readers.record_batch import RecordBatch

HEADROOM = 1.25
"""A new row may be this many times as long as the longest of training, within `--max-list-length`."""


class ListKind(CategoryKind):
    """Takes lists in brackets, which is how the readers give typed ones, and values that are clearly joined."""

    forms: ClassVar[tuple[str, ...]] = ("list",)
    forced_by: ClassVar[tuple[str, ...]] = ("list",)
    needs_survey = True

    def infer(self, column: SurveyedColumn, options: PrepareOptions) -> list[Feature] | None:
        lists = column.survey.lists
        if not column.is_forced and (column.survey.is_nearly_plain or not lists.holds_lists):
            return None
        if lists.has_fractions and not column.is_forced:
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

    def fit(self, feature: Feature, statistics: FeatureStatistics, options: PrepareOptions) -> FittedFeature:
        length = min(options.max_list_length, int(HEADROOM * max(0, statistics.high)) + 1)
        return super().fit(replace(feature, length=length, mean_length=statistics.counted), statistics, options)

    def coder(self, feature: Feature, profile: Profile, vocabulary: pl.Series) -> Coder:
        return ListCoder(feature, profile, vocabulary)

    def to_onnx(self, graph: Graph, coder: Coder) -> OnnxFeature:
        return _list_input(graph, coder, coder.column, "the values of a list")


class ListCoder(CategoryCoder):
    """Gives a list the code of its length, and those of its first values."""

    def codes(self, batch: RecordBatch, values: pl.Series, warnings: CellWarnings) -> np.ndarray:
        most = self.feature.length
        lengths = values.list.len().fill_null(0).to_numpy().astype(np.int64)
        what = "words" if self.feature.form == "words" else "values"
        remark = f"of which only the first {most} {what} are used. See --max-list-length."
        warnings.add(batch, self.column, lengths > most, remark)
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
        return pl.Series(pa.LargeListArray.from_arrays(offsets, respelled.to_arrow()))

    def differs(self, values: pl.Series, pinned: pl.Series) -> np.ndarray:
        return values.is_not_null().to_numpy()  # only a list that was always missing is pinned


def _list_input(graph: Graph, coder: Coder, name: str, meaning: str) -> OnnxFeature:
    """Add an input of padded lists to the graph. Give the code of each one's length, and those of its first values."""
    padding = ["", *coder.printed_missing]
    meaning += ", then empty strings up to one width"
    codes = text_input(graph, coder, padding, name, meaning, f"width of {name}")
    if coder.never_varied:
        codes = codes * MISSING
    most = coder.feature.length
    kept = codes.apply("Pad", [0, 0, 0, most], MISSING).apply("Slice", [0], [most], [1])
    length = (kept > MISSING).cast(INT64).apply("ReduceSum", [1])
    before_lengths = coder.feature.codes - most - 1
    return OnnxFeature((length > 0).choose(length + before_lengths, MISSING).apply("Concat", kept, axis=1))
