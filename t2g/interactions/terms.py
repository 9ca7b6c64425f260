"""A model's output on some rows, taken apart into the terms that belong to columns and to pairs of them."""

from dataclasses import dataclass

import numpy as np

from data_pipeline.dataset.folder import Rows
from t2g.interactions.probe import Columns, Pair, Probe, subsets


def first_rows(rows: Rows, most: int) -> Rows:
    return rows.take(np.arange(min(most, len(rows.row))))


def _each_row(rows: Rows) -> list[Rows]:
    return [rows.take(np.array([i])) for i in range(len(rows.row))]


def in_place_of_others(probe: Probe, rows: Rows, anchors: Rows, columns: list[int]) -> np.ndarray:
    """The mean output of the anchor rows when they take these columns from each row: a function of those alone."""
    return np.mean([probe.outputs(anchor, rows, columns) for anchor in _each_row(anchors)], axis=0)


def without(probe: Probe, rows: Rows, anchors: Rows, columns: list[int]) -> np.ndarray:
    """The mean output of each row when it takes these columns from the anchors: a function of all other columns."""
    return np.mean([probe.outputs(rows, anchor, columns) for anchor in _each_row(anchors)], axis=0)


@dataclass
class Terms:
    """The output as a function of `only` some columns, and `lacking` them. Every array is (rows, outputs)."""

    whole: np.ndarray
    only: dict[Columns, np.ndarray]
    lacking: dict[Columns, np.ndarray]

    @classmethod
    def of(cls, probe: Probe, rows: Rows, anchors: Rows, pairs: list[Pair], triples: list[Columns]) -> "Terms":
        """Triples get a `pure` term alone."""
        groups = dict.fromkeys(part for pair in pairs for part in subsets(pair))
        with_triples = groups | dict.fromkeys(part for triple in triples for part in subsets(triple))
        only = {each: in_place_of_others(probe, rows, anchors, list(each)).astype(np.float32) for each in with_triples}
        lacking = {group: without(probe, rows, anchors, list(group)).astype(np.float32) for group in groups}
        return cls(probe.outputs(rows), only, lacking)

    def pure(self, columns: Columns) -> np.ndarray:
        """The interaction of all these columns with the others held fixed, up to a constant."""
        return np.sum([(-1) ** (len(columns) - len(part)) * self.only[part] for part in subsets(columns)], axis=0)

    def total(self, pair: Columns) -> np.ndarray:
        """All terms that hold both columns, those of higher order included."""
        return self.whole - self.lacking[pair[:1]] - self.lacking[pair[1:]] + self.lacking[pair]

    def apart(self, pair: Columns) -> list[np.ndarray]:
        """The rest of the model, in three parts, none of which depends on both columns."""
        return [self.lacking[group] for group in (pair[:1], pair[1:], pair)]
