"""A run's options, metrics and scores, sent to MLflow or to any other Lightning logger as it goes."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from cluster.outcomes import repeating
from cluster.run_folder import CONFIG_FILE, METRICS_FILE, RunRecord, read_metrics
from cluster.runs.sweep_record import TrialRecord, trial_runs
from data_pipeline.errors import InputError
from data_pipeline.options import Options, option
from data_pipeline.progress import log
from data_pipeline.storage.locations import names_in

SECONDS_BETWEEN_SENDS = 2


@dataclass(frozen=True, kw_only=True)
class TrackingOptions(Options):
    """Where a run is logged, besides its own folder."""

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


class Tracker:
    """Sends one run to the user's loggers, bit by bit. A logger that fails costs a warning, and never the run."""

    def __init__(self, run: Path, options: TrackingOptions, sweep: Path | None = None) -> None:
        self.run = run
        self.options = options
        self.name = "-".join(run.parts[len(sweep.parts) :]) if sweep else run.name
        self.experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME") or (sweep.name if sweep else "table2graph")
        self.sent_rows = 0
        self.has_failed = False

    @cached_property
    def loggers(self) -> list[Any]:
        """The loggers are made with the first metrics, by when every option is decided."""
        loggers = _loggers(self.options, self.name, self.experiment)
        for logger in loggers:
            logger.log_hyperparams(yaml.safe_load((self.run / CONFIG_FILE).read_bytes()))
        return loggers

    def send(self) -> None:
        """Send the new rows of metrics.csv. After a failure, which may take minutes, they wait for `finish`."""
        if not self.has_failed:
            with self._failing_softly():
                self._send_new_rows()

    def finish(self, status: str = "success") -> None:
        """Send the scores and close the loggers. A run that failed before its first metrics is not logged."""
        if not self.sent_rows and status != "success":
            return
        with self._failing_softly():
            self._send_new_rows()
            record = RunRecord.load(self.run)
            for logger in self.loggers if self.sent_rows else []:
                logger.log_metrics(_prefixed("best_valid", record.valid) | _prefixed("test", record.test), record.step)
                logger.finalize(status)

    @contextmanager
    def _failing_softly(self) -> Iterator[None]:
        try:
            with redirect_stdout(sys.stderr):
                yield
        except Exception as error:
            if not self.has_failed:
                log.warning(f"{self.run} could not be logged: {' '.join(str(error).split())}")
            self.has_failed = True

    def _send_new_rows(self) -> None:
        if not self.options.wanted or METRICS_FILE not in names_in(self.run):
            return
        for row in read_metrics(self.run)[self.sent_rows :]:
            step = int(row.pop("step", self.sent_rows))
            values = {name: float(yaml.safe_load(text)) for name, text in row.items() if text}
            for logger in self.loggers:
                logger.log_metrics(values, step)
            self.sent_rows += 1


@contextmanager
def tracked(run: Path, options: TrackingOptions) -> Iterator[None]:
    """Follow the run's metrics.csv while the block trains. No worker ever waits for a logger, or holds its keys."""
    if not options.wanted:
        yield
        return
    tracker = Tracker(run, options)
    earlier_job = _job_of(run)

    def follow() -> None:
        if _job_of(run) != earlier_job:  # until then the folder may yet be refused
            tracker.send()

    status = "failed"
    try:
        with repeating(follow, SECONDS_BETWEEN_SENDS):
            yield
        status = "success"
    finally:
        tracker.finish(status)


def _job_of(run: Path) -> str | None:
    try:
        return RunRecord.load(run).job
    except (InputError, OSError):
        return None


def _prefixed(prefix: str, scores: dict[str, Any] | None) -> dict[str, Any]:
    return {f"{prefix}_{name}": value for name, value in (scores or {}).items() if isinstance(value, int | float)}


class SweepTracker:
    """Keeps a `Tracker` for each run of a sweep's trials.

    MLflow follows trials as they go. Another logger gets each at its end, since it may hold one run at a time.
    """

    def __init__(self, sweep: Path, options: TrackingOptions) -> None:
        self.sweep = sweep
        self.options = options
        self.following: dict[Path, Tracker] = {}
        """MLflow's tracker for each run that has begun."""

    def send(self, trials: list[TrialRecord]) -> None:
        if not self.options.wanted:
            return
        for trial in trials:
            if trial.logged or trial.state in ("waiting", "failed"):
                continue
            has_ended = trial.state != "running"
            for run in trial_runs(self.sweep, trial):
                if run not in self.following:
                    self.following[run] = Tracker(run, TrackingOptions(mlflow=self.options.mlflow), self.sweep)
                if has_ended:
                    self.following.pop(run).finish()
                    Tracker(run, replace(self.options, mlflow=None), self.sweep).finish()
                else:
                    self.following[run].send()
            trial.logged = has_ended

    def close(self, trials: list[TrialRecord]) -> None:
        """End the logging. A trial that is still followed has failed, or was stopped."""
        self.send(trials)
        for tracker in self.following.values():
            tracker.finish("failed")
