"""`t2g predict`: stream rows through a run's best model, into a file."""

from collections.abc import Sequence
from pathlib import Path

from cluster.core.options import PredictOptions
from cluster.inference.loading import load_best
from data_pipeline.core.options import ReadOptions


def predict(run: Path, sources: Sequence[str], out: Path, reading: ReadOptions, options: PredictOptions) -> int:
    """Returns the number of rows written."""
    return load_best(run, options.device).predict(sources, out, reading, options)
