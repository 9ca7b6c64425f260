"""Rows that belong together: the groups that the user names, and the entities that repeat in the columns themselves.

Two rows of one user agree in all of that user's attributes. So those columns agree together far more often than their
own frequencies explain, and the pairs of rows that do so also agree in any further attribute. No label is looked at.
"""

from collections.abc import Iterable, Sequence
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from t2g.interactions.evidence.facets import Facet, levels_of

SEARCHED_ROWS = 6000
MOST_LOOKED_AT = 300
MOST_COLUMNS = 48
"""Those that are searched, among the columns in which any value repeats."""
MOST_STARTS = 40
LEAST_DEVIATIONS = 6.0
"""By which two columns must agree together more than by chance. A further column needs half as many."""
LEAST_CONSTANCY = 0.6
"""Cohen's kappa of an attribute, between two rows of one entity."""
LEAST_RATIO = 1.15
LEAST_RATIO_OF_TWO = 1.5
"""Of agreement to chance. Two columns may simply be correlated, so they need more."""
FEWEST_REPEATED = 12
LEAST_SEEN = 0.1
"""An entity counts if training has probably seen that of this share of the rows."""


class Groups(NamedTuple):
    """What `--group-by` tells of some rows."""

    name: str
    keys: np.ndarray
    """(rows,): equal within a group."""
    are_unseen: bool
    """Whether it is certain that the model was fitted to other groups only."""

    def take(self, index: np.ndarray) -> "Groups":
        return self._replace(keys=self.keys[index])


class Entity(NamedTuple):
    """Something that many rows repeat, such as a user. The model may have learned each one's effect by heart."""

    columns: frozenset[int]
    """Its attributes, which are the same in all its rows."""
    facet: Facet
    name: str | None = None
    """The column of `--group-by`, if that gave it."""

    @property
    def count(self) -> int:
        return int(self.facet.values.max()) + 1


class _Agreement(NamedTuple):
    """How often two rows have one level."""

    levels: np.ndarray
    chance: float
    spread: float
    """The variance over the rows of their level's share."""

    @classmethod
    def of(cls, levels: np.ndarray) -> "_Agreement":
        counts = np.bincount(levels)
        rows = len(levels)
        return cls(levels, counts @ (counts - 1) / (rows * (rows - 1)), float(np.var(counts[levels] / rows)))

    def joined(self, other: "_Agreement") -> tuple["_Agreement", float]:
        """Agreement in both, and the standard deviations by which it exceeds that of independent columns."""
        both = _Agreement.of(levels_of(self.levels * len(other.levels) + other.levels))
        rows = len(self.levels)
        expected = self.chance * other.chance
        variance = 2 * expected / rows**2 + 4 * self.spread * other.spread / rows + 4 / rows**4
        return both, (both.chance - expected) / variance**0.5


def find_entities(
    facets: Sequence[Sequence[Facet]], tested: Iterable[int], groups: Groups | None, training_rows: int
) -> list[Entity]:
    """The coarsest come first. facets: of each column. tested: the columns to search first, if there are too many."""
    columns = [column for column in dict.fromkeys([*tested, *range(len(facets))]) if facets[column]][:MOST_LOOKED_AT]
    values = ((column, _exact_levels(facets[column])) for column in columns)
    levels = dict(islice(((column, own) for column, own in values if own.max() + 1 < len(own)), MOST_COLUMNS))
    entities = []
    for attributes in _attribute_sets({column: own[:SEARCHED_ROWS] for column, own in levels.items()}):
        identity = levels_of(*(levels[column] for column in attributes))
        if _is_seen(identity, training_rows) and not (groups and _is_group(identity, groups)):
            entities.append(Entity(attributes, Facet("level", identity)))
    if groups and not groups.are_unseen:
        identity = Facet("level", levels_of(groups.keys))
        first, second = identity.neighbours()
        if len(first):
            constant = (column for column, own in levels.items() if _constancy(own, first, second) >= LEAST_CONSTANCY)
            entities.append(Entity(frozenset(constant), identity, groups.name))
    return sorted(entities, key=lambda entity: entity.count)


def _exact_levels(facets: Sequence[Facet]) -> np.ndarray:
    return levels_of(*(facet.bins(0) if facet.kind == "list" else facet.values for facet in facets))


def _constancy(levels: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    chance = _Agreement.of(levels).chance
    return ((levels[first] == levels[second]).mean() - chance) / (1 - chance)


def _attribute_sets(levels: dict[int, np.ndarray]) -> list[frozenset[int]]:
    agreements = {column: _Agreement.of(levels_of(own)) for column, own in levels.items()}
    agreements = {column: each for column, each in agreements.items() if each.chance < 1}
    deviations = {(i, j): agreements[i].joined(agreements[j])[1] for i, j in combinations(agreements, 2)}
    starts = sorted((pair for pair in deviations if deviations[pair] >= LEAST_DEVIATIONS), key=deviations.__getitem__)
    grown = (_grown(pair, agreements) for pair in reversed(starts[-MOST_STARTS:]))
    return list(dict.fromkeys(attributes for attributes in grown if attributes))


def _grown(start: tuple[int, int], agreements: dict[int, _Agreement]) -> frozenset[int] | None:
    """The two columns, and each other one that the rows of their entity share. None if they are merely correlated."""
    attributes = set(start)
    joint, _ = agreements[start[0]].joined(agreements[start[1]])
    chance = agreements[start[0]].chance * agreements[start[1]].chance
    for column in sorted(agreements.keys() - attributes, key=lambda column: agreements[column].chance):
        own = agreements[column]
        wider, deviations = joint.joined(own)
        kept = (wider.chance - chance * own.chance) / max(joint.chance - chance, 1e-300)
        if deviations >= LEAST_DEVIATIONS / 2 and (kept - own.chance) / (1 - own.chance) >= LEAST_CONSTANCY:
            attributes.add(column)
            joint = wider
            chance *= own.chance
    least_ratio = LEAST_RATIO_OF_TWO if len(attributes) == 2 else LEAST_RATIO
    return frozenset(attributes) if joint.chance >= least_ratio * chance else None


def _is_seen(identity: np.ndarray, training_rows: int) -> bool:
    """The rows that come twice here tell how many of those that come once have a twin among the training rows."""
    counts = np.bincount(identity)
    rows = len(identity)
    seen = counts[counts > 1].sum() + 2 * (counts == 2).sum() * training_rows / rows
    return (counts > 1).sum() >= FEWEST_REPEATED and seen >= LEAST_SEEN * rows


def _is_group(identity: np.ndarray, groups: Groups) -> bool:
    """Whether most of the rows that repeat it are of one group, which is allowed for already."""
    return _Agreement.of(levels_of(identity, groups.keys)).chance >= _Agreement.of(identity).chance / 2
