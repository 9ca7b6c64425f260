"""From the command line, and any configuration file that it names, to a command and its values."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from cluster.api.signatures import COMMANDS, Command, configured
from cluster.cli.flags import Once, flag_sections
from cluster.core.settings import parse_flags
from cluster.core.versions import installed_version
from data_pipeline.core.errors import InputError, suggestion
from data_pipeline.core.options import flag

DESCRIPTION = "Predict a column of a table, and tell which of the other columns interact."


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
        raise _unexpected(unknown[0], [flag(key) for key in flags if key not in command.positionals])

    values = configured(flags["config"]) if flags["config"] else {}
    for key in (*command.positionals, "out", "json"):
        if flags.get(key) not in (None, []):
            values[key] = flags[key]
    for group in command.groups.values():
        values |= parse_flags(group, flags)
    return name, values


def _unexpected(argument: str, known_flags: list[str]) -> InputError:
    name = argument.split("=")[0]
    advice = suggestion(name, known_flags) if name.startswith("-") else "Put sources together."
    return InputError(f"unexpected argument {name!r}. {advice}")
