"""The options that each command takes, by their headings in `--help`. A flag is also a keyword and a YAML key."""

from dataclasses import fields
from typing import Any

from cluster.core.options import (
    CompareOptions,
    DemoOptions,
    EvaluateOptions,
    ExplainOptions,
    GenerateOptions,
    OwnModelOptions,
    PredictOptions,
    ResumeOptions,
    SpreadOptions,
    TrainOptions,
)
from cluster.core.settings import read_config
from cluster.doctor.examination import DoctorLaunchOptions, DoctorOptions
from cluster.families.registry import OPTION_GROUPS, ModelChoice
from cluster.launchers.options import LaunchOptions
from cluster.runs.tracking import TrackingOptions
from cluster.sweeps.space import SweepOptions
from data_pipeline.core.options import Options, PrepareOptions, ReadOptions
from data_pipeline.storage.locations import location

Groups = dict[str, type[Options]]

_TRAINING: Groups = {
    "model": ModelChoice,
    "training": TrainOptions,
    "launching": LaunchOptions,
    **OPTION_GROUPS,
    "logging": TrackingOptions,
    "reading": ReadOptions,
    "preparing": PrepareOptions,
}
_OWN_MODEL: Groups = {"a model of your own": OwnModelOptions}
_SPREADING: Groups = {"workers": SpreadOptions, "launching": LaunchOptions}
SIGNATURES: dict[str, Groups] = {
    "demo": {"demo": DemoOptions},
    "generate": {"table": GenerateOptions},
    "prepare": {"reading": ReadOptions, "preparing": PrepareOptions, "launching": LaunchOptions},
    "train": _TRAINING,
    "resume": {
        "changes (by default, as in the run's last job)": ResumeOptions,
        "launching": LaunchOptions,
        "logging": TrackingOptions,
        **_OWN_MODEL,
    },
    "status": {},
    "evaluate": {"scoring": EvaluateOptions, "reading": ReadOptions, **_SPREADING, **_OWN_MODEL},
    "compare": {"comparing": CompareOptions, "reading": ReadOptions, **_OWN_MODEL},
    "predict": {"predicting": PredictOptions, "reading": ReadOptions, **_SPREADING, **_OWN_MODEL},
    "explain": {"explaining": ExplainOptions, "reading the file of names": ReadOptions, **_OWN_MODEL},
    "sweep": {"searching": SweepOptions} | _TRAINING,
    "export": _OWN_MODEL,
    "load": _OWN_MODEL,  # a function alone
    "doctor": {"the job": DoctorOptions, "launching": DoctorLaunchOptions},
}


def option_names(command: str) -> set[str]:
    return {spec.name for group in SIGNATURES[command].values() for spec in fields(group)}


def configured(path: str) -> dict[str, Any]:
    """The values in a `--config` file. One file may serve several commands, so it may hold the options of any."""
    known = {name for command in SIGNATURES for name in option_names(command)}
    return read_config(location(path), known | {"source", "out", "json"})
