"""`t2g explain` for Group FHIM, and its report."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from cluster.families.group_fhim.evidence import resample
from cluster.families.group_fhim.family import verdict
from cluster.families.group_fhim.trained import Scorer
from cluster.report import figures
from cluster.report.figures import BLUE, GREY, ORANGE, canvas, column_cards, column_facts, label, svg
from cluster.report.pairs import first_and_confirmed, with_stability
from cluster.report.run_page import HeldOut, fill, run_facts
from cluster.report.selection import stability_selection
from cluster.run_folder import RunRecord, read_groups, read_metrics
from cluster.scoring.evidence_rows import sample_with_groups
from cluster.scoring.trained import ExplainRequest, ModelExplanation
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.records import Rows
from data_pipeline.dataset.schema import Target
from data_pipeline.errors import listing
from fhim.dataset.fitting import search_rows
from fhim.dataset.stored_model import Model
from fhim.dataset.terms import GroupTerms, pair_strengths, strength
from fhim.model.problem import Problem
from fhim.options import MODEL
from fhim.solvers.proximal import own_threads
from t2g.explain.effects import effect_curves
from t2g.explain.probe import Probe
from t2g.explain.significance import evidence_facts, warn_of_entities
from t2g.explain.strength import MAX_SCREENED, measure
from t2g.model.network import Network
from t2g.tasks import task_of

LISTED = 20
MAX_GROUPS = 40
COLUMN_PAIRS = 100
MEASURED_CELLS = 2_000_000
"""Strengths and figures are computed from about this many cells of the table."""
WORK_PER_ENTRY = 500
"""Moving a cell through memory takes as long as so many of a network's multiplications."""


def render(run: Path, target: Target, result: dict[str, Any], held_out: HeldOut) -> str:
    """The report as HTML. result: what `explain --json` prints."""
    pairs = result["pairs"]
    groups = result["groups"]
    facts = run_facts(run, target, held_out) | {
        "model": MODEL,
        "verdict": verdict(result),
        "fit": RunRecord.load(run).fit,
        "result": result,
        "pairs": first_and_confirmed(pairs, LISTED),
        "measured": len(pairs),
        "cards": column_cards(result["columns"]),
        "listing": listing,
        "listed": LISTED,
        "most_groups": MAX_GROUPS,
    }
    main_effects = {group["name"]: group["main_effect"] for group in groups[:LISTED] if group["main_effect"]}
    if main_effects:
        facts["mains"] = figures.importance(main_effects, task_of(target).unit)
    if any(group["factors"] for group in groups):
        facts["heatmap"] = group_heatmap(groups, pairs, task_of(target).unit)
    if frequencies := _frequencies(result["selection"], "pairs"):
        shown = list(frequencies)[:LISTED]
        names = [f"{label(left)} x {label(right)}" for left, right in shown]
        in_model = {(pair["left"], pair["right"]): ORANGE if pair["confirmed"] else BLUE for pair in pairs}
        colours = [in_model.get(pair, GREY) for pair in shown]
        lengths = [frequencies[pair] for pair in shown]
        facts["frequencies"] = figures.bars(names, lengths, colours, xlabel="share of resamples", xlim=(0, 1))

    points = read_metrics(run)
    linear = [point for point in points if not point["lambda_factors"]]
    if linear:
        facts["lambda_linear"] = penalty_path(linear, "lambda_linear", "groups")
    with_factors = [point for point in points if point["lambda_factors"]]
    if with_factors:
        varies = len({point["lambda_factors"] for point in with_factors}) > 1
        facts["lambda_factors"] = penalty_path(with_factors, "lambda_factors" if varies else "lambda_linear", "rank")
    return fill(__package__, "groups.html", facts)


def group_heatmap(groups: list[dict[str, Any]], pairs: list[dict[str, Any]], unit: str) -> str:
    """The groups with the most joint effect, ordered so that those of one factor stand together."""
    strengths = {(group["name"], group["name"]): group["within"] for group in groups if group["factors"]}
    for pair in pairs:
        strengths[pair["left"], pair["right"]] = pair["strength"]
        strengths[pair["right"], pair["left"]] = pair["strength"]
    totals = Counter[str]()
    for (name, _), own in strengths.items():
        totals[name] += own
    factors = {group["name"]: group["factors"] for group in groups}
    names = [name for name, _ in totals.most_common(MAX_GROUPS)]
    names.sort(key=lambda name: factors[name])
    values = np.array([[strengths.get((row, column), 0) for column in names] for row in names])
    return figures.square_heatmap(values, names, unit)


@svg
def penalty_path(rows: list[dict[str, str]], penalty: str, size: str) -> Axes:
    """The held-out loss over a penalty. rows: of metrics.csv. Their column `size` labels the blue points."""
    axes = canvas(5.2, 3.2)
    reweighted_first = sorted({row["reweighted"] for row in rows}, reverse=True)
    for reweighted, colour in zip(reweighted_first, (BLUE, GREY), strict=False):
        line = [row for row in rows if row["reweighted"] == reweighted]
        points = np.array([(row[penalty], row["valid_loss"]) for row in line], dtype=float)
        axes.plot(*points.T, "o-", color=colour, markersize=3, label="reweighted" if reweighted == "true" else "plain")
        for row, point in zip(line, points, strict=True):
            if colour == BLUE:
                axes.annotate(row[size], point, (0, 5), textcoords="offset points", ha="center", color=colour, size=8)
            if row["chosen"] == "true":
                axes.plot(*point, "o", color=ORANGE, fillstyle="none", markersize=11, label="chosen")
    if all(float(row[penalty]) > 0 for row in rows):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    axes.set(xlabel=penalty.replace("_", " "), ylabel="held-out loss")
    axes.invert_xaxis()
    axes.legend()
    return axes


def explain(run: Path, model: Model, request: ExplainRequest) -> ModelExplanation:
    options = request.options
    dataset = request.find_dataset()
    measured_rows = MEASURED_CELLS // model.columns.entries
    resamples = options.resamples if model.fit.weights.any() else 0
    count = search_rows(model.options, model.columns)
    rows, row_groups = sample_with_groups(dataset, "train", count, options.seed, options.group_by)
    with own_threads() as threads:
        problem = model.problem(rows.take(np.arange(min(len(rows.row), measured_rows))))
        strengths = pair_strengths(problem, model.fit)
        fits, verdicts = resample(model, rows, row_groups, list(strengths), resamples, options.seed, threads)
        column_pairs = _column_pairs(model, problem)

    warn_of_entities(verdicts.values(), dataset.schema.columns)
    names = list(model.named)
    slope = model.calibration[0]
    selection = stability_selection(fits, len(names)) if fits else None
    of_groups, of_pairs = (_frequencies(selection, kind) for kind in ("groups", "pairs"))
    pairs = [
        {
            "left": names[pair[0]],
            "right": names[pair[1]],
            "strength": slope * size,
            **evidence_facts(verdicts.get(pair), options.error_rate, dataset.schema.columns),
            "frequency": of_pairs.get((names[pair[0]], names[pair[1]]), 0.0) if resamples else None,
        }
        for pair, size in strengths.items()
    ]
    groups = _chosen_groups(model, problem)
    for group in groups:
        group["frequency"] = of_groups.get(group["name"], 0.0) if resamples else None
    result = {
        "error_rate": options.error_rate,
        "resamples": resamples,
        "selection": selection,
        "group_by": row_groups.name if row_groups else None,
        "groups": groups,
        "columns": _columns(model, groups, rows, dataset),
        "pairs": pairs,
        "column_pairs": column_pairs,
        "lacking": read_groups(run)["lacking"],
    }
    result = with_stability(result, request.others)

    split = "test" if dataset.rows["test"] else "valid"
    unseen = dataset.sample(split, measured_rows, options.seed)
    outputs = model.form().scores(model.columns.matrix(unseen))
    held_out = HeldOut(split, outputs.reshape(len(outputs), -1), unseen.target)
    return ModelExplanation(result, render(run, dataset.schema.target, result, held_out))


def _frequencies(selection: dict[str, Any] | None, kind: str) -> dict[Any, float]:
    """The share of the resamples that chose each of the groups or the pairs, highest first."""
    return {each["name"]: each["frequency"] for each in selection[kind]["frequencies"]} if selection else {}


def _columns(model: Model, groups: list[dict[str, Any]], rows: Rows, dataset: Dataset) -> list[dict[str, Any]]:
    """The importance and the effect of the chosen groups' columns. No other column has any."""
    names = list(dict.fromkeys(name for group in groups for name in group["columns"]))[:MAX_SCREENED]
    if not names:
        return []
    probe = Probe(cast(Network, Scorer(model)), WORK_PER_ENTRY * model.columns.entries)
    positions = list(map(probe.columns.index, names))
    by_position, _ = measure(probe, rows, [], positions)
    importance = {probe.columns[i]: by_position[i] for i in sorted(positions, key=lambda i: -by_position[i])}
    return column_facts(importance, effect_curves(probe, rows, importance, dataset.vocabulary()["value"]))


def _column_pairs(model: Model, problem: Problem) -> list[dict[str, Any]]:
    """The strongest pairs when each column counts as a group of its own."""
    columns = model.columns.schema.columns
    slope = model.calibration[0]
    singletons = model.columns.groups([index] for index in range(len(columns)))
    weights = singletons.by_copy(model.groups.by_column(model.fit.weights))
    strengths = pair_strengths(replace(problem, groups=singletons), replace(model.fit, weights=weights), COLUMN_PAIRS)
    return [
        {"left": columns[left], "right": columns[right], "strength": slope * size}
        for (left, right), size in strengths.items()
    ]


def _chosen_groups(model: Model, problem: Problem) -> list[dict[str, Any]]:
    """The model's groups, each with the deviation of its main effect and of the products of its own columns."""
    terms = GroupTerms(problem, model.fit)
    slope = model.calibration[0]
    columns = model.columns.schema.columns
    norms = model.groups.norms(model.fit.weights)
    groups: list[dict[str, Any]] = [
        {
            "name": name,
            "columns": [columns[member] for member in members],
            "factors": np.flatnonzero(norms[group, model.fit.outputs :]).tolist(),
            "main_effect": slope * strength(terms.main(group)),
            "within": slope * strength(terms.within(group)),
        }
        for group, (name, members) in enumerate(model.named.items())
        if norms[group].any()
    ]
    return sorted(groups, key=lambda group: -group["main_effect"])
