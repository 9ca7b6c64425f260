"""A column of free text. It is the list of its words."""

import polars as pl

from data_pipeline.core.options import PrepareOptions
from data_pipeline.core.warning import warn
from data_pipeline.dataset.schema import Feature
from data_pipeline.encoding.kinds.interface import Coder, SurveyedColumn
from data_pipeline.encoding.kinds.listing import ListKind, _list_input
from data_pipeline.encoding.onnx_graph import Graph, OnnxFeature
from data_pipeline.encoding.values.lists import split_words


class TextKind(ListKind):
    """Takes a column of sentences that hardly repeat. Those that do repeat, as titles do, are better as categories."""

    forms = ("words",)
    forced_by = ("text",)
    needs_survey = False

    def infer(self, column: SurveyedColumn, options: PrepareOptions) -> list[Feature] | None:
        survey = column.survey
        if column.is_forced or (survey.lists.holds_sentences and not survey.is_nearly_plain):
            return [Feature(column.name, column.name, "words")]
        return None

    def split(self, text: pl.Series, feature: Feature) -> pl.Series:
        return split_words(text)

    def to_onnx(self, graph: Graph, coder: Coder) -> OnnxFeature:
        column = coder.column
        name = graph.unused_name(f"{column}:words")
        warn(
            f"column {column!r} is text, and ONNX cannot split it into words. So pipeline.onnx takes {name!r}.", column
        )
        meaning = "the distinct words of a text in lower case, in the order in which they first come"
        return _list_input(graph, coder, name, meaning)
