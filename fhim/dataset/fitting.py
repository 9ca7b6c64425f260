"""Fit a dataset: search on as many rows as memory holds, then stream the rest."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from data_pipeline.dataset.folder import Dataset
from fhim.dataset.columns import Columns
from fhim.dataset.model import Model, loss_for
from fhim.dataset.streaming import Stream, refit
from fhim.model.coding import Coding, Form
from fhim.model.losses import logistic, loss_name
from fhim.model.problem import Problem, pose
from fhim.options import FhimOptions
from fhim.solvers.greedy import Penalties, Spread
from fhim.solvers.search import Fold, Search, Step, fold_of, usual_penalties

FEWEST_TO_VALIDATE, FOLDS = 1000, 5


def search_rows(options: FhimOptions, columns: Columns) -> int:
    """A sparse cell costs about three times the memory and the time of a dense one."""
    cells, entries = 24_000_000 if columns.dense else 8_000_000, columns.entries
    return options.search_rows or min(500_000, max(cells // entries, min(20_000, 40_000_000 // entries)))


def above_noise(problem: Problem, penalties: Penalties) -> Penalties:
    """For a sample of the rows that these penalties are meant for."""
    usual = usual_penalties(problem, FhimOptions())
    factors = None if penalties.factors is None else max(penalties.factors, usual.factors or 0)
    return Penalties(max(penalties.linear, usual.linear), factors)


class Fitting:
    def __init__(self, dataset: Dataset, options: FhimOptions, named: dict[str, list[int]], step: Step, threads: int):
        self.options, self.named, self.step, self.rows = options, named, step, dataset.rows["train"]
        self.columns = columns = Columns(dataset.schema, options.levels)
        most = search_rows(options, columns)
        self.streams = self.rows > most
        rows = columns.labelled(dataset.sample("train", most, options.seed))
        coding = Coding.of(rows.X, rows.weights, columns.fields)
        self.problem = problem = pose(
            rows, loss_for(options, dataset.schema), columns.groups(named.values()), coding, threads
        )
        given = options.lambda_linear, options.lambda_factors
        if self.streams:
            raised = above_noise(problem, Penalties(given[0] or 0, given[1]))
            options = replace(
                options, lambda_linear=None if given[0] is None else raised.linear, lambda_factors=raised.factors
            )
        fixed = given[0] is not None and (given[1] is not None or not options.max_rank)
        if fixed or dataset.rows["valid"] >= FEWEST_TO_VALIDATE:
            folds = [Fold(problem, columns.labelled(dataset.sample("valid", most // 2, options.seed)))]
        else:
            # The rows are in random order, so dealing them out by target gives stratified folds.
            turns = np.argsort(np.argsort(rows.targets, kind="stable")) % FOLDS
            folds = [
                fold_of(problem, rows.weights * (turns != i), rows.weights * (turns == i)) for i in np.unique(turns)
            ]
        self.search = Search(problem, folds, options, step)

    def on_sample(self) -> Model:
        self.best = best = self.search.run(self.options.through)
        model = Model(self.options, self.columns, self.named, self.problem.coding, best.penalties, best.fit)
        classes = bool(self.columns.schema.target.classes)
        if classes and loss_name(self.options.loss, classes) != "logistic":
            model = replace(model, calibration=calibration(best.scores, self.search.targets, self.search.weights))
        return model

    def on_all_rows(self, model: Model, total: Callable[[Form], np.ndarray]) -> Model:
        """A chosen penalty falls with the noise, as the root of the rows."""
        options, problem, chosen = self.options, self.problem, model.penalties
        fade = (len(problem.rows.targets) / self.rows) ** 0.5
        linear = fade * chosen.linear if options.lambda_linear is None else options.lambda_linear
        factors = chosen.factors and (
            fade * chosen.factors if options.lambda_factors is None else options.lambda_factors
        )
        stream, penalties = Stream(problem.loss, problem.coding, problem.groups, total), Penalties(linear, factors)
        spread = Spread.of(problem, model.fit, self.rows)
        fit = refit(stream, model.fit, penalties, spread, options, self.best.reweighted, self.step)
        return replace(model, penalties=penalties, fit=fit)


def calibration(scores: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Platt's scaling on held-out scores. A slight penalty keeps it finite where they separate the classes."""

    def objective(line: np.ndarray) -> tuple[float, np.ndarray]:
        (losses, slopes), away = logistic(line[0] * scores + line[1], targets), (line - [1, 0]) / len(scores)
        gradient = np.array([(slopes * scores) @ weights, slopes @ weights]) + away
        return losses @ weights + away @ (line - [1, 0]) / 2, gradient

    slope, offset = minimize(objective, [1.0, 0.0], jac=True).x
    return max(float(slope), 1e-3), float(offset)
