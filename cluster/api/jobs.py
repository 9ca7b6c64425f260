"""`train`, `resume` and `sweep`. Each takes its command's flags as keywords. See docs/python.md."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cluster.api.calls import Call, Place, RunFolder, Source, Values, calling, out_of, sources_of
from cluster.api.results import Run, Sweep
from cluster.config import build
from cluster.families.registry import warn_of_ignored
from cluster.launch.plan import LaunchOptions
from cluster.options import DeviceOptions
from cluster.runs.configuration import Changes, Configuration
from cluster.runs.init import with_inherited
from cluster.runs.job import check_job, start_resumption, start_training
from cluster.runs.tracking import TrackingOptions
from data_pipeline.storage.locations import location


def train(source: Source = None, *, out: Place | None = None, **options: Any) -> Run:
    """Train on a dataset folder, on files or on a data frame, and keep the best model in the new folder `out`.

    >>> cluster.train(frame, target="clicked", workers=2, out="run").test.auc
    """
    with _training_call("train", source, out, options) as call:
        launching = launch_options(call.values)
        config = Configuration.of(sources_of(call.values), call.values)
        tracking = build(TrackingOptions, call.values)
        warn_of_ignored([config.model.model], call.values)
        check_job(config, build(DeviceOptions, call.values).device, launching)
        return call.result(Run, start_training(out_of(call.values), config, launching, tracking))


def resume(run: RunFolder, **options: Any) -> Run:
    """Resume a run from its newest checkpoint, or train a finished run further."""
    with calling("resume", options, run=run) as call:
        launching = launch_options(call.values)
        changes = Changes.of(call.values)
        tracking = build(TrackingOptions, call.values)
        return call.result(Run, start_resumption(location(call.values["run"]), changes, launching, tracking))


def sweep(source: Source = None, *, out: Place | None = None, **options: Any) -> Sweep:
    """Try many settings under Ray Tune, and keep the best run. The same call again resumes the sweep.

    >>> cluster.sweep(frame, target="clicked", grid={"lambda1": [0, 0.01]}, out="sweep").best
    """
    from cluster.sweeps.definition import Definition
    from cluster.sweeps.driver import start_sweep

    with _training_call("sweep", source, out, options) as call:
        definition = Definition(sources_of(call.values), call.values)
        return call.result(Sweep, start_sweep(out_of(call.values), definition))


@contextmanager
def _training_call(command: str, source: Source, out: Place | None, options: Values) -> Iterator[Call]:
    """A call whose values include those of `--init`, and whose data frames are kept in `out`."""
    with calling(command, options, source=source, out=out) as call:
        sources_of(call.values)  # a missing source is the first thing to say
        call.values = with_inherited(call.values)
        with call.frames_kept_in(out_of(call.values)):
            yield call


def launch_options(values: Values, kind: type[LaunchOptions] = LaunchOptions) -> LaunchOptions:
    options = build(kind, values)
    options.warn_of_unused()
    options.apply_gpus(values)
    return options
