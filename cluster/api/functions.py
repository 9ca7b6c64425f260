"""The commands that are functions too. Each takes its command's flags as keywords. See docs/python.md."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cluster.api.calls import (
    Call,
    Place,
    RunFolder,
    Source,
    Values,
    calling,
    is_frame,
    out_of,
    read_frame,
    save_fitted,
    sources_of,
)
from cluster.api.results import Comparison, Evaluation, Explanation, Export, Predictions, Run, Sweep
from cluster.api.signatures import SIGNATURES
from cluster.config import as_flags, build
from cluster.families.registry import warn_of_ignored
from cluster.launch import slurm
from cluster.launch.launcher import Launcher, launched, membership
from cluster.launch.plan import LaunchOptions
from cluster.options import (
    CompareOptions,
    DeviceOptions,
    EvaluateOptions,
    ExplainOptions,
    PredictOptions,
    ResumeOptions,
    SpreadOptions,
)
from cluster.run_folder import RunRecord
from cluster.runs.configuration import Configuration
from cluster.runs.job import check_job, start_resumption, start_training
from cluster.runs.opening import with_inherited
from cluster.runs.tracking import TrackingOptions
from data_pipeline.dataset.schema import Schema
from data_pipeline.errors import InputError
from data_pipeline.options import ReadOptions
from data_pipeline.storage.locations import absolute, expand, location
from t2g.devices import require_gpu_build

if TYPE_CHECKING:
    from cluster.inference.scoring_runs import Workers

Work = Callable[["Workers | None"], dict[str, Any]]


def train(source: Source = None, *, out: Place | None = None, **options: Any) -> Run:
    """Train on a dataset folder, on files or on a data frame, and keep the best model in the new folder `out`.

    >>> cluster.train(frame, target="clicked", workers=2, out="run").test.auc
    """
    with _training_call("train", source, out, options) as call:
        launching = LaunchOptions.of(call.values)
        config = Configuration.of(sources_of(call.values), call.values)
        tracking = build(TrackingOptions, call.values)
        warn_of_ignored([config.model.model], call.values)
        check_job(config, build(DeviceOptions, call.values).device, launching)
        return call.result(Run, start_training(out_of(call.values), config, launching, tracking))


def resume(run: RunFolder, **options: Any) -> Run:
    """Resume a run from its newest checkpoint, or train a finished run further."""
    with calling("resume", options, run=run) as call:
        launching = LaunchOptions.of(call.values)
        parsed = asdict(build(ResumeOptions, call.values))
        changes = {name: value for name, value in parsed.items() if name in call.values}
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


def evaluate(run: RunFolder, source: Source = None, **options: Any) -> Evaluation:
    """A run's scores on its test rows, or on other labelled rows."""
    with calling("evaluate", options, run=run, source=source) as call:
        launching = LaunchOptions.of(call.values)
        reading = build(ReadOptions, call.values)
        scoring = build(EvaluateOptions, call.values)
        folder = location(call.values["run"])

        def work(workers: "Workers | None") -> dict[str, Any]:
            from cluster.inference import scoring_runs

            return scoring_runs.evaluate(folder, call.listed("source"), reading, scoring, workers)

        return call.result(Evaluation, _scored(call, launching, folder, work))


def compare(*runs: RunFolder, **options: Any) -> Comparison:
    """Compare runs on the same rows: the options that differ, and each score's difference from the first run's."""
    with calling("compare", options, runs=runs) as call:
        reading = build(ReadOptions, call.values)
        comparing = build(CompareOptions, call.values)
        from cluster.inference import comparison

        folders = list(map(location, call.listed("runs")))
        return call.result(Comparison, comparison.compare(folders, reading, comparing))


def predict(run: RunFolder, source: Source = None, *, out: Place | None = None, **options: Any) -> Predictions:
    """Write a prediction for each row to the file `out`. Without `out`, the result's `predictions` holds them.

    That is a data frame of the same library as `source`, with its index. For files it is one of Polars.
    """
    with calling("predict", options, run=run, source=source, out=out) as call:
        is_written = "out" in call.values
        file = out_of(call.values) if is_written else call.scratch / "predictions.parquet"
        launching = LaunchOptions.of(call.values)
        reading = build(ReadOptions, call.values)
        predicting = build(PredictOptions, call.values)
        folder = location(call.values["run"])

        def work(workers: "Workers | None") -> dict[str, Any]:
            from cluster.inference import scoring_runs

            rows = scoring_runs.predict(folder, call.listed("source"), file, reading, predicting, workers)
            target, *further = Schema.load(folder).targets
            positive = {"positive": target.labels[1]} if target.task == "binary" and not further else {}
            return {"rows": rows, **positive}

        written = _scored(call, launching, file.parent if is_written else folder, work)
        if is_written or written is None:
            return call.result(Predictions, written and {"out": str(file), **written})
        frame = read_frame(file, like=source)
        if is_frame(source) and hasattr(source, "iloc") and not predicting.top:
            frame.index = source.index
        return call.result(Predictions, {"predictions": frame, **written})


def explain(run: RunFolder, *others: RunFolder, **options: Any) -> Explanation:
    """Rank and test the pairs of columns that interact, and write the run's report.html.

    others: runs of other seeds or folds. Each pair then tells whether it is `stable` over all the runs.
    """
    with calling("explain", options, run=run, runs=others) as call:
        reading = build(ReadOptions, call.values)
        asked = build(ExplainOptions, call.values)
        from cluster.inference import explaining

        folder = location(call.values["run"])
        other_folders = list(map(location, call.listed("runs")))
        return call.result(Explanation, explaining.explain(folder, asked, reading, other_folders))


def export(run: RunFolder, *, out: Place | None = None, **options: Any) -> Export:
    """Write the model into the new folder `out`, in a form that scores rows without this package."""
    with calling("export", options, run=run, out=out) as call:
        folder = out_of(call.values)
        from cluster.inference.scoring_runs import export

        return call.result(Export, export(location(call.values["run"]), folder))


def load(run: RunFolder, model: str | type | None = None) -> Any:
    """A run's best model, to predict from data in memory: a fitted estimator, or an item model's recommender.

    model: for a run of your own network, its class or that class's name, without which it is not imported.
    """
    from cluster.inference.scoring_runs import load_estimator

    with calling("load", {"model": model}, run=run) as call:
        return load_estimator(location(call.values["run"]))


def save(model: Any, *, out: Place, target: str | None = None) -> Run:
    """Write a fitted Table2Graph estimator or LightningModule into the new folder `out`, as a finished run.

    target: for an estimator, the name of the target in the files that are to be evaluated.
    """
    folder = location(str(out))
    return Run(save_fitted(model, folder, target).result(folder) | {"warnings": []})


def _scored(call: Call, launching: LaunchOptions, place: Path, work: Work) -> dict[str, Any] | None:
    """Do `work` in this process, on a launcher's workers or in a batch job. place: a folder that all nodes share.

    Without --workers, each process under torchrun or srun scores the source that it was given.
    """
    count = build(SpreadOptions, call.values).workers
    if launching.launcher == "slurm":
        return _submit_scoring(call, launching, count or 1)
    joins_a_job = count is not None and membership() is not None
    is_alone = launching.launcher == "local" and (count or 1) * (launching.nodes or 1) == 1
    if is_alone and not joins_a_job:
        return work(None)
    if call.frames and (joins_a_job or (launching.launcher == "ray" and launching.ray_address())):
        raise InputError("other nodes cannot read a data frame. Save it where they all see it.")

    def lead(launcher: Launcher) -> dict[str, Any]:
        from cluster.inference.scoring_runs import Workers

        return work(Workers(launcher, count or 1, place))

    return launched(launching, place, count or 1, lead)


def _submit_scoring(call: Call, launching: LaunchOptions, workers: int) -> dict[str, Any]:
    """Leave the call to a batch job. That is not requeued, since it would have to begin again."""
    if call.frames:
        raise InputError("a batch job cannot read a data frame. Save it where all nodes see it.")
    out = out_of(call.values) if call.command == "predict" else None
    arguments = [call.command, absolute(call.values["run"]), *map(absolute, call.listed("source"))]
    if out:
        arguments.append(f"--out={absolute(out)}")
    for group in SIGNATURES[call.command].values():
        if group not in (LaunchOptions, SpreadOptions):
            arguments += as_flags(build(group, call.values))
    arguments += [f"--workers={workers}", *launching.timeout_flags()]
    gpus = slurm.gpu_request(launching, workers, build(DeviceOptions, call.values).device)
    once = replace(launching, directive=("no-requeue", *launching.directive))
    script = slurm.sbatch_script(arguments, once, workers, gpus)
    if launching.dry_run:
        return {"script": script}
    RunRecord.load(location(call.values["run"]))  # which refuses a folder that holds no run
    for source in call.listed("source"):
        if not expand(source):
            raise InputError(f"{source}: no such file or folder.")
    if out and out.exists():
        raise InputError(f"{out} already exists. Choose another --out, or remove it.")
    if gpus:
        require_gpu_build()
    slurm.check(script)
    return slurm.submit(script)
