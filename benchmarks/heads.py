"""Several targets, histories, an exposure with a monotone column, and intervals, each on rows that no model saw."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.metrics import mean_poisson_deviance, roc_auc_score

from benchmarks.harness import header, row, scratch, spread, t2g
from benchmarks.logs import LIGHTGBM, PAST_SHARE, Table, past_and_future, tree_inputs, written

Figures = Iterator[tuple[str, float]]
LATEST = 64


def split(frame: pd.DataFrame, seed: int | None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """seed: of the shuffle, if the rows have no order."""
    frame = frame if seed is None else frame.sample(frac=1, random_state=seed)
    cut = int(PAST_SHARE * len(frame))
    return frame[:cut], frame[cut:]


def ours(past: pd.DataFrame, later: pd.DataFrame, seed: int, flags: str) -> dict[str, Any]:
    """The later rows' scores, and the seconds of `t2g train`."""
    with scratch() as folder:
        source, new = written(folder, past=past, future=later)
        started = perf_counter()
        t2g("train", source, *flags.split(), "--seed", seed, "--out", folder / "run")
        seconds = perf_counter() - started
        return t2g("evaluate", folder / "run", new) | {"seconds": seconds}


def trees(past: pd.DataFrame, labels: pd.Series, offsets: np.ndarray, **settings: Any) -> Any:
    """LightGBM with the better of two sizes of tree, stopped on the last tenth of the rows, and then refitted."""
    import lightgbm as lgb

    cut = int(0.9 * len(past))
    held = {"eval_X": past[cut:], "eval_y": labels[cut:], "eval_init_score": [offsets[cut:]]}
    stopped = []
    for leaves in (7, 127):
        model = lgb.LGBMRegressor(n_estimators=5000, **LIGHTGBM | settings | {"num_leaves": leaves})
        stop = lgb.early_stopping(40, verbose=False)
        stopped.append(model.fit(past[:cut], labels[:cut], init_score=offsets[:cut], callbacks=[stop], **held))
    best = min(stopped, key=lambda model: min(model.best_score_["valid_0"].values()))
    return best.set_params(n_estimators=best.best_iteration_).fit(past, labels, init_score=offsets)


def targets(data: Path, seed: int) -> Figures:
    past, later = past_and_future(data, "census_kdd")
    income, weeks = "income_gt_50k", "weeks_worked_in_year"
    both = ours(past, later, seed, f"--target {income} --target {weeks}")
    seconds = 0.0
    for name, other, metric in ((income, weeks, "auc"), (weeks, income, "rmse")):
        alone = ours(past, later, seed, f"--target {name} --ignore {other}")
        seconds += alone["seconds"]
        yield f"{name}: {metric} of one model", both["targets"][name][metric]
        yield f"{name}: {metric} of its own", alone[metric]
    yield "One model's share of the time", both["seconds"] / seconds


def histories(data: Path, seed: int) -> Figures:
    """A row's history holds the films that its user liked at earlier moments.

    The label is whether a film was rated 4 or more; or whether it was liked next, and is not one that someone liked
    shortly before; or it is planted, and likelier for a film among the latest five.
    """
    ratings = pd.read_csv(data / "movie_ratings" / "ratings.csv.gz").sort_values("timestamp", kind="stable")
    ratings = ratings.assign(liked=ratings.pop("rating") >= 4, movieId="m" + ratings.movieId.astype(str))
    liked = defaultdict(list)
    seen = []
    for _, events in ratings.groupby("timestamp"):
        seen += [liked[user][-200:] for user in events.userId]
        for user, film in zip(events.userId[events.liked], events.movieId[events.liked], strict=True):
            liked[user].append(film)
    real = ratings.assign(seen=["|".join(films[-LATEST:]) for films in seen])

    random = np.random.default_rng(seed)
    films = [
        random.choice(own[-random.choice([10, 200]) :]) if own else film
        for own, film in zip(seen, ratings.movieId, strict=True)
    ]
    odds = expit(np.array([2.5 * (film in own[-5:]) - 1.5 for film, own in zip(films, seen, strict=True)]))
    planted = ratings[["userId", "timestamp"]].assign(movieId=films, seen=list(map("|".join, seen)))
    planted["liked"] = random.random(len(odds)) < odds

    chosen = real[real.liked][["userId", "timestamp", "movieId", "seen", "liked"]]
    nearby = (np.arange(len(chosen)) - random.integers(1, 5000, len(chosen))) % len(chosen)
    others = chosen.assign(movieId=chosen.movieId.to_numpy()[nearby], liked=False)
    choices = pd.concat([chosen, others]).sort_values("timestamp", kind="stable")

    for title, frame in (("Rated", real), ("Next-film", choices), ("Planted", planted)):
        past, later = split(frame, None)
        for model, flags in (("attention", "--sequence seen:movieId"), ("pooled list", "--list seen")):
            yield f"{title} labels: AUC of {model}", ours(past, later, seed, f"--target liked {flags}")["auc"]
    yield "Planted labels: AUC of the true odds", roc_auc_score(later.liked, odds[len(past) :])


def insurance(data: Path, seed: int) -> Figures:
    past, later = split(pd.read_parquet(data / "large" / "bemtpl97.parquet").drop(columns=["claim", "amount"]), seed)
    scores = ours(past, later, seed, "--target nclaims --exposure expo --increasing bm")
    yield "Deviance", scores["deviance"]
    yield "Actual over expected", scores["actual_over_expected"]
    known, new = (rows.drop(columns="expo") for rows in tree_inputs([past, later], Table("nclaims"), False))
    rate = past.nclaims.sum() / past.expo.sum()
    constraints = [int(name == "bm") for name in known]
    offsets = np.log(rate * past.expo.to_numpy())
    model = trees(known, past.nclaims, offsets, objective="poisson", monotone_constraints=constraints, seed=seed)
    yield "LightGBM's deviance", mean_poisson_deviance(later.nclaims, rate * later.expo * model.predict(new))


def intervals(data: Path, seed: int) -> Figures:
    """LightGBM's interval is stretched about its middle until it covers as many of the later rows as ours."""
    random = np.random.default_rng(seed)
    x = pd.DataFrame(random.uniform(-1, 1, (50_000, 6))).add_prefix("x")
    varying = x.assign(y=np.sin(3 * x.x0) + x.x1 * x.x2 + np.exp(x.x3 + x.x0 / 2) / 3 * random.normal(size=len(x)))
    housing = pd.read_csv(data / "california_housing" / "housing.csv").rename(columns={"median_house_value": "y"})
    for title, frame in (("Housing", housing), ("Varying noise", varying)):
        past, later = split(frame, seed)
        scores = ours(past, later, seed, "--target y --quantiles 0.1,0.9")
        yield f"{title}: coverage", scores["coverage"]
        yield f"{title}: width in deviations", scores["interval_width"] / past.y.std()
        known, new = tree_inputs([past, later], Table("y"), False)
        start = np.full(len(past), past.y.median())
        low, high = (
            start[0] + trees(known, past.y, start, objective="quantile", alpha=level, seed=seed).predict(new)
            for level in (0.1, 0.9)
        )
        stretch = np.quantile(np.abs((2 * later.y - low - high) / (high - low)), scores["coverage"])
        yield f"{title}: LightGBM's width", stretch * np.abs(high - low).mean() / past.y.std()


def main() -> None:
    parts = {part.__name__: part for part in (targets, histories, insurance, intervals)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the tables")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    header("Part", "Figure", "Value")
    for name in options.parts:
        measured = defaultdict(list)
        for seed in options.seeds:
            for title, value in parts[name](options.data, seed):
                measured[title].append(value)
        for title, values in measured.items():
            row(name, title, spread(values))


if __name__ == "__main__":
    main()
