"""Rows that belong together: the groups that the user names, and the entities that repeat in the columns themselves.

Two rows of one user agree in all of that user's attributes. So those columns agree together far more often than their
own frequencies explain, and the pairs of rows that do so also agree in any further attribute. No label is looked at.
"""

from collections.abc import Iterable, Sequence
from itertools import combinations, islice
from math import prod
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

from data_pipeline.randomness import bits
from t2g.explain.additive_fit import RIDGE, AdditiveFit, Features, Projection
from t2g.explain.column_views import Facet, beyond_margins, levels_of
from t2g.explain.probe import Columns
from t2g.explain.shapley import columns_of_inputs

SEARCHED_ROWS = 6000
MAX_LOOKED_AT = 300
MAX_COLUMNS = 48
"""The most columns that are searched, among those in which any value repeats."""
MAX_STARTS = 40
MIN_DEVIATIONS = 6.0
"""Two columns must agree together by so many deviations more than by chance. A further column needs half as many."""
MIN_CONSTANCY = 0.6
"""Cohen's kappa of an attribute, between two rows of one entity."""
DETERMINED = 0.8
"""Cohen's kappa of an attribute, between any two rows that agree in the other attributes."""
MIN_UNEXPLAINED = 0.2
MIN_RATIO = 1.15
MIN_RATIO_OF_TWO = 1.5
CLEAR_RATIO = 5.0
"""Ratios of agreement to chance. Two columns may simply be correlated, so they need more, or must leave cells empty."""
MAX_OCCUPIED = 0.85
"""The cells that hold rows, as a share of those that independent columns would fill."""
MIN_REPEATED = 12
MIN_SEEN = 0.1
"""An entity counts if training has probably seen that of this share of the rows."""
ENOUGH_CLUSTERS = 400
"""A cluster is cut only while it holds more of the rows than one in so many."""
MAX_PURITY = 0.5
"""Clusters are not cut by an attribute that has this kappa between two rows of one."""
COMPARED_ROWS = 20_000
PAIRS_PER_CLUSTER = 20
"""As in the test, a huge cluster counts for no more than others. It is often the rows in which all is missing."""
MARGIN_SWEEPS = 2


class EvidenceGroups(NamedTuple):
    """What `--group-by` tells of some rows."""

    name: str
    keys: np.ndarray
    """(rows,): equal within a group."""
    are_unseen: bool
    """Whether it is certain that the model was fitted to other groups only."""

    def take(self, index: np.ndarray) -> "EvidenceGroups":
        return self._replace(keys=self.keys[index])


class Entity(NamedTuple):
    """Something that many rows repeat, such as a user. The model may have learned each one's effect by heart."""

    columns: frozenset[int]
    """The entity's attributes, which are the same in all its rows."""
    facet: Facet
    name: str | None = None
    """The column of `--group-by`, if that gave it."""

    @property
    def distinct(self) -> int:
        return int(self.facet.values.max()) + 1

    def fixes(self, term: np.ndarray) -> bool:
        """Whether a term, (rows,), is as constant in an entity's rows as an attribute must be."""
        first, second = self.facet.neighbours
        return np.square(term[first] - term[second]).mean() / 2 < (1 - MIN_CONSTANCY) * term[first].var()


class _Agreement(NamedTuple):
    """How often two rows have one key."""

    keys: np.ndarray
    distinct: int
    chance: float
    spread: float
    """The variance over the rows of their key's share."""

    @classmethod
    def of(cls, keys: np.ndarray) -> "_Agreement":
        rows = len(keys)
        counts = np.unique_counts(keys).counts
        chance = float(counts @ (counts - 1)) / (rows * (rows - 1))
        shares = counts / rows
        return cls(keys, len(shares), chance, float(shares @ np.square(shares - shares @ shares)))

    def joined(self, other: "_Agreement") -> tuple["_Agreement", float]:
        """Agreement in both, and the deviations by which it exceeds that of independent columns. Keys are hashes."""
        both = _Agreement.of(self.keys + other.keys)
        rows = len(self.keys)
        expected = self.chance * other.chance
        variance = 2 * expected / rows**2 + 4 * self.spread * other.spread / rows + 4 / rows**4
        return both, (both.chance - expected) / variance**0.5


def find_entities(
    facets: Sequence[Sequence[Facet]], tested: Iterable[int], groups: EvidenceGroups | None, training_rows: int
) -> list[Entity]:
    """The coarsest come first. facets: of each column. tested: the columns to search first, if there are too many."""
    columns = [column for column in dict.fromkeys([*tested, *range(len(facets))]) if facets[column]][:MAX_LOOKED_AT]
    values = ((column, _exact_levels(facets[column])) for column in columns)
    levels = dict(islice(((column, own) for column, own in values if own.max() + 1 < len(own)), MAX_COLUMNS))
    entities = []
    for attributes in _attribute_sets({column: own[:SEARCHED_ROWS] for column, own in levels.items()}):
        identity = levels_of(*(levels[column] for column in attributes))
        if _is_seen(identity, training_rows) and not (groups and _is_group(identity, groups)):
            entities.append(Entity(attributes, Facet("level", identity)))
    if groups and not groups.are_unseen:
        named = Facet("level", levels_of(groups.keys))
        first, second = named.neighbours
        if len(first):
            constant = (column for column, own in levels.items() if _constancy(own, first, second) >= MIN_CONSTANCY)
            entities.append(Entity(frozenset(constant), named, groups.name))
    return sorted(entities, key=lambda entity: entity.distinct)


def _exact_levels(facets: Sequence[Facet]) -> np.ndarray:
    return levels_of(*(facet.bins(0) if facet.kind == "list" else facet.values for facet in facets))


def _constancy(levels: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    return _kappa((levels[first] == levels[second]).mean(), _Agreement.of(levels).chance)


def _attribute_sets(levels: dict[int, np.ndarray]) -> list[frozenset[int]]:
    agreements = {column: _Agreement.of(bits(own, column)) for column, own in levels.items()}
    agreements = {column: each for column, each in agreements.items() if each.chance < 1}
    deviations = {(i, j): agreements[i].joined(agreements[j])[1] for i, j in combinations(agreements, 2)}
    starts = sorted((pair for pair in deviations if deviations[pair] >= MIN_DEVIATIONS), key=deviations.__getitem__)
    grown = (_grown(pair, agreements) for pair in reversed(starts[-MAX_STARTS:]))
    return list(dict.fromkeys(attributes for attributes in grown if attributes))


def _grown(start: tuple[int, int], agreements: dict[int, _Agreement]) -> frozenset[int] | None:
    """The two columns, and each other one that the rows of their entity share. None if they are merely correlated."""
    attributes = set(start)
    left, right = (agreements[column] for column in start)
    joint, _ = left.joined(right)
    chance = left.chance * right.chance
    is_sparse_pair = _is_sparse(left, right, joint)
    is_of_three = False
    for column in sorted(agreements.keys() - attributes, key=lambda column: agreements[column].chance):
        own = agreements[column]
        wider, deviations = joint.joined(own)
        if deviations < MIN_DEVIATIONS / 2:
            continue
        given_all = wider.chance / joint.chance
        given_entity = (wider.chance - chance * own.chance) / max(joint.chance - chance, 1e-300)
        is_attribute = _kappa(given_entity, own.chance) >= MIN_CONSTANCY
        if is_attribute and (
            is_sparse_pair or is_of_three or _is_beyond_pairs(left, right, own, given_all, deviations)
        ):
            is_of_three = True
            chance *= own.chance
        elif _kappa(given_all, own.chance) >= DETERMINED:
            chance *= given_all
        else:
            continue
        attributes.add(column)
        joint = wider
    is_entity = is_sparse_pair or (is_of_three and joint.chance >= MIN_RATIO * chance)
    return frozenset(attributes) if is_entity else None


def _kappa(agreement: float, chance: float) -> float:
    return (agreement - chance) / max(1 - chance, 1e-12)


def _is_sparse(left: _Agreement, right: _Agreement, joint: _Agreement) -> bool:
    ratio = joint.chance / (left.chance * right.chance + 1e-300)
    unrelated = _Agreement.of(left.keys + np.roll(right.keys, 1))
    leaves_cells_empty = joint.distinct <= MAX_OCCUPIED * unrelated.distinct
    return ratio >= CLEAR_RATIO or (ratio >= MIN_RATIO_OF_TWO and leaves_cells_empty)


def _is_beyond_pairs(left: _Agreement, right: _Agreement, own: _Agreement, given_all: float, deviations: float) -> bool:
    """Whether a third column agrees with two more often than its ties to each of them explain."""
    given_left, given_right = (each.joined(own)[0].chance / each.chance for each in (left, right))
    explained = given_left * given_right / own.chance
    unexplained_share = (given_all - explained) / (given_all - own.chance)
    return unexplained_share >= MIN_UNEXPLAINED and unexplained_share * deviations >= MIN_DEVIATIONS / 2


def _is_seen(identity: np.ndarray, training_rows: int) -> bool:
    """The rows that come twice here tell how many of those that come once have a twin among the training rows."""
    counts = np.bincount(identity)
    rows = len(identity)
    seen = counts[counts > 1].sum() + 2 * (counts == 2).sum() * training_rows / rows
    return (counts > 1).sum() >= MIN_REPEATED and seen >= MIN_SEEN * rows


def _is_group(identity: np.ndarray, groups: EvidenceGroups) -> bool:
    """Whether most of the rows that repeat it are of one group, which is allowed for already."""
    return _Agreement.of(levels_of(identity, groups.keys)).chance >= _Agreement.of(identity).chance / 2


def _clusters(fit: AdditiveFit, attributes: frozenset[int], pair: Columns) -> np.ndarray:
    """Levels of the fitted rows that keep each entity whole. An attribute that sometimes changes would cut it up.

    So the rows are told apart by no more attributes than it takes: the pair's own, and then the most constant.
    """
    column_of_code, column_of_number = columns_of_inputs(fit.schema)
    keys = {}
    for column in attributes:
        numbers = fit.rows.numbers[:, column_of_number == column].view(np.int32)
        inputs = np.hstack([fit.rows.codes[:, column_of_code == column], numbers])
        keys[column] = inputs.astype(np.uint64) @ bits(np.arange(inputs.shape[1]), column)
    all_keys = sum(keys.values(), np.zeros(len(fit.weights), np.uint64))

    def constancy(column: int, given: np.ndarray) -> float:
        """Between rows that agree in `given`. Chance is that of the same rows, which no huge cluster inflates."""
        first, second = Facet("level", given[:COMPARED_ROWS]).neighbours
        is_early = np.arange(len(first)) < np.searchsorted(given[first], given[first]) + PAIRS_PER_CLUSTER
        left, right = keys[column][first[is_early]], keys[column][second[is_early]]
        return _kappa((left == right).mean(), _Agreement.of(left).chance) if len(left) > 1 else 1.0

    def in_entity(column: int) -> float:
        """Its constancy between rows that agree in the other attributes, unless they do so by chance."""
        others = all_keys - keys[column]
        by_chance = prod(chances[other] for other in attributes - {column})
        of_entities = 1 - by_chance / max(_Agreement.of(others[:COMPARED_ROWS]).chance, 1e-300)
        return float(np.clip(constancy(column, others) / max(of_entities, 1e-9), 0, 1))

    chances = {column: _Agreement.of(own[:COMPARED_ROWS]).chance for column, own in keys.items()}
    clusters = levels_of(np.zeros(len(fit.weights)), *(keys[column] for column in attributes.intersection(pair)))
    in_entities = {column: in_entity(column) for column in attributes - set(pair)}
    for column in sorted(in_entities, key=in_entities.__getitem__, reverse=True):
        totals = np.bincount(clusters, fit.weights)
        is_large = (totals > totals.sum() / ENOUGH_CLUSTERS)[clusters]
        large = np.where(is_large, clusters, -1 - np.arange(len(clusters)))
        # The more often a column changes, the more entities a cluster must hold for a cut to do no harm.
        if constancy(column, large) < MAX_PURITY * in_entities[column] ** 4:
            clusters = levels_of(clusters, keys[column] * is_large)
    return clusters


def between_entities(fit: AdditiveFit, attributes: frozenset[int], pair: Columns, clearer: Sequence[Columns]) -> float:
    """Test whether a product that half of the entities give holds for the others, beside the clearer pairs'."""
    clusters = _clusters(fit, attributes, pair)
    weights = fit.weights / (1 + np.bincount(clusters, fit.weights) / RIDGE)[clusters]  # further rows add little
    products = (fit.product(own, fit.response, fit.weights) for each in clearer for own in fit.pairs_of(each))
    others = [fit.on_rows(term) for term in products if term.gain > 0]
    halves = [Projection.of(fit.functions, weights * (clusters % 2 == half)) for half in (0, 1)]
    halves = [half.beside(map(half.residuals, others)) for half in halves]
    responses = [half.residuals(fit.response) for half in halves]

    def p_value(features: Features) -> float:
        terms = [fit.product(features, own, half.weights) for own, half in zip(responses, halves, strict=True)]
        scores, sizes = np.zeros((2, clusters.max() + 1))
        for half, response, term in zip(halves, responses, reversed(terms), strict=True):
            witness = fit.on_rows(term)
            for _ in range(MARGIN_SWEEPS):
                witness = half.residuals(beyond_margins(witness, map(fit.levels.__getitem__, features), half.weights))
            scores += np.bincount(clusters, half.weights * witness * response)
            sizes += np.bincount(clusters, half.weights * witness**2)
        shares = sizes / (sizes.sum() + 1e-300)
        free = len(scores) - 2 * sum(len(np.unique(fit.levels[feature])) for feature in features)  # of the margins
        degrees = min(free, 1 / (shares @ shares + 1e-300) - 1)
        if degrees < 1:
            return 1.0
        # Each half is fitted for the other, which doubles the variance.
        variance = 2 * np.square(scores - shares * scores.sum()).sum() * len(scores) / free
        return float(stdtr(degrees, -scores.sum() / np.sqrt(variance + 1e-300)))

    p_values = list(map(p_value, fit.pairs_of(pair)))
    return len(p_values) * min(p_values) if p_values else 1.0
