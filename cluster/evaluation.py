"""`t2g evaluate`: a run's scores on its test split, or on other labelled rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cluster.items import evaluation as items
from cluster.options import EvaluateOptions, refuse_item_options
from cluster.run_folder import RunRecord
from cluster.runs import find_dataset
from cluster.scoring import Trained, batch_rows, load_best, outputs_for, test_outputs
from data_pipeline.dataset import Dataset, is_dataset
from data_pipeline.errors import InputError
from data_pipeline.locations import location
from data_pipeline.options import ReadOptions
from data_pipeline.progress import log
from t2g.items.network import ItemNetwork
from t2g.metrics import Scores, plain_scores


def evaluate(run: Path, sources: Sequence[str], reading: ReadOptions, options: EvaluateOptions) -> dict[str, Any]:
    network = load_best(run, options)
    files = sources and not (len(sources) == 1 and is_dataset(location(sources[0])))
    if isinstance(network, ItemNetwork):
        return items.evaluate(run, network, sources if files else _dataset(run, sources, options), reading, options)
    refuse_item_options(options, "negatives")
    if files:
        pairs = _from_files(run, network, sources, reading)
    else:
        dataset = _dataset(run, sources, options)
        pairs = ((outputs, batch.target) for batch, outputs in test_outputs(network, dataset))
    scores = Scores(network.schema.target).to(network.bias.device)
    for outputs, labels in pairs:
        scores.update(outputs, labels.to(outputs.device))
    if not scores.update_called:
        raise InputError(f"{' '.join(sources)} has no rows with a label.")
    result = plain_scores(scores.compute())
    if None in result.values():
        log.warning("these rows all have the same target, so one of the scores is not defined.")
    return result


def _dataset(run: Path, sources: Sequence[str], options: EvaluateOptions) -> Dataset:
    dataset = find_dataset(run, RunRecord.load(run), next(iter(sources), None), options, "or a labelled file")
    if not dataset.rows["test"]:
        raise InputError(f"{dataset.folder} has no test rows. Name a labelled file.")
    return dataset


def _from_files(
    run: Path, network: Trained, sources: Sequence[str], reading: ReadOptions
) -> Iterator[tuple[Tensor, Tensor]]:
    from data_pipeline.encoder import Encoder
    from data_pipeline.labels import encode_target, labelled, report_left_out
    from data_pipeline.table import Table

    encoder, schema = Encoder.load(run), network.schema
    table, names = Table(sources, reading, encoder.expected), [*schema.columns, schema.target.name]
    table.require(names)
    left_out: Counter[str] = Counter()
    for piece in labelled(table.pieces(names, "evaluate"), schema.target.name, schema.missing, reading, left_out):
        codes, numbers = encoder.encode(piece, reading)
        labels = torch.tensor(encode_target(piece, schema.target, schema.missing, reading))
        for start in range(0, len(piece), step := batch_rows(schema)):
            rows = slice(start, start + step)
            yield outputs_for(network, codes[rows], numbers[rows]), labels[rows]
    report_left_out(left_out)
