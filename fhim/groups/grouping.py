"""From the user's groups to positions of columns. A column in no group is kept, as a group by itself."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

from data_pipeline.core.errors import InputError, listing, suggestion
from data_pipeline.core.progress import log
from fhim.groups.gmt import read_gmt
from fhim.options import FhimOptions

Named = dict[Any, list[int]]


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split()).casefold()


def _positions_by_name(columns: Sequence[str]) -> tuple[dict[str, int], dict[str, int]]:
    """The columns' positions by exact name, and by name in any letter case where that is unambiguous."""
    exact = {name: i for i, name in enumerate(columns)}
    counts = Counter(map(_folded, columns))
    loose = {_folded(name): i for i, name in enumerate(columns) if counts[_folded(name)] == 1}
    return exact, loose


def _with_lone_columns(groups: Named, names: Sequence[str]) -> Named:
    grouped = set().union(*groups.values())
    complete = dict(groups)
    for position, name in enumerate(names):
        if position in grouped:
            continue
        while name in complete:
            name += " (column)"
        complete[name] = [position]
    return complete


def match(groups: Mapping[Any, Sequence[str | int]], columns: Sequence[str], source: str) -> tuple[Named, list[str]]:
    """The groups that have any of these columns, and the names that the table lacks."""
    exact, loose = _positions_by_name(columns)
    found: Named = {}
    lacking: list[str] = []
    for group, members in groups.items():
        positions = set()
        for member in members:
            position = exact.get(member, loose.get(_folded(member))) if isinstance(member, str) else member
            if position is None:
                lacking.append(str(member))
            else:
                positions.add(position)
        if positions:
            found[group] = sorted(positions)
    lacking = list(dict.fromkeys(lacking))
    if groups and not found:
        raise InputError(
            f"{source} names no column of the table. It has {listing(lacking, 3)}, and the table {listing(columns, 3)}."
        )
    return found, lacking


def _warn_of_lacking(source: str, lacking: list[str], emptied: int) -> None:
    if lacking:
        rest = f" That leaves {emptied:,} group(s) empty, which are left out." if emptied else ""
        log.warning(f"{source}: {len(lacking):,} name(s) are not columns to predict from: {listing(lacking, 5)}.{rest}")


def _as_lists(given: Any) -> dict[Any, list[Any]]:
    """An estimator's `groups`, in any of its forms, as lists by name."""
    wrong_form = InputError("groups takes a list of lists of column positions or names, or a dict of such lists.")
    if given is None:
        return {}
    if not isinstance(given, Iterable):
        raise wrong_form
    by_name = given if isinstance(given, Mapping) else dict(enumerate(given))
    if any(isinstance(members, str) or not isinstance(members, Iterable) for members in by_name.values()):
        raise wrong_form
    return {group: list(members) for group, members in by_name.items()}


def _check_members(group: Any, members: list[Any], count: int, has_names: bool) -> None:
    if not members:
        raise InputError(f"group {group!r} is empty.")
    for member in members:
        if isinstance(member, str):
            if not has_names:
                raise InputError(f"group {group!r} names the column {member!r}, but X has no column names.")
        elif isinstance(member, bool) or not isinstance(member, Integral) or not 0 <= int(member) < count:
            raise InputError(
                f"group {group!r} holds the index {member}, which is out of range: X has columns 0 to {count - 1}."
            )


def by_name_or_position(given: Any, count: int, names: Any) -> Named:
    """The groups of an estimator, whose X has `count` columns. names: those of the columns, if they have any."""
    columns = [f"x{i}" for i in range(count)] if names is None else list(names)
    listed = _as_lists(given)
    for group, members in listed.items():
        _check_members(group, members, count, has_names=names is not None)
    found, lacking = match(listed, columns, "groups")
    _warn_of_lacking("groups", lacking, len(listed) - len(found))
    return _with_lone_columns(found, columns)


def _matching(pattern: str, columns: Sequence[str]) -> list[int]:
    """The columns with this very name, or else those that fit it as a pattern, or else in any letter case."""
    positions = (
        [i for i, column in enumerate(columns) if column == pattern]
        or [i for i, column in enumerate(columns) if fnmatchcase(column, pattern)]
        or [i for i, column in enumerate(columns) if fnmatchcase(_folded(column), _folded(pattern))]
    )
    if not positions:
        raise InputError(f"--group {pattern!r} matches no column to predict from. {suggestion(pattern, columns)}")
    return positions


def _parse_group(text: str, columns: Sequence[str]) -> tuple[str, list[int]]:
    """Read `[NAME=]PATTERN,PATTERN`. A column's own name may hold either sign."""
    named = None if text in columns else re.fullmatch(r"([^=]+)=(.+)", text, re.DOTALL)
    name, listed = named.groups() if named else (text, text)
    patterns = [listed] if listed in columns else [each.strip() for each in listed.split(",")]
    positions = {position for pattern in patterns for position in _matching(pattern, columns)}
    return name.strip(), sorted(positions)


def by_options(options: FhimOptions, columns: Sequence[str], quiet: bool = False) -> tuple[Named, list[str]]:
    """The groups of `--groups` and `--group`, and the names in the file that the table lacks."""
    listed = read_gmt(options.groups) if options.groups else {}
    found, lacking = match(listed, columns, str(options.groups))
    if not quiet:
        _warn_of_lacking(str(options.groups), lacking, len(listed) - len(found))
    for text in options.group:
        name, positions = _parse_group(text, columns)
        if found.setdefault(name, positions) != positions:
            raise InputError(f"--group: there is already another group named {name!r}.")
    return _with_lone_columns(found, columns), lacking
