"""`--class-weight` as a number for each class."""

from math import isfinite

import numpy as np

from data_pipeline.core.errors import InputError, listing
from data_pipeline.dataset.schema import Target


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
        place, weight = _parse_weight(item, target.classes)
        weights[place] *= weight
    return weights / np.average(weights, weights=counts) if given else weights


def _parse_weight(item: str, classes: tuple[str, ...]) -> tuple[int, float]:
    """The class's place and its weight. A label may differ in letter case, if no class has its exact spelling."""
    label, _, text = item.rpartition("=")
    label = label.strip()
    exact = [i for i, name in enumerate(classes) if name == label]
    places = exact or [i for i, name in enumerate(classes) if name.casefold() == label.casefold()]
    try:
        weight = float(text)
    except ValueError:
        weight = 0.0
    if len(places) != 1 or not (isfinite(weight) and weight > 0):
        raise InputError(
            f"--class-weight takes balanced, or LABEL=WEIGHT with a weight above 0, not {item!r}. "
            f"The labels are {listing(classes)}."
        )
    return places[0], weight
