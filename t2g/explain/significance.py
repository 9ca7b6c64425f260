"""The test that every model's claims get, on rows that it was not fitted to.

The labels are regressed on the model's term, beside everything that could stand in for it: a function of each single
column, the other pairs' terms, and the rest of the model. Where the columns do not interact, the term's slope is 0;
where the model has it right, 1.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import chain, islice
from math import comb
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from data_pipeline.dataset.records import Rows
from data_pipeline.dataset.schema import Schema, Target
from data_pipeline.errors import listing
from data_pipeline.progress import warn
from t2g.explain.additive_fit import AdditiveFit
from t2g.explain.column_views import Facet, additive_basis, beyond_margins, facets_by_column, levels_of, steps
from t2g.explain.entities import Entity, EvidenceGroups, between_entities, find_entities
from t2g.explain.probe import Columns
from t2g.explain.statistics import LeastSquares, finely_fitted, linearised, slope_by_groups, slope_by_rows, telling

MAX_TESTED = 40
MAX_FUNCTIONS = 800
MAX_FUNCTIONS_FOR_CLASSES = 400
ROWS_PER_FUNCTION = 6
MIN_ROWS = 40
"""The fewest effective rows. Two classes count for at most four times the rarer one's rows."""
AMPLE_ROWS = 8000
MAX_IMBALANCE = 5
STEP_ROUNDS = 2
MAX_SEARCHED = 300
"""Facets that are searched for steps, and for ties to a term."""
MAX_OWN_FACETS = 16
PURE_MARGIN = 0.1
TOTAL_MARGIN = 0.5
"""The slopes to exceed. They allow for what the regression cannot express, which is more for terms of higher order."""
NORMAL_ENDS = np.array([-1.96, 1.96])
STEEP = 1.0
"""A deviation in log-odds."""
PROMISING = 0.05
"""Only a term with a smaller p-value is worth a regression of its own, which cannot lower it."""
CONCLUSIVE = 1e-8
"""With this p-value, a pair's other terms are not tested."""
SEEMING = 0.01
"""A slope with this p-value seems real: its term gives the interval, and if an entity owns it, it may be withheld."""
CLEAR = 1e-3
"""A pair with a smaller p-value is allowed for in the tests of the less clear, which may be standing in for it."""
MAX_CLEARER = 6
BINS = 12
"""A number's bins in the cells of such a pair."""
MAX_WARNINGS = 3


class Outputs(NamedTuple):
    """A model's output on the rows, and its parts. Each array is (rows,)."""

    whole: np.ndarray
    effects: dict[int, np.ndarray]
    """The effects of single columns."""
    terms: list[tuple[Columns, np.ndarray]]
    """Each tested pair's columns, and its own term."""


class Claim(NamedTuple):
    """A claim that some columns interact."""

    columns: Columns
    terms: list[tuple[np.ndarray, float]]
    """Terms with their margins. Any of them may confirm the claim. The last is the most inclusive."""
    apart: list[np.ndarray]
    """The rest of the model."""
    lower_order: Sequence[Facet] = ()
    """The cells of a triple's pairs."""


class Verdict(NamedTuple):
    """What the rows say of a claim."""

    p_value: float
    entity: Entity | None = None
    """One that the claim's term may only recall, if the claim would seem to hold were rows independent."""
    interval: tuple[float, float] | None = None
    """That of the deviation which the labels give the claim's term."""
    is_ruled_out: bool = False
    """Whether the labels leave room for less than half of the model's term."""
    doubt: float = 0.0
    """The p-value of the claim's further tests, which needs no correction."""
    rival: Columns | None = None
    """Another pair that may explain the rows as well, if that is the greatest doubt."""

    @property
    def final_p_value(self) -> float:
        """That of all the claim's tests, once `p_value` has been corrected."""
        return max(self.p_value, self.doubt)


class _Slope(NamedTuple):
    """The p-value of a claim's slope, and the index of the term that gave it."""

    p_value: float
    best_term: int
    within: Entity | None = None
    """The entity within whose members it was taken."""


class _Response(NamedTuple):
    """The labels as least squares takes them, and their regression on the additive basis."""

    values: np.ndarray
    weights: np.ndarray
    regression: LeastSquares


def affordable_functions(labels: np.ndarray, classes: bool) -> int:
    """The functions that an additive basis may have on these rows: 0 if they are too few to test anything."""
    effective = int(4 * len(labels) * labels.var()) if classes and len(labels) else len(labels)
    if effective < MIN_ROWS:
        return 0
    return min(MAX_FUNCTIONS_FOR_CLASSES if classes else MAX_FUNCTIONS, effective // ROWS_PER_FUNCTION)


def most_informative(schema: Schema, rows: Rows, count: int) -> np.ndarray:
    """The indices of up to `count` rows, shuffled. A rare class is preferred, which only shifts the log-odds.

    Rows of the commonest class tell little once they far outnumber the others, and are then left out.
    """
    place_in_class = np.arange(len(rows.row))
    if schema.target.classes:
        for label in np.unique(rows.target):
            in_class = rows.target == label
            place_in_class[in_class] = np.arange(in_class.sum())
        others = len(rows.row) - 1 - place_in_class.max(initial=-1)
        count = min(count, max(AMPLE_ROWS, (1 + MAX_IMBALANCE) * others))
    return np.random.default_rng(0).permutation(np.argsort(place_in_class, kind="stable")[:count])


class Examination:
    """What the claims about one set of rows share: the columns' facets, the entities, and the additive fit."""

    def __init__(self, schema: Schema, rows: Rows, groups: EvidenceGroups | None, outputs: Outputs, size: int) -> None:
        """rows: in random order. Their target is a number, or 0 and 1. size: the functions of the additive basis."""
        self.schema = schema
        self.rows = rows
        self.labels = rows.target
        self.classes = bool(schema.target.classes)
        self.outputs = outputs
        self.facets = facets_by_column(schema, rows)
        tested = list(dict.fromkeys(chain.from_iterable(columns for columns, _ in outputs.terms)))
        self.entities = find_entities(self.facets, tested, groups, schema.rows or len(self.labels))
        self.groups = levels_of(groups.keys) if groups else None
        each_row = np.arange(len(self.labels))
        self.units = levels_of(groups.keys) if groups and groups.are_unseen else each_row
        """Rows of one unit may be alike in any way, and the model cannot have learned how."""

        self.columns = list(dict.fromkeys([*tested, *range(len(self.facets))]))
        in_order = (self.facets[column] for column in self.columns)
        self.searched = list(islice((f for f in chain.from_iterable(in_order) if f.kind != "list"), MAX_SEARCHED))
        numbers = [facet for facet in self.searched if facet.kind == "number"]

        self._fit_additive([*outputs.effects.values(), *additive_basis(self.facets, tested, size)])
        # As in boosting, stumps join the basis where the residuals jump.
        distinct_rows = len(np.unique(sum(facet.values for facet in self.searched)))  # copies make noise jump too
        most = min(size, distinct_rows // ROWS_PER_FUNCTION) // STEP_ROUNDS
        for _ in range(STEP_ROUNDS):
            stumps = steps(numbers, self._residuals(), self.response.weights, most)
            if not stumps:
                break
            self._fit_additive([self.basis[:, 1:], *stumps])

    def _fit_additive(self, functions: list[np.ndarray]) -> None:
        self.basis = np.column_stack([np.ones(len(self.labels)), *functions])
        self.response = self._response([term for _, term in self.outputs.terms], self.outputs.whole)

    def _residuals(self) -> np.ndarray:
        values, _, regression = self.response
        return _beyond(regression, values[:, None], 0)[0] / regression.root

    def _response(self, terms: list[np.ndarray], model: np.ndarray) -> _Response:
        values, weights = self.labels, np.ones(len(self.labels))
        if self.classes:
            values, weights = linearised(np.column_stack([self.basis, *terms]), model, self.labels)
        return _Response(values, weights, LeastSquares(self.basis, weights))

    def verdicts(self, claims: Sequence[Claim], fit: AdditiveFit | None = None) -> list[Verdict]:
        """A verdict on each claim. The p-values are not yet corrected for one another.

        fit: of the rows whose entities are compared. By default these rows are.
        """
        slopes = [self._by_slope(claim, []) for claim in claims]
        verdicts = [Verdict(1.0)] * len(claims)
        concluded = set()
        clear: list[Claim] = []
        for i in sorted(range(len(claims)), key=slopes.__getitem__):
            claim = claims[i]
            slope = slopes[i]
            if claim.columns in concluded:
                continue
            owner = self._owner(claim)
            clearer = [each for each in clear if each.columns != claim.columns]
            if slope.p_value <= PROMISING:
                slope = self._by_slope(claim, clearer, owner, finely=True)
            if slope.within and slope.p_value > CLEAR and slopes[i].p_value <= CONCLUSIVE:
                owner = slope.within  # too little of the term varies within one
                slope = self._by_slope(claim, clearer, owner, finely=True)
            doubt = 1.0 if owner else 0.0
            if owner and slope.p_value <= PROMISING and len(claim.columns) == 2:
                # The pair was chosen among all of the entity's, by the same entities' labels.
                choices = max(len(claims), comb(len(owner.columns.union(claim.columns)), 2))
                between = between_entities(fit or self._own_fit, owner.columns, claim.columns, _pairs(clearer))
                doubt = min(1.0, choices * between)
            if slope.p_value <= CONCLUSIVE:
                concluded.add(claim.columns)
            if slope.p_value <= CLEAR:
                clear.append(claim)
            is_seeming = slope.p_value <= SEEMING
            extent = self._extent(claim, slope.best_term if is_seeming else 0, slope.p_value)
            verdicts[i] = Verdict(slope.p_value, owner if is_seeming else None, *extent, doubt)
        return verdicts

    @cached_property
    def _own_fit(self) -> AdditiveFit:
        target = Target("", "regression", mean=self.labels.mean(), deviation=self.labels.std() or 1.0)
        if self.classes:
            target = Target("", "binary", ("0", "1"), tuple(np.bincount(self.labels.astype(int), minlength=2)))
        return AdditiveFit(replace(self.schema, target=target), self.rows, self.columns)

    def rules_out(self, claim: Claim) -> bool:
        interval, is_ruled_out = self._extent(claim, 0, 0.0)
        return is_ruled_out or interval is None

    def _owner(self, claim: Claim) -> Entity | None:
        """The coarsest entity that has the claim's columns as attributes, or else that all but fixes its term."""
        by_columns = (entity for entity in self.entities if entity.columns >= set(claim.columns))
        margins = [self.facets[column][0].bins(BINS) for column in claim.columns if self.facets[column]]
        term = beyond_margins(claim.terms[0][0], 2 * margins, np.ones(len(self.labels)))
        by_term = (entity for entity in self.entities if entity.fixes(term))
        return next(chain(by_columns, by_term), None)

    def _extent(self, claim: Claim, index: int, p_value: float) -> tuple[tuple[float, float] | None, bool]:
        """The `interval` and `is_ruled_out` of a verdict, from one of the claim's terms.

        The term's slope is taken beside the rest of the model: under the weights of classes, any two terms correlate.
        p_value: that of the slope's finest test. The interval shows the term no more clearly than that does.
        """
        values, weights, regression = self.response
        term, margin = claim.terms[index]
        residuals, witness = _beyond(regression, np.column_stack([values, term, *claim.apart]), len(claim.apart))
        information = witness @ witness
        if information < 1e-10 * len(witness):
            return None, False
        slope = witness @ residuals / information
        # An inclusive term also holds some of the rest of the model, which is no part of its size.
        squares = np.square(witness if index else _beyond(regression, term[:, None], 0)[0])
        # Other rows would give the term another slope, and another size.
        sways = witness * (residuals - slope * witness) / information
        sways += slope * (squares / squares.sum() - weights / weights.sum()) / 2
        scores = np.bincount(self.units if self.groups is None else self.groups, sways)
        slopes = slope + NORMAL_ENDS * np.linalg.norm(scores)
        slopes[0] = min(slopes[0], slope + NORMAL_ENDS[0] * (slope - margin) / max(-ndtri(p_value), 1e-9))
        low, high = (slopes.clip(min=0) * np.sqrt(squares.sum() / weights.sum())).tolist()
        return (low, high), bool(slopes[1] < 0.5)

    def _by_slope(
        self, claim: Claim, clearer: list[Claim], owner: Entity | None = None, finely: bool = False
    ) -> _Slope:
        """Test a claim's slope.

        clearer: the claims that hold already. This one may only stand in for them, so their cells are allowed for.
        finely: whether a term must also hold at the finest resolution. Without an owner, that is within entities.
        """
        units = owner.facet.values if owner else self.units
        identities = {} if owner else {entity.facet: entity for entity in self.entities}
        others = [*(each.terms[0][0] for each in clearer), *claim.apart]
        cells = [Facet("level", levels_of(*(self.facets[i][0].bins(BINS) for i in pair))) for pair in _pairs(clearer)]
        terms = np.column_stack([term - term.mean() for term, _ in claim.terms])
        response = self.response
        if self.classes and terms.std(axis=0).max() > STEEP:
            # Such a term may separate the classes, and a fit that includes it then has nothing left to learn from.
            response = self._response(others, self.outputs.whole - terms[:, -1])
            terms /= np.maximum(terms.std(axis=0) / STEEP, 1)
        columns = np.column_stack([response.values, terms, *others])
        residuals, *witnesses = _beyond(response.regression, columns, len(others))

        own = [facet for column in claim.columns for facet in self.facets[column]]
        if len(own) > MAX_OWN_FACETS:
            own = []
        foreign = [facet for facet in self.searched if facet not in own]

        @cache
        def at_finest(*facets: Facet) -> tuple[LeastSquares, np.ndarray] | None:
            return finely_fitted(np.column_stack([self.basis, *others]), response.weights, facets, units)

        p_values = []
        within: list[Facet] = []
        for term, witness, (_, margin) in zip(terms.T, witnesses, claim.terms, strict=True):
            p_value = self._p_value(response.regression, slice(None), residuals, witness, margin)
            if finely and p_value <= PROMISING:
                tied = partial(telling, witness=witness, residuals=residuals, units=units)
                within = tied(list(identities))[:1]
                fitted = at_finest(*own, *claim.lower_order, *tied(foreign), *within, *tied(cells))
                if fitted is None:
                    p_value = 1.0
                else:
                    regression, kept = fitted
                    fine_residuals, fine_witness = _beyond(regression, np.c_[response.values, term][kept], 0)
                    p_value = max(p_value, self._p_value(regression, kept, fine_residuals, fine_witness, margin))
            p_values.append(p_value)
            if p_value < CONCLUSIVE:
                break
        corrected = min(1.0, len(claim.terms) * min(p_values))  # by Bonferroni's method
        return _Slope(corrected, int(np.argmin(p_values)), *map(identities.get, within))

    def _p_value(
        self,
        regression: LeastSquares,
        rows: np.ndarray | slice,
        residuals: np.ndarray,
        witness: np.ndarray,
        margin: float,
    ) -> float:
        """Test that the residuals' slope on the witness, which is the term's own residual, is within the margin."""
        if np.square(witness).mean() < 1e-10:  # the rounding of float32
            return 1.0
        excess = residuals - margin * witness
        p_value = slope_by_rows(regression, witness, excess, self.classes)
        if self.groups is None:
            return p_value
        return max(p_value, slope_by_groups(regression, witness, excess, self.groups[rows]))


def _pairs(clearer: list[Claim]) -> Sequence[Columns]:
    return list(dict.fromkeys(claim.columns for claim in clearer if len(claim.columns) == 2))[:MAX_CLEARER]


def _beyond(regression: LeastSquares, columns: np.ndarray, others: int) -> np.ndarray:
    """The residuals (any, rows) of the columns, beside the regression's functions and the last `others` columns."""
    residuals = regression.residuals(columns * regression.root[:, None])
    own, rest = np.split(residuals, [columns.shape[1] - others], axis=1)
    if others:
        rest = rest[:, np.square(rest).mean(axis=0) > 1e-12]
        own = own - rest @ np.linalg.lstsq(rest, own, rcond=1e-6)[0]
    return own.T


def evidence_facts(verdict: Verdict | None, error_rate: float, names: Sequence[str]) -> dict[str, Any]:
    """A verdict as JSON fields. verdict: None for a claim that was not tested. names: of the table's columns."""
    low, high = (verdict and verdict.interval) or (None, None)
    facts = {"strength_low": low, "strength_high": high, "confirmed": False, "p_value": None}
    if verdict is None:
        return facts | {"ruled_out": None, "withheld": None}
    confirmed = verdict.final_p_value <= error_rate
    withheld = None
    if verdict.rival and not confirmed:
        withheld = f"the rows do not tell it from {' x '.join(names[column] for column in verdict.rival)}"
    elif verdict.entity and not confirmed:
        withheld = f"{_repetition(verdict.entity, names)}, and the effects of those could pass for an interaction"
    ruled_out = verdict.is_ruled_out and not confirmed
    return facts | {
        "confirmed": confirmed,
        "p_value": verdict.final_p_value,
        "ruled_out": ruled_out,
        "withheld": withheld,
    }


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
