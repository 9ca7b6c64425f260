"""A small log with known tastes, and ways to read its dataset back."""

import numpy as np

from data_pipeline.dataset.catalogue import Catalogue
from tests.tables import write_csv

GENRES, EACH = 6, 25
LOG_FLAGS = ["--user", "who", "--item", "what", "--time-column", "when"]


def events(users=300, seed=0):
    """User u chooses mostly from genre u % 6. Item ids are text such as '0207': genre 2, number 7."""
    random, rows = np.random.default_rng(seed), []
    for user in range(users):
        chances = np.where(np.arange(GENRES * EACH) // EACH == user % GENRES, 100.0, 1.0)
        items = random.choice(GENRES * EACH, random.integers(6, 16), replace=False, p=chances / chances.sum())
        rows += [(f"u{user}", f"{item // EACH:02}{item % EACH:02}", 1000 + 7 * i) for i, item in enumerate(items)]
    return [rows[i] for i in random.permutation(len(rows))]


def write_log(path, rows, names=("who", "what", "when"), **dialect):
    return write_csv(path, dict(zip(names, zip(*rows, strict=True), strict=True)), **dialect)


def read_back(dataset, split):
    """The rows of a split, with ids for codes."""
    catalogue = Catalogue(dataset.folder)
    users, items = catalogue.users.to_pylist(), [*catalogue.items.to_pylist(), None]
    rows = [row for i in range(len(dataset.shards[split])) for row in dataset.read(split, i).to_pylist()]

    def named(name, value):
        return users[value] if name == "user" else items[value] if name == "item" else [items[x] for x in value]

    return [{name: named(name, value) for name, value in row.items()} for row in rows]
