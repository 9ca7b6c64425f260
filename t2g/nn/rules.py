"""What a network's shape and schema decide, for the layers and the kernels alike. This module does not import torch."""

import numpy as np

from data_pipeline.dataset.schema import FIRST_VALUE, LIMIT, Feature, Schema

FEW_VALUES = 10
"""A number with no more values than this has a code for each, and needs no curve."""
RAMP_HEIGHT = 0.5
SHORTEST_RAMP = 1e-6
MAX_TABLE_ROWS = 2**31 - 1
TABLE = "embedding.table"
"""Its name among a network's weights."""


def has_many_values(feature: Feature) -> bool:
    return not feature.is_trend and (bool(feature.buckets) or feature.values > FEW_VALUES)


def curved_features(schema: Schema, has_curves: bool) -> list[int]:
    return [i for i in schema.numeric if has_curves and has_many_values(schema.features[i])]


def kept_codes(schema: Schema, curved: list[int]) -> np.ndarray:
    """For each entry, the first code that counts as RARE. A curve does what a number's bins do, with less noise."""
    limits = [FIRST_VALUE + schema.features[i].values if i in curved else MAX_TABLE_ROWS for i in schema.feature_of]
    return np.array(limits, np.int32)


def layer_scale(inputs: int) -> float:
    """Adam moves every weight alike, so without this factor a linear layer's steps would grow with its inputs."""
    return min(1.0, 320 / inputs)


def number_ranges(schema: Schema) -> np.ndarray:
    """The lowest and the highest standardised numbers of the training rows, (2, numeric features)."""
    ranges = np.array([_standardised_range(schema.features[i]) for i in schema.numeric], np.float32)
    return ranges.reshape(-1, 2).T.copy()


def _standardised_range(feature: Feature) -> tuple[float, float]:
    """It holds 0, which stands for a missing number. A dataset of schema version 1 has no ranges."""
    if feature.scale is None or feature.low is None or feature.high is None:
        return -LIMIT, LIMIT
    low, high = feature.scale.apply(np.array([feature.low, feature.high]))
    return min(low, 0.0), max(high, 0.0)
