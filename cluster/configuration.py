"""All that a run was asked to do, as its config.yaml holds it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from cluster.options import JobOptions, TrainOptions
from cluster.run_folder import CONFIG_FILE
from cluster.settings import build, read_config, write_config
from data_pipeline.dataset import Dataset, is_dataset
from data_pipeline.locations import absolute, location
from data_pipeline.options import PrepareOptions
from t2g.class_weights import class_weights
from t2g.options import ModelOptions


def with_absolute_paths(options: PrepareOptions) -> PrepareOptions:
    return replace(options, valid=tuple(map(absolute, options.valid)), test=tuple(map(absolute, options.test)))


@dataclass(frozen=True)
class Configuration:
    sources: Sequence[str]
    preparing: PrepareOptions
    model: ModelOptions
    training: TrainOptions

    def names_a_dataset(self) -> bool:
        return len(self.sources) == 1 and is_dataset(location(self.sources[0]))

    def for_table(self, dataset: Dataset) -> "Configuration":
        """With every default decided."""
        class_weights(self.model.class_weight, dataset.schema.target)
        model = self.model.for_table(dataset.rows["train"], len(dataset.schema.features))
        return replace(self, model=model, training=self.training.for_table(dataset.rows))

    def changed(self, values: Mapping[str, Any]) -> "Configuration":
        """With those of a job's options that are given. A length in epochs or steps replaces one in the other."""
        parsed = build(JobOptions, values)
        given = {spec.name: getattr(parsed, spec.name) for spec in fields(JobOptions) if spec.name in values}
        for pair in (("epochs", "max_steps"), ("checkpoint_every", "checkpoint_minutes")):
            if given.keys() & set(pair):
                given = dict.fromkeys(pair) | given
        return replace(self, training=replace(self.training, **given))

    def save(self, run: Path) -> None:
        values = {"source": list(map(absolute, self.sources))}
        if self.preparing != PrepareOptions(seed=self.preparing.seed):
            values |= asdict(with_absolute_paths(self.preparing))
        write_config(run / CONFIG_FILE, values | asdict(self.model) | asdict(self.training))

    @classmethod
    def load(cls, run: Path) -> "Configuration":
        known = {spec.name for group in (PrepareOptions, ModelOptions, TrainOptions) for spec in fields(group)}
        values = read_config(run / CONFIG_FILE, known | {"source"})
        groups = build(PrepareOptions, values), build(ModelOptions, values), build(TrainOptions, values)
        return cls(values.get("source", []), *groups)
