"""Tables in which nothing interacts, though a careless test would find something. A real pair can be added to each."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator

ROWS = 4800
PLANTED = ("x", "a")
SIZE = 0.5
SIZE_IN_LOG_ODDS = 1.0
"""The deviation of the planted pair's term. A numeric target's noise has a deviation of 0.2 or 0.6."""


class Draft(NamedTuple):
    """Columns, and the sum of their effects. Column `a` has no near copy, which could take a planted pair's place."""

    columns: dict[str, np.ndarray]
    effect: np.ndarray
    groups: np.ndarray | None = None


def _text(levels: np.ndarray) -> np.ndarray:
    return np.char.add("v", levels.astype(str))


def _zipf(random: Generator, size: int, rows: int) -> np.ndarray:
    return ((size + 1.0) ** random.random(rows)).astype(int) - 1


def cycles(random: Generator, rows: int) -> Draft:
    """A square wave or a sine of 5 to 30 periods in a start time. The end follows soon after."""
    period = 168 / random.integers(5, 31)
    start = random.uniform(0, 168, rows)
    wave = np.sin(2 * np.pi * start / period)
    end = start + random.exponential(period / random.choice([2, 8]), rows)
    effect = 2.0 * (wave > 0.3) if random.random() < 0.5 else 1.5 * wave
    return Draft({"a": random.normal(size=rows), "start": start, "end": end}, effect)


def steps(random: Generator, rows: int) -> Draft:
    """A long-tailed amount with 3 to 40 jumps. It is the sum of two other columns."""
    price, fee = random.lognormal(0, 1, (2, rows))
    total = price + fee
    cuts = np.quantile(total, np.sort(random.random(random.integers(3, 41))))
    return Draft({"a": price, "fee": fee, "total": total}, random.normal(size=41)[np.searchsorted(cuts, total)])


def neighbours(random: Generator, rows: int) -> Draft:
    """Two numbers and a category, correlated by 0.8 to 0.99, with a kink, a spike and the category's effects."""
    shared = random.choice([0.8, 0.95, 0.99])
    b, c, d = shared**0.5 * random.normal(size=rows) + (1 - shared) ** 0.5 * random.normal(size=(3, rows))
    band = np.digitize(d, np.linspace(-2, 2, 11))
    effect = 1.5 * np.abs(c) + 3 * np.exp(-30 * np.square(b - 0.5)) + 0.5 * random.normal(size=12)[band] - 1.5
    return Draft({"a": random.normal(size=rows), "b": b, "c": c, "band": _text(band)}, effect)


def users(random: Generator, rows: int) -> Draft:
    """100 to 1,000 users with effects of their own. Some are far more active, and a third of the tables name them."""
    count = random.choice([100, 300, 1000])
    activity = random.lognormal(0, random.choice([0, 1]), count)
    user = random.choice(count, rows, p=activity / activity.sum())
    age = random.integers(18, 70, count)
    country, device = (random.integers(levels, size=count) for levels in (8, 4))
    columns = {"a": age[user], "country": _text(country[user]), "device": _text(device[user])}
    if random.random() < 1 / 3:
        columns["user"] = _text(user)
    return Draft(columns, random.normal(size=count)[user] + 0.02 * (age[user] - 44), user)


def plain(random: Generator, rows: int) -> Draft:
    a, b = random.normal(size=(2, rows))
    level = random.integers(12, size=rows)
    return Draft({"a": a, "b": b, "level": _text(level)}, np.sin(2 * a) + 0.5 * random.normal(size=12)[level])


def ids(random: Generator, rows: int) -> Draft:
    """Ads by Zipf's law, each with an effect, a campaign and a size. The site, also long-tailed, follows the ad."""
    count = random.choice([500, 5000])
    ad = _zipf(random, count, rows)
    campaign = random.integers(30, size=count)[ad]
    site = np.where(random.random(rows) < 0.5, random.integers(200, size=count)[ad], _zipf(random, 200, rows))
    columns = {"a": random.normal(size=count)[ad], "ad": _text(ad), "campaign": _text(campaign), "site": _text(site)}
    return Draft(columns, random.normal(size=count)[ad] + 0.5 * random.normal(size=200)[site])


def rare(random: Generator, rows: int) -> Draft:
    """About 3% of the rows are positive."""
    a, b = 0.4**0.5 * random.normal(size=rows) + 0.6**0.5 * random.normal(size=(2, rows))
    site = _zipf(random, 100, rows)
    effect = 1.5 * (b > 1) + 0.5 * np.abs(a) + 0.5 * random.normal(size=100)[site] - 5
    return Draft({"a": a, "b": b, "site": _text(site)}, effect)


KINDS: dict[str, Callable[[Generator, int], Draft]] = {
    "cycles": cycles,
    "steps": steps,
    "correlated neighbours": neighbours,
    "clustered rows": users,
    "clustered rows, split by group": users,
    "repeated rows": plain,
    "long-tailed ids": ids,
    "rare positives": rare,
}


class Table(NamedTuple):
    """Its last three eighths are the rows to hold out."""

    X: pd.DataFrame
    y: np.ndarray
    groups: np.ndarray | None
    """If no group has rows in both parts."""

    @property
    def fitted(self) -> int:
        cut = len(self.y) * 5 // 8
        return cut if self.groups is None else int(np.searchsorted(self.groups, self.groups[cut]))


def null_table(kind: str, seed: int, planted: bool = False, rows: int = ROWS) -> Table:
    """An odd seed, or rare positives, gives two classes. planted: add x times the rank of `a`, and change no more."""
    random = np.random.default_rng([seed, list(KINDS).index(kind)])
    rows *= 3 if kind == "rare positives" else 1
    has_classes = seed % 2 == 1 or kind == "rare positives"
    draft = KINDS[kind](random, rows)
    X = pd.DataFrame({"x": random.normal(size=rows), **draft.columns})
    signal = draft.effect + 0.8 * X["x"].to_numpy()
    if planted:
        rank = X["a"].rank().to_numpy()
        signal += (SIZE_IN_LOG_ODDS if has_classes else SIZE) * X["x"].to_numpy() * (rank - rank.mean()) / rank.std()
    noise = random.logistic(size=rows) if has_classes else random.choice([0.2, 0.6]) * random.normal(size=rows)
    y = signal + noise > 0 if has_classes else signal + noise

    order = np.arange(rows)
    groups = None
    if kind == "repeated rows":
        order = random.integers(rows // random.choice([2, 4, 8]), size=rows)
    if kind.endswith("by group") and draft.groups is not None:
        order = np.argsort(draft.groups, kind="stable")
        groups = draft.groups[order]
    return Table(X.iloc[order].reset_index(drop=True), y[order], groups)
