"""How a sweep's trials compare: what its winner is worth, and its trials as text, also in a table that is live."""

import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable
from math import inf
from statistics import mean
from typing import Any

from cluster.families.registry import family_of_run
from cluster.report.selection import describe_selection, stability_selection
from cluster.report.summaries import describe_scores, printable
from cluster.runs.status import describe_job
from cluster.runs.sweep_record import SweepRecord, TrialRecord
from data_pipeline.errors import listing
from data_pipeline.storage.locations import location
from t2g.metrics.definitions import merit, metric_label

STATE_ORDER = ("running", "finished", "pruned", "failed", "waiting")
MAX_LINES = 20
SECONDS_BETWEEN_LOGS = 60
ERRORS_IN_AN_INTERVAL = 4.2
"""The width of a test score's interval, in standard errors."""


def judged(result: dict[str, Any], record: SweepRecord, folds: int | None) -> dict[str, Any]:
    """A finished sweep's result, with the further keys."""
    trials = [trial | _kept(trial) for trial in result["trials"]]
    winner = next(trial for trial in trials if trial["number"] == result["best_trial"])
    error = _standard_error(winner, result)
    finished = [trial for trial in trials if trial["state"] == "finished" and trial["metric"] is not None]
    lowest = inf if error is None else merit(winner["metric"], result["metric"]) - error
    near = [each for each in finished if merit(each["metric"], result["metric"]) >= lowest]
    tied = [each["number"] for each in near if each is not winner]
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


def joined_if_list(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list) else value


def shown(value: Any) -> str:
    """An option's value, as text for people."""
    return f"{value:g}" if isinstance(value, float) else printable(str(joined_if_list(value)))


def setting(params: dict[str, Any]) -> str:
    return " ".join(f"{name}={shown(value)}" for name, value in params.items())


def describe_trial(trial: TrialRecord, metric: str) -> str:
    values = trial.values(metric)
    outcome = trial.error or (f"{metric_label(metric)} {mean(values):.4f}" if values else "no score")
    return f"trial {trial.number} ({setting(trial.params)}) {trial.state}: {outcome}"


def score_text(trial: dict[str, Any]) -> str:
    spread = "" if trial["spread"] is None else f" +- {trial['spread']:.4f}"
    return "" if trial["metric"] is None else f"{trial['metric']:.4f}{spread}"


def in_order(sweep: dict[str, Any]) -> list[dict[str, Any]]:
    """The running trials, then the others from the best down."""

    def key(trial: dict[str, Any]) -> tuple[int, float]:
        own = -inf if trial["metric"] is None else merit(trial["metric"], sweep["metric"])
        return STATE_ORDER.index(trial["state"]), -own

    return sorted(sweep["trials"], key=key)


def trial_table(sweep: dict[str, Any], most: int = MAX_LINES) -> list[str]:
    names = list(dict.fromkeys(name for trial in sweep["trials"] for name in trial["params"]))
    rows = [["trial", *names, "state", "steps", f"validation {sweep['metric']}"]]
    for trial in in_order(sweep)[:most]:
        params = (shown(trial["params"].get(name, "")) for name in names)
        rows.append([str(trial["number"]), *params, trial["state"], f"{trial['steps']:,}", score_text(trial)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    counts = Counter(trial["state"] for trial in sweep["trials"])
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return [*lines, ", ".join(f"{count:,} {state}" for state, count in counts.items())] if counts else []


def cautions(sweep: dict[str, Any]) -> list[str]:
    """Sentences on how far the winner can be trusted."""
    sentences = []
    if sweep.get("tied"):
        error = f"within one standard error ({sweep['standard_error']:.2g})"
        sentences.append(f"It is tied with trial(s) {listing(sweep['tied'])}, which are {error}.")
    if sweep.get("at_edge"):
        sentences.append(f"It lies at the edge of the grid in {', '.join(sweep['at_edge'])}, so try values beyond.")
    return sentences + describe_selection(sweep.get("selection"))


def describe_sweep(sweep: dict[str, Any]) -> str:
    state = "queued" if sweep.get("queued") else sweep["state"]
    lines = [*trial_table(sweep), f"the sweep {'is' if sweep['state'] == 'running' else 'has'} {state}"]
    lines += describe_job(sweep)
    if sweep["state"] in ("stopped", "failed"):
        lines.append("the same command resumes it")
    if sweep["best"]:
        lines.append(f"the winner, trial {sweep['best_trial']}, is in {sweep['best']}")
    lines += cautions(sweep)
    if sweep["test"]:
        lines.append(f"test: {describe_scores(sweep['test'], sweep['split'])}")
    if "report" in sweep:
        lines.append(f"report in {sweep['report']}")
    return "\n".join(lines)


class LiveTable:
    """The table of trials, redrawn in place on a terminal, and printed now and then to a log."""

    def __init__(self) -> None:
        self.drawn_lines = 0
        self.next_log = 0.0

    def show(self, result: Callable[[], dict[str, Any]]) -> None:
        on_terminal = sys.stderr.isatty()
        if not on_terminal and time.monotonic() < self.next_log:
            return
        width, height = shutil.get_terminal_size()
        lines = trial_table(result(), max(1, min(MAX_LINES, height - 4)))
        self.clear()
        if on_terminal:
            lines = [line[: width - 1] for line in lines]
            self.drawn_lines = len(lines)
        sys.stderr.write("".join(f"{line}\n" for line in lines))
        self.next_log = time.monotonic() + SECONDS_BETWEEN_LOGS

    def clear(self) -> None:
        if self.drawn_lines:
            sys.stderr.write(f"\x1b[{self.drawn_lines}F\x1b[J")  # move up, and erase from there
        self.drawn_lines = 0
