"""The options of a sweep, the settings that it may try, and the next one to try."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import product
from math import prod
from typing import Any, Literal

from cluster.config import build, split_commas
from cluster.families.registry import FAMILIES, ModelChoice, family_of, ignored_by
from cluster.options import TrainOptions
from data_pipeline.errors import InputError, suggestion
from data_pipeline.options import Options, PrepareOptions, field_name, flag, option
from data_pipeline.storage.locations import absolute
from t2g.metrics.definitions import LOSS, METRICS

Params = dict[str, Any]
GROUPS: dict[str, type[Options]] = {
    spec.name: group
    for group in (TrainOptions, *[family.options for family in reversed(FAMILIES)], ModelChoice)
    for spec in fields(group)
}
PATH_OPTIONS = {name for family in FAMILIES for name in family.path_options}
DEFAULT_TRIALS = 20
MAX_RUNS = 20_000
MAX_DRAWS = 100
"""A search ends once this many draws in a row give settings that have been tried."""


@dataclass(frozen=True, kw_only=True)
class SweepOptions(Options):
    """What a sweep tries, and how it picks the winner. See docs/sweeps.md."""

    grid: tuple[str, ...] = option((), "values to try for a training option (repeatable)", whole="NAME=V1,V2")
    range: tuple[str, ...] = option((), "a range to draw an option from (repeatable)", whole="NAME=LOW..HIGH")
    search: Literal["auto", "grid", "random", "optuna"] = option("auto", "auto is optuna with --range, otherwise grid")
    trials: int | None = option(None, "most trials (default: the whole grid, or 20)", least=1, most=MAX_RUNS)
    minutes: float | None = option(None, "start no trial once the sweep has run this long", least=0)
    asha: bool = option(False, "stop the poorer two thirds of the trials after 12%% of their steps, and again at 36%%")
    metric: str = option(
        "auto",
        "the score that picks the winner; auto is that of --best-by, or else auc, accuracy, r2 or ndcg@10, "
        "weighted if the rows are",
        choices=("auto", *METRICS, LOSS),
    )
    folds: int | None = option(
        None, "cross-validate on all but the test rows; on a log, as a backtest", least=2, most=100
    )
    repeats: int = option(1, "times that the folds are drawn", least=1, most=100)
    concurrent: int | None = option(None, "most trials at once (default: as many as fit; SLURM: one a node)", least=1)
    gpu_share: float = option(1.0, "the share of a GPU that a trial of one worker takes", least=0.01, most=1)
    allocation: int | None = option(None, "SLURM: nodes for the whole sweep (default: --nodes)", least=1, most=10_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.repeats > 1 and not self.folds:
            raise InputError("--repeats goes with --folds.")
        if self.search == "grid" and self.range:
            raise InputError("--range needs --search random or optuna.")

    @property
    def method(self) -> str:
        if self.search != "auto":
            return self.search
        return "optuna" if self.range else "grid"

    @property
    def runs(self) -> int:
        """The number of runs in each trial."""
        return (self.folds or 1) * self.repeats


def typed(name: str, value: Any) -> Any:
    """An option's value, parsed, in the form in which JSON holds it."""
    parsed = getattr(build(GROUPS[name], {name: value}), name)
    if isinstance(parsed, tuple):
        return list(parsed)
    return absolute(parsed) if name in PATH_OPTIONS else parsed


def _named(flag_name: str, texts: Sequence[str], form: str) -> Iterator[tuple[str, str]]:
    for text in texts:
        name, _, values = text.partition("=")
        name = field_name(name)
        if name not in GROUPS and any(name == spec.name for spec in fields(PrepareOptions)):
            raise InputError(f"{flag_name} {name}: the data is prepared once for all trials, so that cannot vary.")
        if name not in GROUPS:
            raise InputError(f"{flag_name}: there is no training option {name!r}. {suggestion(name, GROUPS)}")
        if not values.strip(" ,"):
            raise InputError(f"{flag_name} takes {form}, not {text!r}.")
        yield name, values


class Space:
    """The grid and the ranges of a sweep."""

    def __init__(self, options: SweepOptions, base: Mapping[str, Any]) -> None:
        """Parse and check the grid and the ranges. base: the options that all trials share."""
        self.options = options
        self.grid: dict[str, list[Any]] = {}
        for name, listed in _named("--grid", options.grid, "NAME=V1,V2"):
            for value in (typed(name, text.strip()) for text in split_commas(listed)):
                if value not in self.grid.setdefault(name, []):
                    self.grid[name].append(value)
        self.ranges = {name: _range(name, text) for name, text in _named("--range", options.range, "NAME=LOW..HIGH")}
        in_both = self.grid.keys() & self.ranges.keys()
        if in_both:
            raise InputError(f"{min(in_both)} is given to both --grid and --range.")
        self.models = self.grid.get("model", [build(ModelChoice, base).model])
        if not self.grid and not self.ranges:
            default = family_of(self.models[0]).default_grid(self.models[0])
            self.grid = {name: values for name, values in default.items() if name not in base}
        for name in self.names:
            if all(name in ignored_by(model) for model in self.models):
                raise InputError(f"{flag(name)} has no effect with --model {self.models[0]}, so it cannot be swept.")
        self.size = self._most_trials()
        """The most trials that the sweep will have."""

    def _most_trials(self) -> int:
        options = self.options
        grid_points = prod(len(values) for values in self.grid.values())
        if options.trials:
            trials = options.trials
        elif options.method == "grid":
            trials = grid_points
        elif options.minutes:
            trials = MAX_RUNS // options.runs
        else:
            trials = DEFAULT_TRIALS
        if not self.ranges:
            trials = min(trials, grid_points)
        runs = max(grid_points, trials * options.runs)
        if runs > MAX_RUNS:
            raise InputError(f"that is {runs:,} runs; a sweep takes {MAX_RUNS:,} at most.")
        return trials

    @property
    def names(self) -> list[str]:
        return [*self.grid, *self.ranges]

    def _without_idle(self, params: Params) -> Params:
        idle = ignored_by(params.get("model", self.models[0]))
        return {name: value for name, value in params.items() if name not in idle}

    def corners(self) -> list[Params]:
        """Every point of the grid, with each range at either end."""
        lows = {name: low for name, (low, _) in self.ranges.items()}
        highs = {name: high for name, (_, high) in self.ranges.items()}
        distinct = {}
        for values in product(*self.grid.values()):
            for ends in (lows, highs):
                point = self._without_idle(dict(zip(self.grid, values, strict=True)) | ends)
                distinct[repr(point)] = point
        return list(distinct.values())

    def draw(self, tried: Sequence[tuple[Params, float | None]], seed: int) -> Params | None:
        """New settings, or None if none are found. tried: each with its score if it has one, the higher the better."""
        import optuna
        from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

        # Optuna knows a grid's values by their indices.
        space: dict[str, Any] = {name: CategoricalDistribution(range(len(each))) for name, each in self.grid.items()}
        for name, (low, high) in self.ranges.items():
            kind = IntDistribution if isinstance(low, int) else FloatDistribution
            space[name] = kind(low, high, log=0 < 10 * low <= high)

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed += 1000 * len(tried)
        study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed % 2**32))
        for earlier, score in tried:
            if score is not None and self.options.method == "optuna":
                indices = {name: self.grid[name].index(earlier[name]) for name in self.grid if name in earlier}
                own = {name: space[name] for name in earlier}
                study.add_trial(optuna.trial.create_trial(params=earlier | indices, distributions=own, value=score))
        for draws in range(1, MAX_DRAWS + 1):
            drawn = study.ask(space).params
            params = self._without_idle({name: self._decoded(name, value) for name, value in drawn.items()})
            if all(params != earlier for earlier, _ in tried):
                return params
            study.sampler = optuna.samplers.RandomSampler((seed + draws) % 2**32)  # TPE would repeat itself
        return None

    def _decoded(self, name: str, value: Any) -> Any:
        """A drawn value as the option takes it. A number is rounded to four digits, and kept within its range."""
        if name in self.grid:
            return self.grid[name][value]
        low, high = self.ranges[name]
        return value if isinstance(low, int) else min(high, max(low, float(f"{value:.4g}")))


def _range(name: str, text: str) -> list[Any]:
    ends = [typed(name, end.strip()) for end in text.split("..")] if text.count("..") == 1 else []
    if not ends or type(ends[0]) not in (int, float) or ends[0] >= ends[1]:
        raise InputError(f"--range takes NAME=LOW..HIGH for a number, with LOW under HIGH, not {name}={text}.")
    return ends
