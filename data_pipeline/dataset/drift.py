"""What each feature was like in training, and warnings where new rows differ from that."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_pipeline.dataset.schema import FIRST_VALUE, LIMIT, MISSING, RARE, Feature, Schema
from data_pipeline.migrations import constant_of_schema_1, rows_of_schema_1
from data_pipeline.progress import warn

LARGEST_USUAL_MIN_COUNT = 10
CELLS_OF_A_LARGE_TABLE = 500_000
"""Under schema version 1, only a table of this size can have given most of its empty cells the missing code."""
MIN_DIFFERENCE = 0.06
MIN_ODDS_RATIO = 3.0
FALSE_ALARMS = 0.001
"""About the most chance of any warning on rows that come from the training rows' source."""
MAX_UNSEEN_OF_IDS = 0.05
"""A column of numbers is a column of ids if its values, but for this share, have codes of their own."""
MAX_BEYOND_LIMIT = 1 / LIMIT**2
"""Chebyshev's bound on the share beyond the limit. It stands in under schema version 1, which does not store that."""


@dataclass(frozen=True)
class Profile:
    """What the training rows held of one feature."""

    rows: int
    """The training rows. Under schema version 1 it may be a lower bound."""
    missing_share: float
    unseen_share: float
    """The share of new rows from the same source that can be expected to lack a code of their own.

    For a list it is a share of the values.
    """
    empty_code: int
    """The code of an empty cell. Under schema version 1 a vocabulary may hold '' as a value."""
    constant: str | float | None
    """The only value in training, if there was but one."""


def profiles_of(schema: Schema, vocabulary: pa.Table) -> list[Profile]:
    owned = schema.by_feature(vocabulary)
    rows = schema.rows or sum(schema.target.counts)
    rows, exact = (rows, True) if rows else rows_of_schema_1(schema, owned)
    large = rows * len(schema.features) >= CELLS_OF_A_LARGE_TABLE
    return [_profile(feature, own, rows, exact, large) for feature, own in zip(schema.features, owned, strict=True)]


def _profile(feature: Feature, own: pa.Table, rows: int, exact: bool, large: bool) -> Profile:
    """A feature's profile in training. own: its rows of the vocabulary. exact: whether `rows` is exact."""
    counts = own["count"].to_numpy()
    missing_share = feature.missing_share
    empty_code = MISSING
    # Leave one out: a value that only just earned its code would not have without the row that is asked about.
    secure = counts[counts > counts.min(initial=LARGEST_USUAL_MIN_COUNT)].sum()
    unseen_share = max(0.0, 1 - missing_share - secure / rows)
    if feature.is_list:
        unseen_share = 1 - secure / (rows * feature.mean_length) if feature.mean_length else 0.0
        return Profile(rows, missing_share, max(0.0, unseen_share), empty_code, constant=None)
    empty_position = pc.index(own["value"], "").as_py()
    if empty_position >= 0:
        empty_share = counts[empty_position] / rows
        empty_code = MISSING if large and missing_share > empty_share else FIRST_VALUE + empty_position
        missing_share += empty_share
    constant: str | float | None = None
    if feature.has_number and feature.low is None:
        constant = constant_of_schema_1(feature, own, rows)
    elif feature.has_number:
        constant = feature.low if feature.low == feature.high else None
    elif exact and counts.tolist() == [rows]:
        value = own["value"][0].as_py()
        constant = value if feature.is_text else float(value)
    return Profile(rows, min(1.0, missing_share), unseen_share, empty_code, constant)


def _divergence(share: float, other: float) -> float:
    """The Kullback-Leibler divergence between two coins."""
    return sum(p * log(p / q) for p, q in ((share, other), (1 - share, 1 - other)) if p > 0)


def is_far(share: float, rows: int, trained_share: float, trained_rows: int, tests: int) -> bool:
    """Whether two shares differ by much, and by more than chance explains in so many tests (a G-test)."""
    low, high = sorted((share, trained_share))
    if high - low < MIN_DIFFERENCE or high * (1 - low) < MIN_ODDS_RATIO * low * (1 - high):
        return False
    pooled = (share * rows + trained_share * trained_rows) / (rows + trained_rows)
    evidence = rows * _divergence(share, pooled) + trained_rows * _divergence(trained_share, pooled)
    return evidence > log(tests / FALSE_ALARMS)


def _range(feature: Feature) -> np.ndarray:
    """The standardised numbers that lie within the training range. One that was clipped lies outside."""
    assert feature.scale is not None
    bounds = [-np.inf, np.inf] if feature.low is None else [feature.low, feature.high]
    inside = np.nextafter(np.float32(LIMIT), np.float32(0))
    return feature.scale.apply(np.array(bounds)).astype(np.float32).clip(-inside, inside)


class Drift:
    """Counts in encoded rows what the model has not learned about."""

    def __init__(self, schema: Schema, profiles: Sequence[Profile]) -> None:
        self.schema = schema
        self.profiles = profiles
        self.empty_codes = np.array([profile.empty_code for profile in profiles], np.int32)
        self.first_shared = np.array([FIRST_VALUE + feature.values for feature in schema.features], np.int32)
        ranges = np.array([_range(schema.features[i]) for i in schema.numeric], np.float32)
        self.lows, self.highs = ranges.reshape(-1, 2).T
        self.rows = 0
        self.counts = np.zeros((4, len(profiles)), np.int64)
        """For each feature: the missing values, the unseen ones, those out of range, and all, with each of a list's."""

    def add(self, codes: np.ndarray, numbers: np.ndarray) -> None:
        """Count some rows, as `Encoder.encode` gives them."""
        self.rows += len(codes)
        own = codes[:, : len(self.profiles)]
        missing = ((own == MISSING) | (own == self.empty_codes)).sum(axis=0, dtype=np.int32)
        unseen = ((own == RARE) | (own >= self.first_shared)).sum(axis=0, dtype=np.int32)
        values = np.full(len(self.profiles), len(codes))
        for i, entries in self.schema.lists.items():
            listed = codes[:, entries]
            unseen[i] = np.count_nonzero((listed == RARE) | (listed >= self.first_shared[i]))
            values[i] = np.count_nonzero(listed != MISSING)
        outside = np.zeros_like(values)
        outside[self.schema.numeric] = ((numbers < self.lows) | (numbers > self.highs)).sum(axis=0, dtype=np.int32)
        self.counts += [missing, unseen, outside, values]

    def findings(self) -> tuple[int, list[list[int]]]:
        """The state as plain JSON values."""
        return self.rows, self.counts.tolist()

    def merge(self, findings: tuple[int, list[list[int]]]) -> None:
        rows, counts = findings
        self.rows += rows
        self.counts += counts

    def report(self) -> None:
        for i, feature in enumerate(self.schema.features):
            if self.rows and feature.name == feature.column:  # a date's calendar fields follow the date itself
                self._report(i, feature, self.profiles[i])

    def _report(self, i: int, feature: Feature, profile: Profile) -> None:
        missing, unseen, outside, values = self.counts[:, i]
        shares = {"missing": (missing / self.rows, profile.missing_share)}
        moves_on = feature.is_trend or feature.form == "time"
        if feature.has_number and not moves_on:
            usual = MAX_BEYOND_LIMIT if feature.low is None else feature.clipped_share
            shares["outside the training range"] = outside / self.rows, usual
        if not moves_on and (not feature.has_number or profile.unseen_share <= MAX_UNSEEN_OF_IDS):
            known = max(0.0, 1 - profile.missing_share - profile.unseen_share)
            usual = profile.unseen_share + (1 - feature.recurrence) * known
            shares["unseen or rare"] = unseen / max(1, values), usual
        for what, (share, usual) in shares.items():
            worse = share > usual or what == "missing"
            if worse and is_far(share, self.rows, usual, profile.rows, len(self.profiles)):
                warn(
                    f"column {feature.column!r}: {share:.0%} of the values are {what}, where training leads one to "
                    f"expect {usual:.0%}. Check that the column is written and measured as it was in training.",
                    feature.column,
                )
                return
