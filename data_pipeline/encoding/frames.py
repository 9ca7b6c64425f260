"""Tables in memory, of pandas, Polars, PyArrow or NumPy, in the one form in which every interface reads them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_pipeline.conventions import column_labels
from data_pipeline.errors import InputError, listing
from data_pipeline.readers.formats.arrow_cells import leaves
from data_pipeline.readers.table import match_name


def _is_present(value: Any) -> bool:
    """NaN, NaT and their like differ from themselves, and pandas's NA does not know whether it does."""
    equals_itself = value == value
    return value is not None and isinstance(equals_itself, bool | np.bool_) and bool(equals_itself)


def as_column(values: Any) -> pa.Array | pa.ChunkedArray:
    """The bands of `pd.cut` become categories, a period its first moment, and mixed types text."""
    kind = str(getattr(values, "dtype", ""))
    if kind.startswith("interval") or (kind == "category" and values.cat.categories.dtype.kind == "O"):
        values = values.astype("category")
        texts = pa.array(list(map(str, values.cat.categories)), pa.string())
        return texts.take(pa.array(values.cat.codes, mask=values.isna().to_numpy())).dictionary_encode()
    if kind.startswith("period"):
        values = values.dt.start_time
    elif kind.startswith("Sparse"):
        values = values.sparse.to_dense()
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        for value in values:
            if isinstance(value, dict | list | set | tuple):
                raise TypeError(f"each argument must be a string or a number, not {type(value).__name__}") from None
        return pa.array([str(value) if _is_present(value) else None for value in values], pa.string())


def as_table(table: Any, only: Sequence[int] | None = None) -> pa.Table:
    """Names become text, and those of an array are x0, x1 and so on. only: the positions of a frame's to take."""
    labels = column_labels(table)
    if labels is None:
        columns = _array_columns(table)
        return pa.table(columns, [f"x{i}" for i in range(len(columns))])
    positions = range(len(labels)) if only is None else only
    names = [str(labels[i]).strip() for i in positions]
    if not labels or not len(table):
        raise InputError("the data frame has no rows, or no columns.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"the data frame has a duplicate column name {listing(repeated)}. Give each its own name.")
    if hasattr(table, "iloc"):
        return pa.table([as_column(table.iloc[:, i]) for i in positions], names)
    arrow = table.to_arrow() if hasattr(table, "to_arrow") else pa.table(table)
    return arrow.select(list(positions)).rename_columns(names)


def _array_columns(table: Any) -> list[pa.Array | pa.ChunkedArray]:
    from sklearn.utils import check_array  # which takes a second to load

    array = check_array(table, dtype=None, ensure_all_finite=False, input_name="X")
    columns = list(map(as_column, np.ascontiguousarray(array.T)))
    if np.ma.is_masked(table):
        return [pc.if_else(mask, None, column) for mask, column in zip(table.mask.T, columns, strict=True)]
    return columns


def named_columns(table: Any, names: Sequence[str]) -> list[pa.Array | pa.ChunkedArray]:
    """A data frame's columns or struct fields of these names. An array has to hold just those, in this order."""
    labels = column_labels(table)
    if labels is None:
        columns = as_table(table).columns
        if len(columns) != len(names):
            raise InputError(f"X has {len(columns)} columns, but the model takes {len(names)}: {listing(names)}.")
        return columns
    given = dict.fromkeys(str(label).strip() for label in labels)
    matches = {name: match_name(name, given) for name in names}
    unmatched = [name for name, match in matches.items() if match is None]
    needed = {*matches.values(), *(outer for outer in given if any(name.startswith(f"{outer}.") for name in unmatched))}
    arrow = as_table(table, [i for i, label in enumerate(labels) if str(label).strip() in needed])
    fields = {leaf.name: leaf for leaf in leaves(arrow.schema)}
    missing = [name for name in unmatched if name not in fields]
    if missing:
        raise InputError(f"X has no column {listing(missing)}.")
    return [arrow[match] if match else fields[name].of(arrow) for name, match in matches.items()]
