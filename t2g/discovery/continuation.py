"""The crosses of a warm start. It keeps those of the former run, whose cells it renumbers and adds to."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.lineage import Lineage
from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE, Schema
from t2g.crosses import NO_KEY, Cross, View, key_count
from t2g.discovery.cells import MOST_CELLS, code_counts, common_cells
from t2g.discovery.findings import Findings


def continued_findings(former: Findings, dataset: Dataset, lineages: Sequence[Lineage]) -> Findings:
    """Nothing is scanned or searched for. Cells that the new rows hold come first, and the former ones fill up."""
    all_views = [_views_now(cross, dataset.schema) for cross in former.crosses]
    ends = np.cumsum([FIRST_VALUE + len(cross.cells) for cross in former.crosses])
    former_counts = np.split(former.cell_counts, ends)
    crosses = []
    counts = []
    for i, (cells, new_counts) in enumerate(common_cells(dataset, all_views)):
        known = _keys_now(former.crosses[i], all_views[i], lineages)
        is_kept = known != NO_KEY
        keys, which = np.unique(np.r_[cells, known[is_kept]], return_inverse=True)
        totals = np.bincount(which, np.r_[new_counts, former_counts[i][FIRST_VALUE:][is_kept]], len(keys))
        kept = np.sort(np.lexsort([-totals, ~np.isin(keys, cells)])[:MOST_CELLS])
        crosses.append(replace(former.crosses[i], views=all_views[i], cells=keys[kept]))
        counts.append(totals[kept])
    return Findings(tuple(crosses), code_counts(counts))


def cross_lineage(former: Cross, cross: Cross, lineages: Sequence[Lineage]) -> Lineage:
    """lineages: of the features. A new cell starts from the row of the rare ones."""
    renumbered = replace(former, cells=_keys_now(former, cross.views, lineages))
    own = renumbered.codes_of(cross.cells)
    return Lineage(np.r_[MISSING, RARE, own], np.r_[True, True, own != RARE])


def _views_now(cross: Cross, schema: Schema) -> tuple[View, ...]:
    """A number keeps its scaling, and so its bins. A vocabulary may have changed."""
    return tuple(
        view if view.scale else replace(view, levels=schema.features[view.feature].codes) for view in cross.views
    )


def _keys_now(former: Cross, views: Sequence[View], lineages: Sequence[Lineage]) -> np.ndarray:
    """The former cells' keys under the new views. A cell with a forgotten value has NO_KEY."""
    keys = np.zeros_like(former.cells)
    is_forgotten = np.zeros(len(keys), bool)
    for place, (old, new) in enumerate(zip(former.views, views, strict=True)):
        levels = former.cells // key_count(former.views[place + 1 :]) % old.levels
        if not old.scale:
            levels = lineages[old.feature].successors(old.levels)[levels]
        is_forgotten |= levels < 0
        keys = keys * new.levels + levels
    return np.where(is_forgotten, NO_KEY, keys)
