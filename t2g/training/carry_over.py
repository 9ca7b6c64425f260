"""Start training from a trained network, on a dataset that was prepared with that network's encoder.

The new network may have more codes, nodes and classes. It begins with the former one's predictions all the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.lineage import Lineage
from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE, Schema, Split
from data_pipeline.errors import InputError
from t2g.crosses import NO_KEY, Cross, View, code_starts, key_count
from t2g.discovery.aggregates import Past, cell_starts, keys_of, unfollowed
from t2g.discovery.discover import additive_effects, find_crosses, knots, output_range
from t2g.discovery.findings import Effects, Findings, code_counts
from t2g.discovery.sample import MAX_CELLS, MAX_OUTPUTS, Sample, common_cells, views_of, with_cells
from t2g.embeddings.on_disk import MappedTable
from t2g.embeddings.row_optimizers import PRIOR_SQUARES
from t2g.embeddings.store import EmbeddingStore, ReadRows
from t2g.model.layers import TABLE, Linear
from t2g.model.network import Network
from t2g.model.zoo import with_task
from t2g.options import RETRAINING_SLOWDOWN, ModelOptions

RANDOM_REFIT_SLOWDOWN = 100
FROM_FINDINGS = ("additive.effects", "additive.slopes", "additive.intercept", "bounds.of_outputs")
CURVES = ("embedding.curves.weights", "embedding.curves.phases", "embedding.curves.knots")
"""These weights have a row for each number with many values. Which numbers those are can change with the vocabulary."""


def refit_options(options: ModelOptions, split: Split) -> ModelOptions:
    """The options of the last pass, which is a warm start on the held-out rows.

    Only later rows have much to teach the dense weights. Random ones mostly bring more rows of rare values.
    """
    return options.slowed(RETRAINING_SLOWDOWN if split["kind"] == "time" else RANDOM_REFIT_SLOWDOWN)


@dataclass(frozen=True)
class WarmStart:
    """A trained network, and how a new dataset's codes follow from its own."""

    network: Network
    lineages: Sequence[Lineage]
    """One lineage for each of the network's features."""
    found: Findings
    """The findings that the network was trained with."""
    squares: ReadRows | None
    """Adagrad's sum for each row of its table."""

    def findings(self, dataset: Dataset, options: ModelOptions) -> Findings:
        """The former findings, renumbered. The search adds crosses up to `options.crosses`, if there is validation."""
        former = self.network
        schema = with_task(dataset.schema, options)
        crosses = [replace(cross, views=_views_now(cross, schema)) for cross in former.crossed if not cross.memory]
        room = options.crosses - sum(cross.gain is not None for cross in crosses) if dataset.rows["valid"] else 0
        with threadpool_limits(1, "blas"):
            sample = Sample(dataset, schema, options)
            _, crosses = find_crosses(sample, replace(options, scan=False, crosses=max(0, room)), crosses)
            findings = self._with_cells(crosses, dataset)
            effects = self._effects(schema, findings.crosses) if options.blend and former.additive else None
            # The effects lack those of monotone columns, which a further sweep would give to other columns.
            if effects and all(schema.target.counts) and schema.target.outputs <= MAX_OUTPUTS and not former.monotone:
                effects = additive_effects(sample, findings.crosses, effects)
        own_range = output_range(sample)
        if former.bounds and own_range is not None:
            ends = np.r_[former.bounds.of_outputs.numpy(), own_range]
            findings = replace(findings, output_range=np.array([ends.min(), ends.max()]))
        return replace(findings, additive=effects, knots=knots(sample, options.knots))

    def _with_cells(self, crosses: list[Cross], dataset: Dataset) -> Findings:
        """Cells that the new rows hold come first, and the former ones fill up."""
        crossed = self.network.crossed
        former_counts = np.split(self.found.cell_counts, np.cumsum([FIRST_VALUE + old.values for old in crossed]))
        known = {old.name: (old, counts) for old, counts in zip(crossed, former_counts, strict=False)}
        filled = []
        all_counts = []
        for cross in crosses:
            cells, counts = common_cells(dataset, cross.views)
            if cross.name in known:
                old, old_counts = known[cross.name]
                old_cells = _keys_now(old, cross.views, self.lineages)
                is_kept = old_cells != NO_KEY
                keys, which = np.unique(np.r_[cells, old_cells[is_kept]], return_inverse=True)
                totals = np.bincount(which, np.r_[counts, old_counts[FIRST_VALUE:][is_kept]], len(keys))
                kept = np.sort(np.lexsort([-totals, ~np.isin(keys, cells)])[:MAX_CELLS])
                cells, counts = keys[kept], totals[kept]
            filled.append(replace(cross, cells=cells))
            all_counts.append(counts)
        aggregates, past = self._aggregates(self.found.past, dataset) if self.found.past else ([], None)
        return Findings((*aggregates, *filled), code_counts(aggregates, all_counts), past=past)

    def _aggregates(self, past: Past, dataset: Dataset) -> tuple[list[Cross], Past]:
        """Renumber the former keys' cells, and keep their sums."""
        former_keys = keys_of(self.network.crossed)
        former_sums = np.split(past.sums, cell_starts(former_keys)[1:-1], axis=1)
        renumbered = []
        for key in former_keys:
            views = _views_now(key, dataset.schema)
            renumbered.append(replace(key, views=views, cells=_keys_now(key, views, self.lineages)))
        keys = with_cells(dataset, renumbered, [sums[0, FIRST_VALUE:, 0] for sums in former_sums])

        starts = cell_starts(keys)
        carried = np.zeros((2, starts[-1], past.sums.shape[2]), np.float32)
        for start, key, old, sums in zip(starts, keys, renumbered, former_sums, strict=False):
            positions = start + np.r_[MISSING, RARE, key.codes_of(old.cells)]
            np.add.at(carried.swapaxes(0, 1), positions, sums.swapaxes(0, 1))
        return unfollowed(dataset, keys, int(past.feature), past._replace(sums=carried))

    def _effects(self, schema: Schema, crosses: Sequence[Cross]) -> Effects:
        """The former additive model in the new codes. A new class starts level with the least likely one."""
        former = self.network
        assert former.additive
        padding = ((0, 0), (0, schema.target.outputs - former.task.outputs))
        old_effects = np.pad(former.additive.effects.numpy(), padding)
        old_slopes = dict(zip(former.schema.numeric, np.pad(former.additive.slopes, padding), strict=True))
        old_starts = code_starts(former.schema, former.crossed)
        starts = code_starts(schema, crosses)
        effects = np.zeros((starts[-1], schema.target.outputs), np.float32)
        slopes = np.zeros((len(schema.numeric), schema.target.outputs), np.float32)
        for old, new, lineage in self._inherited(schema, crosses):
            own = effects[starts[new] : starts[new + 1]]
            own += old_effects[old_starts[old] + lineage.former]
            if lineage.numbers is not None:
                own += np.outer(lineage.numbers, old_slopes[old])
            elif old in old_slopes and not schema.features[new].is_restarted:
                slopes[schema.numeric.index(new)] = old_slopes[old]
        return Effects(effects, slopes, np.pad(former.additive.intercept.numpy(), padding[1], mode="minimum"))

    def _inherited(self, schema: Schema, crosses: Sequence[Cross]) -> list[tuple[int, int, Lineage]]:
        """The former position, the new position and the codes of each feature or cross that the former network has.

        The crosses' positions follow the features'.
        """
        inherited = [(i, i, lineage) for i, lineage in enumerate(self.lineages)]
        positions = {cross.name: i for i, cross in enumerate(self.network.crossed)}
        for i, cross in enumerate(crosses):
            if cross.name in positions:
                old = positions[cross.name]
                lineage = _cross_lineage(self.network.crossed[old], cross, self.lineages)
                inherited.append((len(self.lineages) + old, len(schema.features) + i, lineage))
        return inherited

    @torch.no_grad()
    def carry_over(self, network: Network, store: EmbeddingStore) -> Tensor:
        """Give a new network and its store the trained weights, and return Adagrad's sums for the store's rows.

        A new value starts from the row that it shared until now, and a new node starts without a say.
        """
        inherited = self._inherited(network.schema, network.crossed)
        inherited = [(old, new, lineage) for old, new, lineage in inherited if old < self.network.nodes]
        places = torch.tensor([new for _, new, _ in sorted(inherited, key=lambda each: each[0])])
        self._carry_dense_weights(network, places)
        squares = self._carry_table(network, store, inherited)
        self._restart_numbers(network, store)
        new_nodes = torch.from_numpy(np.setdiff1d(np.arange(network.nodes), places))
        if len(new_nodes):
            network.silence(new_nodes)
        return squares

    def _carry_dense_weights(self, network: Network, places: Tensor) -> None:
        """Copy the former dense weights into the network. places: where each former node now is."""
        former = self.network.state_dict()
        for name, values in network.state_dict().items():
            if name in former and name not in (TABLE, *CURVES, *FROM_FINDINGS):
                _fill(values, former[name], places, network.nodes)
        layers = dict(self.network.named_modules())
        for name, layer in network.named_modules():
            if isinstance(layer, Linear) and name in layers:
                layer.weight.data *= layers[name].scale / layer.scale

        kept = [i for i in network.embedding.curved.tolist() if not network.schema.features[i].is_restarted]
        shared = np.intersect1d(kept, self.network.embedding.curved)
        rows, former_rows = (
            np.searchsorted(each.embedding.curved.tolist(), shared) for each in (network, self.network)
        )
        for name in former.keys() & network.state_dict().keys() & set(CURVES):
            network.state_dict()[name][rows] = former[name][former_rows]

    def _carry_table(
        self, network: Network, store: EmbeddingStore, inherited: list[tuple[int, int, Lineage]]
    ) -> Tensor:
        embedding = self.network.embedding
        starts = network.embedding.table_starts
        rows = torch.full((int(starts[-1]),), -1)
        is_kept = torch.zeros(len(rows), dtype=torch.bool)
        for old, new, lineage in inherited:
            used = np.where(lineage.former < int(embedding.kept_codes[old]), lineage.former, RARE)
            rows[starts[new] : starts[new + 1]] = torch.from_numpy(embedding.table_starts[old] + used)
            is_kept[starts[new] : starts[new + 1]] = torch.from_numpy(lineage.is_kept)
        is_known = rows >= 0
        rows = rows.clamp(min=0)
        table = embedding.source.stored if isinstance(embedding.source, MappedTable) else embedding.table
        store.fill(store.table, lambda new: table[rows[new]] * is_known[new, None])
        squares = store.table.new_full((len(store.table),), PRIOR_SQUARES)
        if read_squares := self.squares:
            store.fill(squares, lambda new: read_squares(rows[new]).where(is_kept[new], PRIOR_SQUARES))
        return squares

    def _restart_numbers(self, network: Network, store: EmbeddingStore) -> None:
        """A number that is fitted anew starts flat. What the former number gave moves into the rows of its codes."""
        embedding = network.embedding
        for node, lineage in enumerate(self.lineages):
            if network.schema.features[node].is_restarted:
                embedding.slope[node] = 0
                numbers = np.zeros(len(lineage.former)) if lineage.numbers is None else lineage.numbers
                rows = torch.arange(*embedding.table_starts[node : node + 2])
                store.add(rows, self.network.embedding.of_numbers(node, torch.from_numpy(numbers).float()))


def _fill(grown: Tensor, former: Tensor, places: Tensor, nodes: int) -> None:
    """Copy former weights into grown ones. Values by node go to their nodes' places; any other axis may have grown."""
    axes = []
    for former_size, size in zip(former.shape, grown.shape, strict=True):
        for_each, rest = divmod(former_size, len(places))
        if not rest and size == for_each * nodes:
            axes.append((places[:, None] * for_each + torch.arange(for_each)).flatten())
        elif size >= former_size:
            axes.append(torch.arange(former_size))
        else:
            raise InputError("the options give the network another shape than in the run that it starts from.")
    grown[torch.meshgrid(axes, indexing="ij") if axes else ()] = former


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
