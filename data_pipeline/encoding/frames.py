"""Tables in memory, of pandas, Polars or NumPy, in the forms that the data pipeline reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.utils import check_array

from data_pipeline.core.errors import InputError, listing
from data_pipeline.readers.formats.cells import leaves
from data_pipeline.readers.table import match_name


def as_column(values: Any) -> pa.Array | pa.ChunkedArray:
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
        columns = [as_column(table.iloc[:, i]) for i in range(table.shape[1])]
    elif hasattr(table, "to_arrow") and hasattr(table, "columns"):
        columns = table.to_arrow().columns
    else:
        array = check_array(table, dtype=None, ensure_all_finite=False, input_name="X")
        columns = list(map(as_column, np.ascontiguousarray(array.T)))
    if not columns or not len(columns[0]):
        raise ValueError("X has no rows, or no columns.")
    return columns


def named_columns(table: Any, names: Sequence[str]) -> list[pa.Array | pa.ChunkedArray]:
    """A data frame's columns or struct fields of these names. An array has to hold just those, in this order."""
    if not hasattr(table, "columns"):
        columns = as_columns(table)
        if len(columns) != len(names):
            raise InputError(f"X has {len(columns)} columns, but the model takes {len(names)}: {listing(names)}.")
        return columns
    given = {name.strip(): name for name in table.columns if isinstance(name, str)}
    matches = {name: match_name(name, given) for name in names}
    unmatched = [name for name, match in matches.items() if match is None]
    structs = [outer for outer in given if any(name.startswith(f"{outer}.") for name in unmatched)]
    needed = list(dict.fromkeys([*filter(None, matches.values()), *structs]))
    arrow = pa.table(as_columns(table[[given[name] for name in needed]]) if needed else [], names=needed)
    fields = {leaf.name: leaf for leaf in leaves(arrow.schema)}
    missing = [name for name in unmatched if name not in fields]
    if missing:
        raise InputError(f"X has no column {listing(missing)}.")
    return [arrow[match] if match else fields[name].of(arrow) for name, match in matches.items()]
