"""Small tables for the tests, and ways to read a dataset back."""

import csv
from itertools import count

import numpy as np

import data_pipeline
from data_pipeline.dataset.folder import SPLITS, Dataset
from data_pipeline.dataset.records import Rows


def mixed_table(rows, seed=0):
    """Numbers, categories and gaps, with three targets that all follow age * (city is north) + income."""
    random = np.random.default_rng(seed)
    age, income = random.normal(size=rows), random.normal(size=rows)
    city = random.choice(["north", "south", "east", "west"], rows)
    signal = 2 * age * np.where(city == "north", 1, -0.5) + income
    return {
        "age": np.round(40 + 10 * age, 2),
        "income": [
            "" if gap < 0.05 else round(1000 * np.exp(x), 1) for x, gap in zip(income, random.random(rows), strict=True)
        ],
        "city": city,
        "user": [f"u{n}" for n in random.zipf(1.3, rows)],
        "bought": np.where(signal + 0.5 * random.logistic(size=rows) > 0.5, "yes", "no"),
        "spend": np.round(5e6 + 1000 * signal, 1),
        "tier": np.array(["low", "mid", "top"])[np.digitize(signal, [-1, 1])],
    }


def write_csv(path, columns, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, **{"lineterminator": "\n", **dialect})
        writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))
    return path


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        names, *rows = csv.reader(file)
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


def floats(path, name="prediction"):
    return np.array(read_csv(path)[name], dtype=float)


def prepared(source, out=None, **options):
    first = source[0] if isinstance(source, list) else source
    out = out or next(path for n in count() if not (path := first.parent / f"dataset-{n}").exists())
    data_pipeline.prepare(source, out, data_pipeline.PrepareOptions(**options))  # Polars is imported only here
    return Dataset(out)


def split_rows(dataset, split):
    parts = [dataset.map(split, i) for i in range(len(dataset.shards[split]))]
    return Rows(*map(np.concatenate, zip(*parts, strict=True)))


def all_rows(dataset):
    """Every split's rows, back in the order of the source."""
    parts = [split_rows(dataset, split) for split in SPLITS if dataset.rows[split]]
    rows = Rows(*map(np.concatenate, zip(*parts, strict=True)))
    return rows.take(np.argsort(rows.row))


def kinds(dataset):
    return {feature.name: feature.kind for feature in dataset.schema.features}
