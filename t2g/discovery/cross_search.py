"""The search for crosses. A candidate's cells take a shrunken Newton step on the fitted rows, and the held-out rows
score that step. The best candidate joins the fit, and may then be crossed again.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import combinations, product
from math import prod
from typing import NamedTuple

import numpy as np

from t2g.crosses import MAX_KEYS, View, key_count
from t2g.discovery.additive import AdditiveModel
from t2g.discovery.sample import MAX_VIEWS, NUMBER_BINS, Levels, cell_keys, possible_ids, view_order, views_of

Candidate = tuple[View, ...]

SCORED_CELLS = 250_000_000
"""Candidates times rows times outputs, for the whole search."""
MAX_SCORED = 2000
MIN_GAIN = 0.002
"""The least share of the held-out loss that a cross must remove, since a node costs time in every step."""
MIN_DEVIATIONS = 4.5
"""The gain must be no chance, among all candidates."""
PENALTIES = (1.5, 12.0, 100.0)
LARGEST_RATE = 1.5
MAX_STEPS = 4
HASH_BITS = 21
MIN_RECURRENCE = 0.5
"""Validation rows must fall into known cells at least this often, as a share of how often held-out rows do."""


class Score(NamedTuple):
    """The best step of one candidate: rate * (sum of residuals) / (sum of curvatures + ridge), in each cell."""

    gain: float
    ridge: float = 1.0
    rate: float = 0.0


class CrossSearch:
    """A lazy greedy search: a candidate's gain rarely grows, so only the leaders are scored again after each pick."""

    def __init__(self, model: AdditiveModel) -> None:
        """model: fitted to the sample's fitted rows. The search works on its residuals."""
        self.sample = model.sample
        self.effects = model.nodes
        self.fit = model.fit
        self.budget = min(MAX_SCORED, SCORED_CELLS // self.fit.residuals.size)
        """How many more candidates may be scored."""
        self.levels = cache(self._levels)
        self._take_stock()

    def _take_stock(self) -> None:
        self.dispersion = self.fit.dispersion(self.sample.held_out)
        self.loss = max(self.fit.loss(self.sample.held_out), 1e-12)
        self.held_residuals = self.fit.residuals[:, self.sample.held_out].astype(np.float32).ravel()
        self.held_curvatures = self.fit.curvatures[:, self.sample.held_out].astype(np.float32).ravel()

    def _levels(self, view: View) -> Levels:
        if not view.scale:
            return self.sample.codes[view.feature]
        return Levels.of(cell_keys(self.sample.schema, (view,), self.sample.rows))

    def add(self, candidate: Candidate) -> None:
        """Let a cross join the fit, until it has little left to gain. Its near copies then have nothing either."""
        cells, size = self._cells(candidate)
        for _ in range(MAX_STEPS):
            score = self._best_step(candidate)
            self.budget -= 1
            if score.gain < MIN_GAIN / 2:
                break
            residuals, curvatures = self.fit.sums(cells, size, self.sample.fitted)
            self.fit.add((score.rate * residuals / (curvatures + score.ridge)).take(cells, axis=1))
            self.fit.refresh()
            self._take_stock()

    def pick(self, pairs: Sequence[Sequence[int]], given: Sequence[Candidate], most: int) -> dict[Candidate, float]:
        """The crosses to add to the given ones, with their gains. pairs: of features, the likeliest first."""
        for candidate in given:
            self.add(candidate)
        views = self._offered_views()
        gains = self._gains(self._first_candidates(views, pairs), self.budget // 2)
        ranked = sorted(gains, key=lambda candidate: -gains[candidate])
        views_by_worth = list(dict.fromkeys(view for candidate in ranked for view in candidate))
        tried = {*gains, *given}
        fresh = set(gains)
        picked: dict[Candidate, float] = {}
        while gains and len(picked) < most:
            best = max(gains, key=gains.__getitem__)
            if gains[best] < MIN_GAIN:
                break
            if best not in fresh:
                gains[best] = self._best_step(best).gain
                self.budget -= 1
                fresh.add(best)
                continue
            gain = gains.pop(best)
            if best in given or not self._recurs(best):
                continue
            picked[best] = gain
            self.add(best)
            taken = {view.feature for view in best}
            further = [view for view in views_by_worth if view.feature not in taken and len(best) < MAX_VIEWS]
            longer = (tuple(sorted((*best, view), key=view_order)) for view in further)
            new_gains = self._gains((each for each in longer if each not in tried), self.budget // 4)
            gains |= new_gains
            tried |= set(new_gains)
            fresh = set(new_gains)
        return picked

    def _offered_views(self) -> dict[int, list[View]]:
        """The views that each feature offers to crosses. A list has no one value to cross."""
        schema = self.sample.schema
        offered = {}
        for place, feature in enumerate(schema.features):
            is_constant = len(self.sample.codes[place]) < 2 and feature.form != "time"
            if feature.length or place in self.sample.direct or is_constant:
                continue
            views = views_of(schema, place, recurring_only=self.sample.is_in_time_order)
            is_id = feature.form == "number" and not feature.buckets and self.effects[place].acts_as_category()
            if feature.is_trend:  # of which nothing but the time of day comes again
                views = [view for view in views if view.scale and feature.form == "time"]
            offered[place] = views[:1] if is_id else [view for view in views if self._takes(view)]
        return offered

    def _takes(self, view: View) -> bool:
        return view.scale != NUMBER_BINS["exact"]

    def _first_candidates(self, views: dict[int, list[View]], pairs: Sequence[Sequence[int]]) -> Iterator[Candidate]:
        """The likeliest first. The scan has not seen a time at these resolutions, so times lead."""
        schema = self.sample.schema
        column_of = schema.column_of
        times = [place for place in views if schema.features[place].form == "time"]
        for time in times:
            yield from ((view,) for view in views[time] if view.scale)
        with_time = [pair for pair in pairs if set(pair) & set(times)]
        of_dates = [place for place in views if place not in times and column_of[place] in column_of[times]]
        within_dates = [pair for pair in combinations(of_dates, 2) if column_of[pair[0]] == column_of[pair[1]]]
        for left, right in dict.fromkeys(map(tuple, [*with_time, *pairs, *within_dates])):
            for first, second in product(views.get(left, ()), views.get(right, ())):
                is_coarse_with_fine = first.scale and second.scale and first.scale != second.scale
                if not is_coarse_with_fine or left in times or right in times:
                    yield first, second

    def _gains(self, candidates: Iterable[Candidate], most: int) -> dict[Candidate, float]:
        chosen: dict[Candidate, None] = {}
        for candidate in candidates:
            if len(chosen) >= most:
                break
            if key_count(candidate) <= MAX_KEYS:
                chosen[candidate] = None
        self.budget -= len(chosen)
        scores = self.sample.map(self._best_step, chosen)
        return {candidate: score.gain for candidate, score in zip(chosen, scores, strict=True)}

    def _cells(self, candidate: Candidate) -> tuple[np.ndarray, int]:
        """Each row's cell, hashed if there could be too many, and the number of cells."""
        parts = [self.levels(view) for view in candidate]
        cells = parts[0].of_row.astype(np.int64)
        for part in parts[1:]:
            cells *= len(part)
            cells += part.of_row
        size = prod(map(len, parts))
        bits = min(HASH_BITS, self.sample.count.bit_length() + 2)
        if size <= 1 << bits:
            return cells, size
        hashes = cells.view(np.uint64)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes >>= np.uint64(64 - bits)
        return cells, 1 << bits

    def _best_step(self, candidate: Candidate) -> Score:
        cells, size = self._cells(candidate)
        sums = self.fit.sums(cells, size, self.sample.fitted)
        held_cells = cells[self.sample.held_out]
        residuals, curvatures = (each.take(held_cells, axis=1).astype(np.float32).ravel() for each in sums)
        best = Score(0.0)
        for penalty in PENALTIES:
            ridge = penalty * self.dispersion
            steps = residuals / (curvatures + np.float32(ridge))
            agreements = steps * self.held_residuals
            slope = float(agreements.sum())
            if slope <= MIN_DEVIATIONS * float(agreements @ agreements) ** 0.5:
                continue
            curvature = float(np.square(steps) @ self.held_curvatures) + 1e-12
            rate = min(LARGEST_RATE, slope / curvature)
            best = max(best, Score((rate * slope - rate**2 * curvature / 2) / self.loss, ridge, rate))
        return best

    def _recurs(self, candidate: Candidate) -> bool:
        sample = self.sample
        if not sample.is_in_time_order:
            return True
        keys = cell_keys(sample.schema, candidate, sample.rows)
        known = keys[sample.fitted]
        later = np.isin(cell_keys(sample.schema, candidate, sample.validation()), known).mean()
        return bool(later >= MIN_RECURRENCE * np.isin(keys[sample.held_out], known).mean())


class KeySearch(CrossSearch):
    """The search for the keys of past aggregates: an id, alone or with one or two other columns."""

    def __init__(self, model: AdditiveModel) -> None:
        super().__init__(model)
        self.budget //= 2
        schema = self.sample.schema
        ids = [i for i in possible_ids(schema) if schema.features[i].is_text or self.effects[i].acts_as_category()]
        gains = {place: self._own_gain(place) for place in ids if place not in self.sample.direct}
        self.ids = dict(sorted(gains.items(), key=lambda each: -each[1]))
        """The features that are ids, each with the gain of its own effect, the largest first."""

    def _own_gain(self, place: int) -> float:
        """What the held-out rows gain by the best multiple of the effects that the earlier rows gave its values."""
        effects = self.effects[place].by_code.on_rows()[:, self.sample.held_out].ravel()
        curvature = float(np.square(effects) @ self.held_curvatures) + 1e-12
        return max(0.0, float(effects @ self.held_residuals) + curvature) ** 2 / (2 * curvature * self.loss)

    def keys(self, given: Sequence[Candidate], most: int) -> dict[Candidate, float]:
        """The keys to add to the given ones, with their gains. Single ids take up to a third of the places."""
        single = {(views_of(self.sample.schema, place)[0],): gain for place, gain in self.ids.items()}
        worthy = [key for key, gain in single.items() if gain >= MIN_GAIN / 2 and key not in given]
        picked = {key: single[key] for key in worthy[: -(-most // 3)]}
        return picked | self.pick([], given, most - len(picked))

    def _takes(self, view: View) -> bool:
        return view.scale in (0, NUMBER_BINS["exact"])

    def _first_candidates(self, views: dict[int, list[View]], pairs: Sequence[Sequence[int]]) -> Iterator[Candidate]:
        for place in (place for place in self.ids if place in views):
            for other in (view for feature, own in views.items() if feature != place for view in own):
                yield tuple(sorted((views[place][0], other), key=view_order))
