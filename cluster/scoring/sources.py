"""Labelled rows for the scoring loop: those of a dataset's splits, and those of files. Only files need Polars."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from cluster.scoring.columns import label_column
from cluster.scoring.rows import EncodedRows, Files, batch_rows
from data_pipeline.core.options import ReadOptions
from data_pipeline.core.progress import progress_bar
from data_pipeline.dataset.drift import Drift
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.order import VALIDATION_ROWS
from data_pipeline.dataset.profiles import profiles_of
from data_pipeline.loading.loader import BatchLoader
from t2g.metrics import WEIGHTS, extras_of


def validation_rows(dataset: Dataset) -> Iterator[EncodedRows]:
    """The rows that training validates on, with their weights and groups."""
    for batch in BatchLoader(dataset, "valid", batch_rows(dataset.schema), most_rows=VALIDATION_ROWS):
        yield EncodedRows(batch.codes, batch.numbers, batch.target, batch.weight.prod(dim=1), batch.group)


def test_rows(dataset: Dataset, *, warn_of_drift: bool = False) -> Iterator[EncodedRows]:
    """The test split, with any weights and groups, and with the columns `row` and `target`."""
    schema = dataset.schema
    drift = Drift(schema, profiles_of(schema, dataset.vocabulary())) if warn_of_drift else None
    with progress_bar("test", dataset.rows["test"], unit=" rows", unit_scale=True) as bar:
        for batch in BatchLoader(dataset, "test", batch_rows(schema)):
            if drift:
                drift.add(batch.codes.numpy(), batch.numbers.numpy())
            columns = {"row": batch.row.numpy(), "target": label_column(batch.target.numpy(), schema.target)}
            weights = batch.weight.prod(dim=1) if WEIGHTS in extras_of(schema.target) else None
            yield EncodedRows(batch.codes, batch.numbers, batch.target, weights, batch.group, columns)
            bar.update(batch.size)
    if drift:
        drift.report()


def labelled_rows(
    folder: Path, run: Path, sources: Files, reading: ReadOptions, group_by: str | None = None
) -> Iterator[EncodedRows]:
    """The rows of files that hold the target. They have weights and groups if the files have training's columns.

    folder: that of the model, within or of the run.
    """
    from data_pipeline.encoding.encoder import Encoder
    from data_pipeline.encoding.labels import encode_groups, encode_weights
    from data_pipeline.encoding.seen_rows import Overlap
    from data_pipeline.encoding.stream import conclude, encode_source
    from data_pipeline.readers.record_batch import CellWarnings

    encoder = Encoder.load(folder)
    weight = encoder.schema.target.weight
    group = group_by or encoder.schema.target.group
    missing = (*encoder.schema.missing, *reading.missing)
    keep = [group_by] if group_by else []
    optional = list(filter(None, [weight, group]))
    warnings = CellWarnings()
    overlap = Overlap(run, encoder.schema.columns)
    for batch in encode_source(encoder, sources, reading, "evaluate", keep=keep, optional=optional, with_labels=True):
        assert batch.target is not None
        overlap.add(batch.cells, batch.target)
        rows = EncodedRows(batch.codes, batch.numbers, torch.tensor(batch.target))
        if weight and weight in batch.cells.columns:
            rows = replace(rows, weights=torch.tensor(encode_weights(batch.cells, weight, None, reading)))
        if group and group in batch.cells.columns:
            rows = replace(rows, groups=torch.tensor(encode_groups(batch.cells, group, missing, warnings)))
        yield rows
    conclude(sources, warnings, overlap)
