"""The reference rows that a run keeps, against which reasons and importances are measured without its dataset."""

from pathlib import Path

from data_pipeline.dataset.folder import Dataset
from data_pipeline.storage.archives import read_archive, write_archive
from t2g.explain.shapley import RowInputs, stratified_rows

REFERENCE_FILE = "reference.npz"
VERSION = 1
REFERENCE_ROWS = 256
SAMPLED_ROWS = 8192
MAX_COLUMNS = 1000
"""The most columns that reasons are given for. The work for a row grows with the cube of the columns."""


def reference_of(dataset: Dataset) -> RowInputs:
    """The reference rows, stratified from the first training rows. Those are random, since shards are shuffled."""
    sample = dataset.map("train", 0, slice(SAMPLED_ROWS))
    return stratified_rows(dataset.schema, RowInputs(sample.codes, sample.numbers), REFERENCE_ROWS)


def write_reference(run: Path, dataset: Dataset) -> None:
    """Store the reference rows in the run folder, so that the run gives reasons without its dataset."""
    if len(dataset.schema.columns) <= MAX_COLUMNS:
        write_archive(run / REFERENCE_FILE, VERSION, {}, reference_of(dataset)._asdict())


def read_reference(run: Path) -> RowInputs | None:
    """The stored reference rows, or None for a run that has not finished, or that an earlier release finished."""
    if not (run / REFERENCE_FILE).exists():
        return None
    with read_archive(run / REFERENCE_FILE, VERSION) as (_, arrays):
        return RowInputs(**arrays)
