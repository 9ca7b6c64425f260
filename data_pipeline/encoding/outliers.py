"""Find the few values of a numeric target that lie so far out that they decide the loss and the scores."""

import shlex
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from data_pipeline.core.warning import warn
from data_pipeline.readers.record_batch import RecordBatch

KEPT = 16
"""Distinct values at each end."""
GAP = 10.0
"""Outliers lie this many times as far from the centre as any other value."""
MOST_SHARE = 0.02
"""Values in a larger share of the rows are no outliers."""
FEWEST_ROWS = 20


class Extreme(NamedTuple):
    """One of the lowest or highest values."""

    value: float
    text: str
    location: str
    """The file and the line of its first row."""
    rows: int


class Extremes:
    """The lowest and highest values of a target."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.rows = 0
        self.kept: list[Extreme] = []

    def add(self, batch: RecordBatch, targets: np.ndarray) -> None:
        values, first_rows, counts = np.unique(targets, return_index=True, return_counts=True)
        ends = [i for i in range(len(values)) if i < KEPT or i >= len(values) - KEPT]
        texts = batch.row_text(self.name).gather(first_rows[ends])
        found = [
            Extreme(float(values[i]), text, batch.location(first_rows[i]), int(counts[i]))
            for i, text in zip(ends, texts, strict=True)
        ]
        self.merge((len(batch), found))

    def findings(self) -> tuple[int, list[Extreme]]:
        """The state as plain JSON values."""
        return self.rows, self.kept

    def merge(self, findings: tuple[int, Iterable[tuple]]) -> None:
        """Take in the `findings` of the rows that come next."""
        rows, found = findings
        self.rows += rows
        by_value = {extreme.value: extreme for extreme in self.kept}
        for fields in found:
            extreme = Extreme(*fields)
            first = by_value.get(extreme.value)
            by_value[extreme.value] = first._replace(rows=first.rows + extreme.rows) if first else extreme
        ordered = sorted(by_value.values())
        self.kept = ordered[:KEPT] + ordered[KEPT:][-KEPT:]

    def report(self, centre: float) -> None:
        """centre: a typical value of the target."""
        farthest = sorted(self.kept, key=lambda extreme: -abs(extreme.value - centre))[:KEPT]
        distances = np.array([abs(extreme.value - centre) for extreme in farthest])
        rows = np.cumsum([extreme.rows for extreme in farthest])
        apart = (distances[:-1] > GAP * distances[1:]) & (distances[1:] > 0)
        gaps = np.flatnonzero(apart & (rows[:-1] <= max(1, MOST_SHARE * self.rows)))
        if self.rows < FEWEST_ROWS or not len(gaps):
            return
        outliers = farthest[: gaps[-1] + 1]
        next_one = farthest[gaps[-1] + 1]
        spellings = ",".join(f'"{x.text}"' if "," in x.text else x.text for x in outliers)
        warn(
            f"{outliers[0].location}: the target {self.name!r} holds {outliers[0].text}, an outlier: all but "
            f"{rows[gaps[-1]]:,} row(s) lie no farther out than {next_one.text}. Those few will decide the squared "
            f"error. Correct them, or leave them out with --missing={shlex.quote(spellings)} --drop-unlabelled.",
            self.name,
        )
