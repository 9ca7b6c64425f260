"""The item models: on MovieLens-1M beside popularity and EASE, and on a large generated log."""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import header, measure, row, scratch, t2g
from cluster.launch.machine import cores
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.loader import UserLoader

GRAPHS = ("none", "fixed", "fi-gnn", "table2graph")


def movielens(data: Path, out: Path) -> Path:
    files = data / "ml-1m/ml-1m.train.pairs.gz", "--test", data / "ml-1m/ml-1m.test.negative.gz"
    t2g("prepare", *files, "--columns", "user,item", "--user", "user", "--item", "item", "--out", out)
    return out


def closed_forms(dataset: Dataset) -> None:
    """On the same rows and by the same rules. EASE (Steck 2019) takes its penalty from the validation items."""
    train, valid, test = (next(iter(UserLoader(dataset, split, 10**6))) for split in ("train", "valid", "test"))

    def choices(users):
        matrix = np.zeros((len(users.user), dataset.schema.features[1].values), np.float32)
        matrix[users.history.owners, users.history.values] = 1
        return matrix

    def scored(model, users):
        scores = np.c_[model(seen := choices(users)), np.full(len(seen), -np.inf)]
        own = scores[np.arange(len(seen)), users.item][:, None]
        listed = np.take_along_axis(scores, users.negatives.values.reshape(len(seen), -1), axis=1)
        ranks = 1 + (listed >= own).sum(axis=1), ((scores[:, :-1] >= own) & (seen == 0)).sum(axis=1)
        return [x.mean() for each in ranks for x in (each <= 10, (each <= 10) / np.log2(each + 1))]

    def ease(penalty):
        inverse = np.linalg.inv(gram + penalty * np.eye(len(gram), dtype=np.float32))
        return lambda seen: seen - seen @ (inverse / inverse.diagonal())

    start = time.perf_counter()
    gram = choices(train).T @ choices(train)
    for name, models in (
        ("Popularity", [lambda seen: 0 * seen + gram.diagonal()]),
        ("EASE", map(ease, (250, 500, 1000, 2000))),
    ):
        best, model = max(((scored(each, valid)[1], each) for each in models), key=lambda pair: pair[0])
        show(name, best, scored(model, test), time.perf_counter() - start)


def show(name: str, valid: float, test: list[float], seconds: float) -> None:
    row(name, f"{valid:.4f}", f"{test[0]:.4f} / {test[1]:.4f}", f"{test[2]:.4f} / {test[3]:.4f}", f"{seconds:.0f} s")


def trained(dataset: Path, *flags: object) -> tuple:
    start = time.perf_counter()
    with scratch() as folder:
        run = t2g("train", dataset, *flags, "--device", "cpu", "--out", folder)
    test = [scores[name] for scores in (run["test"], run["test"]["all_items"]) for name in ("hr@10", "ndcg@10")]
    return f"`{' '.join(map(str, flags))}`", run["valid"]["ndcg@10"], test, time.perf_counter() - start


def table(data: Path, everything: bool) -> None:
    header("Model", "Validation NDCG@10", "HR@10 / NDCG@10", "Among all items", "Time")
    with scratch() as folder:
        dataset = movielens(data, folder)
        if not everything:
            return show(*trained(dataset, "--model", "fism"))
        closed_forms(Dataset(dataset))
        os.environ["OMP_NUM_THREADS"] = "1"
        with ThreadPoolExecutor(cores()) as pool:
            settings = (("--model", model, "--item-graph", graph) for model, graph in product(("fism", "nais"), GRAPHS))
            for result in pool.map(lambda flags: trained(dataset, *flags), settings):
                show(*result)


def large(users: int = 100_000, items: int = 100_000, events: int = 10_000_000) -> None:
    """Each user has a taste, which favours one run of 100 items. Popularity follows Zipf's law."""
    random = np.random.default_rng(0)
    user = random.choice(users, events, p=(share := random.lognormal(0, 1, users)) / share.sum())
    liked = random.integers(items // 100, size=users)[user] * 100 + random.integers(100, size=events)
    item = np.where(random.random(events) < 0.3, liked, (items + 1.0) ** random.random(events) - 1).astype(int)
    header("Command", "Peak memory, time")
    with scratch() as folder:
        pl.DataFrame({"user": user, "item": item}).write_csv(log := folder / "log.csv")
        row("`prepare`", measure("prepare", log, "--user", "user", "--item", "item", "--out", data := folder / "data"))
        for model, *flags in (("fism", "--epochs", 1, "--workers", 2), ("nais", "--max-steps", 10)):
            flags = ["--model", model, *flags]
            row(
                f"`train {' '.join(map(str, flags))}`",
                measure("train", data, *flags, "--device", "cpu", "--out", folder / model),
            )
        print(t2g("status", folder / "fism")["test"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["table", "default", "large"])
    parser.add_argument("data", type=Path, nargs="?", help="the folder of the real tables")
    options = parser.parse_args()
    large() if options.part == "large" else table(options.data, options.part == "table")


if __name__ == "__main__":
    main()
