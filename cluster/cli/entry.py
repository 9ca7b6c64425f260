"""The `t2g` command: arguments in, one result and an exit status out."""

import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import cluster
from cluster.api.calls import Values
from cluster.api.signatures import COMMANDS, option_names
from cluster.cli import commands
from cluster.cli.arguments import parse_arguments
from cluster.config import parse_value
from cluster.outcomes import SIGNALLED, JobFailed, JobStopped, on_signals, outcome_of
from data_pipeline.progress import collected_warnings, log, show_notes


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
    as_json = False
    status = 0
    try:
        with on_signals(_stop), collected_warnings() as warnings:
            name, values = parse_arguments(arguments)
            as_json = parse_value("json", bool, values.get("json", False))
            result = _call(name, values)
    except JobStopped as stop:
        log.info(f"stopped by {signal.Signals(stop.number).name}.{_how_to_resume(stop.result or {})}")
        status = outcome_of(stop).status
        result = stop.result
    except Exception as error:
        outcome = outcome_of(error)
        log.error(outcome.message)
        status = outcome.status
        result = error.result if isinstance(error, JobFailed) else None
    if result is not None and as_json:
        print(json.dumps(result | {"warnings": warnings}, allow_nan=False))
    elif result is not None and not status:
        print(result["script"].rstrip() if "script" in result else COMMANDS[name].describe(result))
    return status


def _call(name: str, values: Values) -> dict[str, Any] | None:
    """Call the function of the command's name. A process that only follows another has no result."""
    if name not in cluster.__all__:
        return getattr(commands, name)(values)
    command = COMMANDS[name]
    arguments = [values.get(key) for key in command.positionals if key != "runs"]
    own = option_names(name)  # a configuration file may also hold the options of other commands
    keywords = {key: value for key, value in values.items() if key in own}
    if command.out:
        keywords["out"] = values.get("out", "")
    return getattr(cluster, name)(*arguments, *values.get("runs", []), **keywords) or None


def _how_to_resume(result: dict[str, Any]) -> str:
    if "trials" in result:
        return " The same command resumes the sweep."
    if result.get("checkpoint_step"):
        return f" 't2g resume' resumes from step {result['checkpoint_step']:,}."
    return ""
