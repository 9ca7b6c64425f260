"""How well the learned graph ranks the true pairs of equation 8: by default, and in the paper's printed forms."""

import argparse
import csv
from pathlib import Path
from statistics import mean

from sklearn.metrics import roc_auc_score

from benchmarks.harness import header, row, scratch, t2g

PLAIN = "--no-scan --crosses 0 --no-blend --hidden 0 --frequencies 0"
VARIANTS = [
    "",
    PLAIN,
    f"{PLAIN} --no-self-loops",
    f"{PLAIN} --reward paper",
    f"{PLAIN} --reward paper --graph factorized --no-self-loops",
]


def detection(run: Path, pairs: list[list[str]]) -> float:
    with (run / "graph.csv").open(newline="") as file:
        links = list(csv.DictReader(file))
    return roc_auc_score([[x["left"], x["right"]] in pairs for x in links], [float(x["weight"]) for x in links])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=30_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103, 104, 105])
    parser.add_argument("--defaults-only", action="store_true")
    options = parser.parse_args()
    header("Flags", "Detection AUC, mean", "Lowest", "Test R², mean")
    for flags in VARIANTS[: 1 if options.defaults_only else None]:
        aucs = []
        fits = []
        for seed in options.seeds:
            with scratch() as folder:
                source = folder / "table.parquet"
                run = folder / "run"
                pairs = t2g("generate", "equation8", "--rows", options.rows, "--seed", seed, "--out", source)["pairs"]
                result = t2g("train", source, "--target", "y", "--seed", seed, *flags.split(), "--out", run)
                aucs.append(detection(run, pairs))
                fits.append(result["test"]["r2"])
        row(f"`{flags}`" if flags else "defaults", *(f"{x:.3f}" for x in (mean(aucs), min(aucs), mean(fits))))


if __name__ == "__main__":
    main()
