"""How often the first reason is the planted one, on a generated table whose true effects are known."""

import argparse
from time import perf_counter

import numpy as np
import pandas as pd
from scipy.special import logit

from benchmarks.harness import header, row, scratch, t2g

NOISE_COLUMNS = 8
EXPLAINED_ROWS = 2000
DOMINANCE = 2
"""An effect dominates a row if it is this many times as large as each of the others."""


def planted_table(rows: int, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The table, and each planted effect on the log-odds, about its mean, under the names of its columns."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame({name: random.normal(size=rows) for name in ("slope", "bowl", "left", "right")})
    table["amount"] = random.lognormal(3, 1, rows)
    shop = random.integers(0, 50, rows)
    table["shop"] = [f"shop{number}" for number in shop]
    table["alarm"] = (random.random(rows) < 0.05).astype(int)
    for number in range(NOISE_COLUMNS):
        noise = random.normal(size=rows)
        table[f"noise{number}"] = noise if number % 2 else [f"v{int(5 * value)}" for value in noise]
    effects = {
        "slope": 0.8 * table["slope"],
        "bowl": 0.5 * (table["bowl"] ** 2 - 1),
        "amount": 0.8 * (np.log(table["amount"]) - 3),
        "shop": np.linspace(-1.3, 1.3, 50)[shop],
        "alarm": 3 * (table["alarm"] - 0.05),
        "left right": table["left"] * table["right"],
    }
    table["y"] = (random.logistic(size=rows) < sum(effects.values()) - 1).astype(int)
    return table, pd.DataFrame(effects)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    header(
        "Seed", "Rows with a dominant effect", "First reason is the planted one", "Largest error of a sum", "Seconds"
    )
    for seed in range(arguments.seeds):
        new_rows, effects = planted_table(EXPLAINED_ROWS, 1000 + seed)
        columns = len(new_rows.columns) - 1
        with scratch() as folder:
            planted_table(arguments.rows, seed)[0].to_csv(folder / "train.csv", index=False)
            new_rows.to_csv(folder / "new.csv", index=False)
            t2g("train", folder / "train.csv", "--target", "y", "--seed", seed, "--out", folder / "run")
            started = perf_counter()
            t2g("predict", folder / "run", folder / "new.csv", "--reasons", columns, "--out", folder / "out.csv")
            seconds = perf_counter() - started
            scored = pd.read_csv(folder / "out.csv")

        second, first = np.sort(effects.abs(), axis=1)[:, -2:].T
        is_dominated = first >= DOMINANCE * second
        planted = effects.abs().idxmax(axis=1).str.split()
        is_found = np.array([reason in names for reason, names in zip(scored["reason_1"], planted, strict=True)])
        sums = scored.filter(like="contribution_").sum(axis=1) + scored["base_value"]
        error = (sums - logit(scored["prediction"])).abs().max()
        row(seed, is_dominated.sum(), f"{is_found[is_dominated].mean():.1%}", f"{error:.0e}", f"{seconds:.0f}")


if __name__ == "__main__":
    main()
