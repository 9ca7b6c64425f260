"""A finished run's options, metrics and scores, sent to MLflow or to any other Lightning logger."""

import os
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from cluster.core.run_folder import CONFIG_FILE, RunRecord, read_metrics
from data_pipeline.core.errors import InputError
from data_pipeline.core.options import Options, option
from data_pipeline.core.progress import log


@dataclass(frozen=True, kw_only=True)
class TrackingOptions(Options):
    """Where a finished run is logged, besides its own folder."""

    mlflow: str | None = option(None, "an MLflow tracking URI, such as sqlite:///mlflow.db")
    logger: str | None = option(None, "a Lightning logger's class, such as lightning.pytorch.loggers.CSVLogger")
    logger_option: tuple[str, ...] = option((), "an argument for that class (repeatable)", whole="NAME=VALUE")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mlflow and not find_spec("mlflow"):
            raise InputError("--mlflow needs MLflow: pip install mlflow-skinny.")
        if self.logger_option and not (self.logger and all("=" in text for text in self.logger_option)):
            raise InputError("--logger-option takes NAME=VALUE, and goes with --logger.")
        if self.logger:
            _logger_class(self.logger)

    @property
    def wanted(self) -> bool:
        return bool(self.mlflow or self.logger)


def _logger_class(name: str) -> type:
    from lightning.pytorch.loggers import Logger

    module, _, class_name = name.rpartition(".")
    try:
        found = getattr(import_module(module or "lightning.pytorch.loggers"), class_name)
    except (AttributeError, ImportError, TypeError) as error:
        raise InputError(f"--logger {name} cannot be loaded: {error}.") from None
    if not (isinstance(found, type) and issubclass(found, Logger)):
        raise InputError(f"--logger {name} is not a Lightning logger.")
    return found


def _loggers(options: TrackingOptions, name: str, experiment: str) -> list[Any]:
    loggers: list[Any] = []
    if options.mlflow:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from lightning.pytorch.loggers import MLFlowLogger

        loggers.append(MLFlowLogger(experiment, name, options.mlflow))
    if options.logger:
        arguments = {}
        for text in options.logger_option:
            key, value = text.replace("{run}", name).split("=", 1)
            arguments[key] = yaml.safe_load(value)
        loggers.append(_logger_class(options.logger)(**arguments))
    return loggers


def track(run: Path, options: TrackingOptions, sweep: Path | None = None) -> None:
    """A logger that fails costs a warning, and never the run."""
    if not options.wanted:
        return
    name = "-".join(run.parts[len(sweep.parts) :]) if sweep else run.name
    experiment = sweep.name if sweep else "table2graph"
    try:
        with redirect_stdout(sys.stderr):
            for logger in _loggers(options, name, experiment):
                _log_run(logger, run)
    except Exception as error:
        log.warning(f"{run} could not be logged: {' '.join(str(error).split())}")


def _log_run(logger: Any, run: Path) -> None:
    logger.log_hyperparams(yaml.safe_load((run / CONFIG_FILE).read_bytes()))
    for index, row in enumerate(read_metrics(run)):
        step = int(row.pop("step", index))
        values = {name: float(yaml.safe_load(text)) for name, text in row.items() if text}
        logger.log_metrics(values, step)
    record = RunRecord.load(run)
    logger.log_metrics(_prefixed("best_valid", record.valid) | _prefixed("test", record.test), record.step)
    logger.finalize("success")


def _prefixed(prefix: str, scores: dict[str, Any] | None) -> dict[str, Any]:
    return {f"{prefix}_{name}": value for name, value in (scores or {}).items() if value is not None}
