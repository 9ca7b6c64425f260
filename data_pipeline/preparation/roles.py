"""Give each column its role, from the user's options and the files' headers, and blank the ignored columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np
import polars as pl
import pyarrow as pa

from data_pipeline.dataset.schema import OFFSET_FORMS
from data_pipeline.encoding.kinds.kind_registry import FORCING_OPTIONS
from data_pipeline.encoding.labels import text_keys
from data_pipeline.encoding.values.lists import without_missing
from data_pipeline.encoding.values.notations import DATES, Reading
from data_pipeline.encoding.values.times import EARLIEST_YEAR
from data_pipeline.encoding.values.vocabulary import without_zero_fraction
from data_pipeline.errors import InputError, listing, suggestion
from data_pipeline.options import PrepareOptions, flag
from data_pipeline.preparation.event_time import PERIODS, has_time_name
from data_pipeline.progress import warn
from data_pipeline.readers.formats.arrow_cells import as_cells, leaves
from data_pipeline.readers.table import CRITEO_COLUMNS, Table, match_name

BY_STAR = 0
BY_PATTERN = 1
BY_NAME = 2
"""How closely an option names a column. The closest wins, as in --categorical '*' --numeric age."""
MAX_COLUMNS = 5000
"""The graph has an edge for every pair of columns."""
PANDAS_INDEX = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__")
"""The names that pandas gives to a saved index when it reads the file again."""
FIRST_MOMENT = 1_600_000_000
"""The moments that stand for an ignored time follow this one, in seconds."""


@dataclass(frozen=True)
class Roles:
    """What each column is used for, by the first file's spelling of its name."""

    targets: tuple[str, ...]
    time: str | None
    weight: str | None
    group: str | None
    features: list[str]
    forced: dict[str, str]
    """The option, such as 'numeric', that names each feature whose kind is not inferred."""
    clocks: tuple[str, ...] = ()
    """The columns that are named as times, ignored ones too. The split may go by one of them."""
    items: dict[str, str] = field(default_factory=dict)
    """The column whose values each sequence holds."""

    @property
    def columns(self) -> list[str]:
        """The columns that have to be read."""
        extras = filter(None, [self.time, self.weight, self.group, *self.clocks])
        return list(dict.fromkeys([*self.features, *self.targets, *extras]))


def assign_roles(table: Table, options: PrepareOptions) -> Roles:
    targets = tuple(dict.fromkeys(_find_target(table, name, options) for name in options.target or [None]))
    first = table.files[0]
    if "" in first.own_names:
        position = first.own_names.index("") + 1
        warn(f"{first.path}: left out column {position}, and any other that has no name, such as a saved pandas index.")
    ignored = _select(table, "ignore", options.ignore)
    weight = None if options.weight is None else table.find(options.weight)
    if weight in targets:
        raise InputError(f"column {weight!r} cannot be both the target and the weight.")
    selections = {option: _select(table, option, options.patterns(option)) for option in FORCING_OPTIONS}

    unreadable = table.unreadable
    incidental = table.incidental
    features = []
    for name in table.names:
        if name in (*targets, weight) or name in ignored:
            continue
        is_named = any(selection.get(name) == BY_NAME for selection in selections.values())
        if name in incidental and not is_named:
            continue
        if name in unreadable and not is_named:
            cause = f"which holds {unreadable[name]}. To use it, convert it to numbers, text or a list of those."
            warn(f"{table.name}: left out column {name!r}, {cause}", name)
        elif PANDAS_INDEX.fullmatch(name) and not is_named:
            advice = "To use it, name it with --numeric."
            warn(f"{table.name}: left out column {name!r}, a saved pandas index. {advice}", name)
        else:
            features.append(name)
    if not features:
        raise InputError(f"{table.name} has no column to predict {listing(targets)} from.")
    if len(features) > MAX_COLUMNS:
        raise InputError(f"{table.name} has {len(features):,} columns; the limit is {MAX_COLUMNS:,}. Use --ignore.")

    forced = _forced_kinds(table, options, selections)
    time = None if options.time_column is None else table.find(options.time_column)
    group = None if options.group_by is None else table.find(options.group_by)
    if group in targets:
        raise InputError(f"column {group!r} cannot be both the target and the group.")
    items = {
        table.find(history): table.find(item) for history, _, item in (x.rpartition(":") for x in options.sequence)
    }
    for item in items.values():
        if forced.setdefault(item, "categorical") != "categorical":
            raise InputError(f"column {item!r} is the item of a --sequence, so it cannot be {flag(forced[item])}.")
    for name in [*items, *items.values(), *(name for name, option in forced.items() if option in OFFSET_FORMS)]:
        if name not in features:
            raise InputError(f"column {name!r} is a target, the weight or ignored, so it can have no other role.")
    return Roles(targets, time, weight, group, features, forced, items=items)


def _find_target(table: Table, name: str | None, options: PrepareOptions) -> str:
    name = name or ("label" if options.format == "criteo" else None)
    if name is None:
        raise InputError(
            f"name the column to predict with --target, or a log's --user and --item. {suggestion('', table.names)}"
        )
    if name == "last" and not match_name(name, table.names):
        return [name for name in table.files[0].own_names if name][-1]
    return table.find(name)


def _forced_kinds(table: Table, options: PrepareOptions, selections: dict[str, dict[str, int]]) -> dict[str, str]:
    forced = {}
    if options.format == "criteo":
        forced = {table.find(name): "numeric" if name[0] == "I" else "categorical" for name in CRITEO_COLUMNS[1:]}
    for name in table.names:
        closeness = {option: selection[name] for option, selection in selections.items() if name in selection}
        closest = [option for option in closeness if closeness[option] == max(closeness.values())]
        if len(closest) > 1:
            raise InputError(f"column {name!r} is given to both {flag(closest[0])} and {flag(closest[1])}.")
        if closest:
            forced[name] = closest[0]
    return forced


def matching_columns(pattern: str, names: list[str]) -> list[str]:
    """The column of that name, or else those that fit it as a pattern. A struct's name stands for its fields."""
    exact = match_name(pattern, names)
    matches = [exact] if exact is not None else [name for name in names if fnmatchcase(name, pattern)]
    matches = matches or [name for name in names if fnmatchcase(name.casefold(), pattern.casefold())]
    return matches or [name for name in names if name.casefold().startswith(f"{pattern.casefold()}.")]


def _select(table: Table, option: str, patterns: tuple[str, ...]) -> dict[str, int]:
    """The columns that match, each with how closely."""
    chosen: dict[str, int] = {}
    for pattern in patterns:
        matches = matching_columns(pattern, table.names)
        if not matches:
            raise InputError(
                f"{flag(option)} {pattern!r} matches no column of {table.name}. {suggestion(pattern, table.names)}"
            )
        is_name = match_name(pattern, matches) is not None
        closeness = BY_NAME if is_name else BY_STAR if pattern == "*" else BY_PATTERN
        for name in matches:
            chosen[name] = max(chosen.get(name, closeness), closeness)
    return chosen


def without_ignored(tables: Sequence[pa.Table], options: PrepareOptions) -> list[pa.Table]:
    """An ignored column becomes empty. If it may decide the split, it keeps its order, or which rows are alike."""
    columns = [{leaf.name: leaf.of(table) for leaf in leaves(table.schema)} for table in tables]
    names = list(dict.fromkeys(name for own in columns for name in own))

    def named(*given: str | None) -> set[str | None]:
        return {match_name(name, names) for name in given if name}

    ignored = {name for pattern in options.ignore for name in matching_columns(pattern, names)}
    used = named(*options.target, options.weight) | ({names[-1]} if "last" in options.target else set())
    if options.user or not ignored - used:
        return list(tables)
    for name in ignored - used:
        holders = [own for own in columns if name in own]
        parts = [own[name] for own in holders]
        is_group = name in named(options.group_by)
        is_time = name in named(options.time_column) or (has_time_name(name) and not is_group)
        whole = pa.nulls(sum(map(len, parts)), pa.string())
        if is_time or is_group:
            text = pl.concat([as_cells(part).cast(pl.String) for part in parts])
            whole = _order_of(text, options) if is_time else _hashes_of(text, options)
        for own, end in zip(holders, np.cumsum(list(map(len, parts))), strict=True):
            own[name] = whole[end - len(own[name]) : end]
    return list(map(pa.table, columns))


def _order_of(text: pl.Series, options: PrepareOptions) -> pa.Array:
    """Dates stay dates, and small numbers small, so that the same column is found to be the log's time."""
    dates = Reading(text, DATES, options.missing)
    convention = DATES.chosen(options) or min(dates.evidence(), default=None)
    times = dates.under(convention).fill_null(Reading(text, PERIODS, options.missing).under(None))
    ranks = times.rank("dense").cast(pl.Int64)
    are_moments = dates.first.count() or dates.second.count() or (times > 100 * EARLIEST_YEAR).all()
    return (pl.from_epoch(ranks + FIRST_MOMENT) if are_moments else ranks).to_arrow()


def _hashes_of(text: pl.Series, options: PrepareOptions) -> pa.Array:
    text = without_zero_fraction(without_missing(text, options.missing))
    return pa.array(text_keys(text.fill_null("").to_list()), mask=text.is_null().to_numpy())
