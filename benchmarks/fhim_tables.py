"""Group FHIM on peptides, on pathways, on generated clicks, and on tables in which nothing interacts."""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import RepeatedStratifiedKFold, StratifiedKFold, StratifiedShuffleSplit

from benchmarks.functions import additive_table
from benchmarks.harness import header, measure, row, scratch, spread, t2g
from fhim import GroupFHIMClassifierCV, read_gmt

MODELS = {"Group FHIM": {}, "Group lasso": {"max_rank": 0, "reweights": 0}}


def outer_scores(X, y, groups, splitter, inner) -> list[str]:
    """Each fit chooses its penalties on `inner` splits of its own training rows."""
    cells = []
    for settings in MODELS.values():
        aucs = []
        ranks = []
        start = time.process_time()
        for train, test in splitter.split(X, y):
            model = GroupFHIMClassifierCV(groups, cv=inner, **settings).fit(X.iloc[train], y.iloc[train])
            aucs.append(roc_auc_score(y.iloc[test], model.decision_function(X.iloc[test])))
            ranks.append(model.rank_)
        cells += [spread(aucs, 3), f"{(time.process_time() - start) / len(aucs):.1f} s"]
        cells += [] if settings else [f"{np.count_nonzero(ranks)} of {len(ranks)}"]
    return cells


def peptides(data: Path, allele: str) -> tuple[pd.DataFrame, pd.Series, dict]:
    """Each of nine positions is a group of 20 BLOSUM62 scores."""
    table = pd.read_csv(data / "iedb_mhc1/three_alleles_9mers.csv")
    own = table[table["allele"].str.endswith(allele)]
    blosum = pd.read_csv(data / "iedb_mhc1/BLOSUM62", sep=r"\s+", comment="#").iloc[:20, :20]
    X = pd.DataFrame(np.hstack([blosum.loc[own["peptide"].str[i]] for i in range(9)]))
    return X, own["binder"], dict(enumerate(np.arange(180).reshape(9, 20), start=1))


def pathways(data: Path) -> tuple[pd.DataFrame, pd.Series, dict]:
    cells = pd.read_csv(data / "p53_pathways/expression.csv.gz", index_col=0)
    y = cells.pop("mutation")
    return np.log2(cells), y, read_gmt(data / "p53_pathways/pathways.gmt")


def real(options: argparse.Namespace) -> None:
    header("Table", "Group FHIM", "A fit", "Fits with a factor", "Group lasso", "A fit")
    outer = StratifiedKFold(5, shuffle=True, random_state=0)
    one_split = StratifiedShuffleSplit(1, test_size=0.2, random_state=0)
    for allele in ("A*02:01", "A*02:06", "A*24:02"):
        row(allele, *outer_scores(*peptides(options.data, allele), outer, one_split))
    repeated = RepeatedStratifiedKFold(n_splits=5, n_repeats=2, random_state=0)
    row("p53", *outer_scores(*pathways(options.data), repeated, 5))


def clicks(options: argparse.Namespace) -> None:
    header(
        "Rows",
        "Test AUC",
        "`train` on 2 workers",
        "Planted pairs in the top six",
        "Confirmed: planted",
        "Others",
        "`explain`",
    )
    with scratch() as folder:
        table = t2g("generate", "clicks", "--rows", options.rows, "--seed", 101, "--out", folder / "clicks.parquet")
        t2g("prepare", table["out"], "--target", "label", "--out", folder / "dataset")
        cost = measure("train", folder / "dataset", "--model", "group-fhim", "--workers", 2, "--out", folder / "run")
        trained = time.perf_counter()
        run = t2g("status", folder / "run")
        pairs = t2g("explain", folder / "run")["pairs"]
    planted = [[pair["left"], pair["right"]] in table["pairs"] for pair in pairs]
    confirmed = [true for pair, true in zip(pairs, planted, strict=True) if pair["confirmed"]]
    counts = sum(planted[:6]), sum(confirmed), len(confirmed) - sum(confirmed)
    row(f"{options.rows:,}", f"{run['test']['auc']:.3f}", cost, *counts, f"{time.perf_counter() - trained:.0f} s")


def additive(options: argparse.Namespace) -> None:
    header("Additive tables", "With a pair in the model", "With a confirmed pair")
    found = []
    for seed in range(101, 121):
        with scratch() as folder:
            X, y = additive_table(6000, seed, 2 * (seed % 2))
            X.assign(y=y).to_csv(folder / "table.csv", index=False)
            t2g("train", folder / "table.csv", "--target", "y", "--model", "group-fhim", "--out", folder / "run")
            found.append([pair["confirmed"] for pair in t2g("explain", folder / "run")["pairs"]])
    row(len(found), sum(map(bool, found)), sum(map(any, found)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["real", "clicks", "additive"])
    parser.add_argument("data", type=Path, nargs="?", help="the folder of the real tables")
    parser.add_argument("--rows", type=int, default=10_000_000)
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    {"real": real, "clicks": clicks, "additive": additive}[options.part](options)


if __name__ == "__main__":
    main()
