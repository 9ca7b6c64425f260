"""What brings a network's stored options of an earlier format up to date as they are read."""

from collections.abc import Mapping
from typing import Any

from data_pipeline.migrations import renamed

RENAMED_OPTIONS = {"waves": "frequencies", "links": "edges"}
EARLIER_DEFAULTS: dict[str, Any] = {
    "knots": 0,
    "scan": False,
    "crosses": 0,
    "aggregates": 0,
    "blend": False,
    "extrapolate": True,
    "graph_interval": 1,
    "settle_steps": 0,
}
"""What a network was trained with, if it was stored without these options."""


def item_options(stored: Mapping[str, Any]) -> dict[str, Any]:
    return renamed(stored, RENAMED_OPTIONS)


def network_options(stored: Mapping[str, Any]) -> dict[str, Any]:
    return EARLIER_DEFAULTS | renamed(stored, RENAMED_OPTIONS)
