"""What brings a dataset of an earlier format up to date as it is read. Its files stay as they are."""

from collections.abc import Mapping, Sequence
from typing import Any

RENAMED_OPTIONS = {"part_megabytes": "split_megabytes"}


def renamed(options: Mapping[str, Any], names: Mapping[str, str] = RENAMED_OPTIONS) -> dict[str, Any]:
    """Stored options under today's names."""
    return {names.get(name, name): value for name, value in options.items()}


def dataset_options(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A manifest's options. Before version 3 they had one target, as text."""
    target = stored.get("target")
    return renamed(stored) | ({"target": [target]} if isinstance(target, str) else {})


def rows_of_schema_1(schema: Any, vocabularies: Sequence[Any]) -> tuple[int, bool]:
    """A lower bound of the training rows, which it does not store, and whether two columns confirm that number."""
    bounds = [
        round(own["count"].to_numpy().sum() / (1 - feature.missing_share))
        for feature, own in zip(schema.features, vocabularies, strict=True)
        if own.num_rows
    ]
    rows = max(bounds, default=1)
    return rows, bounds.count(rows) > 1


def constant_of_schema_1(feature: Any, vocabulary: Any, rows: int) -> float | None:
    """A constant's value. Version 1 has no range, but a constant leaves a bare centre, and a whole one its own code."""
    scale = feature.scale
    if scale is None or scale != type(scale)(scale.centre) or feature.missing_share == 1:
        return None
    if not scale.centre.is_integer():
        return None if vocabulary.num_rows else scale.centre
    present = round(rows * (1 - feature.missing_share))
    is_only_value = vocabulary["value"].to_pylist() == [str(int(scale.centre))]
    return scale.centre if is_only_value and vocabulary["count"][0].as_py() >= present else None
