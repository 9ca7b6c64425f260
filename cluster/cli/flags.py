"""A command's option dataclasses as sections of flags, for its parser and for the option reference."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, fields
from typing import Any, get_origin

from cluster.core.settings import value_type
from data_pipeline.core.options import Options, choices_of, flag, hints_of

MAIN_SECTION = "main options"
PLACEHOLDERS = {int: "N", float: "X", str: "TEXT"}


class Once(argparse.Action):
    """Stores a flag's value, and refuses another, which would replace it in silence."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option_string: Any = None) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            parser.error(f"{option_string} takes one value, and is given more than once")
        setattr(namespace, self.dest, value)


@dataclass(frozen=True)
class Flag:
    """One field of an option dataclass, as the command line has it."""

    spec: Field
    group: type[Options]

    @property
    def name(self) -> str:
        return flag(self.spec.name)

    @property
    def hint(self) -> Any:
        return hints_of(self.group)[self.spec.name]

    @property
    def placeholder(self) -> str:
        """What stands for the value. A switch has none."""
        choices = choices_of(self.spec, self.hint)
        if choices:
            return "|".join(choices)
        if get_origin(self.hint) is tuple:
            return self.spec.metadata.get("whole") or "A,B"
        return PLACEHOLDERS.get(value_type(self.hint), "")

    @property
    def help(self) -> str:
        text = self.spec.metadata["help"]
        default = self.spec.default
        if not self.group.shows_defaults:
            return text.partition(" (default")[0]
        if default in (None, (), "auto") or default is False:
            return text
        if isinstance(default, tuple):
            default = ",".join(f"{item:g}" for item in default)
        return f"{text} (default: {default})"

    def add_to(self, section: Any) -> None:
        """section: one of a parser's argument groups."""
        settings: dict[str, Any] = {"dest": self.spec.name}
        if self.hint is bool:
            settings["action"] = argparse.BooleanOptionalAction
        else:
            settings["action"] = "append" if get_origin(self.hint) is tuple else Once
            settings["metavar"] = self.placeholder
        section.add_argument(self.name, help=self.help, **settings)


def flag_sections(groups: Mapping[str, type[Options]], main: Sequence[str] = ()) -> dict[str, list[Flag]]:
    """The flags under each title. Each is listed once: first if `main` names it, or else in its first group."""
    flags: dict[str, Flag] = {}
    sections: dict[str, list[Flag]] = {}
    for title, group in groups.items():
        own = {spec.name: Flag(spec, group) for spec in fields(group) if spec.name not in flags}
        flags |= own
        sections[title] = [each for name, each in own.items() if name not in main]
    sections = {MAIN_SECTION: [flags[name] for name in main]} | sections
    return {title: section for title, section in sections.items() if section}
