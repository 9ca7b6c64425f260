"""A trained run put to work. Each function takes its command's flags as keywords, and loads torch only when called."""

from typing import TYPE_CHECKING, Any

from cluster.api.calls import Place, RunFolder, Source, calling, out_of
from cluster.api.fitted import save_fitted
from cluster.api.frames import is_frame, read_frame
from cluster.api.results import Comparison, Evaluation, Explanation, Export, Predictions, Run
from cluster.api.scoring import submit_scoring, with_workers
from cluster.api.training import launch_options
from cluster.core.options import CompareOptions, EvaluateOptions, ExplainOptions, PredictOptions
from cluster.core.settings import build
from data_pipeline.core.options import ReadOptions
from data_pipeline.dataset.schema import Schema
from data_pipeline.storage.locations import location

if TYPE_CHECKING:
    from cluster.inference.loading import Workers


def evaluate(run: RunFolder, source: Source = None, **options: Any) -> Evaluation:
    """A run's scores on its test rows, or on other labelled rows."""
    with calling("evaluate", options, run=run, source=source) as call:
        launching = launch_options(call.values)
        reading = build(ReadOptions, call.values)
        scoring = build(EvaluateOptions, call.values)
        folder = location(call.values["run"])
        if launching.launcher == "slurm":
            return call.result(Evaluation, submit_scoring(call, launching))

        def work(workers: "Workers | None") -> dict[str, Any]:
            from cluster.inference import evaluation

            return evaluation.evaluate(folder, call.listed("source"), reading, scoring, workers)

        return call.result(Evaluation, with_workers(call, launching, folder, work))


def compare(*runs: RunFolder, **options: Any) -> Comparison:
    """Runs side by side on the same rows: the options that differ, and each score's difference from the first run's."""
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
        launching = launch_options(call.values)
        reading = build(ReadOptions, call.values)
        predicting = build(PredictOptions, call.values)
        folder = location(call.values["run"])
        if launching.launcher == "slurm":
            return call.result(Predictions, {"out": str(out_of(call.values)), **submit_scoring(call, launching)})

        def work(workers: "Workers | None") -> dict[str, Any]:
            from cluster.inference import prediction

            rows = prediction.predict(folder, call.listed("source"), file, reading, predicting, workers)
            target = Schema.load(folder).target
            positive = {"positive": target.labels[1]} if target.task == "binary" else {}
            return {"out": str(file), "rows": rows, **positive}

        written = with_workers(call, launching, file.parent if is_written else folder, work)
        if is_written or written is None:
            return call.result(Predictions, written)
        frame = read_frame(file, like=source)
        if is_frame(source) and hasattr(source, "iloc") and not predicting.top:
            frame.index = source.index
        del written["out"]
        return call.result(Predictions, {"predictions": frame, **written})


def explain(run: RunFolder, *others: RunFolder, **options: Any) -> Explanation:
    """Rank and test the pairs of columns that interact, and write the run's report.html.

    others: runs of other seeds or folds. Each pair then tells whether it is `stable` over all the runs.
    """
    with calling("explain", options, run=run, runs=others) as call:
        reading = build(ReadOptions, call.values)
        explaining = build(ExplainOptions, call.values)
        from cluster.inference import explanation

        folder = location(call.values["run"])
        other_folders = list(map(location, call.listed("runs")))
        return call.result(Explanation, explanation.explain(folder, explaining, reading, other_folders))


def export(run: RunFolder, *, out: Place | None = None, **options: Any) -> Export:
    """Write the model into the new folder `out`, in a form that scores rows without this package."""
    with calling("export", options, run=run, out=out) as call:
        folder = out_of(call.values)
        from cluster.inference.export import export

        return call.result(Export, export(location(call.values["run"]), folder))


def load(run: RunFolder, model: str | type | None = None) -> Any:
    """A run's best model, to predict from data in memory: a fitted estimator, or an item model's recommender.

    model: for a run of your own network, its class or that class's name, without which it is not imported.
    """
    from cluster.inference.loading import load_estimator

    with calling("load", {"model": model}, run=run) as call:
        return load_estimator(location(call.values["run"]))


def save(model: Any, *, out: Place, target: str | None = None) -> Run:
    """Write a fitted Table2Graph estimator or LightningModule into the new folder `out`, as a finished run.

    target: for an estimator, the name of the target in the files that are to be evaluated.
    """
    folder = location(out)
    return Run(save_fitted(model, folder, target).result(folder) | {"warnings": []})
