"""The report of a sweep."""

from collections import defaultdict
from functools import partial
from itertools import combinations, pairwise
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from cluster.families.registry import family_of_run
from cluster.report.figures import BLUE, GREY, ORANGE, canvas, heatmap, label, svg
from cluster.report.run_page import fill
from cluster.report.summaries import describe_scores
from cluster.run_folder import read_metrics
from cluster.runs.sweep_record import SweepRecord, trial_runs
from cluster.sweeps.leaderboard import cautions, in_order, score_text, setting, shown
from data_pipeline.errors import listing
from t2g.metrics.definitions import higher_is_better, merit

MAX_LISTED = 200
MAX_CURVES = 20
"""Ten colours in two styles of line, so that the legend tells them all apart."""
MAX_LEGEND_LENGTH = 70
MAX_COMPARED = 8
"""The best trials whose top pairs are compared."""
TOP_PAIRS = 10
MAX_HEATMAPS = 10
MAX_LEVELS = 12
"""An option with more distinct values is plotted in quartiles."""
LEAST_REACH = 3
Trials = list[dict[str, Any]]
Pair = tuple[str, str]


def render(folder: Path, record: SweepRecord, result: dict[str, Any], names: list[str]) -> str:
    """The report as HTML. names: the options that the sweep varies."""
    metric = result["metric"]
    error = result["standard_error"] or 0
    trials = in_order(result)
    scored = [trial for trial in trials if trial["metric"] is not None]
    finished = [trial for trial in scored if trial["state"] == "finished"]
    varied = [name for name in names if len({shown(trial["params"][name]) for trial in _having(scored, name)}) > 1]
    pairs = [pair for pair in combinations(varied, 2) if _having(finished, *pair)]
    facts = {
        "name": folder.name,
        "result": result,
        "trials": trials[:MAX_LISTED],
        "names": names,
        "winner": setting(record.ranked()[0].params),
        "cautions": cautions(result),
        "listing": listing,
        "shown": shown,
        "score_text": score_text,
        "describe_scores": describe_scores,
        "sensitivities": [(name, sensitivity(_having(scored, name), name, metric)) for name in varied],
        "heatmaps": [(pair, surface(_having(finished, *pair), pair, metric, error)) for pair in pairs[:MAX_HEATMAPS]],
    }
    facts |= _learning_figure(folder, record, metric) | _stability_figure(folder, record)
    return fill(__package__, "sweep.html", facts)


def _having(trials: Trials, *names: str) -> Trials:
    """The trials whose model takes all of these options."""
    return [trial for trial in trials if set(names) <= trial["params"].keys()]


def _learning_figure(folder: Path, record: SweepRecord, metric: str) -> dict[str, Any]:
    trials = record.ranked() + [trial for trial in record.trials if trial.state == "pruned"]
    curves = {}
    for trial in trials[:MAX_CURVES]:
        rows = read_metrics(trial_runs(folder, trial)[0])
        points = [(row["step"], row[f"valid_{metric}"]) for row in rows if "step" in row and row[f"valid_{metric}"]]
        if points:
            curves[f"trial {trial.number}: {setting(trial.params)}"] = np.array(points, dtype=float)
    return {"curves": learning(curves, metric)} if curves else {}


def _stability_figure(folder: Path, record: SweepRecord) -> dict[str, Any]:
    ranked = record.ranked()
    count = max(2, min(MAX_COMPARED, len(ranked) // 2))
    pairs_by_trial = {}
    for trial in ranked[:count]:
        run = trial_runs(folder, trial)[0]
        pairs = family_of_run(run).top_pairs(run, TOP_PAIRS)
        if pairs:
            pairs_by_trial[trial.number] = pairs
    if len(pairs_by_trial) < 2:
        return {}
    overlaps = [len(set(a) & set(b)) / max(len(a), len(b)) for a, b in combinations(pairs_by_trial.values(), 2)]
    return {"top_pairs": stability(pairs_by_trial), "overlap": mean(overlaps)}


def _levels(trials: Trials, name: str) -> tuple[list[int], list[str]]:
    """Each trial's position among the option's distinct values, or among their quartiles; and the labels of those."""
    values = [trial["params"][name] for trial in trials]
    keys: list[Any] = [shown(value) if isinstance(value, list) else value for value in values]
    distinct = sorted(set(keys))
    if len(distinct) <= MAX_LEVELS or isinstance(distinct[0], str):
        return [distinct.index(key) for key in keys], [shown(key) for key in distinct]
    bounds = np.quantile(distinct, np.linspace(0, 1, 5))
    labels = [f"{low:.2g} to {high:.2g}" for low, high in pairwise(bounds)]
    return np.digitize(keys, bounds[1:-1]).tolist(), labels


@svg
def sensitivity(trials: Trials, name: str, metric: str) -> Axes:
    """The score against one option."""
    axes = canvas(5.2, 3.2)
    positions, labels = _levels(trials, name)
    scores = defaultdict[int, list[float]](list)
    for position, trial in zip(positions, trials, strict=True):
        finished = trial["state"] == "finished"
        marker = "o" if finished else "x"
        axes.errorbar(position, trial["metric"], trial["spread"], fmt=marker, color=GREY, markersize=4, linewidth=0.6)
        if finished:
            scores[position].append(trial["metric"])
    scored = sorted(scores)
    best = partial(max, key=partial(merit, name=metric))
    axes.plot(scored, [mean(scores[position]) for position in scored], "o-", color=BLUE, label="mean")
    axes.plot(scored, [best(scores[position]) for position in scored], ":", color=ORANGE, label="best")
    crowded = sum(map(len, labels)) > 50
    axes.set_xticks(range(len(labels)), list(map(label, labels)), rotation=30 if crowded else 0)
    axes.set(xlabel=name, ylabel=f"validation {metric}")
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.legend()
    return axes


@svg
def surface(trials: Trials, pair: Pair, metric: str, error: float) -> Axes:
    """The mean score against two options. The colours span enough standard errors for noise to look flat."""
    rows, row_labels = _levels(trials, pair[0])
    columns, column_labels = _levels(trials, pair[1])
    totals = np.zeros((len(row_labels), len(column_labels)))
    counts = np.zeros_like(totals)
    np.add.at(totals, (rows, columns), [trial["metric"] for trial in trials])
    np.add.at(counts, (rows, columns), 1)
    means = totals / np.where(counts, counts, np.nan)
    middle = (np.nanmax(means) + np.nanmin(means)) / 2
    reach = max(np.nanmax(means) - middle, LEAST_REACH * error)
    axes = canvas()
    colours = "viridis" if higher_is_better(metric) else "viridis_r"
    scale: dict[str, Any] = {"vmin": middle - reach, "vmax": middle + reach}
    heatmap(axes, means, row_labels, column_labels, f"validation {metric}", cmap=colours, **scale)
    for row, column in np.argwhere(counts):
        style: Any = {"ha": "center", "va": "center", "size": 7, "bbox": {"color": "white", "alpha": 0.7, "pad": 1}}
        axes.text(column + 0.5, row + 0.5, f"{means[row, column]:#.4g}", **style)
    axes.set(ylabel=pair[0], xlabel=pair[1])
    return axes


@svg
def learning(curves: dict[str, np.ndarray], metric: str) -> Axes:
    """The learning curves, each (validations, 2) of step and score. The first is drawn thicker and on top."""
    axes = canvas(10.4, 4.2)
    for rank, (name, points) in enumerate(curves.items()):
        line = ".-" if rank < MAX_CURVES // 2 else ".--"
        style: dict[str, Any] = {"linewidth": 0.9 if rank else 2.2, "markersize": 3, "zorder": MAX_CURVES - rank}
        axes.plot(*points.T, line, label=label(name, MAX_LEGEND_LENGTH), **style)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    axes.set(xlabel="step", ylabel=f"validation {metric}")
    return axes


@svg
def stability(pairs_by_trial: dict[int, list[Pair]]) -> Axes:
    """The rank of each top pair in each of the best trials."""
    lists = list(pairs_by_trial.values())
    all_pairs = dict.fromkeys(pair for listed in lists for pair in listed)
    ranks = {pair: [listed.index(pair) + 1 if pair in listed else np.nan for listed in lists] for pair in all_pairs}
    pairs = sorted(ranks, key=lambda pair: np.nan_to_num(ranks[pair], nan=2 * TOP_PAIRS).sum())[: 2 * TOP_PAIRS]
    matrix = np.array([ranks[pair] for pair in pairs])
    pair_labels = [" x ".join(pair) for pair in pairs]
    trial_labels = [f"trial {number}" for number in pairs_by_trial]
    axes = canvas(5.6, 1.6 + 0.2 * len(pairs))
    heatmap(axes, matrix, pair_labels, trial_labels, "rank of the pair", cmap="Blues_r", vmin=1, vmax=1.3 * TOP_PAIRS)
    axes.invert_yaxis()
    return axes
