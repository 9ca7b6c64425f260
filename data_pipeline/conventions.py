"""The forms in which scikit-learn's users name columns and validation rows."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from data_pipeline.errors import InputError


def column_labels(table: Any) -> list[Any] | None:
    """A data frame's, of whatever type. An array has none."""
    if hasattr(table, "column_names") and not hasattr(table, "iloc"):  # PyArrow's `columns` are its values
        return table.column_names
    return list(table.columns) if hasattr(table, "columns") else None


def selected(given: Any, labels: Sequence[Any], what: str) -> list[str | int]:
    """The chosen columns, as names or else positions. labels: those of X's columns. what: the argument's name."""
    if given is None:
        return []
    if isinstance(given, Mapping):
        raise InputError(f"{what} takes names, positions or a mask of columns, and not a dict.")
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        if len(items) != len(labels):
            raise InputError(f"{what} is a mask of {len(items)} value(s), but X has {len(labels)} columns.")
        return [position for position, is_chosen in enumerate(in_column_order(given, labels)) if is_chosen]
    chosen = [item if isinstance(item, str) else _position(item, labels, what) for item in items]
    positions = [item for item in chosen if isinstance(item, int)]
    if len(set(positions)) < len(positions):
        raise InputError(f"{what} holds a position more than once. A mask has to be of True and False.")
    return chosen


def in_column_order(values: Any, labels: Sequence[Any]) -> list[Any]:
    """A value for each column. A pandas series may hold them under the columns' labels, in any order."""
    is_labelled = hasattr(values, "loc") and set(values.index) == set(labels)
    return list(values.loc[list(labels)] if is_labelled else values)


def _position(item: Any, labels: Sequence[Any], what: str) -> int:
    is_position = isinstance(item, Integral) and not isinstance(item, bool) and 0 <= int(item) < len(labels)
    if item in labels and not isinstance(item, bool):
        if is_position and labels[item] != item:
            raise InputError(f"{what} holds {item}, one column's name and another's position. Give the name as text.")
        return labels.index(item)
    if not is_position:
        raise InputError(f"{what} holds {item}, which is out of range: X has columns 0 to {len(labels) - 1}.")
    return int(item)


def unpack_eval_set(eval_set: Any) -> tuple[Any, Any, Any]:
    """X, y and the weights or None. As in LightGBM and XGBoost, the tuple may stand in a list."""
    if isinstance(eval_set, list) and all(isinstance(each, tuple) for each in eval_set):
        if len(eval_set) != 1:
            raise InputError(f"eval_set takes one set of rows, which picks the model, and not {len(eval_set)}.")
        (eval_set,) = eval_set
    if not isinstance(eval_set, tuple | list) or len(eval_set) not in (2, 3):
        raise InputError("eval_set takes (X, y), or (X, y, sample_weight).")
    return eval_set[0], eval_set[1], eval_set[2] if len(eval_set) == 3 else None
