"""What the training rows held of each feature, as the schema and the vocabulary tell it. Needs no Polars."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, Feature, Schema
from data_pipeline.migrations import constant_of_schema_1, rows_of_schema_1

LARGEST_USUAL_MIN_COUNT = 10
CELLS_OF_A_LARGE_TABLE = 500_000
"""Under schema version 1, only a table of this size can have given most of its empty cells the missing code."""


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
    starts = np.cumsum([0, *(feature.values for feature in schema.features)])
    owned = [vocabulary.slice(start, feature.values) for start, feature in zip(starts, schema.features, strict=False)]
    rows = schema.rows or sum(schema.target.counts)
    rows, exact = (rows, True) if rows else rows_of_schema_1(schema, owned)
    large = rows * len(schema.features) >= CELLS_OF_A_LARGE_TABLE
    return [_profile(feature, own, rows, exact, large) for feature, own in zip(schema.features, owned, strict=True)]


def _profile(feature: Feature, own: pa.Table, rows: int, exact: bool, large: bool) -> Profile:
    """own: the feature's rows of the vocabulary. exact: whether `rows` is."""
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
    if feature.has_number:
        constant: str | float | None = _constant_number(feature, own, rows)
    elif exact and counts.tolist() == [rows]:
        value = own["value"][0].as_py()
        constant = value if feature.is_text else float(value)
    else:
        constant = None
    return Profile(rows, min(1.0, missing_share), unseen_share, empty_code, constant)


def _constant_number(feature: Feature, own: pa.Table, rows: int) -> float | None:
    if feature.low is not None:
        return feature.low if feature.low == feature.high else None
    return constant_of_schema_1(feature, own, rows)
