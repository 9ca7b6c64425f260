"""What each command does with its values. Most only call the function of the same name in `cluster.api`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from cluster.api import inference
from cluster.api.calls import Values, out_of, sources_of
from cluster.api.signatures import option_names
from cluster.api.training import launch_options
from cluster.core.options import DemoOptions, GenerateOptions
from cluster.core.settings import build, parse_value
from cluster.doctor.examination import DoctorLaunchOptions, DoctorOptions
from cluster.jobs import submission
from cluster.launchers.choice import launched
from cluster.launchers.local import Launcher
from cluster.report import summaries
from cluster.runs.inheritance import with_inherited
from cluster.runs.status import status
from data_pipeline.core.errors import InputError, suggestion
from data_pipeline.core.options import PrepareOptions
from data_pipeline.core.warning import warn
from data_pipeline.dataset.folder import Dataset
from data_pipeline.storage.locations import location
from data_pipeline.synthetic import KINDS, generate

Action = Callable[[Values], dict[str, Any] | None]


def _keywords(command: str, values: Values) -> Values:
    """A configuration file may also hold the options of other commands."""
    names = option_names(command)
    return {name: value for name, value in values.items() if name in names}


def shell(function: Callable[..., dict[str, Any]], *positionals: str, writes: bool = False) -> Action:
    """The action that calls a function of the API. writes: whether it needs `--out`."""

    def action(values: Values) -> dict[str, Any] | None:
        keywords = _keywords(function.__name__, values)
        if writes:
            keywords["out"] = values.get("out", "")
        return function(*(values.get(name) for name in positionals), **keywords) or None

    return action


def run_compare(values: Values) -> dict[str, Any]:
    return inference.compare(*values.get("runs", []), **_keywords("compare", values))


def run_explain(values: Values) -> dict[str, Any] | None:
    return inference.explain(values["run"], *values.get("runs", []), **_keywords("explain", values)) or None


def run_demo(values: Values) -> dict[str, Any]:
    from cluster.cli.demo import demo

    return demo(out_of(values) if "out" in values else None, build(DemoOptions, values))


def run_generate(values: Values) -> dict[str, Any]:
    name = values["kind"]
    options = build(GenerateOptions, values)
    out = out_of(values)
    if name not in KINDS:
        raise InputError(f"there is no kind of table {name!r}. {suggestion(name, KINDS)}")
    generate(name, options.rows, out, options.seed)
    return {"out": str(out), "rows": options.rows, "target": KINDS[name].target, "pairs": KINDS[name].pairs}


def run_prepare(values: Values) -> dict[str, Any] | None:
    from data_pipeline.preparation.pipeline import prepare

    sources = sources_of(values)
    out = out_of(values)
    preparing = build(PrepareOptions, with_inherited(values))
    launching = launch_options(values)
    if launching.gpu_count:
        warn("--gpus has no effect on prepare.")
    if launching.launcher == "slurm":
        return submission.submit_preparation(sources, out, preparing, launching)

    def work(launcher: Launcher) -> dict[str, Any]:
        prepare(sources, out, preparing, launcher.spread)
        return summaries.dataset_facts(Dataset(out))

    return launched(launching, out, 1, work)


def run_doctor(values: Values) -> dict[str, Any] | None:
    from cluster.doctor.examination import doctor

    launching = launch_options(values, DoctorLaunchOptions)
    folder = out_of(values) if "out" in values else Path()
    as_json = parse_value("json", bool, values.get("json", False))
    return doctor(folder, build(DoctorOptions, values), launching, as_json)


def run_status(values: Values) -> dict[str, Any]:
    return status(location(values["run"]))
