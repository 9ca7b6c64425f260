"""How the codes of a dataset that was prepared with `--init` follow from those of the run that it continues."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from data_pipeline.dataset.folder import Dataset, shipped
from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE, Feature, Schema
from data_pipeline.errors import InputError

FORMER_CODE = "former_code"
"""A column of such a dataset's vocabulary: the code that the former encoder gave each value."""


class Lineage(NamedTuple):
    """Where each code of a feature comes from."""

    former: np.ndarray
    """The code that its values had before. For a new value that is RARE, or its hash bucket or bin."""
    is_kept: np.ndarray
    """Whether it stands for what that code stood for."""
    numbers: np.ndarray | None = None
    """The former standardised number of each code's typical value, for a number that is fitted anew."""

    def successors(self, former_codes: int) -> np.ndarray:
        """The code that has taken the place of each former code, or -1 if that was forgotten."""
        successors = np.full(former_codes, -1)
        successors[self.former[self.is_kept]] = np.flatnonzero(self.is_kept)
        return successors


def continued_folder(dataset: Dataset, run: Path) -> Path:
    """The folder of the run's model that a dataset follows from: it was prepared from its encoder, or has that one."""
    for folder in (shipped(run), run):
        former = Schema.load(folder)
        if former == dataset.schema or dataset.schema.former == former.digest:
            return folder
    raise InputError(
        f"{dataset.folder} was not prepared with the encoder of {run}, so its codes mean other values. "
        f"Train from the source files, or prepare them with --init {run}."
    )


def lineages(dataset: Dataset, former: Schema) -> list[Lineage]:
    """One for each of the former features. Any that the dataset adds come after those."""
    features = dataset.schema.features
    if former == dataset.schema:
        return [Lineage(np.arange(feature.codes), np.ones(feature.codes, bool)) for feature in features]
    return list(map(_lineage, features, former.features, dataset.schema.by_feature(dataset.vocabulary())))


def _lineage(feature: Feature, former: Feature, vocabulary: pa.Table) -> Lineage:
    """One feature's lineage. vocabulary: the feature's own rows of it."""
    if feature.is_restarted:
        return _restarted_lineage(feature, former, vocabulary)
    own = vocabulary[FORMER_CODE].to_numpy()
    first_shared = FIRST_VALUE + former.values
    first_length = first_shared + former.buckets
    new_buckets = feature.buckets - former.buckets  # all of them, or none
    longer = feature.length - former.length
    new_shared = np.r_[np.full(new_buckets, RARE), first_shared:first_length]
    codes = np.r_[MISSING, RARE, own, new_shared, first_length : former.codes, np.full(longer, former.codes - 1)]
    is_kept = np.ones(feature.codes, bool)
    is_kept[FIRST_VALUE:][: len(own)] = (own >= FIRST_VALUE) & (own < first_shared)
    is_kept[FIRST_VALUE + len(own) :][:new_buckets] = False
    is_kept[feature.codes - longer :] = False
    return Lineage(codes, is_kept)


def _restarted_lineage(feature: Feature, former: Feature, vocabulary: pa.Table) -> Lineage:
    """A restarted feature's lineage: each code stands for its typical value, as the former encoder took that."""
    codes = np.full(feature.codes, RARE if feature.pinned_code is None else feature.pinned_code)
    numbers = None
    if former.scale and feature.scale and feature.low is not None and former.low is not None:
        bounds = np.r_[feature.low, feature.edges, feature.high]
        of_bins = (bounds[:-1] / 2 + bounds[1:] / 2)[: feature.buckets]
        typical = np.r_[np.nan, feature.scale.centre, vocabulary["value"].cast(pa.float64()).to_numpy(), of_bins]
        if feature.is_trend:
            typical[RARE] = typical[-1]
        numbers = former.scale.apply(typical.clip(former.low, former.high))
        if feature.pinned_code is None:
            if former.buckets:
                codes[:] = FIRST_VALUE + former.values + np.searchsorted(former.edges, typical, side="right")
            codes[FIRST_VALUE:][: feature.values] = vocabulary[FORMER_CODE].to_numpy()
    if former.missing_share or feature.pinned_code is None:
        codes[MISSING] = MISSING
    return Lineage(codes, np.zeros(feature.codes, bool), numbers)
