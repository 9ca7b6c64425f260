"""What a finished sweep's winner is worth: its ties, the edges of the grid, and what selecting models kept."""

from typing import Any

from cluster.families.registry import family_of_run
from cluster.report.selection import stability_selection
from cluster.runs.sweep_record import SweepRecord
from data_pipeline.storage.locations import location
from t2g.metrics.definitions import merit

ERRORS_IN_AN_INTERVAL = 4.2
"""The width of a test score's interval, in standard errors."""


def judged(result: dict[str, Any], record: SweepRecord, folds: int | None) -> dict[str, Any]:
    """A finished sweep's result, with the further keys."""
    trials = [trial | _kept(trial) for trial in result["trials"]]
    winner = next(trial for trial in trials if trial["number"] == result["best_trial"])
    error = _standard_error(winner, result)
    finished = [trial for trial in trials if trial["state"] == "finished" and trial["metric"] is not None]
    tied = []
    if error is not None:
        lowest = merit(winner["metric"], result["metric"]) - error
        tied = [
            each["number"]
            for each in finished
            if each is not winner and merit(each["metric"], result["metric"]) >= lowest
        ]
    at_edge = _at_edge(winner["params"], record.grid)
    further: dict[str, Any] = {"standard_error": error, "tied": tied, "at_edge": at_edge}
    if folds == 2 and "kept" in winner:
        fits = [family_of_run(run).kept(run) or {} for run in map(location, winner["runs"])]
        further["selection"] = stability_selection(fits, winner["kept"]["candidates"])
    return result | {"trials": trials} | further


def _kept(trial: dict[str, Any]) -> dict[str, Any]:
    """What the trial's first fold has kept."""
    run = location(trial["runs"][0])
    kept = trial["state"] == "finished" and family_of_run(run).kept(run)
    return {"kept": kept} if kept else {}


def _standard_error(winner: dict[str, Any], result: dict[str, Any]) -> float | None:
    """That of the winner's score: over its folds, or else as on the test rows, which are about as many."""
    if winner["spread"] is not None:
        return winner["spread"] / len(winner["runs"]) ** 0.5
    ends = (result["test"] or {}).get("intervals", {}).get(result["metric"])
    return (ends[1] - ends[0]) / ERRORS_IN_AN_INTERVAL if ends and winner["metric"] is not None else None


def _at_edge(params: dict[str, Any], grid: dict[str, list[Any]]) -> list[str]:
    """The numeric options whose best value may lie outside the grid. Nothing lies below 0."""
    numeric = {name: values for name, values in grid.items() if all(type(each) in (int, float) for each in values)}
    varied = {name: values for name, values in numeric.items() if len(set(values)) > 1}
    return [name for name, values in varied.items() if params.get(name) in {min(values), max(values)} - {0}]
