"""Find a column that the files of one source spell in different ways, as 117 and 117.0, or as true and t.

Two spellings within one file are two values. Across files they are one value, saved by two programs.
"""

from collections import defaultdict
from typing import Literal

import numpy as np
import polars as pl

from data_pipeline.dataset.schema import FLAGS
from data_pipeline.encoding.values.observations import Observations
from data_pipeline.encoding.values.vocabulary import INTEGER, ZERO_FRACTION, as_flags, mask, without_zero_fraction
from data_pipeline.readers.record_batch import RecordBatch

Difference = Literal["fraction", "flag"] | None
WHOLE = "(117)"
FRACTION = "(117.0)"
OTHER = "(not a flag)"
"""These three mark kinds of value among a file's styles. Its other styles are spellings of true and false."""


class FileStyles(Observations):
    """The kinds of value, and the spellings of true and false, that each file holds in one column."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.files: defaultdict[str, set[str]] = defaultdict(set)

    def add(self, batch: RecordBatch) -> None:
        of_files = [self.files[str(file.path)] for file in batch.files]
        text = batch.text(self.name)

        def note(style: str, where: pl.Series) -> None:
            for file in np.flatnonzero(np.bincount(batch.file_indices()[batch.by_row(self.name, mask(where))])):
                of_files[file].add(style)

        for style, pattern in ((WHOLE, INTEGER), (FRACTION, ZERO_FRACTION)):
            if not all(style in styles for styles in of_files):
                note(style, text.str.contains(pattern))
        if OTHER in of_files[0]:
            return
        if as_flags(text).null_count() > text.null_count():
            of_files[0].add(OTHER)  # in any one file, it rules out a column of flags
            return
        for spelling in text.drop_nulls().unique():
            note(spelling, text == spelling)

    def difference(self) -> Difference:
        """What differs between the files, and within none."""
        everywhere = set().union(*self.files.values())
        if OTHER not in everywhere and len(everywhere - {WHOLE, FRACTION}) > 2:
            meanings = [[FLAGS[x.lower()] for x in styles - {WHOLE, FRACTION}] for styles in self.files.values()]
            each_file_is_consistent = all(len(own) == len(set(own)) for own in meanings)
            if each_file_is_consistent and any(len(own) == 2 for own in meanings):
                return "flag"
        if {WHOLE, FRACTION} <= everywhere and not any({WHOLE, FRACTION} <= own for own in self.files.values()):
            return "fraction"
        return None


def unified(text: pl.Series, difference: Difference) -> pl.Series:
    """The text in one spelling, from which a `Vocabulary` matches the others."""
    if difference == "flag":
        return as_flags(text).replace({"1": "true", "0": "false"})
    return without_zero_fraction(text) if difference else text
