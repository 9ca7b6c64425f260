"""A list's values together, as one category. Unlike a pooled list, that has one code in a row, so it can be crossed."""

from collections.abc import Iterator, Sequence
from hashlib import blake2b

import polars as pl

from data_pipeline.core.options import PrepareOptions
from data_pipeline.dataset.profiles import Profile
from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE, Feature
from data_pipeline.encoding.kinds.category import SHORT_INTEGER, CategoryCoder, CategoryKind, pinned_if_constant
from data_pipeline.encoding.kinds.interface import Coder, FeatureStatistics, FittedFeature, ReadContext, SurveyedColumn
from data_pipeline.encoding.onnx_graph import Graph, OnnxFeature, Value
from data_pipeline.encoding.values.lists import JOINT, split_values, without_missing
from data_pipeline.encoding.values.respelling import ZERO_FRACTION
from data_pipeline.readers.record_batch import RecordBatch


class WholeListKind(CategoryKind):
    """A list's values together, as one category. Unlike a pooled list, that has one code, so it can be crossed.

    This kind takes no column itself: `ListKind` adds its feature where whole lists repeat, as a film's genres do.
    """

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

    def to_onnx(self, graph: Graph, coder: Coder) -> OnnxFeature:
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


class WholeListCoder(CategoryCoder):
    @staticmethod
    def folded(text: pl.Series) -> pl.Series:
        """Another letter case may give the values another order."""
        return text.str.to_lowercase().str.split(JOINT).list.sort().list.join(JOINT)


def _random_number(value: str) -> int:
    """The number has 46 bits, so that sums stay exact where a runtime adds them as doubles."""
    return int.from_bytes(blake2b(value.encode(), digest_size=6).digest()) >> 2
