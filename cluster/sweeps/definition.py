"""What a sweep was asked to do, checked before anything starts, and against what its folder has done so far."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from cluster.config import build
from cluster.families.registry import SCHEDULE_OPTIONS, check_data_kind, family_of, warn_of_ignored
from cluster.launch.plan import LaunchOptions
from cluster.migrations import unstored_options
from cluster.options import JobOptions
from cluster.run_folder import CONFIG_FILE
from cluster.runs.configuration import Configuration, names_a_dataset, stored_values, with_absolute_paths
from cluster.runs.opening import refuse_other_preparation
from cluster.runs.sweep_record import SWEEP_FILE, SweepRecord, trial_runs
from cluster.runs.tracking import TrackingOptions
from cluster.sweeps.space import GROUPS, Params, Space, SweepOptions, typed
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.schema import Split
from data_pipeline.errors import InputError
from data_pipeline.options import DatasetOptions, PrepareOptions, flag
from data_pipeline.storage.atomic import refuse_used
from data_pipeline.storage.locations import absolute, names_in

CHANGEABLE = {spec.name for spec in fields(JobOptions)} - set(SCHEDULE_OPTIONS)


class Definition:
    """A sweep's sources and options. Making one raises for any setting that no trial could take."""

    def __init__(self, sources: Sequence[str], values: Mapping[str, Any]) -> None:
        values = dict(values)
        self.launching = LaunchOptions.of(values, for_sweep=True)
        self.tracking = build(TrackingOptions, values)
        self.sources = [absolute(source) for source in sources]
        self.options = build(SweepOptions, values)
        self.base = {name: typed(name, value) for name, value in values.items() if name in GROUPS}
        """The training options that all trials share."""
        self.earlier_defaults: dict[str, Any] = {}
        self.preparing = with_absolute_paths(build(PrepareOptions, values))
        self.space = Space(self.options, self.base)
        warn_of_ignored(self.space.models, self.base)
        self.corners = [self.configuration(params, self.sources[0]) for params in self.space.corners()]
        """The configuration at each point of the grid, with each range at either end."""
        self.most_workers = max(config.training.workers for config in self.corners)
        """The most workers that a trial has on each of its nodes."""
        self.given = Dataset(self.sources[0], self.corners[0].training) if names_a_dataset(self.sources) else None
        """The dataset, if the source is one."""

        is_log = self.given.schema.is_log if self.given else bool(self.preparing.user)
        for config in self.corners:
            check_data_kind(config.model.model, is_log)
            config.family.require_model(config.model.model)
        if is_log and self.options.folds:
            raise InputError("--folds is for a table. A log has one validation item for each user.")
        if self.given:
            refuse_other_preparation(self.given, self.preparing)
        if self.options.folds:
            self.fold_source(0)  # which raises for a split that cannot have folds

    def configuration(self, params: Params, dataset: str | Path) -> Configuration:
        return Configuration.of([absolute(dataset)], self.earlier_defaults | self.base | params)

    def fold_source(self, fold: int, split: Split | None = None) -> tuple[list[str], PrepareOptions]:
        """A fold's source files and options. Preparing from those lets its encoder see its own training rows alone.

        split: that of the whole dataset, whose test rows each fold has to have.
        """
        sources = self.sources
        options = asdict(self.preparing)
        if self.given:
            options = {name: tuple(x) if isinstance(x, list) else x for name, x in self.given.options.items()}
            sources = list(options.pop("source"))
        if split and split["kind"] in ("random", "stratified"):
            options["split"] = split["kind"]
        assert self.options.folds
        repeat, index = divmod(fold, self.options.folds)
        return sources, replace(DatasetOptions(**options), fold=(index, self.options.folds, repeat))

    def check_sources(self, folder: Path) -> None:
        """Raise what the first lines of the source files show."""
        from data_pipeline.preparation.pipeline import check_sources

        if self.given and self.options.folds:
            sources, options = self.fold_source(0)
            try:
                check_sources(sources, folder, options)
            except InputError as error:
                raise InputError(f"--folds needs the dataset's source files: {error} Name them instead.") from None
        columns = self.given.schema.columns if self.given else check_sources(self.sources, folder, self.preparing)
        distinct = {(config.model.model, config.named_columns()): config for config in self.corners}
        for config in distinct.values():
            config.family.check_columns(config.model, columns)

    def _is_default(self, name: str, value: Any) -> bool:
        groups = (family_of(model).options for model in self.space.models)
        group = next((each for each in groups if name != "model" and hasattr(each, name)), GROUPS[name])
        return value == getattr(group, name)

    def _fixed(self) -> dict[str, Any]:
        """The options that cannot change while the sweep is resumed, as JSON holds them."""
        fixed = {}
        for name, value in self.base.items():
            may_vary = name in CHANGEABLE or name in self.space.names
            if not may_vary and not self._is_default(name, value):
                fixed[name] = value
        for name, value in asdict(self.preparing).items():
            if value != getattr(PrepareOptions, name):
                fixed[name] = value
        fixed |= {name: getattr(self.options, name) for name in ("asha", "metric", "folds", "repeats")}
        fixed |= {"search": self.options.method, "range": self.space.ranges, "source": self.sources}
        return json.loads(json.dumps(fixed))

    def record(self, folder: Path) -> SweepRecord:
        """The record to run on: a new one, or the folder's own if this is the same sweep, whose grid may have grown."""
        if SWEEP_FILE not in names_in(folder):
            refuse_used(folder)
            return SweepRecord(fixed=self._fixed(), grid=self.space.grid)
        record = SweepRecord.load(folder)
        self._refuse_other_sweep(folder, record)
        record = replace(record, grid=self.space.grid, state="running", error=None)
        # Trials that start now have to compare with those that an earlier release trained.
        first_run = record.trials and trial_runs(folder, record.trials[0])[0]
        if first_run and (first_run / CONFIG_FILE).exists():
            self.earlier_defaults = unstored_options(stored_values(first_run))
        return record

    def _refuse_other_sweep(self, folder: Path, record: SweepRecord) -> None:
        advice = "so its trials would not compare. Choose another --out."
        grid = self.space.grid
        if grid.keys() != record.grid.keys():
            raise InputError(f"{folder} sweeps a grid over {', '.join(record.grid) or 'nothing'}, {advice}")
        fixed = self._fixed()
        for name in sorted(fixed.keys() | record.fixed.keys()):
            old = record.fixed.get(name, "at its default")
            new = fixed.get(name, "at its default")
            if old != new:
                option = "source" if name == "source" else flag(name)
                raise InputError(f"{folder} was begun with {option} {old}, not {new}, {advice}")
        for name, values in record.grid.items():
            removed = [value for value in values if value not in grid[name]]
            if removed:
                raise InputError(f"{folder} has {name}={removed[0]} in its grid. Values can be added, but not removed.")
