"""A verdict as the keys that `t2g explain` gives, and the warning about rows that are not independent."""

from collections.abc import Iterable, Sequence
from typing import Any

from data_pipeline.core.errors import listing
from data_pipeline.core.warning import warn
from t2g.interactions.evidence.entities import Entity
from t2g.interactions.evidence.examination import Verdict

MAX_WARNINGS = 3


def evidence_facts(verdict: Verdict | None, error_rate: float, names: Sequence[str]) -> dict[str, Any]:
    """verdict: None for a claim that was not tested. names: of the table's columns."""
    if verdict is None:
        return {"confirmed": False, "p_value": None, "withheld": None}
    confirmed = verdict.p_value <= error_rate
    withheld = None
    if verdict.entity and not confirmed:
        withheld = f"{_repetition(verdict.entity, names)}, and the effects of those could pass for an interaction"
    return {"confirmed": confirmed, "p_value": verdict.p_value, "withheld": withheld}


def _repetition(entity: Entity, names: Sequence[str]) -> str:
    if entity.name:
        return f"the columns are attributes of the groups of {entity.name!r}"
    return f"rows repeat entities that {_attributes(entity, names)} identify"


def _attributes(entity: Entity, names: Sequence[str]) -> str:
    return listing([names[column] for column in sorted(entity.columns)])


def warn_of_entities(verdicts: Iterable[Verdict], names: Sequence[str]) -> None:
    entities = {verdict.entity.columns: verdict.entity for verdict in verdicts if verdict.entity}
    for entity in list(entities.values())[:MAX_WARNINGS]:
        kind = f"groups of {entity.name!r}" if entity.name else "entities"
        warn(
            f"rows are not independent: {_attributes(entity, names)} repeat together, as the attributes of a user do, "
            "and the model may have learned the same ones by heart. "
            f"So their pairs are tested between about {entity.distinct:,} {kind}, which takes a clearer effect. "
            "To test on new ones, prepare the data with --group-by.",
            entity.name,
        )
