"""Option dataclasses as flags and as YAML. Both are read as text, by one parser."""

import argparse
import csv
import io
from collections.abc import Iterable, Mapping
from dataclasses import Field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ClassVar, TypeVar, get_args, get_origin

import yaml

from data_pipeline.core.errors import InputError, suggestion
from data_pipeline.core.options import Options, choices_of, flag, hints_of
from data_pipeline.storage.atomic import replacing

Group = TypeVar("Group", bound=Options)
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NOUNS = {int: "a whole number", float: "a number", bool: "true or false"}


class _TextLoader(yaml.SafeLoader):
    """Leaves every value but null as text, so that a column named `no` or `010` keeps its name."""

    yaml_implicit_resolvers: ClassVar[Any] = {  # type: ignore[misc]
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def add_flags(parser: argparse.ArgumentParser, groups: Mapping[str, type[Options]]) -> None:
    seen: set[str] = set()
    for title, group in groups.items():
        section, hints = parser.add_argument_group(title), hints_of(group)
        for spec in (spec for spec in fields(group) if spec.name not in seen):
            hint, text = hints[spec.name], spec.metadata["help"]
            if not group.shows_defaults:
                text = text.partition(" (default")[0]
            elif spec.default not in (None, (), "auto") and spec.default is not False:
                shown = ",".join(f"{x:g}" for x in spec.default) if isinstance(spec.default, tuple) else spec.default
                text += f" (default: {shown})"
            if hint is bool:
                section.add_argument(flag(spec.name), action=argparse.BooleanOptionalAction, help=text)
            else:
                action = "append" if get_origin(hint) is tuple else "store"
                section.add_argument(flag(spec.name), action=action, metavar=_metavar(spec, hint), help=text)
            seen.add(spec.name)


def _metavar(spec: Field, hint: Any) -> str:
    if choices := choices_of(spec, hint):
        return "|".join(choices)
    if get_origin(hint) is tuple:
        return spec.metadata.get("whole") or "A,B"
    return {int: "N", float: "X", str: "TEXT"}[_required(hint)]


def _required(hint: Any) -> Any:
    return next(each for each in get_args(hint) if each is not NoneType) if isinstance(hint, UnionType) else hint


def read_config(path: Path, known: Iterable[str]) -> dict[str, Any]:
    """The options in a YAML file, as text or lists of text. Null stands for the default."""
    try:
        with path.open("rb") as file:
            content = yaml.load(file, _TextLoader) or {}
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold lines of 'option: value'.")
    values = {str(key).lower().lstrip("-").replace("-", "_"): value for key, value in content.items()}
    names = sorted(known)
    for name, value in values.items():
        if name not in names:
            raise InputError(f"{path}: there is no option {name!r}. {suggestion(name, names)}")
        if value is not None and not all(isinstance(x, str) for x in (value if isinstance(value, list) else [value])):
            raise InputError(f"{path}: {name!r} takes a value or a list of values, not {value!r}.")
    return {name: value for name, value in values.items() if value is not None}


def write_config(path: Path, values: Mapping[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True), encoding="utf-8")


def split_commas(text: str) -> list[str]:
    """The items of A,B. An item that holds a comma stands in double quotes."""
    return [item for item in next(csv.reader([text], skipinitialspace=True)) if item]


def parse_flags(group: type[Options], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The given flags of a group in the form of a YAML file's values, where a list is already split."""
    given = {}
    for spec in (spec for spec in fields(group) if flags.get(spec.name) is not None):
        value = flags[spec.name]
        splits = isinstance(value, list) and not spec.metadata.get("whole")
        given[spec.name] = [item for text in value for item in split_commas(text)] if splits else value
    return given


def as_flags(group: type[Options], values: Mapping[str, Any]) -> list[str]:
    """The arguments that give these values."""
    flags = []
    for spec in (spec for spec in fields(group) if spec.name in values):
        name, value = flag(spec.name), values[spec.name]
        if isinstance(value, bool):
            flags.append(name if value else f"--no-{name[2:]}")
        elif isinstance(value, tuple) and not spec.metadata.get("whole"):
            csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="").writerow(value)
            flags.append(f"{name}={text.getvalue()}")
        else:
            flags += [f"{name}={item}" for item in (value if isinstance(value, tuple) else [value])]
    return flags


def build(group: type[Group], values: Mapping[str, Any]) -> Group:
    hints = hints_of(group)
    given = (spec for spec in fields(group) if spec.name in values)
    return group(**{spec.name: _convert(spec, _required(hints[spec.name]), values[spec.name]) for spec in given})


def _convert(spec: Field, hint: Any, value: Any) -> Any:
    if get_origin(hint) is tuple:
        if isinstance(value, str):
            value = [value] if spec.metadata.get("whole") else split_commas(value)
        return tuple(_convert(spec, get_args(hint)[0], item) for item in value)
    if isinstance(value, list):
        raise InputError(f"{flag(spec.name)} takes one value, not the list {value}.")
    if choices_of(spec, hint):
        return value.lower()
    return parse_value(spec.name, hint, value)


def parse_value(name: str, kind: type, value: Any) -> Any:
    try:
        return BOOLEANS[str(value).lower()] if kind is bool else kind(value)
    except (KeyError, ValueError):
        raise InputError(f"{flag(name)} takes {NOUNS[kind]}, not {value!r}.") from None
