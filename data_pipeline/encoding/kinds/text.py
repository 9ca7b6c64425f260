"""A column of free text. It is the list of its words."""

import polars as pl

from data_pipeline.core.options import PrepareOptions
from data_pipeline.dataset.schema import Feature
from data_pipeline.encoding.kinds.interface import SurveyedColumn
from data_pipeline.encoding.kinds.listing import ListKind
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
