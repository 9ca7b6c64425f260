"""The command line's parser, made from the option dataclasses."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, fields
from typing import Any, NoReturn, get_origin

from cluster.api.signatures import COMMANDS, Command, configured
from cluster.config import split_commas, value_type
from cluster.launch.machine import installed_version
from data_pipeline.errors import InputError, suggestion
from data_pipeline.options import Options, choices_of, flag, hints_of

MAIN_SECTION = "main options"
PLACEHOLDERS = {int: "N", float: "X", str: "TEXT"}
DESCRIPTION = "Predict a column of a table, and tell which of the other columns interact."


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
        """Add the flag to `section`, one of a parser's argument groups."""
        settings: dict[str, Any] = {"action": Once, "metavar": self.placeholder}
        if self.hint is bool:
            settings = {"action": argparse.BooleanOptionalAction}
        elif self.spec.metadata.get("whole"):
            settings["action"] = "append"
        elif get_origin(self.hint) is tuple:
            settings |= {"action": "extend", "type": split_commas}
        section.add_argument(self.name, dest=self.spec.name, help=self.help, **settings)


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


class Parser(argparse.ArgumentParser):
    """Reports bad usage as any other bad input."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See '{self.prog} --help'.")


def build_parser() -> Parser:
    parser = Parser(prog="t2g", description=DESCRIPTION)
    parser.add_argument("--version", action="version", version=f"table2graph {installed_version()}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        examples = "".join(f"\n  {example}" for example in command.examples)
        own_parser = subparsers.add_parser(
            name,
            help=command.help,
            usage=command.usage(name),
            description=f"{command.help}\n\nexamples:{examples}" if examples else command.help,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        _add_arguments(own_parser, command)
    return parser


def _add_arguments(parser: argparse.ArgumentParser, command: Command) -> None:
    for key, positional in command.positionals.items():
        parser.add_argument(key, metavar=positional.name, nargs="*" if positional.many else None, help=positional.help)
    if command.out:
        parser.add_argument("--out", action=Once, metavar=command.out.name, help=command.out.help)
    parser.add_argument("--config", action=Once, metavar="FILE.yaml", help="a file of options; flags win over it")
    parser.add_argument("--json", action="store_true", default=None, help="print one JSON object on stdout")
    for title, flags in flag_sections(command.groups, command.main_options).items():
        section = parser.add_argument_group(title)
        for each in flags:
            each.add_to(section)


def parse_arguments(arguments: Sequence[str] | None) -> tuple[str, dict[str, Any]]:
    """The command's name, and all that its flags and its configuration file say."""
    namespace, unknown = build_parser().parse_known_args(arguments)
    flags = vars(namespace)
    name = flags.pop("command")
    command = COMMANDS[name]
    are_positional = not any(each.startswith("-") for each in unknown)  # argparse gives up on those after a flag
    if are_positional and flags.get("tables") == []:
        flags["tables"] = unknown
    elif are_positional and "runs" in flags:
        flags["runs"] += unknown
    elif unknown:
        argument = unknown[0].split("=")[0]
        known_flags = [flag(key) for key in flags if key not in command.positionals]
        advice = suggestion(argument, known_flags) if argument.startswith("-") else "Put sources together."
        raise InputError(f"unexpected argument {argument!r}. {advice}")

    config = flags.pop("config")
    absent = {key for key, value in flags.items() if value is None or (key in command.positionals and value == [])}
    given = {key: value for key, value in flags.items() if key not in absent}
    return name, (configured(config) if config else {}) | given
