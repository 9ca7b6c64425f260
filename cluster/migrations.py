"""Migrations, which bring a run, a checkpoint or a sweep of an earlier format up to date as it is read."""

from collections.abc import Mapping
from typing import Any

import data_pipeline.migrations
import t2g.migrations
from data_pipeline.migrations import renamed
from t2g.options import MODELS
from t2g.own_models import is_own_model

RENAMED_OPTIONS = data_pipeline.migrations.RENAMED_OPTIONS | t2g.migrations.RENAMED_OPTIONS
EARLIER_TRAINING = {"interleave": 1, "refit": False}


def current_names(options: Mapping[str, Any]) -> dict[str, Any]:
    return renamed(options, RENAMED_OPTIONS)


def unstored_options(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The model's options that are newer than a run, with the values that it was in effect trained with."""
    model = stored.get("model", "table2graph")
    earlier = t2g.migrations.EARLIER_DEFAULTS if model in MODELS or is_own_model(model) else {}
    return {name: value for name, value in earlier.items() if name not in stored}


def run_options(stored: Mapping[str, Any]) -> dict[str, Any]:
    return EARLIER_TRAINING | unstored_options(stored) | dict(stored)


def sweep_record(stored: dict[str, Any]) -> dict[str, Any]:
    fixed = current_names(stored["fixed"])
    if "range" in fixed:
        fixed["range"] = current_names(fixed["range"])
    trials = [trial | {"params": current_names(trial["params"])} for trial in stored["trials"]]
    return stored | {"fixed": fixed, "grid": current_names(stored["grid"]), "trials": trials}
