"""`t2g predict`: stream rows through a run's best model, into a file."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from cluster.core.options import PredictOptions
from cluster.inference.loading import Workers, load_for
from cluster.runs.opening import find_dataset_for_reasons
from data_pipeline.core.options import ReadOptions
from data_pipeline.readers.writing import write_tables


def predict(
    run: Path,
    sources: Sequence[str],
    out: Path,
    reading: ReadOptions,
    options: PredictOptions,
    workers: Workers | None = None,
) -> int:
    """Returns the number of rows written."""
    model, workers = load_for(run, options.device, workers)
    if options.reasons:
        model.load_reference(partial(find_dataset_for_reasons, run, options.dataset))
    if not workers:
        return model.predict(sources, out, reading, options)
    from cluster.inference.spreading import SpreadScoring  # only reading files needs Polars
    from cluster.scoring.table_model import TableModel

    assert isinstance(model, TableModel)
    return write_tables(out, SpreadScoring(model, sources, reading, options).tables(workers))
