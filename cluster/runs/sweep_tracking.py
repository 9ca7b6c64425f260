"""A sweep's trials, sent to the user's loggers."""

from dataclasses import replace
from pathlib import Path

from cluster.runs.sweep_record import Trial, trial_run
from cluster.runs.tracking import Tracker, TrackingOptions


class SweepTracker:
    """MLflow follows trials as they go. Another logger gets each at its end, since it may hold one run at a time."""

    def __init__(self, sweep: Path, options: TrackingOptions) -> None:
        self.sweep = sweep
        self.options = options
        self.following: dict[int, list[Tracker]] = {}
        """By the number of the trial, one for each fold."""

    def send(self, trials: list[Trial]) -> None:
        if not self.options.wanted:
            return
        for trial in trials:
            if trial.state == "running":
                for tracker in self._followers(trial):
                    tracker.send()
            elif trial.state in ("finished", "pruned") and not trial.logged:
                self._finish(trial)

    def close(self, trials: list[Trial]) -> None:
        """A trial that is still followed has failed, or was stopped."""
        self.send(trials)
        for trackers in self.following.values():
            for tracker in trackers:
                tracker.finish("failed")
        self.following.clear()

    def _finish(self, trial: Trial) -> None:
        for tracker in (*self._followers(trial), *self._trackers(trial, replace(self.options, mlflow=None))):
            tracker.finish()
        del self.following[trial.number]
        trial.logged = True

    def _followers(self, trial: Trial) -> list[Tracker]:
        if trial.number not in self.following:
            self.following[trial.number] = self._trackers(trial, TrackingOptions(mlflow=self.options.mlflow))
        return self.following[trial.number]

    def _trackers(self, trial: Trial, options: TrackingOptions) -> list[Tracker]:
        return [Tracker(trial_run(self.sweep, trial, fold), options, self.sweep) for fold in range(len(trial.scores))]
