"""What each feature costs, through each interface, on tables of four shapes and at ten times their rows."""

import argparse
import runpy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from timeit import repeat

import numpy as np
import pandas as pd

import cluster
from benchmarks.harness import header, row, scratch, t2g
from data_pipeline import PrepareOptions, prepare
from t2g import Table2GraphClassifier

ROWS = {"fraud": 50_000, "wide": 2000, "classes": 5000, "lists": 5000}
Feature = tuple[str, str, list[Path], dict[str, object]]
"""A title, and a command with its arguments and options."""


def table_of(shape: str, rows: int, data: Path) -> pd.DataFrame:
    """The fraud log is real. The others have 500 numbers, 200 classes, or four lists of 30 values."""
    if shape == "fraud":
        return pd.read_parquet(data / "large/ieee_fraud.parquet")[:rows].rename(columns={"isFraud": "y"})
    random = np.random.default_rng(0)
    numbers = random.standard_normal((rows, 500 if shape == "wide" else 10), np.float32)
    frame = pd.DataFrame(numbers).add_prefix("x")
    score = numbers[:, 0] * numbers[:, 1] + numbers[:, 2] + random.standard_normal(rows)
    if shape == "classes":
        return frame.assign(y=[f"class {each}" for each in pd.qcut(score, 200, labels=False)])
    for i in range(4 if shape == "lists" else 0):
        frame[f"tags{i}"] = ["|".join(f"t{tag}" for tag in tags) for tags in random.zipf(1.3, (rows, 30)) % 5000]
    return frame.assign(y=(score > 0).astype(int))


def features(source: Path, folder: Path) -> Iterator[Feature]:
    run = folder / "run"
    yield "`prepare`", "prepare", [source], {"target": "y", "out": folder / "dataset"}
    yield "`train`, from that dataset", "train", [folder / "dataset"], {"out": run}
    yield "`evaluate`, all rows", "evaluate", [run, source], {}
    yield "`predict`, all rows", "predict", [run, source], {"out": folder / "all.parquet"}
    one = source.with_stem("one")
    yield "`predict`, one row", "predict", [run, one], {"out": folder / "one.csv"}
    yield "`--reasons`, one row", "predict", [run, one], {"reasons": 3, "out": folder / "reasons.csv"}
    yield "`explain`", "explain", [run], {}
    yield "`export`", "export", [run], {"out": folder / "export"}


def timed(work: Callable[[], object]) -> float:
    started = perf_counter()
    work()
    return perf_counter() - started


def by_command(name: str, arguments: list[Path], options: dict[str, object]) -> None:
    t2g(name, *arguments, *(f"--{option}={value}" for option, value in options.items()))


def by_function(name: str, arguments: list[Path], options: dict[str, object]) -> None:
    if name == "prepare":
        prepare(arguments, str(options["out"]), PrepareOptions(target=options["target"]))
    else:
        getattr(cluster, name)(*arguments, **options)


def onnx_milliseconds(export: Path, frame: pd.DataFrame) -> float:
    """For one row, whose cells are parsed already."""
    scorer = runpy.run_path(str(export / "score.py"))["Scorer"](export)
    inputs = {}
    for column in scorer.columns:
        inputs |= column.inputs([frame[column.name].iloc[0]])
    return 1000 * median(repeat(partial(scorer.session.run, None, inputs), number=1, repeat=300))


def costs(frame: pd.DataFrame, call: Callable[..., None]) -> dict[str, float]:
    with scratch() as folder:
        frame.to_parquet(source := folder / "table.parquet")
        frame[:1].to_parquet(folder / "one.parquet")
        found = {title: timed(partial(call, *rest)) for title, *rest in features(source, folder)}
        return found | {"One row from ONNX, in ms": onnx_milliseconds(folder / "export", frame)}


def estimator_costs(frame: pd.DataFrame) -> dict[str, float]:
    model = Table2GraphClassifier()
    X = frame.drop(columns="y")
    return {"`fit`": timed(lambda: model.fit(X, frame["y"])), "`predict_proba`": timed(lambda: model.predict_proba(X))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the tables")
    parser.add_argument("--shapes", nargs="+", choices=ROWS, default=list(ROWS))
    options = parser.parse_args()
    for shape in options.shapes:
        small, large = (table_of(shape, times * ROWS[shape], options.data) for times in (1, 10))
        found = [costs(small, by_function) | estimator_costs(small), costs(small, by_command), costs(large, by_command)]
        header(f"Seconds on {shape}", "In Python", f"The command, {len(small):,} rows", f"{len(large):,} rows")
        for title in found[0]:
            row(title, *(f"{each[title]:.2f}" if title in each else "" for each in found))
        print()


if __name__ == "__main__":
    main()
