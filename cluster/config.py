"""Option dataclasses from flags and from YAML, and back. Both are read as text, by one parser."""

import csv
import io
from collections.abc import Iterable, Mapping
from dataclasses import Field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ClassVar, TypeVar, get_args, get_origin

import yaml

from cluster.migrations import current_names
from cluster.run_folder import RUN_FILE
from data_pipeline.errors import InputError, suggestion
from data_pipeline.options import Options, choices_of, field_name, flag, hints_of, is_also_allowed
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

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """Refuse a repeated key, of which PyYAML would keep the last."""
        names = [field_name(str(key.value)) for key, _ in node.value]
        for (key, _), name in zip(node.value, names, strict=True):
            if names.count(name) > 1:
                raise InputError(f"{key.start_mark.name}: {name!r} is given more than once. Give it one value or list.")
        return super().construct_mapping(node, deep)


def value_type(hint: Any) -> Any:
    """A field's type without its `| None`."""
    if isinstance(hint, UnionType):
        return next(each for each in get_args(hint) if each is not NoneType)
    return hint


def read_config(path: Path, known: Iterable[str]) -> dict[str, Any]:
    """The options in a YAML file, as text or lists of text. Null stands for the default."""
    try:
        with path.open("rb") as file:
            content = yaml.load(file, _TextLoader) or {}
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold lines of 'option: value'.")
    if (path.parent / RUN_FILE).exists():
        content = current_names(content)
    names = sorted(known)
    values = {}
    for key, value in content.items():
        name = field_name(str(key))
        if name not in names:
            raise InputError(f"{path}: there is no option {name!r}. {suggestion(name, names)}")
        if value is None:
            continue
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise InputError(f"{path}: {name!r} takes a value or a list of values, not {value!r}.")
        values[name] = value
    return values


def write_config(path: Path, values: Mapping[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True), encoding="utf-8")


def split_commas(text: str) -> list[str]:
    """The items of A,B. An item that holds a comma stands in double quotes."""
    return [item for item in next(csv.reader([text], skipinitialspace=True)) if item]


def as_flags(options: Options) -> list[str]:
    """The arguments that give those of the options that are not at their defaults."""
    flags = []
    for spec in fields(options):
        name = flag(spec.name)
        value = getattr(options, spec.name)
        if value == spec.default:
            continue
        if isinstance(value, bool):
            flags.append(name if value else f"--no-{name[2:]}")
        elif isinstance(value, tuple) and not spec.metadata.get("whole"):
            text = io.StringIO()
            csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="").writerow(value)
            flags.append(f"{name}={text.getvalue()}")
        else:
            flags += [f"{name}={item}" for item in (value if isinstance(value, tuple) else [value])]
    return flags


def build(group: type[Group], values: Mapping[str, Any]) -> Group:
    """A group's options from those of the values that it has a field for."""
    hints = hints_of(group)
    given = (spec for spec in fields(group) if spec.name in values)
    return group(**{spec.name: _convert(spec, value_type(hints[spec.name]), values[spec.name]) for spec in given})


def _convert(spec: Field, hint: Any, value: Any) -> Any:
    if get_origin(hint) is tuple:
        if isinstance(value, str):
            value = [value] if spec.metadata.get("whole") else split_commas(value)
        return tuple(_convert(spec, get_args(hint)[0], item) for item in value)
    if isinstance(value, list):
        raise InputError(f"{flag(spec.name)} takes one value, not the list {value}.")
    if choices_of(spec, hint):
        return value if is_also_allowed(spec, value) else value.lower()
    return parse_value(spec.name, hint, value)


def parse_value(name: str, kind: type, value: Any) -> Any:
    try:
        return BOOLEANS[str(value).lower()] if kind is bool else kind(value)
    except (KeyError, ValueError):
        raise InputError(f"{flag(name)} takes {NOUNS[kind]}, not {value!r}.") from None
