"""Which loss fits a numeric target. This module imports no torch."""

from dataclasses import replace

from data_pipeline.core.errors import InputError
from data_pipeline.dataset.schema import Target
from t2g.options import ModelOptions

SKEWED_DEVIATION = 0.8
"""In means. An exponential distribution has 1, and a uniform one from 0 has 0.58."""
MAX_DISPERSION = 10.0
"""The variance over the mean, up to which whole numbers are counts. Poisson's distribution has 1."""
FARTHEST_MEAN = 3.0
"""In deviations from 0. Counts with a larger mean are all but normal."""


def with_regression_loss(options: ModelOptions, target: Target) -> ModelOptions:
    """The options with `auto` decided. A loss that the target's training values do not allow is refused."""
    name = options.regression_loss
    if name == "auto":
        name = _fitting_loss(target)
    elif name != "squared":
        _refuse_unless_allowed(name, target)
    return replace(options, regression_loss=name) if target.task == "regression" else options


def _fitting_loss(target: Target) -> str:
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
