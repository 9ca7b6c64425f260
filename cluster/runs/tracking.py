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

    module, _, own = name.rpartition(".")
    try:
        found = getattr(import_module(module or "lightning.pytorch.loggers"), own)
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
        pairs = (text.replace("{run}", name).split("=", 1) for text in options.logger_option)
        loggers.append(_logger_class(options.logger)(**{key: yaml.safe_load(value) for key, value in pairs}))
    return loggers


def track(run: Path, options: TrackingOptions, sweep: Path | None = None) -> None:
    """A logger that fails costs a warning, and never the run."""
    if not options.wanted:
        return
    record, name = RunRecord.load(run), "-".join(run.parts[len(sweep.parts) :]) if sweep else run.name
    rows = read_metrics(run)
    scores = {
        f"{split}_{key}": value
        for split, own in (("best_valid", record.valid), ("test", record.test))
        for key, value in (own or {}).items()
        if value is not None
    }
    try:
        with redirect_stdout(sys.stderr):
            for logger in _loggers(options, name, sweep.name if sweep else "table2graph"):
                logger.log_hyperparams(yaml.safe_load((run / CONFIG_FILE).read_bytes()))
                for i, row in enumerate(rows):
                    step = int(row.get("step", i))
                    logger.log_metrics(
                        {key: float(yaml.safe_load(text)) for key, text in row.items() if text and key != "step"}, step
                    )
                logger.log_metrics(scores, record.step)
                logger.finalize("success")
    except Exception as error:
        log.warning(f"{run} could not be logged: {' '.join(str(error).split())}")
