"""All that a run was asked to do, as its config.yaml holds it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from cluster.core.options import JobOptions, TrainOptions
from cluster.core.run_folder import CONFIG_FILE, RunRecord
from cluster.core.settings import build, read_config, write_config
from cluster.families.registry import FHIM, OPTIONS, AnyModel, check_kind, model_options, unused_by
from data_pipeline.core.errors import InputError
from data_pipeline.core.options import PrepareOptions
from data_pipeline.dataset.folder import Dataset, is_dataset
from data_pipeline.storage.locations import absolute, location
from fhim.model.losses import loss_name
from fhim.options import FhimOptions
from t2g.items.options import ItemOptions
from t2g.optimization.class_weights import class_weights


def with_absolute_paths(options: PrepareOptions) -> PrepareOptions:
    paths: dict[str, Any] = {x: tuple(map(absolute, getattr(options, x))) for x in ("valid", "test", "negatives")}
    return replace(options, **paths)


@dataclass(frozen=True)
class Configuration:
    sources: Sequence[str]
    preparing: PrepareOptions
    model: AnyModel
    training: TrainOptions

    @classmethod
    def of(cls, sources: Sequence[str], values: Mapping[str, Any]) -> "Configuration":
        """From flags or a file. Options that only other models take are passed over."""
        model = model_options(values)
        training = build(TrainOptions, {name: values[name] for name in values.keys() - unused_by(model.model)})
        if isinstance(model, FhimOptions):
            model, training = (
                replace(model, groups=model.groups and absolute(model.groups)),
                replace(training, device="cpu"),
            )
        return cls(sources, build(PrepareOptions, values), model, training)

    def names_a_dataset(self) -> bool:
        return len(self.sources) == 1 and is_dataset(location(self.sources[0]))

    def for_table(self, dataset: Dataset, gpus: int = 0) -> "Configuration":
        """With every default decided. gpus: of the run's first job, over all nodes."""
        target = dataset.schema.target
        check_kind(self.model, dataset.schema.is_log)
        if isinstance(self.model, ItemOptions):
            return replace(self, training=self.training.for_log(dataset.rows))
        if isinstance(self.model, FhimOptions):
            if target.task == "multiclass":
                raise InputError(
                    f"{FHIM} takes two classes or a number, but {target.name!r} has {len(target.classes)} classes."
                )
            loss_name(self.model.loss, bool(target.classes))
            return self
        class_weights(self.model.class_weight, target)
        model = self.model.for_kernel(self.training.kernel)
        model = model.for_table(dataset.rows["train"], len(dataset.schema.features))
        return replace(self, model=model, training=self.training.for_table(dataset.rows, gpus))

    def changed(self, values: Mapping[str, Any]) -> "Configuration":
        """With those of a job's options that are given. A length in epochs or steps replaces one in the other."""
        fixed = unused_by(self.model.model) | ({"device"} if self.model.model == FHIM else set())
        parsed = build(JobOptions, values := {name: values[name] for name in values.keys() - fixed})
        given = {spec.name: getattr(parsed, spec.name) for spec in fields(JobOptions) if spec.name in values}
        for pair in (("epochs", "max_steps"), ("checkpoint_every", "checkpoint_minutes")):
            if given.keys() & set(pair):
                given = dict.fromkeys(pair) | given
        return replace(self, training=replace(self.training, **given))

    def save(self, run: Path) -> None:
        values = {"source": list(map(absolute, self.sources))}
        if self.preparing != PrepareOptions(seed=self.preparing.seed):
            values |= asdict(with_absolute_paths(self.preparing))
        unused = unused_by(self.model.model)
        training = {name: value for name, value in asdict(self.training).items() if name not in unused}
        write_config(run / CONFIG_FILE, values | asdict(self.model) | training)

    @classmethod
    def load(cls, run: Path) -> "Configuration":
        RunRecord.load(run)  # which refuses a folder that holds no run
        known = {spec.name for group in (PrepareOptions, TrainOptions, *OPTIONS.values()) for spec in fields(group)}
        values = read_config(run / CONFIG_FILE, known | {"source"})
        return cls.of(values.get("source", []), values)
