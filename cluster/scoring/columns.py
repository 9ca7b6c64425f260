"""A model's outputs as the columns of a file of predictions."""

import numpy as np
import pyarrow as pa
from torch import Tensor

from data_pipeline.dataset.schema import Target
from t2g.tasks import predictions


def label_column(values: np.ndarray, target: Target) -> pa.Array:
    """Values of the target, or indices of classes as the user's labels. Labels that are plain integers stay so."""
    if not target.classes:
        return pa.array(values)
    return pa.array(target.labels).take(values.astype(np.int64))


def prediction_names(target: Target) -> list[str]:
    if target.task != "multiclass":
        return ["prediction"]
    return ["prediction", *(f"probability_{label}" for label in target.classes)]


def prediction_columns(outputs: Tensor, target: Target) -> dict[str, pa.Array | np.ndarray]:
    values = predictions(outputs, target).cpu().numpy()
    columns = [values]
    if target.task == "multiclass":
        likeliest = label_column(values.argmax(axis=1), target)
        columns = [likeliest, *values.T]
    return dict(zip(prediction_names(target), columns, strict=True))
