"""All that a run was asked to do, as its config.yaml holds it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from cluster.config import build, read_config, write_config
from cluster.families.family import FamilyOptions, ModelFamily
from cluster.families.registry import (
    OPTION_GROUPS,
    check_data_kind,
    family_of,
    model_options,
    refuse_further_roles,
    unused_by,
)
from cluster.migrations import run_options
from cluster.options import TrainOptions
from cluster.run_folder import CONFIG_FILE, RunRecord
from data_pipeline.dataset.folder import Dataset, is_dataset
from data_pipeline.dataset.order import default_interleave
from data_pipeline.options import PrepareOptions
from data_pipeline.storage.locations import absolute, is_url, location
from t2g.metrics.definitions import require_metric

FILE_OPTIONS = ("valid", "test", "negatives")
ALTERNATIVES = (("epochs", "max_steps"), ("checkpoint_every", "checkpoint_minutes"))
"""Pairs of options. When a run is resumed, a new value for one of a pair replaces the old values of both."""


def with_absolute_paths(options: PrepareOptions) -> PrepareOptions:
    paths: dict[str, Any] = {name: tuple(map(absolute, getattr(options, name))) for name in FILE_OPTIONS}
    return replace(options, **paths)


def _without(values: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def names_a_dataset(sources: Sequence[str]) -> bool:
    return len(sources) == 1 and is_dataset(location(sources[0]))


@dataclass(frozen=True)
class Configuration:
    """A run's sources, and the options of its preparation, its model and its training."""

    sources: Sequence[str]
    preparing: PrepareOptions
    model: FamilyOptions
    training: TrainOptions

    @classmethod
    def of(cls, sources: Sequence[str], values: Mapping[str, Any]) -> "Configuration":
        """Build a configuration from flags or a file. Options that only other models take are skipped."""
        model = model_options(values)
        family = family_of(model.model)
        paths: dict[str, Any] = {
            name: absolute(getattr(model, name)) for name in family.path_options if getattr(model, name)
        }
        training = build(TrainOptions, _without(values, unused_by(model.model)))
        if not family.uses_gpus:
            training = replace(training, device="cpu")
        preparing = build(PrepareOptions, values)
        refuse_further_roles(model.model, asdict(preparing))
        return cls(sources, preparing, replace(model, **paths), training)

    @property
    def family(self) -> ModelFamily:
        return family_of(self.model.model)

    def named_columns(self) -> tuple[Any, ...]:
        """The values of the model's options that name columns."""
        return tuple(getattr(self.model, name) for name in self.family.column_options)

    def for_table(self, dataset: Dataset, gpus: int = 0) -> "Configuration":
        """This configuration with every default decided. gpus: of the run's first job, over all nodes."""
        check_data_kind(self.model.model, dataset.schema.is_log)
        refuse_further_roles(self.model.model, dataset.options)
        require_metric("--best-by", self.training.best_by, dataset.schema.target)
        model, training = self.family.resolve_defaults(self.model, self.training, dataset, gpus)
        interleave = training.interleave or default_interleave(len(dataset.shards["train"]), is_url(dataset.folder))
        return replace(self, model=model, training=replace(training, interleave=interleave))

    def changed(self, changes: Mapping[str, Any]) -> "Configuration":
        """This configuration, with those of a job's `ResumeOptions` that are given and apply to its model."""
        fixed = unused_by(self.model.model) | {"dataset"}
        if not self.family.uses_gpus:
            fixed.add("device")
        values = _without(changes, fixed)
        for pair in ALTERNATIVES:
            if values.keys() & set(pair):
                values = dict.fromkeys(pair) | values
        return replace(self, training=replace(self.training, **values))

    def save(self, run: Path) -> None:
        values = {"source": list(map(absolute, self.sources))}
        if self.preparing != PrepareOptions(seed=self.preparing.seed):
            values |= asdict(with_absolute_paths(self.preparing))
        values |= asdict(self.model)
        values |= _without(asdict(self.training), unused_by(self.model.model))
        write_config(run / CONFIG_FILE, values)

    @classmethod
    def load(cls, run: Path) -> "Configuration":
        RunRecord.load(run)  # which refuses a folder that holds no run
        values = stored_values(run)
        return cls.of(values.get("source", []), run_options(values))


def stored_values(run: Path) -> dict[str, Any]:
    groups = (PrepareOptions, TrainOptions, *OPTION_GROUPS.values())
    known = {spec.name for group in groups for spec in fields(group)}
    return read_config(run / CONFIG_FILE, known | {"source"})
