"""Whether the intervals of test scores cover the truth, and whether stability selection keeps its bound."""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import expit

import cluster
from benchmarks.fhim_tables import peptides
from benchmarks.harness import header, row, scratch
from benchmarks.simulations import simulate, true_weights
from data_pipeline.dataset.schema import Schema, Target
from data_pipeline.progress import no_bars
from t2g.heads import Heads
from t2g.metrics.scores import HeadScores, plain_scores

TRUE_ROWS = 2_000_000
GROUP_ROWS = 20


def scores_of(task: str, rows: int, has_groups: bool, seed: int) -> dict[str, Any]:
    """Those of a model that knows a row's signal, and not the effect of its group."""
    random = np.random.default_rng(seed)
    group = np.arange(rows) // (GROUP_ROWS if has_groups else 1)
    signal = random.normal(size=rows) + random.normal(size=rows)[group] / 2 - 1
    truth = signal + random.normal(size=rows)[group]
    labels = random.random(rows) < expit(truth) if task == "binary" else truth + random.normal(size=rows)
    classes = ("0", "1") if task == "binary" else ()
    target = Target("y", task, classes, (1, 1)[: len(classes)], group="group" if has_groups else None)
    scores = HeadScores(Heads(Schema((), target)), validation={}, sync_on_compute=False)
    keys = torch.from_numpy(random.integers(2**62, size=rows)[group]) if has_groups else None
    scores.update(torch.from_numpy(signal)[:, None], torch.from_numpy(labels).double(), None, keys)
    return plain_scores(scores.compute())


def coverage(task: str, rows: int, has_groups: bool, tables: int) -> dict[str, float]:
    """The share of the tables whose interval holds the score of a vast one, for each metric."""
    truth = scores_of(task, TRUE_ROWS, has_groups, tables)
    covered: Counter[str] = Counter()
    for seed in range(tables):
        for name, (low, high) in scores_of(task, rows, has_groups, seed)["intervals"].items():
            covered[name] += low <= truth[name] <= high
    return {name: count / tables for name, count in covered.items()}


def intervals(options: argparse.Namespace) -> None:
    header("Task", "Rows", "Groups", "Coverage of 95% intervals")
    for task in ("binary", "regression"):
        for rows, has_groups in ((200, False), (2000, True)):
            shares = coverage(task, rows, has_groups, options.tables)
            row(task, rows, has_groups, ", ".join(f"{name} {share:.1%}" for name, share in shares.items()))


def selection_of(X: pd.DataFrame, y: Any, groups: dict[str, Any], seed: int) -> dict[str, Any]:
    named = [f"{name}=" + ",".join(X.columns[members]) for name, members in groups.items()]
    with scratch() as folder, no_bars():
        run = cluster.train(X.assign(y=y), target="y", model="group-fhim", group=named, seed=seed, out=folder / "run")
        return cluster.explain(run)["selection"]


def selection(options: argparse.Namespace) -> None:
    """The paper's simulation, with 3 factors. A true group is in a factor or in the linear part."""
    counts: Counter[str] = Counter()
    for seed in range(100, 100 + options.seeds):
        X, y, groups, matrix = simulate(1000, seed=seed)
        linear = true_weights(groups, 100, 3, np.random.default_rng(seed))[0]
        named = {f"g{i}": members for i, members in enumerate(groups)}
        found = selection_of(pd.DataFrame(X).add_prefix("x"), y, named, seed)
        truth: dict[str, set[Any]] = {
            "groups": {name for name, own in named.items() if matrix[own].any() or linear[own].any()},
            "pairs": {
                frozenset((a, b)) for a in named for b in named if a != b and matrix[named[a]][:, named[b]].any()
            },
        }
        for kind, true in truth.items():
            selected = {name if kind == "groups" else frozenset(name) for name in found[kind]["selected"]}
            own = {"true": len(true), "found": len(selected & true), "false": len(selected - true)}
            counts.update({f"{kind} {name}": value for name, value in own.items()})
            counts[f"{kind} bound"] += found[kind]["false_at_most"]
    header("Kind", "True", "Selected", "False", "The bounds' sum")
    for kind in ("groups", "pairs"):
        row(kind, *(f"{counts[f'{kind} {name}']:.3g}" for name in ("true", "found", "false", "bound")))


def anchors(options: argparse.Namespace) -> None:
    header("Allele", "The positions' frequencies")
    for allele in ("A*02:01", "A*02:06", "A*24:02"):
        X, y, groups = peptides(options.data, allele)
        found = selection_of(X.add_prefix("x"), y.to_numpy(), {f"P{i}": own for i, own in groups.items()}, 0)
        row(allele, ", ".join(f"{each['name']} {each['frequency']:.0%}" for each in found["groups"]["frequencies"]))


def main() -> None:
    parts = {part.__name__: part for part in (intervals, selection, anchors)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path, nargs="?", help="the folder of the tables, for the anchors")
    parser.add_argument("--tables", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
