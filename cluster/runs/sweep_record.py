"""A sweep folder: the names of its files, and the record of its trials."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import mean, stdev
from typing import Any, Literal

from cluster.core.run_folder import DATASET_FOLDER, RunRecord
from data_pipeline.core.errors import InputError
from data_pipeline.storage.atomic import read_record, write_record
from t2g.metrics import higher_is_better

VERSION = 1
SWEEP_FILE = "sweep.json"
TRIALS_FILE = "trials.csv"
BEST_FOLDER = "best"
STOP_FILE = ".t2g-stop"
"""While it exists, running trials save and stop."""


@dataclass
class Trial:
    number: int
    params: dict[str, Any]
    scores: list[dict[str, Any] | None]
    """For each fold, its validation scores once it has ended."""
    steps: list[int]
    state: Literal["waiting", "running", "finished", "pruned", "failed"] = "waiting"
    rungs: list[float] = field(default_factory=list)
    """What early stopping has seen of it."""
    error: str | None = None
    logged: bool = False

    def values(self, name: str) -> list[float]:
        return (
            [x[name] for x in self.scores if x and x[name] is not None] if self.state in ("finished", "pruned") else []
        )

    def merit(self, metric: str) -> float | None:
        """The higher the better."""
        values = self.values(metric)
        return signed(mean(values), metric) if values else None


def signed(value: float, metric: str) -> float:
    return value if higher_is_better(metric) else -value


def fold_dataset(sweep: Path, fold: int | None) -> Path:
    return sweep / DATASET_FOLDER if fold is None else sweep / "folds" / str(fold)


def trial_run(sweep: Path, trial: Trial, fold: int = 0) -> Path:
    folder = sweep / "trials" / f"{trial.number:04}"
    return folder / f"fold-{fold}" if len(trial.scores) > 1 else folder


@dataclass(kw_only=True)
class SweepRecord:
    fixed: dict[str, Any]
    """The options that cannot change, where they are not at their defaults."""
    grid: dict[str, list[Any]]
    fingerprint: str | None = None
    metric: str | None = None
    state: Literal["running", "stopped", "failed", "finished"] = "running"
    error: str | None = None
    seconds: float = 0.0
    trials: list[Trial] = field(default_factory=list)
    best_trial: int | None = None
    """The one that the folder `best` is made from. It is whole once `best_done` is set."""
    best_done: bool = False

    def ranked(self) -> list[Trial]:
        """The finished trials, best first. The validation loss breaks ties."""

        def key(trial: Trial) -> tuple[float, float]:
            merit = trial.merit(str(self.metric))
            return (float("inf") if merit is None else -merit), mean(trial.values("loss"))

        return sorted((trial for trial in self.trials if trial.state == "finished"), key=key)

    def save(self, folder: Path) -> None:
        write_record(folder / SWEEP_FILE, "sweep", VERSION, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "SweepRecord":
        stored = read_record(folder / SWEEP_FILE, "sweep", VERSION)
        try:
            return cls(trials=[Trial(**each) for each in stored.pop("trials")], **stored)
        except (KeyError, TypeError) as error:
            raise InputError(f"{folder / SWEEP_FILE} is damaged: {error}") from None

    def result(self, folder: Path) -> dict[str, Any]:
        """What `--json` prints."""
        best = folder / BEST_FOLDER if self.best_done else None
        facts: dict[str, Any] = {"sweep": str(folder), "state": self.state, "error": self.error, "metric": self.metric}
        facts |= {"best": best and str(best), "best_trial": self.best_trial if best else None}
        test = RunRecord.load(best).test if best and best.exists() else None
        return facts | {"test": test, "seconds": self.seconds, "trials": [self._facts(folder, x) for x in self.trials]}

    def _facts(self, folder: Path, trial: Trial) -> dict[str, Any]:
        values, steps, runs = trial.values(str(self.metric)), list(trial.steps), range(len(trial.scores))
        for fold in (fold for fold in runs if trial.state == "running" and not trial.scores[fold]):
            with suppress(InputError):
                steps[fold] = (live := RunRecord.load(trial_run(folder, trial, fold))).step
                if len(runs) == 1 and live.valid and live.valid[str(self.metric)] is not None:
                    values = [live.valid[str(self.metric)]]
        facts = {"number": trial.number, "params": trial.params, "state": trial.state, "error": trial.error}
        facts |= {"metric": mean(values) if values else None, "spread": stdev(values) if values[1:] else None}
        return facts | {"steps": sum(steps), "runs": [str(trial_run(folder, trial, fold)) for fold in runs]}
