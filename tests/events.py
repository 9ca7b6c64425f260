"""A small log of events, in which `score` and the weekend decide the label."""

import numpy as np
import pandas as pd

from tests.tables import split_rows

START = pd.Timestamp("2024-01-01")


def events(rows=3000, first_day=0, days=60, seed=0, **columns):
    random = np.random.default_rng(seed)
    seconds = np.sort(random.integers(days * 86_400, size=rows)) + first_day * 86_400
    time = START + pd.to_timedelta(seconds, unit="s")
    score = random.normal(size=rows).round(3)
    shop = [f"s{i}" for i in random.integers(20, size=rows)]
    frame = pd.DataFrame({"time": time, "score": score, "shop": shop, **columns})
    return labelled(frame, 2 * score + 2 * (time.day_of_week >= 5) - 1, seed)


def labelled(frame, log_odds, seed=0):
    draws = np.random.default_rng(seed + 1000).logistic(size=len(frame))
    return frame.assign(y=(np.asarray(log_odds) > draws).astype(int))


def saved(frame, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame.to_csv(path, index=False) if path.suffix == ".csv" else frame.to_parquet(path, index=False)
    return path


def rows_of(dataset, frame, split):
    return frame.iloc[split_rows(dataset, split).row]


def payments(rows=12_000, first_day=0, days=120, seed=0):
    """A card is misused in one shop for a month at a time, so only what the pair has done lately tells the label."""
    frame = events(rows, first_day, days, seed)
    random = np.random.default_rng(seed + 2000)
    card, shop = random.integers(80, size=rows), random.integers(3, size=rows)
    spells = np.random.default_rng(7)
    month = ((frame["time"] - START).dt.days.to_numpy() + spells.integers(45, size=(80, 3))[card, shop]) // 45
    is_misused = spells.random((80, 3, 12))[card, shop, month % 12] < 0.3
    frame = frame.assign(card=[f"c{i}" for i in card], shop=[f"s{i}" for i in shop])
    return labelled(frame, 5 * is_misused - 3 + 0.3 * frame["score"], seed)
