"""The `t2g` command: arguments in, one result and an exit status out."""

import argparse
import errno
import json
import logging
import signal
import sys
from collections.abc import Sequence
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from cluster.commands import COMMANDS, Command
from cluster.launch import JobFailed, JobStopped
from cluster.settings import add_flags, parse_flags, parse_value, read_config
from data_pipeline.errors import InputError, suggestion
from data_pipeline.progress import log, show_notes

USER_ERRORS = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EROFS, errno.ELOOP)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See '{self.prog} --help'.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="t2g", description="Predict a column of a table, and learn a graph over the other columns.")
    parser.add_argument("--version", action="version", version=f"table2graph {version('table2graph')}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        sub = subparsers.add_parser(name, help=command.help, description=command.help, allow_abbrev=False)
        for key, (metavar, count, text) in command.positionals.items():
            sub.add_argument(key, metavar=metavar, nargs=count, help=text)
        if command.out:
            sub.add_argument("--out", metavar=command.out[0], help=command.out[1])
        sub.add_argument("--config", metavar="FILE.yaml", type=Path, help="a file of options; flags win over it")
        sub.add_argument("--json", action="store_true", default=None, help="print one JSON object on stdout")
        add_flags(sub, command.groups)
    return parser


def _values(arguments: Sequence[str] | None) -> tuple[Command, dict[str, Any]]:
    """The command, and all that its flags and its configuration file say."""
    namespace, unknown = _parser().parse_known_args(arguments)
    flags = vars(namespace)
    command = COMMANDS[flags.pop("command")]
    if unknown:
        name = unknown[0].split("=")[0]
        hint = suggestion(name, (f"--{key.replace('_', '-')}" for key in flags if key not in command.positionals))
        raise InputError(f"unexpected argument {name!r}. {hint if name.startswith('-') else 'Put sources together.'}")
    values: dict[str, Any] = {}
    if flags["config"]:
        # One file may serve several commands, so each passes over the options of the others.
        groups = [group for each in COMMANDS.values() for group in each.groups.values()]
        values = read_config(flags["config"], {"source", "out", "json"} | {f.name for g in groups for f in fields(g)})
    values |= {key: flags[key] for key in (*command.positionals, "out", "json") if flags.get(key) not in (None, [])}
    for group in command.groups.values():
        values |= parse_flags(group, flags)
    return command, values


def _stop(number: int, frame: FrameType | None) -> NoReturn:
    raise JobStopped(number)


def main(arguments: Sequence[str] | None = None) -> int:
    show_notes(logging.INFO)
    previous = {number: signal.signal(number, _stop) for number in (signal.SIGINT, signal.SIGTERM)}
    as_json, status, result = False, 0, None
    try:
        command, values = _values(arguments)
        as_json = parse_value("json", bool, values.get("json", False))
        result = command.run(values)
        if not as_json:
            print(command.describe(result))
    except InputError as error:
        log.error(error)
        status = 2
    except OSError as error:
        log.error(f"{error.filename}: {error.strerror}." if error.filename else error)
        status = 2 if error.errno in USER_ERRORS else 1
    except JobFailed as failure:
        log.error(failure)
        status, result = 1, failure.result
    except JobStopped as stop:
        log.info(f"stopped by {signal.Signals(stop.number).name}.")
        status, result = 128 + stop.number, stop.result
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if as_json and result is not None:
        json.dump(result, sys.stdout, allow_nan=False)
        print()
    return status
