"""Group FHIM on real tables, with the groups that `explain` finds in a Table2Graph run on the same training rows."""

import argparse
from pathlib import Path

from benchmarks.harness import header, row, scratch, t2g
from benchmarks.tables import METRICS, TABLES, sources


def score(run: dict) -> str:
    metric = next(name for name in METRICS.values() if name in run["test"])
    factors = f" ({run['fit']['rank']})" if run.get("fit") else ""
    return f"{run['test'][metric]:.3f}{factors}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the tables")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=["Housing"])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    header("Table", "Group lasso", "Group FHIM (factors)", "Without the groups", "Table2Graph")
    for name in options.only:
        with scratch() as folder:
            files = sources(TABLES[name], options.data, folder)
            dataset = folder / "dataset"
            t2g("prepare", *files, *TABLES[name].flags.split(), "--seed", options.seed, "--out", dataset)
            network = t2g("train", dataset, "--seed", options.seed, "--out", folder / "network")
            grouped = ["--groups", t2g("explain", folder / "network")["communities"]]
            settings = [[*grouped, "--max-rank", 0, "--reweights", 0], grouped, []]
            runs = [
                t2g("train", dataset, "--model", "group-fhim", *flags, "--out", folder / f"run{i}")
                for i, flags in enumerate(settings)
            ]
        row(name, *map(score, [*runs, network]))


if __name__ == "__main__":
    main()
