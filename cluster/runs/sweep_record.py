"""A sweep folder: the names of its files, and the record of its trials."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import mean, stdev
from typing import Any, Literal

from cluster.migrations import sweep_record
from cluster.run_folder import RunRecord
from data_pipeline.errors import InputError
from data_pipeline.storage.atomic import read_record, write_record
from t2g.metrics.definitions import merit

VERSION = 1
SWEEP_FILE = "sweep.json"
TRIALS_FILE = "trials.csv"
BEST_FOLDER = "best"
SHARED_FOLDER = "shared"
STOP_FILE = ".t2g-stop"
"""The file that tells running trials to save and stop, for as long as it exists."""


@dataclass
class TrialRecord:
    """One setting of the swept options. It has a run for each fold."""

    number: int
    params: dict[str, Any]
    scores: list[dict[str, Any] | None]
    """Each fold's validation scores, once it has ended."""
    steps: list[int]
    state: Literal["waiting", "running", "finished", "pruned", "failed"] = "waiting"
    rungs: list[float] = field(default_factory=list)
    """The trial's scores at the rungs that it has reached."""
    error: str | None = None
    logged: bool = False

    def values(self, name: str) -> list[float]:
        """One validation score in each fold where it is defined. A trial that has not ended has none."""
        if self.state not in ("finished", "pruned"):
            return []
        return [scores[name] for scores in self.scores if scores and scores[name] is not None]

    def merit(self, metric: str) -> float | None:
        """The trial's mean score over its folds, signed so that higher is better."""
        values = self.values(metric)
        return mean(merit(value, metric) for value in values) if values else None


def fold_dataset(sweep: Path, fold: int) -> Path:
    return sweep / "folds" / str(fold)


def trial_runs(sweep: Path, trial: TrialRecord) -> list[Path]:
    """The folder of each fold's run."""
    folder = sweep / "trials" / f"{trial.number:04}"
    return [folder / f"fold-{fold}" for fold in range(len(trial.scores))] if len(trial.scores) > 1 else [folder]


@dataclass(kw_only=True)
class SweepRecord:
    """The content of sweep.json, which is all the state that a sweep has."""

    fixed: dict[str, Any]
    """The options that cannot change, where they are not at their defaults."""
    grid: dict[str, list[Any]]
    fingerprint: str | None = None
    metric: str | None = None
    state: Literal["running", "stopped", "failed", "finished"] = "running"
    error: str | None = None
    seconds: float = 0.0
    trials: list[TrialRecord] = field(default_factory=list)
    best_trial: int | None = None
    """The trial that the folder `best` is made from. That folder is complete once `best_done` is set."""
    best_done: bool = False

    def ranked(self) -> list[TrialRecord]:
        """The finished trials, best first. The validation loss breaks ties."""

        def key(trial: TrialRecord) -> tuple[float, float]:
            own = trial.merit(str(self.metric))
            return (float("inf") if own is None else -own), mean(trial.values("loss"))

        return sorted((trial for trial in self.trials if trial.state == "finished"), key=key)

    def save(self, folder: Path) -> None:
        write_record(folder / SWEEP_FILE, "sweep", VERSION, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "SweepRecord":
        stored = read_record(folder / SWEEP_FILE, "sweep", VERSION)
        try:
            stored = sweep_record(stored)
            return cls(trials=[TrialRecord(**each) for each in stored.pop("trials")], **stored)
        except (KeyError, TypeError) as error:
            raise InputError(f"{folder / SWEEP_FILE} is damaged: {error}") from None

    def result(self, folder: Path) -> dict[str, Any]:
        """What `--json` prints."""
        best = folder / BEST_FOLDER
        winner = RunRecord.load(best) if self.best_done and best.exists() else None
        return {
            "sweep": str(folder),
            "state": self.state,
            "error": self.error,
            "metric": self.metric,
            "best": str(best) if self.best_done else None,
            "best_trial": self.best_trial if self.best_done else None,
            "test": winner and winner.test,
            "split": winner and winner.split,
            "seconds": self.seconds,
            "trials": [self._trial_result(folder, trial) for trial in self.trials],
        }

    def _trial_result(self, folder: Path, trial: TrialRecord) -> dict[str, Any]:
        """A running trial shows how far its runs have come."""
        metric = str(self.metric)
        values = trial.values(metric)
        steps = list(trial.steps)
        runs = trial_runs(folder, trial)
        for fold, run in enumerate(runs):
            if trial.state != "running" or trial.scores[fold]:
                continue
            with suppress(InputError):  # the run has not begun
                live = RunRecord.load(run)
                steps[fold] = live.step
                if len(runs) == 1 and live.valid and live.valid[metric] is not None:
                    values = [live.valid[metric]]
        return {
            "number": trial.number,
            "params": trial.params,
            "state": trial.state,
            "error": trial.error,
            "metric": mean(values) if values else None,
            "spread": stdev(values) if len(values) > 1 else None,
            "steps": sum(steps),
            "runs": list(map(str, runs)),
        }
