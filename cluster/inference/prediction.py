"""`t2g predict`: stream rows through a run's best model, into a file."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from cluster.core.options import PredictOptions
from cluster.core.run_folder import RunRecord
from cluster.inference.loading import load_best
from cluster.runs.opening import find_dataset
from data_pipeline.core.options import CacheOptions, ReadOptions


def predict(run: Path, sources: Sequence[str], out: Path, reading: ReadOptions, options: PredictOptions) -> int:
    """Returns the number of rows written."""
    model = load_best(run, options.device)
    if options.reasons:
        model.load_reference(
            partial(find_dataset, run, RunRecord.load(run), options.dataset, CacheOptions(), "with --dataset")
        )
    return model.predict(sources, out, reading, options)
