"""Migrations, which bring a stored fit of an earlier format up to date as it is read."""

from typing import Any


def fit_facts(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored fit's facts, brought up to date. Version 1 has nothing of the scan for promising pairs."""
    return {"sides": (), "promising": (), "scanned": -1} | stored
