"""The rows on which `t2g explain` tests a model, with their groups if there are any."""

import numpy as np

from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.records import Rows
from data_pipeline.errors import InputError
from data_pipeline.progress import warn
from t2g.explain.entities import EvidenceGroups

FEW_GROUPS = 10


def sample_with_groups(
    dataset: Dataset, split: str, count: int, seed: int, group_by: str | None
) -> tuple[Rows, EvidenceGroups | None]:
    """`Dataset.sample`, with the rows' groups. group_by: by default the column that the dataset was prepared with."""
    target = dataset.schema.target
    rows = dataset.sample(split, count, seed)
    column = group_by or target.group
    if column is None:
        return rows, None
    if column == target.name:
        raise InputError(f"column {column!r} cannot be both the target and the group.")
    if column == target.group:
        is_split_by_group = dataset.split["kind"] == "group" and split not in dataset.split["given"]
        groups = EvidenceGroups(column, dataset.sample_groups(split, count, seed), are_unseen=is_split_by_group)
    else:
        from cluster.scoring.regrouping import groups_from_source

        groups = EvidenceGroups(column, groups_from_source(dataset, split, rows, column), are_unseen=False)
    if (distinct := len(np.unique(groups.keys))) < FEW_GROUPS:
        warn(f"the rows that test the pairs have {distinct} group(s) of {column!r}, which is little evidence.", column)
    return rows, groups
