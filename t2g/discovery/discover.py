"""From a dataset to its `Findings`, in seconds: the additive fit, then the pair scan, then the search for crosses."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from hashlib import sha256

import numpy as np
from threadpoolctl import threadpool_limits

from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.schema import RARE, Schema
from t2g.crosses import Cross, code_starts
from t2g.discovery.additive import AdditiveModel, NodeEffect, Term
from t2g.discovery.aggregates import Past, unfollowed
from t2g.discovery.cross_search import Candidate, CrossSearch, KeySearch
from t2g.discovery.findings import Effects, Factors, Findings, code_counts
from t2g.discovery.products import PairScan, Products, hidden_triples
from t2g.discovery.sample import Sample, common_cells, named_keys, named_views, searches_keys, time_feature, with_cells
from t2g.model.layers import has_many_values
from t2g.model.zoo import with_task
from t2g.options import ModelOptions
from t2g.tasks import Regression, task_of

SEARCH_OPTIONS = ("seed", "scan", "crosses", "cross", "aggregates", "aggregate")
FIT_OPTIONS = ("blend", "knots", "extrapolate", "power", "increasing", "decreasing")
"""These and the search's options are all that the findings depend on."""
NO_CELLS = np.empty(0, np.int64)
MIN_SCANNED_ROWS = 100
KEY_SEARCH_CELLS = 25_000_000
"""The search for keys takes a larger sample, since a pair shows only where its cells recur."""


def findings_key(dataset: Dataset, options: ModelOptions) -> str:
    """A key that is equal for any two runs whose findings are equal."""
    values = [dataset.fingerprint, *(getattr(options, name) for name in SEARCH_OPTIONS + FIT_OPTIONS)]
    return sha256(json.dumps(values).encode()).hexdigest()[:16]


def discover(dataset: Dataset, options: ModelOptions) -> Findings:
    """Find a dataset's additive effects, interacting pairs, crosses and aggregates. options: with defaults decided."""
    schema = with_task(dataset.schema, options)
    given = list(dict.fromkeys(named_views(schema, text) for text in options.cross))
    if not options.discovers(schema.target):
        return Findings()

    # A sum by several threads would depend on their number.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(1) as pool:
        aggregating = pool.submit(_find_aggregates, dataset, schema, options)
        sample = Sample(dataset, schema, options)
        products, crosses = find_crosses(sample, options, [Cross(views, NO_CELLS) for views in given])
        counted = [common_cells(dataset, cross.views) for cross in crosses]
        crosses = [replace(cross, cells=cells) for cross, (cells, _) in zip(crosses, counted, strict=True)]
        aggregates, past = aggregating.result()
        return Findings(
            (*aggregates, *crosses),
            code_counts(aggregates, [counts for _, counts in counted]),
            factors=_factors(sample, products) if products else None,
            additive=additive_effects(sample, [*aggregates, *crosses]) if options.blend else None,
            knots=knots(sample, options.knots),
            output_range=None if options.extrapolate else output_range(sample),
            past=past,
        )


def _find_aggregates(dataset: Dataset, schema: Schema, options: ModelOptions) -> tuple[list[Cross], Past | None]:
    given = named_keys(dataset, options.aggregate)
    gains: dict[Candidate, float | None] = dict.fromkeys(given)
    if options.aggregates and searches_keys(dataset):
        sample = Sample(dataset, schema, options, KEY_SEARCH_CELLS)
        gains |= KeySearch(AdditiveModel(sample).sweep(sample.fitted)).keys(given, options.aggregates)
    keys = [Cross(views, NO_CELLS, gain) for views, gain in gains.items()]
    return unfollowed(dataset, with_cells(dataset, keys), time_feature(dataset)) if keys else ([], None)


def find_crosses(sample: Sample, options: ModelOptions, given: list[Cross]) -> tuple[Products, list[Cross]]:
    """The pair scan's products, and the given crosses with those that are found. Those have no cells yet."""
    if not (options.scan or options.crosses) or sample.count < MIN_SCANNED_ROWS or len(sample.codes) < 2:
        return {}, given
    model = AdditiveModel(sample).sweep(sample.fitted)
    scan = PairScan(model)
    scanned = scan.rank()
    products = scan.fit_products(scanned) | hidden_triples(scan, scanned) if options.scan else {}
    if not options.crosses:
        return products, given
    pairs = scanned.features[np.argsort(-scanned.excess, kind="stable")].tolist()
    gains = CrossSearch(model).pick(pairs, [cross.views for cross in given], options.crosses)
    # A network learns the smooth pattern of a quantity better by itself, and would only memorise such cells.
    quantities = {i for i, each in enumerate(sample.schema.features) if each.form == "number" and has_many_values(each)}
    found = [
        Cross(views, NO_CELLS, gain, has_node=not (options.blend and any(view.feature in quantities for view in views)))
        for views, gain in gains.items()
    ]
    return products, sorted([*given, *found], key=lambda cross: not cross.has_node)


def _factors(sample: Sample, products: Products) -> Factors:
    """What is linear in a number goes into its slope, which also serves the values that have no code of their own."""
    slopes = []
    codes = []
    values = []
    for pair, factors in products.items():
        for feature, factor in zip(pair, factors, strict=True):
            levels = sample.codes[feature]
            numbers = sample.numbers.get(feature, np.zeros(sample.count))
            slope = float(factor[levels.of_row] @ numbers / (numbers @ numbers + 1e-9))
            slopes.append(slope)
            codes.append(levels.values)
            values.append(factor - slope * levels.means(numbers))
    return Factors(
        pairs=np.array(list(products)),
        slopes=np.array(slopes, np.float32),
        owners=np.repeat(np.arange(len(codes), dtype=np.int16), list(map(len, codes))),
        codes=np.concatenate(codes).astype(np.int32),
        values=np.concatenate(values).astype(np.float32),
    )


def additive_effects(sample: Sample, crosses: Sequence[Cross], former: Effects | None = None) -> Effects:
    """Fit the features' and the crosses' effects together, to all rows of the sample. former: where to start."""
    schema = sample.schema
    starts = code_starts(schema, crosses)
    model = AdditiveModel(sample)
    fit = model.fit
    model.nodes += [NodeEffect(Term(sample.cross_codes(cross))) for cross in crosses]
    effects = np.zeros((starts[-1], schema.target.outputs), np.float32)
    slopes = np.zeros((len(schema.numeric), schema.target.outputs), np.float32)
    intercept = task_of(schema.target).prior().numpy()
    if former:
        effects, slopes, intercept = (each.copy() for each in former)
        levels = [node.by_code.levels for node in model.nodes]
        of_codes = sum(effects[start + own.values[own.of_row]] for start, own in zip(starts, levels, strict=False))
        fit.values = (intercept + sample.numbers_by_row @ slopes + of_codes).T + fit.offsets
        fit.refresh()
    model.sweep(sample.whole)

    for start, node in zip(starts, model.nodes, strict=False):
        effects[np.ix_(start + node.by_code.levels.values, fit.outputs)] += node.code_effects().T
    for place, feature in enumerate(schema.numeric):
        if line := model.nodes[feature].line:
            slopes[place, fit.outputs] += line.effects[:, 0]
    for feature in sample.direct:  # whose own terms follow the blend
        effects[starts[feature] + RARE : starts[feature + 1]] = 0
        slopes[schema.numeric.index(feature)] = 0
    intercept[fit.outputs] += model.intercept.effects[:, 0]
    return Effects(effects, slopes, intercept.astype(np.float32))


def knots(sample: Sample, intervals: int | None) -> np.ndarray | None:
    if not intervals:
        return None
    if not sample.numbers:
        return np.empty((0, intervals + 1), np.float32)
    return np.quantile(sample.rows.numbers, np.linspace(0, 1, intervals + 1), axis=0).T.astype(np.float32)


def output_range(sample: Sample) -> np.ndarray | None:
    task = sample.schema.target
    if isinstance(task, Regression) and not sample.schema.offset_factors.any():
        return task.output_range(sample.rows.target)
    return None
