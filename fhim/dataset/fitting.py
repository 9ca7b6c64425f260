"""Fit Group FHIM on a dataset's rows, in memory or streamed from its shards."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import minimize

from data_pipeline.dataset.folder import Dataset
from fhim.dataset.stored_model import Columns, Model, loss_for
from fhim.model.coding import Coding, Form, Sums
from fhim.model.fit import Fit, logistic, multinomial
from fhim.model.problem import Problem, RowBlock, pose
from fhim.options import FhimOptions
from fhim.solvers.greedy import NoiseLevel, Penalties, gated_thresholds, reweighted_thresholds
from fhim.solvers.proximal import descend
from fhim.solvers.search import Fold, Search, Step, fold_of, usual_penalties

BLOCK_CELLS = 1 << 20
GRID = 2.0**-42
"""A row range's sums are rounded to multiples of this. They then add up exactly, in any order and on any workers."""
ITERATIONS_IN_A_STEP = 20
MIN_TO_VALIDATE = 1000
"""The fewest validation rows that choose the penalties. With fewer, cross-validation does."""
FOLDS = 5


def streamed_sums(dataset: Dataset, options: FhimOptions, form: Form, rank: int, workers: int, threads: int) -> Sums:
    """One worker's terms of the sums over the training rows, from a run of neighbouring row ranges."""
    columns = Columns(dataset.schema, options.levels)
    loss = loss_for(options, dataset.schema)
    length = max(1, BLOCK_CELLS // columns.entries)
    ranges = [
        (number, slice(start, start + length))
        for number, shard in enumerate(dataset.shards["train"])
        for start in range(0, shard.rows, length)
    ]
    own = ranges[len(ranges) * rank // workers : len(ranges) * (rank + 1) // workers]

    def sums_of(row_range: tuple[int, slice]) -> Sums:
        return RowBlock(columns.labelled(dataset.map("train", *row_range)), loss).sums(form)

    totals = Sums.zeros(form)
    with ThreadPoolExecutor(threads) as pool:
        for sums in pool.map(sums_of, own):
            for total, part in zip(totals, sums, strict=True):
                total += np.rint(part / (dataset.rows["train"] * GRID)) * GRID
    return totals


def search_rows(options: FhimOptions, columns: Columns) -> int:
    """The rows to hold in memory. A sparse cell costs about three times the memory and the time of a dense one."""
    if options.search_rows:
        return options.search_rows
    cells = 24_000_000 if columns.dense else 8_000_000
    least_for_wide_tables = min(20_000, 40_000_000 // columns.entries)
    return min(500_000, max(cells // columns.entries, least_for_wide_tables))


def above_noise(problem: Problem, penalties: Penalties) -> Penalties:
    """Raise penalties that are meant for many rows to the noise of a sample of them."""
    usual = usual_penalties(problem, FhimOptions())
    factors = None if penalties.factors is None else max(penalties.factors, usual.factors or 0)
    return Penalties(max(penalties.linear, usual.linear), factors)


class Fitting:
    """One fit of a dataset: `on_sample`, and then `on_all_rows` if it `streams`."""

    def __init__(self, dataset: Dataset, options: FhimOptions, named: dict[str, list[int]], step: Step, threads: int):
        self.options = options
        self.named = named
        self.step = step
        self.rows = dataset.rows["train"]
        self.columns = Columns(dataset.schema, options.levels)
        sample_size = search_rows(options, self.columns)
        self.streams = self.rows > sample_size

        sample = self.columns.labelled(dataset.sample("train", sample_size, options.seed))
        coding = Coding.of(sample.X, sample.weights, self.columns.fields)
        groups = self.columns.groups(named.values())
        self.problem = pose(sample, loss_for(options, dataset.schema), groups, coding, threads)

        if options.fixes_penalties or dataset.rows["valid"] >= MIN_TO_VALIDATE:
            validation = self.columns.labelled(dataset.sample("valid", sample_size // 2, options.seed))
            folds = [Fold(self.problem, validation)]
        else:
            # The rows are in random order, so dealing them out by target gives stratified folds.
            fold_of_row = np.argsort(np.argsort(sample.targets, kind="stable")) % FOLDS
            masks = [fold_of_row == fold for fold in np.unique(fold_of_row)]
            folds = [fold_of(self.problem, sample.weights, ~is_held, is_held) for is_held in masks]
        if self.streams:
            raised = above_noise(self.problem, Penalties(options.lambda_linear or 0, options.lambda_factors))
            linear = None if options.lambda_linear is None else raised.linear
            options = replace(options, lambda_linear=linear, lambda_factors=raised.factors)
        self.search = Search(self.problem, folds, options, step)

    def on_sample(self) -> Model:
        self.best = self.search.run(self.options.through)
        model = Model(self.options, self.columns, self.named, self.problem.coding, self.best.penalties, self.best.fit)
        if self.columns.schema.target.classes and self.options.loss not in ("auto", "logistic"):
            return replace(model, calibration=calibration(self.best.scores, self.search.targets, self.search.weights))
        return model

    def on_all_rows(self, model: Model, sums: Callable[[Form], Sums], rows: int, stage: str = "") -> Model:
        """Minimise equation 4.5 on all rows, from `model`. Any group may come or go, but no factor is added.

        sums: gives the total of every worker's `streamed_sums`, over so many rows.
        stage: it tells the steps of one such fit from those of another.
        """
        problem = self.problem
        stream = replace(problem, count=rows, sums=sums)
        # A chosen penalty falls with the noise, as the root of the number of rows. A given one stays.
        penalties = self.best.penalties.times((len(problem.rows.targets) / rows) ** 0.5).unless_given(self.options)
        limits = penalties.limits(self.options)
        noise = NoiseLevel.of(problem, model.fit, rows)
        reweights = self.options.reweightings

        def work(fit: Fit, thresholds: np.ndarray, iterations: int) -> list[Fit]:
            return [descend(stream, fit, thresholds, limits._replace(iterations=iterations))[0]]

        fit = model.fit
        converged = True
        for reweighting in range(1 + reweights if self.best.reweighted else 1):
            if reweighting:
                thresholds = reweighted_thresholds(problem, fit, penalties, noise)
            else:
                thresholds = penalties.thresholds(problem, fit.rank)
            for taken in range(0, limits.iterations, ITERATIONS_IN_A_STEP):
                if reweights and not reweighting:
                    thresholds = gated_thresholds(problem, penalties, noise, fit)
                iterations = min(ITERATIONS_IN_A_STEP, limits.iterations - taken)
                (fit,) = self.step(f"{stage}stream{reweighting}.{taken}", partial(work, fit, thresholds, iterations))
                if fit.converged:
                    break
            converged = converged and fit.converged
            fit = fit.pruned()
        return replace(model, penalties=penalties, fit=replace(fit, converged=converged))


def calibration(scores: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> tuple[float, Any]:
    """Platt's scaling on held-out scores: a slope, and an offset for each output.

    A slight penalty keeps it finite where they separate the classes.
    """
    has_many_classes = scores.ndim > 1
    loss = multinomial if has_many_classes else logistic
    identity = np.r_[1.0, np.zeros(scores.shape[1:])]

    def objective(line: np.ndarray) -> tuple[float, np.ndarray]:
        losses, slopes = loss(line[0] * scores + line[1:], targets)
        from_identity = line - identity
        penalty_gradient = from_identity / len(scores)
        gradient = np.r_[np.sum(weights @ (slopes * scores)), weights @ slopes] + penalty_gradient
        return losses @ weights + penalty_gradient @ from_identity / 2, gradient

    slope, *offsets = minimize(objective, identity, jac=True).x.tolist()
    return max(slope, 1e-3), offsets if has_many_classes else offsets[0]
