"""Tables in memory, of pandas, Polars or NumPy, in the forms that the data pipeline reads."""

from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.utils import check_array


def _column(values: Any) -> pa.Array | pa.ChunkedArray:
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        for value in values:
            if isinstance(value, dict | list | set | tuple):
                raise TypeError(f"each argument must be a string or a number, not {type(value).__name__}") from None
        # Mixed types become text. NaN alone differs from itself.
        return pa.array([None if value is None or value != value else str(value) for value in values])


def as_columns(table: Any) -> list[pa.Array | pa.ChunkedArray]:
    if hasattr(table, "iloc") and table.ndim == 2:
        columns = [_column(table.iloc[:, i]) for i in range(table.shape[1])]
    elif hasattr(table, "to_arrow") and hasattr(table, "columns"):
        columns = table.to_arrow().columns
    else:
        array = check_array(table, dtype=None, ensure_all_finite=False, input_name="X")
        columns = list(map(_column, np.ascontiguousarray(array.T)))
    if not columns or not len(columns[0]):
        raise ValueError("X has no rows, or no columns.")
    return columns
