"""A list's values together, as one category. Unlike a pooled list, that has one code in a row, so it can be crossed."""

from collections.abc import Iterator, Sequence

import polars as pl

from data_pipeline.core.options import PrepareOptions
from data_pipeline.dataset.profiles import Profile
from data_pipeline.dataset.schema import Feature
from data_pipeline.encoding.kinds.category import CategoryCoder, CategoryKind
from data_pipeline.encoding.kinds.interface import Coder, FeatureStatistics, FittedFeature, ReadContext, SurveyedColumn
from data_pipeline.encoding.values.lists import JOINT, split_values, without_missing
from data_pipeline.encoding.values.respelling import ZERO_FRACTION
from data_pipeline.readers.record_batch import RecordBatch


class WholeListKind(CategoryKind):
    """It takes no column itself: `ListKind` adds its feature where whole lists repeat, as a film's genres do."""

    forms = ("whole",)
    forced_by = ()

    def infer(self, column: SurveyedColumn, options: PrepareOptions) -> list[Feature] | None:
        return None

    def read(self, batch: RecordBatch, features: Sequence[Feature], context: ReadContext) -> Iterator[pl.Series]:
        """The values in sorted order, so that neither their order nor the list's spelling counts."""
        for feature in features:
            lists = split_values(without_missing(batch.text(feature.column), context.missing), str(feature.spelling))
            plain = pl.element().str.replace(ZERO_FRACTION, "${1}")
            yield lists.list.eval(plain).list.sort().list.join(JOINT).replace("", None)

    def fit(self, feature: Feature, statistics: FeatureStatistics, options: PrepareOptions) -> FittedFeature:
        """Rare ones are not hashed, since the pooled list stands for them."""
        return FittedFeature(feature, statistics.frequent.head(options.max_vocabulary))

    def coder(self, feature: Feature, profile: Profile, vocabulary: pl.Series) -> Coder:
        return WholeListCoder(feature, profile, vocabulary)


class WholeListCoder(CategoryCoder):
    @staticmethod
    def folded(text: pl.Series) -> pl.Series:
        """Another letter case may give the values another order."""
        return text.str.to_lowercase().str.split(JOINT).list.sort().list.join(JOINT)
