"""The options that decide a loss, checked against the target. This module imports no torch."""

from dataclasses import replace
from math import isfinite

import numpy as np

from data_pipeline.dataset.schema import Schema, Target
from data_pipeline.errors import InputError, listing
from t2g.options import ModelOptions

SKEWED_DEVIATION = 0.8
"""A skewed target's least deviation, in means. An exponential distribution has 1, and a uniform one from 0 has 0.58."""
MAX_DISPERSION = 10.0
"""The variance over the mean, up to which whole numbers are counts. Poisson's distribution has 1."""
FARTHEST_MEAN = 3.0
"""The largest mean of counts, in deviations from 0. Counts with a larger mean are all but normal."""


def with_regression_loss(options: ModelOptions, schema: Schema) -> ModelOptions:
    """The options with `auto` decided, if there is one target. Options that the targets do not allow are refused."""
    regressions = [target for target in schema.targets if target.task == "regression"]
    has_exposure = any(feature.form == "exposure" for feature in schema.features)
    name = options.regression_loss
    if name == "auto" and not schema.further:
        name = fitting_loss(schema.target)
    if has_exposure and options.regression_loss == "auto" and name in ("auto", "squared"):
        name = "poisson" if all(target.is_whole for target in regressions) else "tweedie"
    if name == "squared" and has_exposure:
        raise InputError("--exposure multiplies a mean, so it takes --regression-loss poisson, tweedie or gamma.")
    for target in (regressions or [schema.target]) if name not in ("auto", "squared") else ():
        _refuse_unless_allowed(name, target)
    if schema.further and (options.class_weight or options.negative_rate):
        raise InputError("--class-weight and --negative-rate take one target.")
    if options.monotone_features(schema) and any(target.task == "multiclass" for target in schema.targets):
        raise InputError("a prediction of more than two classes has no direction, so it cannot be monotone.")
    if options.quantiles and not regressions:
        raise InputError("--quantiles is for a regression. If the target is a number, pass --task regression.")
    if options.quantiles and schema.offset_factors.any() and name != "squared":
        raise InputError("with --exposure or --offset, --quantiles takes --regression-loss squared.")
    return replace(options, regression_loss=name) if regressions else options


def fitting_loss(target: Target) -> str:
    if target.low is None or target.low < 0:
        return "squared"
    is_near_zero = target.low == 0 and target.mean <= FARTHEST_MEAN * target.deviation
    if target.is_whole and is_near_zero and target.deviation**2 <= MAX_DISPERSION * target.mean:
        return "poisson"
    if target.deviation >= SKEWED_DEVIATION * target.mean:
        return "gamma" if target.low > 0 else "tweedie"
    return "squared"


def _refuse_unless_allowed(name: str, target: Target) -> None:
    start = f"--regression-loss {name}"
    if target.task != "regression":
        raise InputError(f"{start} is for numbers, but {target.name!r} is taken as classes. Pass --task regression.")
    if target.low is None:
        raise InputError(f"{start} needs the target's lowest value, which this dataset lacks. Prepare it again.")
    if target.low < 0:
        raise InputError(f"{start} takes no negative value, but {target.name!r} holds {target.low:g}.")
    if target.low == 0 and name == "gamma":
        raise InputError(f"{start} takes positive values, but {target.name!r} holds 0. Take tweedie, which allows it.")


def class_weights(given: tuple[str, ...], target: Target) -> np.ndarray:
    """One for each class, with a mean of 1 over the training rows. given: 'balanced', or items of LABEL=WEIGHT."""
    if given and not target.classes:
        raise InputError(f"--class-weight needs classes, but {target.name!r} is a regression target.")
    counts = np.maximum(target.counts, 1)
    weights = np.ones(len(counts))
    for item in given:
        if item.lower() == "balanced":
            weights /= counts
            continue
        label, _, text = (part.strip() for part in item.rpartition("="))
        exact = [i for i, name in enumerate(target.classes) if name == label]
        places = exact or [i for i, name in enumerate(target.classes) if name.casefold() == label.casefold()]
        try:
            weight = float(text)
        except ValueError:
            weight = 0.0
        if len(places) != 1 or not (isfinite(weight) and weight > 0):
            raise InputError(
                f"--class-weight takes balanced, or LABEL=WEIGHT with a weight above 0, not {item!r}. "
                f"The labels are {listing(target.classes)}."
            )
        weights[places] *= weight
    return weights / np.average(weights, weights=counts) if given else weights
