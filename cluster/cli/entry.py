"""The `t2g` command: arguments in, one result and an exit status out."""

import argparse
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn

from cluster.cli.commands import COMMANDS, Command
from cluster.core.outcomes import SIGNALLED, JobFailed, JobStopped, on_signals, outcome_of
from cluster.core.settings import add_flags, parse_flags, parse_value, read_config
from cluster.core.versions import installed_version
from data_pipeline.core.errors import InputError, suggestion
from data_pipeline.core.progress import log, show_notes
from data_pipeline.core.warning import collected_warnings
from data_pipeline.storage.locations import location


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See '{self.prog} --help'.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="t2g", description="Predict a column of a table, and learn a graph over the other columns.")
    parser.add_argument("--version", action="version", version=f"table2graph {installed_version()}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        sub = subparsers.add_parser(name, help=command.help, description=command.help, allow_abbrev=False)
        for key, (metavar, count, text) in command.positionals.items():
            sub.add_argument(key, metavar=metavar, nargs=count, help=text)
        if command.out:
            sub.add_argument("--out", metavar=command.out[0], help=command.out[1])
        sub.add_argument("--config", metavar="FILE.yaml", help="a file of options; flags win over it")
        sub.add_argument("--json", action="store_true", default=None, help="print one JSON object on stdout")
        add_flags(sub, command.groups)
    return parser


def _values(arguments: Sequence[str] | None) -> tuple[Command, dict[str, Any]]:
    """The command, and all that its flags and its configuration file say."""
    namespace, unknown = _parser().parse_known_args(arguments)
    flags = vars(namespace)
    command = COMMANDS[flags.pop("command")]
    if flags.get("tables") == [] and not any(each.startswith("-") for each in unknown):
        flags["tables"], unknown = unknown, []  # argparse gives up on sources that follow a flag
    if unknown:
        name = unknown[0].split("=")[0]
        hint = suggestion(name, (f"--{key.replace('_', '-')}" for key in flags if key not in command.positionals))
        raise InputError(f"unexpected argument {name!r}. {hint if name.startswith('-') else 'Put sources together.'}")
    values: dict[str, Any] = {}
    if flags["config"]:
        # One file may serve several commands, so each passes over the options of the others.
        groups = [group for each in COMMANDS.values() for group in each.groups.values()]
        known = {"source", "out", "json"} | {spec.name for group in groups for spec in fields(group)}
        values = read_config(location(flags["config"]), known)
    values |= {key: flags[key] for key in (*command.positionals, "out", "json") if flags.get(key) not in (None, [])}
    for group in command.groups.values():
        values |= parse_flags(group, flags)
    return command, values


def _stop(number: int) -> NoReturn:
    raise JobStopped(number)


def main(arguments: Sequence[str] | None = None) -> int:
    show_notes(logging.INFO)
    try:
        try:
            return _run(arguments)
        finally:
            sys.stdout.flush()  # also after --help, which leaves through SystemExit
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would fail once more when it flushes at exit.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(nowhere, stream.fileno())
        return SIGNALLED + signal.SIGPIPE


def _run(arguments: Sequence[str] | None) -> int:
    as_json, status, result = False, 0, None
    try:
        with on_signals(_stop), collected_warnings() as warnings:
            command, values = _values(arguments)
            as_json = parse_value("json", bool, values.get("json", False))
            result = command.run(values)
    except JobStopped as stop:
        saved = stop.result and stop.result.get("checkpoint_step")
        advice = f" 't2g resume' goes on from step {saved:,}." if saved else ""
        advice = " The same command goes on with the sweep." if "trials" in (stop.result or {}) else advice
        log.info(f"stopped by {signal.Signals(stop.number).name}.{advice}")
        status, result = outcome_of(stop).status, stop.result
    except Exception as error:
        ending = outcome_of(error)
        log.error(ending.message)
        status, result = ending.status, error.result if isinstance(error, JobFailed) else None
    if result is not None and as_json:
        print(json.dumps(result | {"warnings": warnings}, allow_nan=False))
    elif result is not None and not status:
        print(result["script"].rstrip() if "script" in result else command.describe(result))
    return status
