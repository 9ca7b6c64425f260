"""Options for reading and preparing tables. A field is at once a flag, its help and a YAML key."""

from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields
from functools import cache
from math import isfinite
from typing import Any, ClassVar, Literal, get_args, get_origin, get_type_hints

from data_pipeline.errors import InputError


def option(default: Any, help: str, *, least: float | None = None, most: float | None = None, **extra: Any) -> Any:
    """A dataclass field with its help and bounds. `whole` names the items of a list that commas do not split.

    `also` tells whether a value that is not among the `choices` is allowed too.
    """
    return field(default=default, metadata={"help": help, "least": least, "most": most, **extra})


def as_tuple(given: Any) -> tuple[Any, ...]:
    """The values of a repeatable option, for which Python and stored records may also give one text, or None."""
    return (given,) if isinstance(given, str) else tuple(() if given is None else given)


def flag(name: str) -> str:
    """A field's flag, as help and messages show it."""
    return "--" + name.replace("_", "-")


def field_name(text: str) -> str:
    """The field that a flag or a YAML key names."""
    return text.strip().lower().lstrip("-").replace("-", "_")


hints_of: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def choices_of(spec: Field, hint: Any) -> tuple[str, ...]:
    return get_args(hint) if get_origin(hint) is Literal else spec.metadata.get("choices", ())


def is_also_allowed(spec: Field, value: Any) -> bool:
    return "also" in spec.metadata and isinstance(value, str) and spec.metadata["also"](value)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks every field against its bounds and choices."""

    shows_defaults: ClassVar[bool] = True
    """Whether `--help` names each default."""

    def __post_init__(self) -> None:
        hints = hints_of(type(self))
        for spec in fields(self):
            value = getattr(self, spec.name)
            choices = choices_of(spec, hints[spec.name])
            least = spec.metadata["least"]
            most = spec.metadata["most"]
            if choices and value not in choices and not is_also_allowed(spec, value):
                raise InputError(f"{flag(spec.name)} takes one of {', '.join(choices)}, not {value!r}.")
            if isinstance(value, float) and not isfinite(value):
                raise InputError(f"{flag(spec.name)} must be a finite number, not {value}.")
            if value is not None and least is not None and value < least:
                raise InputError(f"{flag(spec.name)} must be at least {least}, not {value}.")
            if value is not None and most is not None and value > most:
                raise InputError(f"{flag(spec.name)} must be at most {most}, not {value}.")


@dataclass(frozen=True, kw_only=True)
class SeedOptions(Options):
    seed: int = option(0, "seed of every random choice", least=0, most=2**32 - 1)


@dataclass(frozen=True, kw_only=True)
class AggregateOptions(Options):
    """Options of the past aggregates. See docs/model.md."""

    aggregates: int | None = option(
        None, "most keys of past aggregates that are searched for (default: 10)", least=0, most=32
    )
    aggregate: tuple[str, ...] = option(
        (), "nodes for the past count and label rate of one to three columns (repeatable)", whole="A[:B]"
    )


@dataclass(frozen=True, kw_only=True)
class CacheOptions(Options):
    """Options of the local cache of a dataset in S3."""

    cache_folder: str | None = option(None, "where each node keeps shards from S3 (default: its temporary folder)")
    cache_gigabytes: float = option(20.0, "most that each node keeps there", least=0)


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    """How the files are written."""

    format: Literal["auto", "criteo"] = option("auto", "criteo: the headerless columns label, I1-I13, C1-C26")
    separator: str | None = option(None, "the character between fields, or 'tab' (default: detected)")
    header: Literal["auto", "yes", "no"] = option("auto", "whether text files have a row of column names")
    columns: tuple[str, ...] = option((), "names for the columns of files that have no header")
    encoding: str = option("utf-8", "encoding of text files")
    sheet: str | None = option(None, "the sheet of a workbook (default: the first)")
    decimal: Literal["auto", "point", "comma"] = option("auto", "the decimal mark, where 1,234 could mean two things")
    date_order: Literal["auto", "day-first", "month-first"] = option("auto", "how to read dates like 01/02/2024")
    missing: tuple[str, ...] = option((), "more spellings of a missing value")
    drop_unlabelled: bool = option(False, "leave out rows that have no target, instead of stopping")


TABLE_ONLY = (
    *("target", "task", "positive", "weight", "group_by", "numeric", "list", "text", "date"),
    *("fractions", "fold", "protocol", "min_count", "max_list_length", "format", "exposure", "offset", "sequence"),
)


@dataclass(frozen=True, kw_only=True)
class PrepareOptions(ReadOptions, SeedOptions):
    """How a table becomes a dataset. See docs/data.md."""

    target: tuple[str, ...] = option((), "the column to predict: its name, or 'last' (repeatable)", whole="COLUMN")
    user: str | None = option(None, "for a log of who chose what: the column of the users")
    item: str | None = option(None, "for such a log: the column of the items")
    negatives: tuple[str, ...] = option((), "for such a log: the items to rank each test item among", whole="SOURCE")
    task: Literal["auto", "binary", "multiclass", "regression"] = option("auto", "the kind of target")
    positive: str | None = option(
        None, "the positive class (default: true, or the larger number, or else the rarer one)"
    )
    weight: str | None = option(None, "a column of weights for the rows, which is not used to predict")
    exposure: str | None = option(None, "a column, such as years of cover, that multiplies the predicted mean")
    offset: str | None = option(None, "a column that is added to the model's raw output")
    sequence: tuple[str, ...] = option(
        (), "a list of earlier values of another column, oldest first (repeatable)", whole="HISTORY:ITEM"
    )
    group_by: str | None = option(None, "a column whose rows of one value stay in one split; it gives group_auc")
    categorical: tuple[str, ...] = option((), "columns to read as categories; shell-style patterns work")
    numeric: tuple[str, ...] = option((), "columns to read as numbers; shell-style patterns work")
    list: tuple[str, ...] = option((), "columns to read as lists of values, such as a|b|c; shell-style patterns work")
    text: tuple[str, ...] = option((), "columns to read as free text, word by word; shell-style patterns work")
    date: tuple[str, ...] = option((), "columns to read as times, also from numbers; shell-style patterns work")
    ignore: tuple[str, ...] = option((), "columns to leave out; shell-style patterns work")
    split: Literal["auto", "random", "stratified", "time"] = option(
        "auto", "how rows are split; auto is time for a log of events, and otherwise stratified or random"
    )
    fractions: tuple[float, ...] = option((8.0, 1.0, 1.0), "shares of the training, validation and test rows")
    fold: tuple[int, ...] = option((), "I,K,R: of all but the test rows, fold I (from 0) of K validates, in draw R")
    time_column: str | None = option(
        None, "a date or number: the earliest rows (of each user) train, the latest test (default: found in a table)"
    )
    valid: tuple[str, ...] = option((), "a separate validation source (repeatable)", whole="SOURCE")
    test: tuple[str, ...] = option((), "a separate test source (repeatable)", whole="SOURCE")
    protocol: Literal["default", "bars"] = option(
        "default", "bars: minimum count 10, and numbers above 2 become the category floor(ln(x)^2)"
    )
    min_count: int | None = option(
        None, "training rows that a value needs for its own code (default: 2 to 10, by the table's size)", least=1
    )
    max_vocabulary: int = option(500_000, "most values with their own code in one column", least=1, most=10**8)
    hash_buckets: int = option(65_536, "codes shared by a column's values past that cap", least=1, most=10**8)
    max_list_length: int = option(64, "most values of a list, or words of a text, that a row keeps", least=1, most=1024)
    init: str | None = option(None, "a trained run whose encoder these rows continue, for a warm start from it")
    forget_after: int | None = option(
        None, "with --init: drop a value once the training rows of this many runs in a row have lacked it", least=1
    )
    split_megabytes: float = option(
        64.0,
        "size of the file splits that are spread over a cluster, and kept when done",
        least=0.001,
        most=256,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("target", "sequence"):
            object.__setattr__(self, name, as_tuple(getattr(self, name)))
        if (self.user is None) != (self.item is None) or (self.negatives and self.user is None):
            raise InputError("a log needs both --user and --item.")
        for name in (*TABLE_ONLY, "init"):
            if self.user and getattr(self, name) != getattr(PrepareOptions, name):
                raise InputError(f"{flag(name)} is for a table, and does not go with --user and --item.")
        shares = self.fractions
        if len(shares) != 3 or not all(map(isfinite, shares)) or min(shares[:2]) <= 0 or shares[2] < 0:
            raise InputError("--fractions takes three shares such as 8,1,1. Only the last, for test rows, may be 0.")
        if self.time_column is not None and self.split not in ("auto", "time"):
            raise InputError(f"--time-column splits by time, so it does not go with --split {self.split}.")
        if self.user and self.split == "time" and self.time_column is None:
            raise InputError("for a log of users and items, --split time needs --time-column.")
        if self.group_by and self.split == "stratified":
            raise InputError("--group-by keeps each group whole, so it does not go with --split stratified.")
        if self.fold and not (len(self.fold) == 3 and self.fold[1] > 1 and 0 <= self.fold[0] < self.fold[1]):
            raise InputError("--fold takes three numbers such as 0,10,0: the fold, the number of folds, and the draw.")
        if len(self.target) > 1 and self.split == "stratified":
            raise InputError("--split stratified takes one target.")
        if not all(self.patterns("sequence")):
            raise InputError("--sequence takes two columns, as in HISTORY:ITEM.")
        if self.fold and self.valid:
            raise InputError("each fold has its own validation rows, so folds do not go with --valid.")
        if self.forget_after and not self.init:
            raise InputError("--forget-after goes with --init.")

    def patterns(self, option: str) -> tuple[str, ...]:
        """The columns that an option forces to its kind."""
        given = as_tuple(getattr(self, option))
        return tuple(text.rpartition(":")[0] for text in given) if option == "sequence" else given


@dataclass(frozen=True, kw_only=True)
class DatasetOptions(PrepareOptions, AggregateOptions):
    """The options of `t2g prepare`. The dataset keeps those of the aggregates, for the runs that train on it."""
