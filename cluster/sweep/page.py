"""The report of a sweep."""

from collections import defaultdict
from itertools import combinations, islice
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from cluster.core.run_folder import read_metrics
from cluster.families.registry import family_of_run
from cluster.report.figures import BLUE, GREY, ORANGE, canvas, heatmap, label, svg
from cluster.report.layout import fill
from cluster.report.summaries import describe_scores
from cluster.runs.sweep_record import SweepRecord, trial_run
from cluster.sweep.table import in_order, score_text, setting, shown
from t2g.metrics import higher_is_better

LISTED, CURVES, GOOD, TOP_PAIRS, MOST_HEATMAPS, MOST_LEVELS = 200, 40, 8, 10, 10, 12
Trials = list[dict[str, Any]]


def render(folder: Path, record: SweepRecord, result: dict[str, Any], names: list[str]) -> str:
    metric, trials = result["metric"], in_order(result)
    scored = [trial for trial in trials if trial["metric"] is not None]
    finished = [trial for trial in scored if trial["state"] == "finished"]
    varied = [name for name in names if len({shown(x["params"][name]) for x in scored if name in x["params"]}) > 1]
    facts = {"name": folder.name, "result": result, "trials": trials[:LISTED], "names": names, "shown": shown}
    facts |= {
        "score_text": score_text,
        "winner": setting(record.ranked()[0].params),
        "describe_scores": describe_scores,
    }
    facts["sensitivities"] = [(name, sensitivity(scored, name, metric)) for name in varied]
    pairs = (pair for pair in combinations(varied, 2) if any(set(pair) <= x["params"].keys() for x in finished))
    facts["heatmaps"] = [(pair, surface(finished, pair, metric)) for pair in islice(pairs, MOST_HEATMAPS)]
    ranked = record.ranked()
    shown_trials = (ranked + [trial for trial in record.trials if trial.state == "pruned"])[:CURVES]
    if points := [curve for trial in shown_trials if len(curve := _curve(trial_run(folder, trial), metric))]:
        facts["curves"] = learning(points, metric)
    good = ranked[: max(2, min(GOOD, len(ranked) // 2))]
    if len(lists := {x.number: own for x in good if (own := _top_pairs(trial_run(folder, x)))}) > 1:
        facts["stability"] = stability(lists)
        facts["overlap"] = mean(len(set(a) & set(b)) / max(len(a), len(b)) for a, b in combinations(lists.values(), 2))
    return fill(__package__, "sweep.html", facts)


def _levels(values: list[Any]) -> tuple[list[int], list[str]]:
    """Each value's place among the distinct ones, or among four spans where those are many; and their labels."""
    keys: list[Any] = [shown(value) if isinstance(value, list) else value for value in values]
    distinct = sorted(set(keys))
    if len(distinct) <= MOST_LEVELS or isinstance(distinct[0], str):
        return list(map(distinct.index, keys)), list(map(shown, distinct))
    edges = np.quantile(distinct, np.linspace(0, 1, 5))
    return np.digitize(keys, edges[1:-1]).tolist(), [f"{edges[i]:.2g} to {edges[i + 1]:.2g}" for i in range(4)]


@svg
def sensitivity(trials: Trials, name: str, metric: str) -> Axes:
    trials = [trial for trial in trials if name in trial["params"]]
    axes, (places, labels) = canvas(5.2, 3.2), _levels([trial["params"][name] for trial in trials])
    scores = defaultdict[int, list[float]](list)
    for place, trial in zip(places, trials, strict=True):
        done = trial["state"] == "finished"
        axes.errorbar(
            place, trial["metric"], trial["spread"], fmt="o" if done else "x", color=GREY, markersize=4, linewidth=0.6
        )
        scores[place] += [trial["metric"]] * done
    kept, best = sorted(place for place in scores if scores[place]), max if higher_is_better(metric) else min
    axes.plot(kept, [mean(scores[place]) for place in kept], "o-", color=BLUE, label="mean")
    axes.plot(kept, [best(scores[place]) for place in kept], ":", color=ORANGE, label="best")
    axes.set_xticks(range(len(labels)), list(map(label, labels)), rotation=30 * (sum(map(len, labels)) > 50))
    axes.set(xlabel=name, ylabel=f"validation {metric}")
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.legend()
    return axes


@svg
def surface(trials: Trials, pair: tuple[str, str], metric: str) -> Axes:
    trials = [trial for trial in trials if set(pair) <= trial["params"].keys()]
    (rows, down), (columns, across) = (_levels([trial["params"][name] for trial in trials]) for name in pair)
    totals, counts = np.zeros((2, len(down), len(across)))
    np.add.at(totals, (rows, columns), [trial["metric"] for trial in trials])
    np.add.at(counts, (rows, columns), 1)
    axes, colours = canvas(), "viridis" if higher_is_better(metric) else "viridis_r"
    heatmap(axes, totals / np.where(counts, counts, np.nan), down, across, f"validation {metric}", cmap=colours)
    axes.set(ylabel=pair[0], xlabel=pair[1])
    return axes


def _curve(run: Path, metric: str) -> np.ndarray:
    rows = read_metrics(run)
    return np.array(
        [(row["step"], row[f"valid_{metric}"]) for row in rows if "step" in row and row[f"valid_{metric}"]], dtype=float
    )


@svg
def learning(curves: list[np.ndarray], metric: str) -> Axes:
    axes = canvas()
    for i, points in reversed(list(enumerate(curves))):
        axes.plot(*points.T, ".-", color=GREY if i else ORANGE, linewidth=0.7 if i else 1.8, markersize=2)
    axes.set(xlabel="step", ylabel=f"validation {metric}")
    return axes


def _top_pairs(run: Path) -> list[tuple[str, str]]:
    return family_of_run(run).top_pairs(run, TOP_PAIRS)


@svg
def stability(lists: dict[int, list[tuple[str, str]]]) -> Axes:
    ranks = {
        pair: [own.index(pair) + 1 if pair in own else np.nan for own in lists.values()]
        for own in lists.values()
        for pair in own
    }
    pairs = sorted(ranks, key=lambda pair: np.nan_to_num(ranks[pair], nan=2 * TOP_PAIRS).sum())[: 2 * TOP_PAIRS]
    axes, names = canvas(5.6, 1.6 + 0.2 * len(pairs)), [" x ".join(pair) for pair in pairs]
    style = {"cmap": "Blues_r", "vmin": 1, "vmax": 1.3 * TOP_PAIRS}
    heatmap(
        axes,
        np.array([ranks[pair] for pair in pairs]),
        names,
        [f"trial {n}" for n in lists],
        "rank of the pair",
        **style,
    )
    axes.invert_yaxis()
    return axes
