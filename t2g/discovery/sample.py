"""The sample of rows that discovery works on, the views of its columns, and the cells that those form."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.records import Rows
from data_pipeline.dataset.schema import DAY, LIMIT, MIN_IDS, MISSING, RARE, Schema
from data_pipeline.errors import InputError, listing
from data_pipeline.randomness import bits
from t2g.crosses import GRID_UNIT, MAX_KEYS, NO_KEY, Cross, View, key_count
from t2g.loss_options import with_regression_loss
from t2g.options import LARGE_ROWS, ModelOptions

MAX_ROWS = 500_000
MIN_ROWS = 4096
MAX_SAMPLED_CELLS = 10_000_000
"""Rows times features times outputs, unless that leaves fewer than MIN_ROWS."""
MAX_OUTPUTS = 10
"""A target with more classes than this has only its commonest ones fitted."""
MAX_BLENDED_OUTPUTS = 30
"""With more classes, most of an additive model would be a table of zeros."""
FITTED_SHARE = 0.6
VALIDATION_ROWS = 20_000
HOUR = 3600
SPANS = {"calendar_day": DAY, "calendar_week": 7 * DAY, "four_hours": 4 * HOUR, "calendar_hour": HOUR}
"""The lengths, in seconds, of the periods of time that never recur."""
TIME_OF_DAY = 600
NUMBER_BINS = {"coarse": 1.5, "fine": 8.0, "exact": 1000.0}
"""Bins in each deviation of a number. The last tell one price from another, and serve only aggregates."""
FEW_CODES = 12
"""A number with no more codes than this needs no bins."""
MAX_VIEWS = 3
NO_TIME = -1
COUNTED_ROWS = 4_000_000
"""A larger table has only its first shards counted, which are a random sample."""
MIN_COUNT = 2
MAX_CELLS = 500_000
MAX_AGGREGATED_CELLS = 1_000_000
MAX_THREADS = 8
THREADED_ROWS = 20_000
"""On fewer rows, threads would only wait for Python's lock."""


@dataclass(frozen=True)
class Levels:
    """A partition of the sample's rows."""

    of_row: np.ndarray
    """(rows,) int32, from 0."""
    values: np.ndarray
    """What each level stands for, such as a code."""

    @classmethod
    def of(cls, values: np.ndarray) -> "Levels":
        """Number the distinct values, which are integers from 0. Only those that occur get a level."""
        if values.max() > 8 * len(values):
            present, levels = np.unique(values, return_inverse=True)
            return cls(levels.astype(np.int32), present)
        occurs = np.bincount(values) > 0
        return cls((np.cumsum(occurs, dtype=np.int32) - 1)[values], np.flatnonzero(occurs))

    def __len__(self) -> int:
        return len(self.values)

    def means(self, values: np.ndarray) -> np.ndarray:
        """The mean within each level, given one value for each row."""
        return np.bincount(self.of_row, values) / np.bincount(self.of_row)


class Sample:
    """The rows that discovery uses. A time split fits the earlier ones, so that only what lasts scores well."""

    def __init__(self, dataset: Dataset, schema: Schema, options: ModelOptions, cells: int = MAX_SAMPLED_CELLS) -> None:
        """schema: the dataset's, with the target as the network sees it."""
        self.schema = schema
        self.direct = options.direct_features(schema)
        seed = options.seed
        features = len(schema.features)
        cells_per_row = features * min(schema.target.outputs, MAX_OUTPUTS)
        rows = dataset.sample("train", min(MAX_ROWS, max(MIN_ROWS, cells // cells_per_row)), seed)
        self.validation = cache(partial(dataset.sample, "valid", min(VALIDATION_ROWS, len(rows.row)), seed))
        """Gives a sample of the validation rows. Only their inputs are read, to see what recurs."""
        times = _times(dataset, rows)
        self.is_in_time_order = times is not None
        if dataset.split["keeps_copies"]:  # which must not be both fitted and held out either
            times = rows.codes.astype(np.uint64) @ bits(np.arange(rows.codes.shape[1]), seed, "copies")
        self.rows = rows if times is None else rows.take(np.argsort(times, kind="stable"))
        self.count = len(rows.row)
        self.fitted = slice(0, round(FITTED_SHARE * self.count))
        self.held_out = slice(self.fitted.stop, self.count)
        self.whole = slice(0, self.count)
        self.one_level = Levels(np.zeros(self.count, np.int32), np.zeros(1, np.int64))

        by_feature = np.ascontiguousarray(self.rows.codes[:, :features].T)
        self.codes = self.map(Levels.of, by_feature)
        self.numbers_by_row = np.minimum(self.rows.numbers, schema.latest_numbers)
        self.numbers = dict(zip(schema.numeric, np.ascontiguousarray(self.numbers_by_row.T), strict=True))
        for feature in set(self.direct).difference(options.monotone_features(schema)):
            self.numbers[feature] = np.zeros(self.count, np.float32)

    def map(self, work: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Do some work on all rows for each item, on this worker's threads."""
        threads = min(MAX_THREADS, pa.cpu_count()) if self.count >= THREADED_ROWS else 1
        with ThreadPoolExecutor(threads) as pool:
            return list((pool.map if threads > 1 else map)(work, items))

    def cross_codes(self, cross: Cross) -> Levels:
        if cross.memory:  # whose last states know the sample's own labels
            return self.one_level
        return Levels.of(cross.codes_of(cell_keys(self.schema, cross.views, self.rows)))

    def quantiles(self, feature: int, bins: int) -> Levels:
        """A numeric feature's codes in about so many groups, by their mean number. Missing values are one more."""
        codes = self.codes[feature]
        order = np.argsort(codes.means(self.numbers[feature]), kind="stable")
        counts = np.bincount(codes.of_row)[order]
        groups = np.empty(len(codes), np.int32)
        groups[order] = (np.cumsum(counts) - counts / 2) * bins // self.count
        groups[codes.values == MISSING] = bins
        present, levels = np.unique(groups, return_inverse=True)
        return Levels(levels.astype(np.int32)[codes.of_row], present)


def time_feature(dataset: Dataset) -> int:
    """The feature by whose order the table is split, if it is a log, or else NO_TIME."""
    trends = {feature.column: i for i, feature in enumerate(dataset.schema.features) if feature.is_trend}
    return trends.get(dataset.split["column"] or "", NO_TIME)


def searches_keys(dataset: Dataset) -> bool:
    """Without a time, aggregates pay only where ids have too few rows to learn from, and test rows share their ids."""
    is_small_and_random = dataset.split["kind"] in ("random", "stratified") and dataset.rows["train"] < LARGE_ROWS
    return bool(possible_ids(dataset.schema)) and (is_small_and_random or time_feature(dataset) != NO_TIME)


def possible_ids(schema: Schema) -> list[int]:
    """The features with so many values that they may be ids. Many a quantity has some dozens of common ones."""
    return [
        place
        for place, feature in enumerate(schema.features)
        if feature.values > (MIN_IDS if feature.is_text else 4 * MIN_IDS) and not feature.length
    ]


def is_large_log(dataset: Dataset) -> bool:
    """Whether it has many rows, a time and ids, and so is soon memorised."""
    return dataset.rows["train"] >= LARGE_ROWS and searches_keys(dataset)


def options_for(dataset: Dataset, options: ModelOptions) -> ModelOptions:
    """The options with every default decided. The aggregates that `prepare` was given join the run's own."""
    if options.aggregates is None:
        options = replace(options, aggregates=dataset.options.get("aggregates"))
    named = dict.fromkeys([*dataset.options.get("aggregate", ()), *options.aggregate])
    options = with_regression_loss(replace(options, aggregate=tuple(named)), dataset.schema)
    direct = options.direct_features(dataset.schema)
    for flag, texts in {"--cross": options.cross, "--aggregate": options.aggregate}.items() if direct else ():
        for view in (view for text in texts for view in named_views(dataset.schema, text, flag)):
            if view.feature in direct:
                raise InputError(f"{flag} cannot take {view.name!r}, which is monotone, an exposure or an offset.")
    if dataset.schema.target.outputs > MAX_BLENDED_OUTPUTS:
        options = replace(options, blend=False)
    return options.for_table(dataset.rows["train"], len(dataset.schema.features))


def _times(dataset: Dataset, training: Rows) -> np.ndarray | None:
    """What orders the training rows in time, if the rows to predict come after them."""
    schema = dataset.schema
    is_by_time = dataset.split["kind"] == "time"
    for place, feature in enumerate(schema.features[i] for i in schema.numeric):
        if feature.column == dataset.split["column"] and (is_by_time or feature.is_trend):
            return training.numbers[:, place]
    return training.row if is_by_time else None


def views_of(schema: Schema, place: int, recurring_only: bool = False) -> list[View]:
    """The views of one feature. The first is the one that its plain name stands for."""
    feature = schema.features[place]
    by_code = View(feature.name, place, feature.codes)
    if feature.form == "time":
        return list(_time_views(schema, place, recurring_only)) or [by_code]
    if not feature.has_number or feature.codes <= FEW_CODES:
        return [by_code]
    binned = [
        View(f"{feature.name}:{name}", place, int(2 * LIMIT * bins) + 3, bins) for name, bins in NUMBER_BINS.items()
    ]
    return [by_code, *binned]


def _time_views(schema: Schema, place: int, recurring_only: bool) -> Iterator[View]:
    feature = schema.features[place]
    scale = feature.scale
    if scale is None or scale.heavy:  # far outliers have bent the number, so its bins are not days
        return
    seconds_per_unit = scale.deviation * scale.width
    # The number is a float32, so a moment on the very edge of a bin is moved inside by more than its rounding.
    origin = scale.restore(0) + seconds_per_unit * 2.0**-21
    has_hours = any(other.column == feature.column and other.form == "hour" for other in schema.features)

    def view(name: str, seconds: int, bins: int) -> View:
        return View(f"{feature.name}:{name}", place, bins + 1, seconds_per_unit / seconds, origin / seconds)

    for name, seconds in SPANS.items():
        if not recurring_only and (has_hours or seconds >= DAY):
            yield view(name, seconds, int(2 * LIMIT * seconds_per_unit / seconds) + 2)
    if has_hours:
        yield view("time_of_day", TIME_OF_DAY, DAY // TIME_OF_DAY)


def named_views(schema: Schema, text: str, flag: str = "--cross") -> tuple[View, ...]:
    """The views of `--cross A:B`. A name may itself hold a colon, as date:hour does, and the longest names win."""
    known: dict[str, View] = {}
    for place, feature in enumerate(schema.features):
        own = views_of(schema, place)
        known |= {view.name: view for view in own} | {feature.name: own[0]}
    views = _split(text.split(":"), known)
    if views is None:
        columns = listing(schema.columns)
        raise InputError(f"{flag} {text} names a column that the model does not have. Its columns are {columns}.")
    least, words = (2, "two or three") if flag == "--cross" else (1, "one to three")
    if not least <= len(set(views)) == len(views) <= MAX_VIEWS:
        raise InputError(f"{flag} takes {words} different columns, as in A:B, not {text!r}.")
    for view in views:
        if schema.features[view.feature].length:
            raise InputError(f"{flag} {text}: {view.name!r} is a list or text, which has no one value to cross.")
    if key_count(views) > MAX_KEYS:
        raise InputError(f"{flag} {text} has too many possible cells. Lower --max-vocabulary, or cross two columns.")
    return tuple(sorted(views, key=view_order))


def named_keys(dataset: Dataset, texts: Sequence[str]) -> list[tuple[View, ...]]:
    """The views of each `--aggregate`."""
    if texts and dataset.split["kind"] == "time" and time_feature(dataset) == NO_TIME:
        raise InputError("under a split by time, --aggregate needs that time among the columns. Pass --time-column.")
    return list(dict.fromkeys(named_views(dataset.schema, text, "--aggregate") for text in texts))


def view_order(view: View) -> tuple[int, str]:
    return view.feature, view.name


def _split(words: Sequence[str], known: dict[str, View]) -> list[View] | None:
    if not words:
        return []
    for count in range(len(words), 0, -1):
        name = ":".join(words[:count])
        alike = {view for other, view in known.items() if other.casefold() == name.strip().casefold()}
        view = known.get(name) or (alike.pop() if len(alike) == 1 else None)
        rest = _split(words[count:], known) if view else None
        if view and rest is not None:
            return [view, *rest]
    return None


def cell_keys(schema: Schema, views: Sequence[View], rows: Rows | np.ndarray) -> np.ndarray:
    """What `CellKeys` gives for a dataset's rows or for their packed records, (rows,) int64."""
    numbers = rows.numbers if isinstance(rows, Rows) else rows["numbers"]
    keys = np.zeros(len(numbers), np.int64)
    for view in views:
        levels = rows.codes[:, view.feature] if isinstance(rows, Rows) else rows[str(view.feature)]
        if view.scale:
            values = numbers[:, schema.numeric.index(view.feature)].astype(np.float64)
            positions = (values * round(view.scale / GRID_UNIT) + round(view.shift / GRID_UNIT)) * GRID_UNIT
            levels = (1 + np.floor(positions).astype(np.int64) % (view.levels - 1)) * (levels != MISSING)
        keys *= view.levels
        keys += levels
    return keys


def common_cells(dataset: Dataset, views: Sequence[View]) -> tuple[np.ndarray, np.ndarray]:
    """A cross's common cells: their keys in ascending order, and how many training rows each one has."""
    cells, counts, scale = _counted_cells(dataset, views)
    common = np.flatnonzero(counts >= MIN_COUNT)
    kept = np.sort(common[np.argsort(-counts[common], kind="stable")[:MAX_CELLS]])
    return cells[kept], (counts[kept] * scale).astype(np.float32)


def _counted_cells(dataset: Dataset, views: Sequence[View]) -> tuple[np.ndarray, np.ndarray, float]:
    """The keys of all cells, ascending; how many counted rows each has; and the training rows for a counted one."""
    starts = np.cumsum([0, *(shard.rows for shard in dataset.shards["train"][:-1])])
    shards = (dataset.records("train", index) for index in range(np.searchsorted(starts, COUNTED_ROWS)))
    keys = np.concatenate([cell_keys(dataset.schema, views, rows) for rows in shards])
    cells, counts = np.unique(keys, return_counts=True)
    return cells, counts, dataset.rows["train"] / len(keys)


def with_cells(dataset: Dataset, keys: Sequence[Cross], former_counts: Sequence[np.ndarray] = ()) -> list[Cross]:
    """The aggregates' keys, with the commonest cells among them all. former_counts: of the cells that they have now.

    A rare value has no cell, since later rows give its code to every new value.
    """
    counted = []
    for key, former in zip(keys, former_counts or [np.empty(0)] * len(keys), strict=True):
        cells, counts, scale = _counted_cells(dataset, key.views)
        cells, which = np.unique(np.r_[cells, key.cells], return_inverse=True)
        counts = np.bincount(which, np.r_[counts * scale, former]) * (cells != NO_KEY)
        for i, view in enumerate(key.views):
            counts[(cells // key_count(key.views[i + 1 :]) % view.levels == RARE) & (not view.scale)] = 0
        counted.append((cells, counts))
    descending = -np.sort(-np.concatenate([counts for _, counts in counted]))
    least = descending[MAX_AGGREGATED_CELLS:].max(initial=0)
    return [replace(key, cells=cells[counts > least]) for key, (cells, counts) in zip(keys, counted, strict=True)]
