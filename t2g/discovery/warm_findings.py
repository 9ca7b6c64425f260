"""The findings of a warm start. It keeps the former crosses and additive effects, renumbers them, and adds to them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.lineage import Lineage
from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE, Schema
from t2g.crosses import NO_KEY, Cross, View, code_starts, key_count
from t2g.discovery.aggregates import Past, cell_starts, keys_of, unfollowed
from t2g.discovery.discover import additive_effects, find_crosses, knots, output_range
from t2g.discovery.findings import Effects, Findings, code_counts
from t2g.discovery.sample import MAX_CELLS, MAX_OUTPUTS, Sample, common_cells, views_of, with_cells
from t2g.model.network import Network
from t2g.model.zoo import with_task
from t2g.options import ModelOptions


def continued_findings(
    former: Network, found: Findings, dataset: Dataset, lineages: Sequence[Lineage], options: ModelOptions
) -> Findings:
    """Carry the former findings over to a new dataset.

    The search adds crosses up to `options.crosses`, if there is validation. found: the former findings.
    """
    schema = with_task(dataset.schema, options)
    crosses = [replace(cross, views=_views_now(cross, schema)) for cross in former.crossed if not cross.memory]
    room = options.crosses - sum(cross.gain is not None for cross in crosses) if dataset.rows["valid"] else 0
    with threadpool_limits(1, "blas"):
        sample = Sample(dataset, schema, options)
        _, crosses = find_crosses(sample, replace(options, scan=False, crosses=max(0, room)), crosses)
        findings = _filled(former, found, crosses, dataset, lineages)
        if options.blend and former.additive:
            effects = _carried_effects(former, schema, findings.crosses, lineages)
            # The effects lack those of monotone columns, which a further sweep would give to other columns.
            if all(schema.target.counts) and schema.target.outputs <= MAX_OUTPUTS and not former.monotone:
                effects = additive_effects(sample, findings.crosses, effects)
            findings = replace(findings, additive=effects)
    own_range = output_range(sample)
    if former.bounds and own_range is not None:
        ends = np.r_[former.bounds.of_outputs.numpy(), own_range]
        findings = replace(findings, output_range=np.array([ends.min(), ends.max()]))
    return replace(findings, knots=knots(sample, options.knots) if options.knots else None)


def _filled(
    former: Network, found: Findings, crosses: list[Cross], dataset: Dataset, lineages: Sequence[Lineage]
) -> Findings:
    """Cells that the new rows hold come first, and the former ones fill up."""
    ends = np.cumsum([FIRST_VALUE + cross.values for cross in former.crossed])
    known = {old.name: (old, own) for old, own in zip(former.crossed, np.split(found.cell_counts, ends), strict=False)}
    filled = []
    all_counts = []
    for cross in crosses:
        cells, counts = common_cells(dataset, cross.views)
        if cross.name in known:
            old, old_counts = known[cross.name]
            old_cells = _keys_now(old, cross.views, lineages)
            is_kept = old_cells != NO_KEY
            keys, which = np.unique(np.r_[cells, old_cells[is_kept]], return_inverse=True)
            totals = np.bincount(which, np.r_[counts, old_counts[FIRST_VALUE:][is_kept]], len(keys))
            kept = np.sort(np.lexsort([-totals, ~np.isin(keys, cells)])[:MAX_CELLS])
            cells, counts = keys[kept], totals[kept]
        filled.append(replace(cross, cells=cells))
        all_counts.append(counts)
    aggregates, past = _continued_aggregates(former, found.past, dataset, lineages) if found.past else ([], None)
    return Findings((*aggregates, *filled), code_counts(aggregates, all_counts), past=past)


def _continued_aggregates(
    former: Network, past: Past, dataset: Dataset, lineages: Sequence[Lineage]
) -> tuple[list[Cross], Past]:
    """Renumber the former keys' cells, and keep their sums."""
    former_keys = keys_of(former.crossed)
    former_sums = np.split(past.sums, cell_starts(former_keys)[1:-1], axis=1)
    renumbered = []
    for key in former_keys:
        views = _views_now(key, dataset.schema)
        renumbered.append(replace(key, views=views, cells=_keys_now(key, views, lineages)))
    keys = with_cells(dataset, renumbered, [sums[0, FIRST_VALUE:, 0] for sums in former_sums])

    starts = cell_starts(keys)
    carried = np.zeros((2, starts[-1], past.sums.shape[2]), np.float32)
    for start, key, old, sums in zip(starts, keys, renumbered, former_sums, strict=False):
        positions = start + np.r_[MISSING, RARE, key.codes_of(old.cells)]
        np.add.at(carried.swapaxes(0, 1), positions, sums.swapaxes(0, 1))
    return unfollowed(dataset, keys, int(past.feature), past._replace(sums=carried))


def inherited_codes(
    former: Network, schema: Schema, crosses: Sequence[Cross], lineages: Sequence[Lineage]
) -> list[tuple[int, int, Lineage]]:
    """The former position, the new position and the codes of each feature or cross that the former network has.

    The crosses' positions follow the features'.
    """
    inherited = [(i, i, lineage) for i, lineage in enumerate(lineages)]
    positions = {cross.name: i for i, cross in enumerate(former.crossed)}
    for i, cross in enumerate(crosses):
        if cross.name in positions:
            old = positions[cross.name]
            lineage = _cross_lineage(former.crossed[old], cross, lineages)
            inherited.append((len(lineages) + old, len(schema.features) + i, lineage))
    return inherited


def _carried_effects(former: Network, schema: Schema, crosses: Sequence[Cross], lineages: Sequence[Lineage]) -> Effects:
    """The former additive model in the new codes. A new class starts level with the least likely one."""
    assert former.additive
    new_outputs = (0, schema.target.outputs - former.task.outputs)
    old_effects = np.pad(former.additive.effects.numpy(), ((0, 0), new_outputs))
    old_slopes = dict(zip(former.schema.numeric, np.pad(former.additive.slopes, ((0, 0), new_outputs)), strict=True))
    old_starts = code_starts(former.schema, former.crossed)
    starts = code_starts(schema, crosses)
    effects = np.zeros((starts[-1], schema.target.outputs), np.float32)
    slopes = np.zeros((len(schema.numeric), schema.target.outputs), np.float32)
    for old, new, lineage in inherited_codes(former, schema, crosses, lineages):
        own = effects[starts[new] : starts[new + 1]]
        own += old_effects[old_starts[old] + lineage.former]
        if lineage.numbers is not None:
            own += np.outer(lineage.numbers, old_slopes[old])
        elif old in old_slopes and not schema.features[new].is_restarted:
            slopes[schema.numeric.index(new)] = old_slopes[old]
    return Effects(effects, slopes, np.pad(former.additive.intercept.numpy(), new_outputs, mode="minimum"))


def _cross_lineage(former: Cross, cross: Cross, lineages: Sequence[Lineage]) -> Lineage:
    """A new cell starts from the one that its rows fell into before, which is mostly that of the rare ones."""
    if cross.memory:
        codes = np.arange(FIRST_VALUE + cross.values)
        return Lineage(codes, np.ones(len(codes), bool))
    maps = [
        lineages[old.feature].former if not (old.scale or new.scale) else _same_levels(old, new, new.levels)
        for old, new in zip(former.views, cross.views, strict=True)
    ]
    own = former.codes_of(_mapped_keys(cross.cells, cross.views, former.views, maps))
    is_kept = np.isin(cross.cells, _keys_now(former, cross.views, lineages))
    return Lineage(np.r_[MISSING, RARE, own], np.r_[True, True, is_kept])


def _views_now(cross: Cross, schema: Schema) -> tuple[View, ...]:
    """A vocabulary may have changed, and the bins of a number that is fitted anew."""

    def now(view: View) -> View:
        feature = schema.features[view.feature]
        if view.scale and not feature.is_restarted:
            return view
        by_code = View(view.name, view.feature, feature.codes)
        return next((new for new in views_of(schema, view.feature) if view.scale and new.name == view.name), by_code)

    return tuple(map(now, cross.views))


def _same_levels(old: View, new: View, count: int) -> np.ndarray:
    """Each level of a binned view as itself, or -1 if its bins now lie elsewhere. A time of day never moves."""
    return np.arange(count) if old == new or (old.name.endswith(":time_of_day") and new.scale) else np.full(count, -1)


def _keys_now(former: Cross, views: Sequence[View], lineages: Sequence[Lineage]) -> np.ndarray:
    """The former cells' keys under the new views. A cell with a forgotten value has NO_KEY."""
    maps = [
        lineages[old.feature].successors(old.levels) if not old.scale else _same_levels(old, new, old.levels)
        for old, new in zip(former.views, views, strict=True)
    ]
    return _mapped_keys(former.cells, former.views, views, maps)


def _mapped_keys(keys: np.ndarray, views: Sequence[View], others: Sequence[View], maps: list[np.ndarray]) -> np.ndarray:
    """Translate cell keys to the other views. maps: each level's counterpart, or -1, which makes the key NO_KEY."""
    mapped = np.zeros_like(keys)
    is_lost = np.zeros(len(keys), bool)
    for i, (view, other, levels) in enumerate(zip(views, others, maps, strict=True)):
        own = levels[keys // key_count(views[i + 1 :]) % view.levels]
        is_lost |= own < 0
        mapped = mapped * other.levels + own
    return np.where(is_lost, NO_KEY, mapped)
