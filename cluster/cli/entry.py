"""The `t2g` command: arguments in, one result and an exit status out."""

import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any, NoReturn

import cluster
from cluster.api.calls import Values, out_of, sources_of
from cluster.api.signatures import COMMANDS, option_names
from cluster.cli.arguments import parse_arguments
from cluster.config import build, parse_value
from cluster.doctor import examination
from cluster.launch.machine import device_for_workers
from cluster.launch.plan import LaunchOptions
from cluster.options import DemoOptions, GenerateOptions
from cluster.outcomes import SIGNALLED, JobFailed, JobStopped, on_signals, outcome_of
from cluster.runs import job
from cluster.runs.opening import with_inherited
from cluster.runs.status import status
from data_pipeline import synthetic
from data_pipeline.errors import InputError, suggestion
from data_pipeline.options import DatasetOptions
from data_pipeline.progress import collected_warnings, log, show_notes, warn
from data_pipeline.storage.atomic import new_folder
from data_pipeline.storage.locations import location

DEMO_WORKERS = 2
DEMO_EPOCHS = 4
DEMO_NEW_ROWS = 1000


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
    exit_status = 0
    try:
        with on_signals(_stop), collected_warnings() as warnings:
            name, values = parse_arguments(arguments)
            as_json = parse_value("json", bool, values.get("json", False))
            result = _call(name, values)
    except JobStopped as stop:
        log.info(f"stopped by {signal.Signals(stop.number).name}.{_how_to_resume(stop.result or {})}")
        exit_status = outcome_of(stop).status
        result = stop.result
    except Exception as error:
        outcome = outcome_of(error)
        log.error(outcome.message)
        exit_status = outcome.status
        result = error.result if isinstance(error, JobFailed) else None
    if result is not None and as_json:
        print(json.dumps(result | {"warnings": warnings}, allow_nan=False))
    elif result is not None and (not exit_status or name == "doctor"):
        print(result["script"].rstrip() if "script" in result else COMMANDS[name].describe(result))
    return exit_status


def _how_to_resume(result: dict[str, Any]) -> str:
    if "trials" in result:
        return " The same command resumes the sweep."
    if result.get("checkpoint_step"):
        return f" 't2g resume' resumes from step {result['checkpoint_step']:,}."
    return ""


def _call(name: str, values: Values) -> dict[str, Any] | None:
    """Call the function of the command's name. A process that only follows another has no result."""
    if name in OWN_COMMANDS:
        return OWN_COMMANDS[name](values)
    command = COMMANDS[name]
    arguments = [values.get(key) for key in command.positionals if key != "runs"]
    own = option_names(name)  # a configuration file may also hold the options of other commands
    keywords = {key: value for key, value in values.items() if key in own}
    if command.out:
        keywords["out"] = values.get("out", "")
    return getattr(cluster, name)(*arguments, *values.get("runs", []), **keywords) or None


def _generate(values: Values) -> dict[str, Any]:
    name = values["kind"]
    options = build(GenerateOptions, values)
    out = out_of(values)
    if name not in synthetic.KINDS:
        raise InputError(f"there is no kind of table {name!r}. {suggestion(name, synthetic.KINDS)}")
    kind = synthetic.KINDS[name]
    synthetic.generate(name, options.rows, out, options.seed)
    return {"out": str(out), "rows": options.rows, "target": kind.target, "pairs": kind.pairs}


def _prepare(values: Values) -> dict[str, Any] | None:
    sources = sources_of(values)
    out = out_of(values)
    preparing = build(DatasetOptions, with_inherited(values))
    launching = LaunchOptions.of(values)
    if launching.gpu_count:
        warn("--gpus has no effect on prepare.")
    return job.start_preparation(sources, out, preparing, launching)


def _doctor(values: Values) -> dict[str, Any] | None:
    launching = examination.DoctorLaunchOptions.of(values)
    folder = out_of(values) if "out" in values else Path()
    as_json = parse_value("json", bool, values.get("json", False))
    return examination.doctor(folder, build(examination.DoctorOptions, values), launching, as_json)


def _demo(values: Values) -> dict[str, Any]:
    """Do the whole job, from training to the report, on generated click logs."""
    names = chain(["t2g-demo"], (f"t2g-demo-{number}" for number in count(2)))
    out = out_of(values) if "out" in values else next(path for path in map(Path, names) if not path.exists())
    options = build(DemoOptions, values)
    device = "cpu"
    with suppress(InputError):  # there are too few GPUs that torch can use
        device = device_for_workers("auto", DEMO_WORKERS)
    kind = synthetic.KINDS["clicks"]
    seed = options.seed
    clicks = out / "clicks.csv"
    new = out / "new.csv"
    run = out / "run"
    predictions = out / "predictions.csv"
    with new_folder(out):
        synthetic.generate("clicks", options.rows, clicks, seed)
        synthetic.generate("clicks", DEMO_NEW_ROWS, new, seed + 1)
        training: Values = {"workers": DEMO_WORKERS, "epochs": DEMO_EPOCHS, "device": device, "seed": seed}
        result = cluster.train(clicks, target=kind.target, out=run, **training)
        cluster.predict(run, new, keep=kind.target, out=predictions)
        explanation = cluster.explain(run, seed=seed)
    return {**result, **explanation, "split": result.split, "predictions": str(predictions), "planted": kind.pairs}


OWN_COMMANDS: dict[str, Callable[[Values], dict[str, Any] | None]] = {
    "demo": _demo,
    "generate": _generate,
    "prepare": _prepare,
    "status": lambda values: status(location(values["run"])),
    "doctor": _doctor,
}
"""The commands that only the command line has. The others are the functions of `cluster`."""
