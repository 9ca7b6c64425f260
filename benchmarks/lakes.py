"""Tables as they lie in a lake: each beside its plain twin, lists on real ratings, and memory at two sizes."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
import pyarrow as pa
from deltalake import write_deltalake
from lightgbm import LGBMClassifier, early_stopping
from sklearn.metrics import roc_auc_score

import cluster
from benchmarks.harness import header, measure, row, scratch, spread
from benchmarks.tables import split_rows
from data_pipeline.dataset.folder import SPLITS, Dataset

LIKED = 4


def trained(source: Path, seed: int, **options: object) -> tuple[float, Dataset, dict]:
    """The test AUC, the dataset without its files, and each split's rows and labels."""
    with scratch() as folder:
        run = cluster.train(str(source), out=str(folder / "run"), seed=seed, **options)
        dataset = Dataset(folder / "run/dataset")
        return run.test["auc"], dataset, {split: split_rows(dataset, split) for split in SPLITS}


def with_twins(cases: Path) -> Iterator[tuple[list[str], pd.DataFrame | None]]:
    """Inputs, and the same rows as a flat table of plain columns, where there is such a table."""
    parts = sorted((cases / "spark_folder/events").glob("*/*/*.parquet"))
    frames = [pd.read_parquet(part).assign(dt=part.parts[-3][3:], region=part.parts[-2][7:]) for part in parts]
    yield ["spark_folder/events", "spark_folder/events/*/*/*.parquet"], pd.concat(frames)
    yield (
        ["other_formats/rows.jsonl", "other_formats/rows.xlsx"],
        pd.read_json(cases / "other_formats/rows.jsonl", lines=True),
    )
    nested = pd.read_parquet(cases / "struct_column/struct.parquet")
    yield ["struct_column/struct.parquet"], nested.join(pd.json_normalize(nested.pop("device")))
    nested = pd.read_parquet(cases / "struct_column/vector.parquet")
    elements = pd.DataFrame([vector["values"] for vector in nested.pop("features")], columns=["a", "b"])
    yield ["struct_column/vector.parquet"], nested.join(elements)
    yield ["epoch_times/seconds.csv"], pd.read_csv(cases / "epoch_times/iso.csv")
    prices = pd.read_csv(cases / "money/money.csv")
    yield ["money/money.csv"], prices.assign(price=prices["price"].str.replace("[$,]", "", regex=True))
    yield ["multi_valued/list.parquet", "multi_valued/joined.csv", "free_text/notes.csv", "delta_table/orders"], None


def twins(cases: Path, seeds: range) -> None:
    header("Input", "Rows", "Test AUC", "Its plain twin")
    for names, twin in with_twins(cases):
        plain = "none"
        if twin is not None:
            with scratch() as folder:
                twin.to_csv(folder / "twin.csv", index=False)
                plain = f"{mean(trained(folder / 'twin.csv', seed, target='y')[0] for seed in seeds):.3f}"
        for name in names:
            scores, datasets, _ = zip(*(trained(cases / name, seed, target="y") for seed in seeds), strict=True)
            row(f"`{name}`", f"{sum(datasets[0].rows.values()):,}", spread(scores, 3), plain)


def tree_features(ratings: pd.DataFrame) -> pd.DataFrame:
    """Ids and titles as categories, an indicator for each genre, and the time with its parts."""
    time = pd.to_datetime(ratings["timestamp"], unit="s").dt
    parts = {"month": time.month, "day": time.day, "weekday": time.day_of_week, "hour": time.hour}
    ids = ratings[["movieId", "userId", "title"]].apply(lambda column: column.factorize()[0]).astype("category")
    genres = ratings["genres"].str.get_dummies("|")
    genres.columns = [f"genre{i}" for i in range(genres.shape[1])]
    return pd.concat([ids, ratings[["year", "timestamp"]], genres], axis=1).assign(**parts)


def tree_score(features: pd.DataFrame, splits: dict) -> float:
    (X, y), valid, (test_X, test_y) = ((features.iloc[rows], labels) for rows, labels in splits.values())
    trees = LGBMClassifier(n_estimators=2000, learning_rate=0.05, verbose=-1)
    trees.fit(X, y, eval_set=[valid], callbacks=[early_stopping(50, verbose=False)])
    return roc_auc_score(test_y, trees.predict_proba(test_X)[:, 1])


def movies(data: Path, seeds: range) -> None:
    ratings = pd.read_csv(data / "movie_ratings/ratings.csv.gz")
    ratings["liked"] = (ratings.pop("rating") >= LIKED).astype(int)
    without_movie = {"ignore": "movieId,title"}
    header("Columns", "Model", "Test AUC")
    with scratch() as folder:
        ratings.to_csv(source := folder / "ratings.csv", index=False)
        scores, datasets, splits = zip(*(trained(source, seed, target="liked") for seed in seeds), strict=True)
        forms = {feature.name: feature.form for feature in datasets[0].schema.features}
        row("All", f"Table2Graph (`genres`: {forms['genres']}, `timestamp`: {forms['timestamp']})", spread(scores))
        features = tree_features(ratings)
        row("All", "LightGBM", spread([tree_score(features, own) for own in splits]))
        for name, options in {
            "a list": without_movie,
            "one category": without_movie | {"categorical": "genres"},
        }.items():
            scores = [trained(source, seed, target="liked", **options)[0] for seed in seeds]
            row("No id or title of the movie", f"Table2Graph, `genres` as {name}", spread(scores))


def memory() -> None:
    """A Delta table of appends of 500,000 rows, with a list, a struct and a time in milliseconds."""
    random = np.random.default_rng(0)
    rows = 500_000
    offsets = np.r_[0, random.integers(1, 6, rows).cumsum()].astype(np.int32)
    columns = {
        "tags": pa.ListArray.from_arrays(offsets, random.integers(1000, size=offsets[-1])),
        "device": pa.StructArray.from_arrays([random.integers(5, size=rows), random.random(rows)], ["os", "battery"]),
        "ts": random.integers(1_700_000_000_000, 1_710_000_000_000, rows),
        "y": random.integers(2, size=rows),
    }
    header("Rows", "`prepare`")
    for appends in (2, 20):
        with scratch() as folder:
            for _ in range(appends):
                write_deltalake(folder / "table", pa.table(columns), mode="append")
            row(f"{appends * rows:,}", measure("prepare", folder / "table", "--target", "y", "--out", folder / "out"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=Path, help="the folder that make_cases.py wrote")
    parser.add_argument("--data", type=Path, help="the folder of the real tables")
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.cases:
        twins(arguments.cases, range(arguments.seeds))
    if arguments.data:
        movies(arguments.data, range(arguments.seeds))
    if arguments.memory:
        memory()


if __name__ == "__main__":
    main()
