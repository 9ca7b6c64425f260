"""A model's outputs as the columns of a file of predictions."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from cluster.options import PredictOptions
from data_pipeline.dataset.schema import Target
from data_pipeline.errors import InputError
from data_pipeline.options import Options, flag


def label_column(values: np.ndarray, target: Target) -> pa.Array:
    """Values of the target, or indices of classes as the user's labels. Labels that are plain integers stay so."""
    if not target.classes:
        return pa.array(values)
    return pa.array(target.labels).take(values.astype(np.int64))


def prediction_names(target: Target) -> list[str]:
    return ["prediction", *(f"probability_{label}" for label in target.named_classes)]


def refuse_log_options(options: Options, *names: str) -> None:
    for name in names:
        if getattr(options, name):
            raise InputError(f"{flag(name)} is for a run of fism or nais, and this run is on a table.")


def kept_names(options: PredictOptions, added: Sequence[str]) -> list[str]:
    """The columns of the source that are written before those `added`."""
    refuse_log_options(options, "top", "history")
    taken = set(options.keep).intersection(added)
    if taken:
        raise InputError(f"--keep {min(taken)!r} is also the name of an output column. Rename it in the source.")
    return list(dict.fromkeys(options.keep))


def prediction_columns(values: np.ndarray, target: Target) -> dict[str, pa.Array | np.ndarray]:
    """values: the task's `predictions`."""
    columns = [values]
    if values.ndim > 1:
        likeliest = label_column(values.argmax(axis=1), target)
        columns = [likeliest, *values.T]
    elif target.named_classes:
        columns = [values, 1 - values, values]
    return dict(zip(prediction_names(target), columns, strict=True))
