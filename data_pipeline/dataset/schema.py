"""What the model needs to know of a table: its features and its target. Needs no Polars."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from itertools import accumulate, pairwise
from math import isclose
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args

import numpy as np

from data_pipeline.errors import InputError, listing, suggestion
from data_pipeline.storage.atomic import read_record, write_record

SCHEMA_FILE = "schema.json"
ENCODER_FILE = "encoder.arrow"
VERSION = 6
"""Version 2 adds checksums, the ranges of numbers, the number of training rows and the weight column's name.
Version 3 adds lists, text, vectors, the units of amounts, the notations and zones of times, the group column's name,
and a numeric target's lowest value and wholeness. Version 4 adds whole lists. Version 5 adds local times, trends,
the recurrence of values, and the features that a warm start fits anew. Version 6 adds further targets, exposures,
offsets and sequences.
"""

MISSING = 0
RARE = 1
FIRST_VALUE = 2
"""A feature's codes: missing; rare or unseen; then its own values; then its hash buckets or bins.

A list's codes end with one for each length. Its code in a row is that of its length, or MISSING if it is empty, and
its values are further entries of the row. See `Schema.lists`.
"""

MISSING_TEXT = ("?",)
MISSING_LABELS = ("", "?", "na", "n/a", "nan", "null", "<na>", "#n/a", r"\n", ".")
MISSING_NUMBERS = (*MISSING_LABELS, "none", "nat", "-", "--", "-nan", "#div/0!", "#value!", "#ref!", "#num!")
"""The spellings of a missing number, in lower case. A category keeps these as text, since 'NA' may be Namibia."""
FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), "1"),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), "0"),
}
"""The spellings of true and false, in lower case."""
PRINTED_MISSING = ("nan", "NaN", "None", "<NA>", "NaT", "null")
"""What pandas and others make of a missing value that is turned into text. It is missing unless training had it."""
HIVE_MISSING = r"\N"

MIN_IDS = 60
"""A category with more values than this may be an id."""
TextForm = Literal["text", "list", "words", "whole", "sequence"]
"""The forms whose values are text. Those of the others are floats."""
OffsetForm = Literal["exposure", "offset"]
NumberForm = Literal["number", "time", "element", OffsetForm]
"""The forms that give the model a number besides a code."""
CalendarForm = Literal["month", "day", "weekday", "hour"]
"""The fields of a time. Each is also the name of the Polars method that gives it."""
Form = Literal[TextForm, NumberForm, CalendarForm, "bars"]
"""What a feature takes from its column. Each form belongs to one kind in `data_pipeline.encoding.kinds`."""
TEXT_FORMS = get_args(TextForm)
OFFSET_FORMS = get_args(OffsetForm)
NUMBER_FORMS = get_args(NumberForm)
CALENDAR_FORMS = get_args(CalendarForm)
LIST_FORMS = {"list": "list", "words": "text", "sequence": "list"}
"""The forms that have several values in a row, each with the name of its kind."""

DAY = 86_400
LONGEST_VECTOR = 1024
"""A vector's length is limited because each element is a node."""

WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")

TaskKind = Literal["binary", "multiclass", "regression", "ranking", "quantiles"]
LIMIT = 6.0
"""Standardised numbers are clipped to this many deviations."""
SplitKind = Literal["time", "group", "stratified", "random", "given"]


@dataclass(frozen=True)
class Scale:
    """x -> (asinh((x - centre) / width) - mean) / deviation. Without `heavy` the asinh is left out."""

    centre: float = 0.0
    width: float = 1.0
    heavy: bool = False
    mean: float = 0.0
    deviation: float = 1.0

    def squash(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            shifted = np.clip((values - self.centre) / self.width, -1e300, 1e300)
        return np.arcsinh(shifted) if self.heavy else shifted

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Standardised values, with 0 for NaN."""
        with np.errstate(over="ignore"):
            return np.nan_to_num(np.clip((self.squash(values) - self.mean) / self.deviation, -LIMIT, LIMIT))

    def restore(self, number: float) -> float:
        """The value that a standardised number stands for."""
        shifted = number * self.deviation + self.mean
        return float(np.sinh(shifted) if self.heavy else shifted) * self.width + self.centre


def fit_scale(sample: np.ndarray) -> Scale:
    """Standardise, through asinh if some value lies more than 8 typical distances from the median."""
    sample = sample[np.isfinite(sample)]
    if not len(sample):
        return Scale()
    sample = np.clip(sample, -1e300, 1e300)
    centre = float(np.median(sample))
    distances = np.abs(sample - centre)
    if not distances.any():
        return Scale(centre)
    width = float(np.median(distances[distances > 0]))
    scale = Scale(centre, width, heavy=bool(distances.max() > 8 * width))
    squashed = scale.squash(sample)
    return replace(scale, mean=float(squashed.mean()), deviation=float(squashed.std()))


@dataclass(frozen=True)
class Feature:
    """One node of the graph. Every feature has a code in each row, and a numeric one has a number too."""

    name: str
    column: str
    form: Form
    spelling: str | None = None
    """The decimal mark, the date order or a list's separator in the training files."""
    values: int = 0
    """How many values have codes of their own."""
    buckets: int = 0
    """The hash buckets or bins that the other values share."""
    edges: tuple[float, ...] = ()
    """A number that has no code of its own takes that of its bin."""
    scale: Scale | None = None
    missing_share: float = 0.0
    low: float | None = None
    high: float | None = None
    """The range of a number in the training rows."""
    clipped_share: float = 0.0
    """The share of the training rows whose number is at the limit."""
    length: int = 0
    """The most values of a list that a row keeps."""
    mean_length: float = 0.0
    """The distinct values of a list in an average training row."""
    position: int = 0
    """The index of an element within its vector."""
    unit: str | None = None
    """The currency or the percent sign that the training files wrote beside a number."""
    notation: str | None = None
    """The notation of a time that is no written date: 'epoch', 'clock', or a pattern of digits such as 'YYYYMMDD'."""
    zone: str | None = None
    """The name or the offset of a time's zone in the training files. A time without one is taken in it."""
    is_local: bool = False
    """Whether a time and its calendar fields are those on the clocks of `zone`. Otherwise they are UTC's."""
    is_trend: bool = False
    """Whether it is a time that later rows will have left behind. It gives a number, which models cap at `high`."""
    recurrence: float = 1.0
    """How often later rows hold a value of the training rows, as a share of how often other training rows do.

    At 0 no value gets a code of its own.
    """
    is_restarted: bool = False
    """Whether `--init` has fitted it anew, because the former scale or kind could not hold the new rows."""
    pinned_code: int | None = None
    """The former code of all values of a restarted feature that had never varied."""
    item: str | None = None
    """For a sequence, the column whose values it holds. The two have one vocabulary, and share their embeddings."""

    @property
    def is_list(self) -> bool:
        return self.form in LIST_FORMS

    @property
    def is_text(self) -> bool:
        return self.form in TEXT_FORMS

    @property
    def has_number(self) -> bool:
        return self.form in NUMBER_FORMS

    @property
    def kind(self) -> str:
        """What `t2g prepare` calls it."""
        return "numeric" if self.has_number else LIST_FORMS.get(self.form, "categorical")

    def shown_number(self, number: float) -> str:
        """A standardised number in the user's own units."""
        assert self.scale is not None
        value = self.scale.restore(float(number))
        if self.form in OFFSET_FORMS:
            return f"{np.exp(value) if self.form == 'exposure' else value:,.3g}"
        if self.form == "time":
            pattern = "%H:%M" if self.notation == "clock" else "%Y-%m-%d %H:%M"
            return datetime.fromtimestamp(value, UTC).strftime(pattern)
        # Standardised numbers are float32, so digits far below the column's own spread are noise.
        value = round(value, 3 - int(np.floor(np.log10(self.scale.width))))
        return f"{value + 0.0:,.10g}"

    def shown_value(self, value: str) -> str:
        """A value of the vocabulary, as a report names it."""
        return WEEKDAYS[int(value) - 1] if self.form == "weekday" else value

    @property
    def codes(self) -> int:
        return FIRST_VALUE + self.values + self.buckets + self.length

    def unfitted(self) -> "Feature":
        """The feature with all that says how its column is read, and nothing that was learned from the rows."""
        reading = {name: getattr(self, name) for name in ("position", "unit", "notation", "zone", "is_local", "item")}
        return Feature(self.name, self.column, self.form, self.spelling, **reading)

    @property
    def horizon(self) -> float | None:
        """The end of what a trend's standardised number can hold. Up to there, later rows keep their order."""
        if not self.is_trend or self.high is None or self.scale is None:
            return None
        return max(self.high, self.scale.restore(LIMIT) - 2 * DAY * (self.form == "time"))

    def capped(self, values: np.ndarray) -> np.ndarray:
        """A trend's values end at its horizon. A time keeps its time of day, for the crosses that take that."""
        if self.horizon is None:
            return values
        with np.errstate(invalid="ignore"):
            beyond = (values - self.horizon) % DAY if self.form == "time" else 0
        return np.where(values > self.horizon, self.horizon + beyond, values)

    @property
    def is_flag(self) -> bool:
        """Whether it is a number that was only 0 or 1. Its variance is then p (1 - p), for the mean p."""
        if self.form != "number" or self.scale is None or self.scale.heavy:
            return False
        if self.scale in (Scale(0.0), Scale(1.0)):
            return True
        mean = self.scale.restore(0)
        variance = (self.scale.deviation * self.scale.width) ** 2
        return isclose(variance, mean * (1 - mean), rel_tol=1e-9)


@dataclass(frozen=True)
class Target:
    """The column to predict, with its statistics in the training rows."""

    name: str
    task: TaskKind
    classes: tuple[str, ...] = ()
    """The user's labels. Of two, the second is the positive one."""
    counts: tuple[int, ...] = ()
    mean: float = 0.0
    deviation: float = 1.0
    spelling: str | None = None
    mean_weight: float = 1.0
    """The mean weight of the training rows."""
    weight: str | None = None
    """The column of the rows' weights."""
    group: str | None = None
    """The column of the rows' groups. Shards then have a column `group`, with a hash of it."""
    low: float | None = None
    is_whole: bool = False
    """A numeric target's lowest value in the training rows, and whether all of those are whole numbers."""
    absent: tuple[int, ...] = ()
    """Under `--init`, the classes that these training rows lack. The loss leaves them out, lest it unlearn them."""

    @property
    def labels(self) -> list[int] | list[str]:
        """The classes, as integers if all are written as such."""
        whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in self.classes)
        return list(map(int, self.classes)) if whole else list(self.classes)

    @property
    def named_classes(self) -> tuple[str, ...]:
        """The classes whose probabilities are written by name: all, unless it is plain which of two is positive."""
        if self.task != "binary":
            return self.classes
        is_flag = [FLAGS.get(label.lower()) for label in self.classes] == ["0", "1"]
        return () if is_flag or larger_number(self.classes) == self.classes[1] else self.classes

    def standardise(self, values: Any) -> Any:
        """Labels as a loss takes them: in deviations from the mean. The indices of classes stay as they are."""
        return (values - self.mean) / self.deviation

    def restore(self, standard: Any) -> Any:
        """Convert a model's output to the target's own units."""
        return standard * self.deviation + self.mean

    @property
    def outputs(self) -> int:
        return len(self.classes) if self.task == "multiclass" else 1


def larger_number(labels: Collection[str]) -> str | None:
    """The label that is the largest number, or None unless all the labels are numbers."""
    try:
        return max(labels, key=lambda label: float(label.replace(",", ".")))
    except ValueError:
        return None


def _fields_of(record: dict[str, Any]) -> dict[str, Any]:
    """A dataclass's fields from their JSON."""
    fields: dict[str, Any] = {name: tuple(each) if isinstance(each, list) else each for name, each in record.items()}
    return fields | {"scale": Scale(**record["scale"])} if record.get("scale") else fields


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Schema:
    """The content of schema.json."""

    features: tuple[Feature, ...]
    target: Target
    positional: tuple[str, ...] = ()
    """The order of the columns, if the training files had no header."""
    missing: tuple[str, ...] = ()
    """The user's own spellings of a missing value."""
    rows: int | None = None
    """The rows of a table's training split. Under `--init` they include earlier runs', as the counts of values do."""
    encoder_sha256: str | None = None
    former: str | None = None
    """Under `--init`, the digest of the schema that this one continues."""
    further: tuple[Target, ...] = ()
    """The targets after the first. With any, a row has a label for each target, which is NaN where it is missing."""

    @property
    def targets(self) -> tuple[Target, ...]:
        return (self.target, *self.further)

    def with_targets(self, targets: Iterable[Target]) -> "Schema":
        first, *further = targets
        return replace(self, target=first, further=tuple(further))

    def target_position(self, name: str | None) -> int:
        """The position of the target with that name, in any letter case, or by default of the first."""
        names = [target.name for target in self.targets]
        for spelled in (str, str.casefold):
            if name is None or spelled(name) in map(spelled, names):
                return list(map(spelled, names)).index(spelled(name or names[0]))
        raise InputError(f"the model has no target {name!r}. It predicts {listing(names)}.")

    def numeric_column(self, name: str, option: str) -> int:
        """The position of the feature of a column of plain numbers. option: the flag that names it."""
        exact = [i for i, feature in enumerate(self.features) if feature.column == name]
        found = exact or [i for i, feature in enumerate(self.features) if feature.column.casefold() == name.casefold()]
        if not found:
            raise InputError(f"{option} {name!r} is no column of the model. {suggestion(name, self.columns)}")
        if self.features[found[0]].form != "number":
            raise InputError(f"{option} takes columns of numbers, and {name!r} is none. If it is, pass --numeric.")
        return found[0]

    def item_of(self, sequence: Feature) -> int:
        """The position of the feature whose values a sequence holds."""
        return [feature.column for feature in self.features].index(str(sequence.item))

    @property
    def vocabulary_of(self) -> list[int]:
        """For each feature, the feature whose vocabulary codes its values: its own, or a sequence's item."""
        return [self.item_of(feature) if feature.item else i for i, feature in enumerate(self.features)]

    @property
    def embedded_as(self) -> np.ndarray:
        """Do as `feature_of`, but give a sequence's values to its item."""
        features = len(self.features)
        return np.r_[np.arange(features), np.array(self.vocabulary_of)[self.feature_of[features:]]]

    @property
    def offset_factors(self) -> np.ndarray:
        """(numeric features,): a row's numbers times these are its offset, less the usual one."""
        numeric = (self.features[i] for i in self.numeric)
        return np.array([each.scale.width if each.scale and each.form in OFFSET_FORMS else 0.0 for each in numeric])

    @property
    def digest(self) -> str:
        """A checksum that tells one fitted encoder from another."""
        scales = [feature.scale and asdict(feature.scale) for feature in self.features]
        return _checksum({"vocabulary": self.encoder_sha256, "scales": scales, "counts": self.target.counts})

    @property
    def is_log(self) -> bool:
        """A log's two features are its users and its items."""
        return self.target.task == "ranking"

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(feature.column for feature in self.features))

    @property
    def column_of(self) -> np.ndarray:
        """Each feature's position in `columns`."""
        positions = {name: i for i, name in enumerate(self.columns)}
        return np.array([positions[feature.column] for feature in self.features])

    @property
    def numeric(self) -> list[int]:
        """Positions of the features that have a number."""
        return [i for i, feature in enumerate(self.features) if feature.has_number]

    @property
    def latest_numbers(self) -> np.ndarray:
        """(numeric features,) float32: the standardised end of each trend, past which no model may follow it."""
        numeric = [self.features[i] for i in self.numeric]
        ends = np.full(len(numeric), np.inf, np.float32)
        for i, feature in enumerate(numeric):
            if feature.is_trend and feature.scale and feature.high is not None:
                ends[i] = feature.scale.apply(np.array(feature.high))
        return ends

    @property
    def feature_of(self) -> np.ndarray:
        """The feature of each entry, which is a column of `Rows.codes`: one for each feature, then lists' values."""
        features = np.arange(len(self.features))
        return np.r_[features, features.repeat([feature.length for feature in self.features])]

    @property
    def lists(self) -> dict[int, slice]:
        """The entries that hold each list's values, by its position. Those that a row does not use are MISSING."""
        starts = accumulate((feature.length for feature in self.features), initial=len(self.features))
        return {i: slice(start, stop) for i, (start, stop) in enumerate(pairwise(starts)) if start < stop}

    def by_feature(self, vocabulary: Any) -> list[Any]:
        """Each feature's own rows of the encoder's table."""
        starts = np.cumsum([0, *(feature.values for feature in self.features)])
        return [vocabulary.slice(start, stop - start) for start, stop in pairwise(starts)]

    def save(self, folder: Path) -> None:
        content = asdict(self)
        write_record(folder / SCHEMA_FILE, "schema", VERSION, content | {"sha256": _checksum(content)})

    @classmethod
    def load(cls, folder: Path) -> "Schema":
        record = read_record(folder / SCHEMA_FILE, "schema", VERSION)
        if record.pop("sha256", None) not in (None, _checksum(record)):
            raise InputError(f"{folder / SCHEMA_FILE} has changed since it was prepared. Restore it from a copy.")
        try:
            features = tuple(Feature(**_fields_of(each)) for each in record.pop("features"))
            target = Target(**_fields_of(record.pop("target")))
            further = tuple(Target(**_fields_of(each)) for each in record.pop("further", ()))
            return cls(features, target, further=further, **_fields_of(record))
        except (KeyError, TypeError) as error:
            raise InputError(f"{folder / SCHEMA_FILE} is damaged: {error!r}") from None


class Split(TypedDict):
    """A split as plain JSON values."""

    kind: SplitKind
    """The kind is 'given' if both the validation rows and the test rows are files of their own."""
    column: str | None
    """The column of the times or of the groups."""
    given: list[str]
    """Which of 'valid' and 'test' are files of their own."""
    keeps_copies: bool
    """Whether a random split keeps the copies of a row together."""


def new_split(kind: SplitKind, column: str | None, options: Mapping[str, Any], keeps_copies: bool = False) -> Split:
    """The record of a split, given the preparation's options."""
    given = [name for name in ("valid", "test") if options.get(name)]
    return Split(kind="given" if len(given) == 2 else kind, column=column, given=given, keeps_copies=keeps_copies)


def split_of_options(options: Mapping[str, Any]) -> Split:
    """The split of a manifest that names none, in which the options decide it alone."""
    if options.get("time_column"):
        return new_split("time", options["time_column"], options)
    if options.get("group_by"):
        return new_split("group", options["group_by"], options)
    return new_split("stratified" if options.get("split") == "stratified" else "random", None, options)


def refit_splits(options: Mapping[str, Any]) -> list[str]:
    """The held-out splits that a shipped model trains on: all but the user's own test rows."""
    return ["valid"] if options.get("test") else ["valid", "test"]


def describe_split(split: Split, rows: str = "test") -> str:
    """Where the 'valid' or the 'test' rows come from, as words that follow their number."""
    if rows in split["given"]:
        return f"given with --{rows}"
    copies = ", copies kept together" if split["keeps_copies"] else ""
    return {
        "time": f"split by time ({split['column']!r})",
        "group": f"split by group ({split['column']!r})",
        "stratified": f"split at random within each class{copies}",
        "random": f"split at random{copies}",
    }[split["kind"]]
