"""Find a column that the files of one source spell in different ways, as 117 and 117.0, or as true and t.

Two spellings within one file are two values. Across files they are one value, saved by two programs.
"""

from collections import defaultdict
from typing import Literal

import polars as pl

from data_pipeline.dataset.schema import FLAGS
from data_pipeline.encoding.values.respelling import INTEGER, ZERO_FRACTION, as_flags, without_zero_fraction
from data_pipeline.readers.record_batch import RecordBatch

Difference = Literal["fraction", "flag"]
WHOLE = "(117)"
FRACTION = "(117.0)"
OTHER = "(not a flag)"
"""These three mark kinds of value among a file's styles. Its other styles are spellings of true and false."""


class FileStyles:
    """For one column, the kinds of value and the spellings of true and false that each file holds."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.files: defaultdict[str, set[str]] = defaultdict(set)

    def add(self, batch: RecordBatch) -> None:
        styles = self.files[str(batch.file.path)]
        text = batch.text(self.name).drop_nulls()
        for style, pattern in ((WHOLE, INTEGER), (FRACTION, ZERO_FRACTION)):
            if style not in styles and text.str.contains(pattern).any():
                styles.add(style)
        if OTHER not in styles:
            styles.update(text.unique().to_list() if as_flags(text).null_count() == 0 else [OTHER])

    def findings(self) -> dict[str, list[str]]:
        return {file: sorted(styles) for file, styles in self.files.items()}

    def merge(self, findings: dict[str, list[str]]) -> None:
        for file, styles in findings.items():
            self.files[file].update(styles)

    def difference(self) -> Difference | None:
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


def unified(text: pl.Series, difference: Difference | None) -> pl.Series:
    """In one spelling, from which a `Vocabulary` matches the others."""
    if difference == "flag":
        return as_flags(text).replace({"1": "true", "0": "false"})
    return without_zero_fraction(text) if difference else text
