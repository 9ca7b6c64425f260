"""Groups of columns, as a GMT file, `--group` or Python gives them."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.conventions import in_column_order, selected
from data_pipeline.errors import InputError, listing, suggestion
from data_pipeline.progress import log
from data_pipeline.storage.atomic import replacing
from data_pipeline.storage.formulas import guarded_text, unguarded_text
from data_pipeline.storage.locations import location
from fhim.options import FhimOptions

FORM = "Each line takes a name, a description and at least one column, separated by tabs."
Named = dict[Any, list[int]]
FORMS = "groups takes a list of lists of column positions or names, a dict of such lists, or a group for each column."


class Members(list[str]):
    """A group's column names. In a file without descriptions, the first of them has been read as `description`."""

    description = ""


def read_gmt(path: str | Path) -> dict[str, list[str]]:
    """Read a GMT file as column names by group name. Empty lines, and lines that start with #, are skipped."""
    try:
        text = location(path).read_bytes().decode("utf-8-sig")
        # Line by line, so that a stray quote cannot swallow the groups after it.
        lines = [next(csv.reader([line], delimiter="\t")) for line in text.splitlines()]
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as that, uncompressed.") from None
    except csv.Error as error:
        raise InputError(f"{path} is not a GMT file: {error}. {FORM}") from None
    groups: dict[str, list[str]] = {}
    for number, line in enumerate(lines, 1):
        cells = [unguarded_text(cell.strip()) for cell in line]
        if not any(cells) or (cells[0].startswith("#") and not any(cells[2:])):
            continue
        name = cells[0]
        columns = Members(dict.fromkeys(filter(None, cells[2:])))
        if not name or not columns:
            raise InputError(f"{path}, line {number}: there is no {'column' if name else 'name'}. {FORM}")
        columns.description = "" if cells[1] == name else cells[1]
        if groups.setdefault(name, columns) != columns:
            raise InputError(f"{path}, line {number}: there is already another group named {name!r}.")
    if not groups:
        raise InputError(f"{path} holds no groups. {FORM}")
    return groups


def write_gmt(path: Path, groups: Mapping[str, Sequence[str]], description: str) -> None:
    with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        for name, columns in groups.items():
            cells = [name, description, *(" ".join(column.split()) for column in columns)]
            writer.writerow(map(guarded_text, cells))


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split()).casefold()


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


def _match(
    groups: Mapping[Any, Sequence[str | int]], columns: Sequence[str], source: str, quiet: bool = False
) -> tuple[Named, list[str]]:
    """The groups that have any of these columns, and the names that the table lacks."""
    exact = {name: i for i, name in enumerate(columns)}
    counts = Counter(map(_folded, columns))
    loose = {_folded(name): i for i, name in enumerate(columns) if counts[_folded(name)] == 1}  # in any letter case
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
    if lacking and not quiet:
        emptied = len(groups) - len(found)
        rest = f" That leaves {emptied:,} group(s) empty, which are left out." if emptied else ""
        log.warning(f"{source}: {len(lacking):,} name(s) are not columns to predict from: {listing(lacking, 5)}.{rest}")
    return found, lacking


def _with_first_members(groups: Mapping[Any, Any], columns: Sequence[str]) -> dict[Any, Any]:
    """A line of a GMT file has no description if a column's name stands in that place."""
    folded = set(map(_folded, columns))
    first = {group: each.description for group, each in groups.items() if isinstance(each, Members)}
    return {**groups} | {group: [name, *groups[group]] for group, name in first.items() if _folded(name) in folded}


def _as_members(given: Any, labels: list[Any]) -> dict[Any, Any]:
    """An estimator's `groups`, in any of its forms, as the members by the group's name."""
    if isinstance(given, Mapping):
        by_name = dict(given)
    elif not isinstance(given, Iterable) or isinstance(given, str):
        raise InputError(FORMS)
    else:
        items = in_column_order(given, labels)
        if numbers := _group_of_each_column(items, labels):
            groups = filter(_names_a_group, dict.fromkeys(numbers))
            return {group: [each == group for each in numbers] for group in groups}
        by_name = given.to_dict() if hasattr(given, "to_dict") else dict(enumerate(items))
    is_flat = not isinstance(given, Mapping) and any(isinstance(members, str) for members in by_name.values())
    if is_flat or not all(isinstance(members, Iterable) for members in by_name.values()):
        raise InputError(FORMS)
    return by_name


def _group_of_each_column(items: list[Any], labels: list[Any]) -> list[Any] | None:
    """Each column's group, if `items` is a number or name for each, also as (columns, 1). Column names are members."""
    if len(items) != len(labels) or any(np.size(item) != 1 or isinstance(item, set) for item in items):
        return None
    groups = [np.asarray(item).item() for item in items]
    are_lone_members = np.ndim(items[0]) and len(set(groups)) == len(groups)
    return None if are_lone_members or any(isinstance(x, str) and x in labels for x in groups) else groups


def _names_a_group(group: Any) -> bool:
    """A missing or a negative number stands for no group."""
    return isinstance(group, str) or (isinstance(group, Real) and float(group) >= 0)


def by_name_or_position(given: Any, count: int, labels: list[Any] | None) -> Named:
    """The groups of an estimator, whose X has `count` columns. labels: those of a data frame."""
    columns = [f"x{i}" for i in range(count)] if labels is None else list(map(str, labels))
    listed = {}
    by_name = {} if given is None else _as_members(given, labels or columns)
    for group, members in _with_first_members(by_name, columns).items():
        listed[group] = selected(members, labels or columns, f"group {group!r}")
        if not listed[group]:
            raise InputError(f"group {group!r} is empty.")
        if labels is None and (names := [member for member in listed[group] if isinstance(member, str)]):
            raise InputError(f"group {group!r} names the column {names[0]!r}, but X has no column names.")
    found, _ = _match(listed, columns, "groups")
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
    listed = _with_first_members(read_gmt(options.groups), columns) if options.groups else {}
    found, lacking = _match(listed, columns, str(options.groups), quiet)
    for text in options.group:
        name, positions = _parse_group(text, columns)
        if found.setdefault(name, positions) != positions:
            raise InputError(f"--group: there is already another group named {name!r}.")
    return _with_lone_columns(found, columns), lacking
