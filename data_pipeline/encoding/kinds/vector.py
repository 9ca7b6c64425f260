"""A column of vectors of one length, such as embeddings. Each element is a number of its own."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from data_pipeline.core.errors import InputError
from data_pipeline.core.options import PrepareOptions
from data_pipeline.dataset.schema import LONGEST_VECTOR, Feature
from data_pipeline.encoding.kinds.interface import Coder, ReadContext, SurveyedColumn
from data_pipeline.encoding.kinds.number import NumberKind, encode_numbers
from data_pipeline.encoding.onnx_graph import DOUBLE, Graph, OnnxFeature
from data_pipeline.encoding.values.lists import split_vectors, without_missing
from data_pipeline.readers.record_batch import RecordBatch


class VectorKind(NumberKind):
    """Takes lists of floats that all have one length. Lists of whole numbers are ids, unless `--numeric` says not."""

    forms = ("element",)

    def infer(self, column: SurveyedColumn, options: PrepareOptions) -> list[Feature] | None:
        name = column.name
        lists = column.survey.lists
        length = lists.vector_length
        if length is None or not (column.is_forced or lists.has_fractions):
            return None
        if length > LONGEST_VECTOR:
            raise InputError(
                f"column {name!r} holds vectors of {length:,} numbers; the limit is {LONGEST_VECTOR:,}. Use --ignore."
            )
        return [Feature(f"{name}[{position}]", name, "element", position=position) for position in range(length)]

    def read(self, batch: RecordBatch, features: Sequence[Feature], context: ReadContext) -> Iterator[pl.Series]:
        name = features[0].column
        elements, lengths, is_other = split_vectors(without_missing(batch.text(name), context.missing))
        is_wrong = is_other | ~np.isin(lengths, (0, len(features)))
        if is_wrong.any():
            cell = batch.describe_cell(name, pl.Series(is_wrong))
            raise InputError(f"{cell}, which is not a vector of {len(features)} numbers, as those of training were.")
        vectors = np.full((len(features), len(lengths)), np.nan)
        vectors[:, lengths > 0] = elements.reshape(-1, len(features)).T
        for feature in features:
            yield pl.Series(vectors[feature.position], nan_to_null=True)

    def to_onnx(self, graph: Graph, coder: Coder) -> OnnxFeature:
        length = sum(feature.column == coder.column for feature in graph.schema.features)
        vectors = graph.input(coder.column, DOUBLE, "a vector of numbers; NaN if missing", length)
        return encode_numbers(vectors.apply("Gather", coder.feature.position, axis=1), coder)
