"""How the codes of a dataset that was prepared with `--init` follow from those of the run that it continues."""

from typing import NamedTuple

import numpy as np

from data_pipeline.core.errors import InputError
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE, Feature, Schema

FORMER_CODE = "former_code"
"""A column of such a dataset's vocabulary: the code that the former encoder gave each value."""


class Lineage(NamedTuple):
    """Where each code of a feature comes from."""

    former: np.ndarray
    """The code that its values had before. For a new value that is RARE, or its hash bucket or bin."""
    is_kept: np.ndarray
    """Whether it stands for what that code stood for."""

    def successors(self, former_codes: int) -> np.ndarray:
        """For each former code, the one that has taken its place, or -1 if it was forgotten."""
        successors = np.full(former_codes, -1)
        successors[self.former[self.is_kept]] = np.flatnonzero(self.is_kept)
        return successors


def require_continuation(dataset: Dataset, former: Schema, run: str) -> None:
    """A dataset follows from a run's encoder if it was prepared from that, or if it has that very encoder."""
    if former != dataset.schema and dataset.schema.former != former.digest:
        raise InputError(
            f"{dataset.folder} was not prepared with the encoder of {run}, so its codes mean other values. "
            f"Train from the source files, or prepare them with --init {run}."
        )


def lineages(dataset: Dataset, former: Schema) -> list[Lineage]:
    """One for each feature."""
    features = dataset.schema.features
    if former == dataset.schema:
        return [Lineage(np.arange(feature.codes), np.ones(feature.codes, bool)) for feature in features]
    ends = np.cumsum([feature.values for feature in features])
    owned = np.split(dataset.vocabulary()[FORMER_CODE].to_numpy(), ends[:-1])
    return list(map(_lineage, features, former.features, owned))


def _lineage(feature: Feature, former: Feature, own: np.ndarray) -> Lineage:
    """own: the former codes of the feature's own values."""
    first_shared = FIRST_VALUE + former.values
    new_buckets = feature.buckets - former.buckets  # all of them, if the vocabulary has just passed its cap
    codes = np.r_[MISSING, RARE, own, np.full(new_buckets, RARE), first_shared : former.codes]
    is_kept = np.ones(feature.codes, bool)
    is_kept[FIRST_VALUE:][: len(own)] = (own >= FIRST_VALUE) & (own < first_shared)
    is_kept[FIRST_VALUE + len(own) :][:new_buckets] = False
    return Lineage(codes, is_kept)
