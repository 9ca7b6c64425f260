"""The settings that a sweep may try, and the next one to try."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import product
from math import prod
from typing import Any

from cluster.core.options import TrainOptions
from cluster.core.settings import build, split_commas
from cluster.families.registry import FAMILIES, ModelChoice, family_of, ignored_by, unused_by
from cluster.sweep.options import MOST_RUNS, SweepOptions
from data_pipeline.core.errors import InputError, suggestion
from data_pipeline.core.options import Options, PrepareOptions, field_name, flag
from data_pipeline.storage.locations import absolute

Params = dict[str, Any]
GROUPS: dict[str, type[Options]] = {
    spec.name: group
    for group in (TrainOptions, *[family.options for family in reversed(FAMILIES)], ModelChoice)
    for spec in fields(group)
}
GRAPH_ONLY = {"lambda1", "lambda2", "lambda3", "graph", "reward", "graphs", "links"}
PATH_OPTIONS = {name for family in FAMILIES for name in family.path_options}
USUAL_TRIALS = 20


def typed(name: str, value: Any) -> Any:
    """As JSON holds it."""
    parsed = getattr(build(GROUPS[name], {name: value}), name)
    return list(parsed) if isinstance(parsed, tuple) else absolute(parsed) if name in PATH_OPTIONS else parsed


def _named(option: str, texts: Sequence[str], form: str) -> Iterator[tuple[str, str]]:
    for text in texts:
        name, _, values = text.partition("=")
        name = field_name(name)
        if name not in GROUPS and any(name == spec.name for spec in fields(PrepareOptions)):
            raise InputError(f"{option} {name}: the data is prepared once for all trials, so that cannot vary.")
        if name not in GROUPS:
            raise InputError(f"{option}: there is no training option {name!r}. {suggestion(name, GROUPS)}")
        if not values.strip(" ,"):
            raise InputError(f"{option} takes {form}, not {text!r}.")
        yield name, values


def _idle(model: str) -> set[str]:
    return unused_by(model) | (ignored_by(model) & GRAPH_ONLY)


class Space:
    def __init__(self, options: SweepOptions, base: Mapping[str, Any]) -> None:
        """base: the options that all trials share."""
        self.options, self.base = options, base
        self.grid: dict[str, list[Any]] = {}
        for name, text in _named("--grid", options.grid, "NAME=V1,V2"):
            for value in (typed(name, each.strip()) for each in split_commas(text)):
                if value not in self.grid.setdefault(name, []):
                    self.grid[name].append(value)
        self.ranges = {name: _range(name, text) for name, text in _named("--range", options.range, "NAME=LOW..HIGH")}
        if both := self.grid.keys() & self.ranges.keys():
            raise InputError(f"{min(both)} is given to both --grid and --range.")
        self.models = self.grid.get("model", [build(ModelChoice, base).model])
        if not self.grid and not self.ranges:
            usual = family_of(self.models[0]).default_grid(self.models[0])
            self.grid = {name: values for name, values in usual.items() if name not in base}
        for name in self.names:
            if all(name in _idle(model) for model in self.models):
                raise InputError(f"{flag(name)} has no effect with --model {self.models[0]}, so it cannot be swept.")
        size = prod(map(len, self.grid.values()))
        limited = options.trials or (
            size if options.method == "grid" else MOST_RUNS // options.runs if options.minutes else USUAL_TRIALS
        )
        self.size = limited if self.ranges else min(limited, size)
        if self.size * options.runs > MOST_RUNS or size > MOST_RUNS:
            raise InputError(
                f"that is {max(size, self.size * options.runs):,} runs; a sweep takes {MOST_RUNS:,} at most."
            )

    @property
    def names(self) -> list[str]:
        return [*self.grid, *self.ranges]

    def _used(self, params: Params) -> Params:
        idle = _idle(params.get("model", self.models[0]))
        return {name: value for name, value in params.items() if name not in idle}

    def corners(self) -> list[Params]:
        """Every point of the grid, with each range at either end."""
        ends = [{name: span[end] for name, span in self.ranges.items()} for end in range(1 + bool(self.ranges))]
        points = (
            dict(zip(self.grid, values, strict=True)) | end for values in product(*self.grid.values()) for end in ends
        )
        return list({repr(point): point for point in map(self._used, points)}.values())

    def draw(self, tried: Sequence[tuple[Params, float | None]], seed: int) -> Params | None:
        """tried: with each one's score if it has one, the higher the better. None if nothing new is found."""
        import optuna
        from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        shapes: dict[str, BaseDistribution] = {
            x: CategoricalDistribution(range(len(own))) for x, own in self.grid.items()
        }
        for name, (low, high) in self.ranges.items():
            kind = IntDistribution if isinstance(low, int) else FloatDistribution
            shapes[name] = kind(low, high, log=0 < 10 * low <= high)
        scored = [(params, score) for params, score in tried if score is not None and self.options.method == "optuna"]
        for attempt in range(100):
            own = (seed + 1000 * len(tried) + attempt) % 2**32
            sampler = optuna.samplers.RandomSampler(own) if attempt else optuna.samplers.TPESampler(seed=own)
            study = optuna.create_study(direction="maximize", sampler=sampler)
            for params, score in [] if attempt else scored:
                places = {x: self.grid[x].index(value) if x in self.grid else value for x, value in params.items()}
                study.add_trial(
                    optuna.trial.create_trial(params=places, distributions={x: shapes[x] for x in places}, value=score)
                )
            drawn = study.ask(shapes).params
            params = self._used(
                {x: self.grid[x][value] if x in self.grid else self._rounded(x, value) for x, value in drawn.items()}
            )
            if all(params != earlier for earlier, _ in tried):
                return params
        return None

    def _rounded(self, name: str, value: Any) -> Any:
        low, high = self.ranges[name]
        return value if isinstance(low, int) else min(high, max(low, float(f"{value:.4g}")))


def _range(name: str, text: str) -> list[Any]:
    ends = [typed(name, end.strip()) for end in text.split("..")] if text.count("..") == 1 else []
    if not ends or type(ends[0]) not in (int, float) or ends[0] >= ends[1]:
        raise InputError(f"--range takes NAME=LOW..HIGH for a number, with LOW under HIGH, not {name}={text}.")
    return ends
