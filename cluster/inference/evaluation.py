"""`t2g evaluate`: a run's scores on its test split, or on other labelled rows."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cluster.core.options import EvaluateOptions, refuse_item_options
from cluster.core.run_folder import CONFIG_FILE, RunRecord
from cluster.families.items import evaluation as items
from cluster.inference.scoring import Trained, batch_rows, load_best, outputs_for, test_outputs
from cluster.runs.configuration import Configuration
from cluster.runs.opening import find_dataset
from data_pipeline.core.errors import InputError
from data_pipeline.core.options import ReadOptions
from data_pipeline.core.warning import warn
from data_pipeline.dataset.drift import Drift
from data_pipeline.dataset.folder import Dataset, is_dataset
from data_pipeline.dataset.profiles import profiles_of
from data_pipeline.dataset.schema import Target
from data_pipeline.storage.locations import location
from t2g.items.network import ItemNetwork
from t2g.training.metrics import Scores, plain_scores


def evaluate(run: Path, sources: Sequence[str], reading: ReadOptions, options: EvaluateOptions) -> dict[str, Any]:
    network = load_best(run, options)
    files = sources and not (len(sources) == 1 and is_dataset(location(sources[0])))
    if isinstance(network, ItemNetwork):
        return items.evaluate(run, network, sources if files else _dataset(run, sources, options), reading, options)
    refuse_item_options(options, "negatives")
    if files:
        pairs = _from_files(run, network, sources, reading)
    else:
        pairs = _from_dataset(network, _dataset(run, sources, options))
    scores = Scores(network.schema.target).to(network.bias.device)
    for outputs, labels in pairs:
        scores.update(outputs, labels.to(outputs.device))
    if not scores.update_called:
        raise InputError(f"{' '.join(sources)} has no rows with a label.")
    result = plain_scores(scores.compute())
    if None in result.values():
        warn("these rows all have the same target, so one of the scores is not defined.", network.schema.target.name)
    return result


def _dataset(run: Path, sources: Sequence[str], options: EvaluateOptions) -> Dataset:
    dataset = find_dataset(run, RunRecord.load(run), next(iter(sources), None), options, "or a labelled file")
    if not dataset.rows["test"]:
        raise InputError(f"{dataset.folder} has no test rows. Name a labelled file.")
    return dataset


def _from_dataset(network: Trained, dataset: Dataset) -> Iterator[tuple[Tensor, Tensor]]:
    drift = Drift(dataset.schema, profiles_of(dataset.schema, dataset.vocabulary()))
    for batch, outputs in test_outputs(network, dataset):
        drift.add(batch.codes.cpu().numpy(), batch.numbers.cpu().numpy())
        yield outputs, batch.target
    drift.report()


def _from_files(
    run: Path, network: Trained, sources: Sequence[str], reading: ReadOptions
) -> Iterator[tuple[Tensor, Tensor]]:
    from data_pipeline.encoding.encoder import Encoder
    from data_pipeline.encoding.stream import encode_source

    schema, target = network.schema, network.schema.target
    for batch in encode_source(Encoder.load(run), sources, reading, "evaluate", with_labels=True):
        labels = torch.tensor(batch.target)
        for start in range(0, len(labels), step := batch_rows(schema)):
            rows = slice(start, start + step)
            yield outputs_for(network, batch.codes[rows], batch.numbers[rows]), labels[rows]
    _warn_of_weights(run, target)


def _warn_of_weights(run: Path, target: Target) -> None:
    """Schema version 1 does not name the weight column. The run's configuration may, or the mean weight shows it."""
    column = target.weight
    if column is None and (run / CONFIG_FILE).exists():
        column = Configuration.load(run).preparing.weight
    if column or target.mean_weight != 1:
        weights = f"the weight column {column!r}" if column else "the weight column"
        warn(f"{weights} counted in training, but is not used in these scores: each row counts once.", column)
