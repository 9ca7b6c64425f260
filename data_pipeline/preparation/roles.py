"""From the user's options and a file's header to the part that each column plays."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from data_pipeline.core.errors import InputError, suggestion
from data_pipeline.core.options import PrepareOptions, flag
from data_pipeline.core.warning import warn
from data_pipeline.readers.table import CRITEO_COLUMNS, OpenFile, match_name

BY_NAME = 2
MOST_COLUMNS = 5000
"""The graph has a link for every pair of columns."""
PANDAS_INDEX = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__")
"""The names that pandas gives to a saved index when it reads the file again."""


@dataclass(frozen=True)
class Roles:
    target: str
    time: str | None
    weight: str | None
    features: list[str]
    forced: dict[str, str]
    """'numeric' or 'categorical', for the features whose kind is not inferred."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.features, self.target, *filter(None, [self.time, self.weight])]))


def assign_roles(file: OpenFile, options: PrepareOptions) -> Roles:
    path = file.file.path
    name = options.target or ("label" if options.format == "criteo" else None)
    if name is None:
        raise InputError(
            f"name the column to predict with --target, or a log's --user and --item. {suggestion('', file.names)}"
        )
    target = file.names[-1] if name == "last" and not match_name(name, file.names) else file.find(name)
    if "" in file.own_names:
        place = file.own_names.index("") + 1
        warn(f"{path}: left out column {place}, and any other that has no name, such as a saved pandas index.")
    ignored = _select(file, "ignore", options.ignore)
    weight = None if options.weight is None else file.find(options.weight)
    if weight == target:
        raise InputError(f"column {target!r} cannot be both the target and the weight.")
    features = [name for name in file.names if name not in (target, weight) and name not in ignored]
    numeric, categorical = _select(file, "numeric", options.numeric), _select(file, "categorical", options.categorical)
    for name in list(filter(PANDAS_INDEX.fullmatch, features)):
        if BY_NAME not in (numeric.get(name), categorical.get(name)):
            features.remove(name)
            warn(f"{path}: left out column {name!r}, a saved pandas index. To use it, name it with --numeric.", name)
    if not features:
        raise InputError(f"{path} has no column to predict {target!r} from.")
    if len(features) > MOST_COLUMNS:
        raise InputError(f"{path} has {len(features):,} columns; the limit is {MOST_COLUMNS:,}. Use --ignore.")
    forced = {}
    if options.format == "criteo":
        forced = {file.find(name): "numeric" if name[0] == "I" else "categorical" for name in CRITEO_COLUMNS[1:]}
    for name in file.names:
        # A column given by name beats a pattern, as in --categorical '*' --numeric age.
        if name in numeric and numeric[name] == categorical.get(name):
            raise InputError(f"column {name!r} is given to both --numeric and --categorical.")
        if name in numeric or name in categorical:
            forced[name] = "numeric" if numeric.get(name, -1) > categorical.get(name, -1) else "categorical"
    time = None if options.time_column is None else file.find(options.time_column)
    return Roles(target, time, weight, features, forced)


def _select(file: OpenFile, option: str, patterns: tuple[str, ...]) -> dict[str, int]:
    """The columns that match, each with how closely: BY_NAME, 1 by a pattern, 0 by '*'."""
    chosen: dict[str, int] = {}
    for pattern in patterns:
        if (exact := match_name(pattern, file.names)) is not None:
            chosen[exact] = BY_NAME
            continue
        matches = [name for name in file.names if fnmatchcase(name, pattern)]
        matches = matches or [name for name in file.names if fnmatchcase(name.casefold(), pattern.casefold())]
        if not matches:
            raise InputError(
                f"{flag(option)} {pattern!r} matches no column of {file.file.path}. {suggestion(pattern, file.names)}"
            )
        chosen |= {name: max(chosen.get(name, 0), int(pattern != "*")) for name in matches}
    return chosen
