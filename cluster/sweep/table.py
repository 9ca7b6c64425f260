"""A sweep's trials as text: a line for one, a table of all, and that table kept up to date."""

import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable
from statistics import mean
from typing import Any

from cluster.report.summaries import describe_scores, printable
from cluster.runs.sweep_record import Trial, signed
from t2g.metrics import metric_label

MOST_LINES = 20
SECONDS_BETWEEN_LOGS = 60


def shown(value: Any) -> str:
    return (
        f"{value:g}"
        if isinstance(value, float)
        else printable(",".join(map(str, value)) if isinstance(value, list) else str(value))
    )


def setting(params: dict[str, Any]) -> str:
    return " ".join(f"{name}={shown(value)}" for name, value in params.items())


def describe_trial(trial: Trial, metric: str) -> str:
    values = trial.values(metric)
    outcome = trial.error or (f"{metric_label(metric)} {mean(values):.4f}" if values else "no score")
    return f"trial {trial.number} ({setting(trial.params)}) {trial.state}: {outcome}"


def score_text(trial: dict[str, Any]) -> str:
    spread = "" if trial["spread"] is None else f" +- {trial['spread']:.4f}"
    return "" if trial["metric"] is None else f"{trial['metric']:.4f}{spread}"


def in_order(sweep: dict[str, Any]) -> list[dict[str, Any]]:
    """Those that run, then the best."""

    def key(trial: dict[str, Any]) -> tuple[int, float]:
        place = ["running", "finished", "pruned", "failed", "waiting"].index(trial["state"])
        return place, float("inf") if trial["metric"] is None else -signed(trial["metric"], sweep["metric"])

    return sorted(sweep["trials"], key=key)


def trial_table(sweep: dict[str, Any], most: int = MOST_LINES) -> list[str]:
    names = list(dict.fromkeys(name for trial in sweep["trials"] for name in trial["params"]))
    rows = [["trial", *names, "state", "steps", f"validation {sweep['metric']}"]]
    for trial in in_order(sweep)[:most]:
        params = (shown(trial["params"].get(name, "")) for name in names)
        rows.append([str(trial["number"]), *params, trial["state"], f"{trial['steps']:,}", score_text(trial)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    counts = Counter(trial["state"] for trial in sweep["trials"])
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return [*lines, ", ".join(f"{count:,} {state}" for state, count in counts.items())] if counts else []


def describe_sweep(sweep: dict[str, Any]) -> str:
    state = "queued" if sweep.get("queued") else sweep["state"]
    lines = [*trial_table(sweep), f"the sweep {'is' if sweep['state'] == 'running' else 'has'} {state}"]
    if "slurm_job" in sweep:
        lines.append(
            f"SLURM job {sweep['slurm_job']} is {(sweep['slurm_state'] or 'over').lower()}; its log is {sweep['log']}"
        )
    if sweep["error"]:
        lines.append(f"cause: {sweep['error']}")
    if sweep["state"] in ("stopped", "failed"):
        lines.append("the same command goes on with it")
    if sweep["best"]:
        lines.append(f"the winner, trial {sweep['best_trial']}, is in {sweep['best']}")
    if sweep["test"]:
        lines.append(f"test: {describe_scores(sweep['test'])}")
    return "\n".join([*lines, f"report in {sweep['report']}"] if "report" in sweep else lines)


class LiveTable:
    """Redrawn in place on a terminal, and printed now and then to a log."""

    def __init__(self) -> None:
        self.lines, self.due = 0, 0.0

    def show(self, result: Callable[[], dict[str, Any]]) -> None:
        if not (live := sys.stderr.isatty()) and time.monotonic() < self.due:
            return
        width, height = shutil.get_terminal_size()
        lines = trial_table(result(), max(1, min(MOST_LINES, height - 4)))
        self.clear()
        sys.stderr.write("".join(f"{line[: width - 1] if live else line}\n" for line in lines))
        self.lines, self.due = live * len(lines), time.monotonic() + SECONDS_BETWEEN_LOGS

    def clear(self) -> None:
        if self.lines:
            sys.stderr.write(f"\x1b[{self.lines}F\x1b[J")
        self.lines = 0
