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


def _places(columns: Sequence[str]) -> tuple[dict[str, int], dict[str, int]]:
    """By exact name, and by name in any letter case where that is unambiguous."""
    counts = Counter(map(_folded, columns))
    loose = {_folded(name): i for i, name in enumerate(columns) if counts[_folded(name)] == 1}
    return {name: i for i, name in enumerate(columns)}, loose


def _with_lone_columns(groups: Named, names: Sequence[str]) -> Named:
    grouped, whole = set().union(*groups.values()), dict(groups)
    for i, name in enumerate(names):
        while i not in grouped and name in whole:
            name += " (column)"
        whole |= {} if i in grouped else {name: [i]}
    return whole


def match(groups: Mapping[Any, Sequence[str | int]], columns: Sequence[str], source: str) -> tuple[Named, list[str]]:
    """The groups that have any of these columns, and the names that the table lacks."""
    (exact, loose), found, lacking = _places(columns), {}, dict[str, None]()
    for group, members in groups.items():
        places = [exact.get(x, loose.get(_folded(x))) if isinstance(x, str) else x for x in members]
        lacking |= {str(name): None for name, place in zip(members, places, strict=True) if place is None}
        if own := sorted({place for place in places if place is not None}):
            found[group] = own
    if groups and not found:
        raise InputError(
            f"{source} names no column of the table. "
            f"It has {listing(list(lacking), 3)}, and the table {listing(columns, 3)}."
        )
    return found, list(lacking)


def _report(source: str, lacking: list[str], emptied: int) -> None:
    if lacking:
        rest = f" That leaves {emptied:,} group(s) empty, which are left out." if emptied else ""
        log.warning(f"{source}: {len(lacking):,} name(s) are not columns to predict from: {listing(lacking, 5)}.{rest}")


def by_name_or_position(given: Any, count: int, names: Any) -> Named:
    """For the estimators. names: those of X's columns, if it has any."""
    columns = [f"x{i}" for i in range(count)] if names is None else list(names)
    listed = (
        {}
        if given is None
        else given
        if isinstance(given, Mapping) or not isinstance(given, Iterable)
        else dict(enumerate(given))
    )
    if not isinstance(listed, Mapping) or any(
        isinstance(x, str) or not isinstance(x, Iterable) for x in listed.values()
    ):
        raise InputError("groups takes a list of lists of column positions or names, or a dict of such lists.")
    listed = {group: list(members) for group, members in listed.items()}
    for group, members in listed.items():
        if not members:
            raise InputError(f"group {group!r} is empty.")
        for member in members:
            if isinstance(member, str) and names is None:
                raise InputError(f"group {group!r} names the column {member!r}, but X has no column names.")
            if not isinstance(member, str) and (
                isinstance(member, bool) or not isinstance(member, Integral) or not 0 <= int(member) < count
            ):
                raise InputError(
                    f"group {group!r} holds the index {member}, which is out of range: X has columns 0 to {count - 1}."
                )
    found, lacking = match(listed, columns, "groups")
    _report("groups", lacking, len(listed) - len(found))
    return _with_lone_columns(found, columns)


def _by_pattern(text: str, columns: Sequence[str]) -> tuple[str, list[int]]:
    named = None if text in columns else re.fullmatch(r"([^=]+)=(.+)", text, re.DOTALL)
    name, patterns = named.groups() if named else (text, text)
    places: set[int] = set()
    for pattern in [patterns] if patterns in columns else [each.strip() for each in patterns.split(",")]:
        own = [i for i, column in enumerate(columns) if column == pattern]
        own = own or [i for i, column in enumerate(columns) if fnmatchcase(column, pattern)]
        own = own or [i for i, column in enumerate(columns) if fnmatchcase(_folded(column), _folded(pattern))]
        if not own:
            raise InputError(f"--group {pattern!r} matches no column to predict from. {suggestion(pattern, columns)}")
        places.update(own)
    return name.strip(), sorted(places)


def by_options(options: FhimOptions, columns: Sequence[str], quiet: bool = False) -> tuple[Named, list[str]]:
    """The groups of `--groups` and `--group`, and the names in the file that the table lacks."""
    listed = read_gmt(options.groups) if options.groups else {}
    found, lacking = match(listed, columns, str(options.groups))
    if not quiet:
        _report(str(options.groups), lacking, len(listed) - len(found))
    for name, places in (_by_pattern(text, columns) for text in options.group):
        if found.setdefault(name, places) != places:
            raise InputError(f"--group: there is already another group named {name!r}.")
    return _with_lone_columns(found, columns), lacking
