"""The `eval_set` of an estimator's `fit`."""

from typing import Any

from data_pipeline.core.errors import InputError


def unpack_eval_set(eval_set: Any) -> tuple[Any, Any, Any]:
    """X, y and the weights or None. As in LightGBM and XGBoost, the tuple may stand in a list."""
    if isinstance(eval_set, list) and all(isinstance(each, tuple) for each in eval_set):
        if len(eval_set) != 1:
            raise InputError(f"eval_set takes one set of rows, which picks the model, and not {len(eval_set)}.")
        (eval_set,) = eval_set
    if not isinstance(eval_set, tuple | list) or len(eval_set) not in (2, 3):
        raise InputError("eval_set takes (X, y), or (X, y, sample_weight).")
    return eval_set[0], eval_set[1], eval_set[2] if len(eval_set) == 3 else None
