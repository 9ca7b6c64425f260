"""Groups for the rows of a dataset that was not prepared with them. They are read from its source files."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace

import numpy as np
import torch

from cluster.scoring.rows import EncodedRows
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.records import Rows
from data_pipeline.encoding.labels import encode_groups, encode_target, labelled, weightless
from data_pipeline.errors import InputError
from data_pipeline.options import ReadOptions
from data_pipeline.readers.layout import Expected
from data_pipeline.readers.table import Table

SOURCE_ROW = np.dtype([("row", "<i8"), ("label", "<f8"), ("group", "<i8")])
ADVICE = "Prepare the data with --group-by, or name a labelled file to evaluate."


def regrouped(batches: Iterable[EncodedRows], dataset: Dataset, column: str) -> Iterator[EncodedRows]:
    """Add groups to batches of the test split. That keeps the order of its source, so one pass over both is enough."""
    if dataset.schema.further:
        raise InputError(f"the test rows of several targets cannot be grouped anew. {ADVICE}")
    source = _source_rows(dataset, "test", column)
    ahead = np.empty(0, SOURCE_ROW)
    for batch in batches:
        rows = batch.columns["row"].numpy()
        found = [ahead[np.isin(ahead["row"], rows)]]
        while not len(ahead) or ahead["row"][-1] < rows[-1]:
            ahead = next(source, ahead[:0])
            if not len(ahead):
                break
            found.append(ahead[np.isin(ahead["row"], rows)])
        groups = _groups(found, rows, batch.columns["label"].numpy(), dataset)
        yield batch._replace(columns={**batch.columns, "group": torch.from_numpy(groups)})
    for _ in source:  # the warnings follow the last record batch
        pass


def groups_from_source(dataset: Dataset, split: str, rows: Rows, column: str) -> np.ndarray:
    """The groups of some rows of a split, in any order."""
    found = [own[np.isin(own["row"], rows.row)] for own in _source_rows(dataset, split, column)]
    return _groups(found, rows.row, rows.target, dataset)


def _groups(found: list[np.ndarray], rows: np.ndarray, labels: np.ndarray, dataset: Dataset) -> np.ndarray:
    """The groups of some stored rows. found: the same rows of the source, in its order."""
    read = np.concatenate(found)
    order = np.argsort(rows)
    if len(read) != len(rows) or not (np.isnan(read["label"]) | (read["label"] == labels[order])).all():
        raise InputError(f"the source of {dataset.folder} has changed, so it cannot give the groups. {ADVICE}")
    return read["group"][np.argsort(order)]


def _source_rows(dataset: Dataset, split: str, column: str) -> Iterator[np.ndarray]:
    schema = dataset.schema
    target = schema.target
    stored = dataset.options
    reading = ReadOptions(**{spec.name: stored[spec.name] for spec in fields(ReadOptions) if spec.name in stored})
    try:
        table = Table(stored.get(split) or stored["source"], reading, Expected((target.name,), schema.positional))
    except InputError as error:
        raise InputError(f"--group-by {column} needs the files that the dataset came from: {error} {ADVICE}") from None
    names = list(dict.fromkeys(filter(None, [column, target.name, target.weight])))
    table.require(names)
    # Rows without a label are not in the dataset, and here a row that is empty in two columns may be any of those.
    lenient = replace(reading, drop_unlabelled=True)
    batches = table.record_batches(names, "groups")
    for batch in labelled(batches, [target.name], None, schema.missing, lenient, Counter()):
        rows = np.empty(len(batch), SOURCE_ROW)
        rows["row"] = batch.rows
        rows["label"] = np.nan  # for a row of weight 0, whose label may be anything, and which a dataset may hold
        counts = ~weightless(batch, target.weight) if target.weight else np.ones(len(batch), bool)
        rows["label"][counts] = encode_target(batch.filter(counts), target, schema.missing, reading)
        rows["group"] = encode_groups(batch, column, schema.missing, table.warnings)
        yield rows
