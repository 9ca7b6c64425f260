"""The ONNX form of `NumberCoder` and of `Scale`, for all numeric features at once: values are (rows, features)."""

from collections.abc import Sequence
from math import inf, nan

import numpy as np

from data_pipeline.dataset.schema import DAY, FIRST_VALUE, LIMIT, MISSING, RARE, Scale
from data_pipeline.encoding.kinds.feature_kind import Coder
from data_pipeline.encoding.onnx_graph import DOUBLE, INT64, UNLISTED, Value


def encode_numbers(columns: Sequence[Value], coders: Sequence[Coder]) -> tuple[Value, Value]:
    """The codes and the standardised numbers. columns: each (rows,). A feature without a scale has the number 0."""
    graph = columns[0].graph
    values = graph.apply("Concat", *columns, axis=0).apply("Reshape", [len(columns), -1]).apply("Transpose")
    values = _capped(_as_in_training(values, coders), coders)
    is_missing = values.apply("IsNaN")
    has_scale = np.array([coder.feature.scale is not None for coder in coders])
    standardised = _standardised(values, [coder.feature.scale or Scale() for coder in coders])
    numbers = is_missing.apply("Or", ~has_scale).choose(0.0, standardised)
    return is_missing.choose(MISSING, _codes(values, coders)), numbers


def _as_in_training(values: Value, coders: Sequence[Coder]) -> Value:
    never_varied = np.array([coder.never_varied for coder in coders])
    if not never_varied.any():
        return values
    constants = [
        nan if coder.profile.constant is None or not coder.never_varied else coder.profile.constant for coder in coders
    ]
    if_missing = np.where([coder.feature.missing_share > 0 for coder in coders], nan, constants)
    pinned = values.apply("IsNaN").choose(if_missing, np.array(constants, float))
    return values.graph.constant(never_varied).choose(pinned, values)


def _capped(values: Value, coders: Sequence[Coder]) -> Value:
    """The ONNX form of `Feature.capped`."""
    horizons = np.array([inf if coder.feature.horizon is None else coder.feature.horizon for coder in coders])
    if np.isinf(horizons).all():
        return values
    is_time = values.graph.constant([coder.feature.form == "time" for coder in coders])
    return (values > horizons).choose(is_time.choose((values - horizons) % DAY, 0.0) + horizons, values)


def _codes(values: Value, coders: Sequence[Coder]) -> Value:
    edges = np.full((len(coders), 1 + max(len(coder.feature.edges) for coder in coders)), nan)
    for own, coder in zip(edges, coders, strict=True):
        own[: len(coder.feature.edges)] = coder.feature.edges
    shared = values.count_reached(edges) + [coder.first_bucket if coder.feature.buckets else RARE for coder in coders]
    known = sorted({int(number) for coder in coders for number in coder.known})
    if not known:
        return shared
    # A whole number is first given a small index, which then has room for the feature beside it.
    keys = {number: len(coders) * i for i, number in enumerate(known, 1)}
    codes = {
        keys[int(number)] + feature: FIRST_VALUE + position
        for feature, coder in enumerate(coders)
        for position, number in enumerate(coder.known)
    }
    whole = values.cast(INT64)
    key = whole.cast(DOUBLE).equals(values).choose(whole.look_up(keys, 0), 0)
    listed = (key + np.arange(len(coders))).look_up(codes, UNLISTED)
    return listed.equals(UNLISTED).choose(shared, listed)


def _standardised(values: Value, scales: Sequence[Scale]) -> Value:
    centre, width, mean, deviation = np.array([(x.centre, x.width, x.mean, x.deviation) for x in scales], float).T
    shifted = (values - centre) / width
    size = shifted.apply("Abs").apply("Min", 1e150)  # onnxruntime has Asinh only in single precision
    squashed = shifted.apply("Sign") * (size + (size * size + 1.0).apply("Sqrt")).apply("Log")
    shifted = values.graph.constant([scale.heavy for scale in scales]).choose(squashed, shifted)
    return ((shifted - mean) / deviation).apply("Clip", -LIMIT, LIMIT)
