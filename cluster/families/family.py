"""The interface between the commands and a kind of model. This module imports neither torch nor Polars."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from cluster.options import TrainOptions
from cluster.scoring.trained import TrainedModel
from cluster.worker.task import TrainingTask
from data_pipeline.dataset.folder import Dataset, shipped
from data_pipeline.errors import InputError

if TYPE_CHECKING:
    import torch


class FamilyOptions(Protocol):
    """The options of any family: a frozen `Options` dataclass whose field `model` holds the model's name."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def model(self) -> str: ...


OwnOptions = TypeVar("OwnOptions", bound=FamilyOptions)


class PathPosition(NamedTuple):
    """A trial's place on a path of fits, each of which starts from the one before."""

    path: Hashable
    """The path's key, which is equal for all its trials."""
    position: float
    """The trials of a path run from the lowest position to the highest."""
    options: FamilyOptions
    """The trial's options, with all that `t2g train` needs to repeat the fit on its own."""


class ModelFamily(ABC, Generic[OwnOptions]):
    """How one kind of model is configured, trained, loaded, swept and described.

    `t2g --help` imports every family, so a family imports torch only inside `load_trainer` and `load`.
    """

    title: str
    """The heading of its options in `--help`."""
    models: tuple[str, ...]
    """The names that `--model` takes."""
    options: type[OwnOptions]

    trains_on_logs = False
    """Whether it takes a log of users and items instead of a table."""
    takes_further_roles = False
    """Whether it takes several targets, an exposure, an offset and sequences."""
    uses_gpus = True
    has_schedule = True
    """Whether it takes a planned number of steps. Only then do `--epochs` and the like apply, and can ASHA pause it."""
    path_options: tuple[str, ...] = ()
    """The options that name a file. A run stores them as absolute paths."""
    column_options: tuple[str, ...] = ()
    """The options that name columns. If one is given, `check_columns` is called before any data is prepared."""

    def takes(self, model: str) -> bool:
        """Whether `--model` may have this value."""
        return model in self.models

    def require_model(self, model: str) -> None:
        """Refuse a model whose code may not be imported, or cannot be, before any worker starts."""

    retunable_options: tuple[str, ...] = ()
    """The options that may differ from those of the run that `--init` names. With none, the family has no `--init`."""

    def for_retraining(self, options: OwnOptions) -> OwnOptions:
        """The options that a run from scratch hands down to one that starts from it."""
        return options

    def training_rows(self, options: OwnOptions, dataset: Dataset) -> int:
        """The rows of an epoch."""
        return dataset.rows["train"]

    def resolve_defaults(
        self, options: OwnOptions, training: TrainOptions, dataset: Dataset, gpus: int
    ) -> tuple[OwnOptions, TrainOptions]:
        """Decide the defaults that follow the data, and refuse data that the model cannot take."""
        if self.has_schedule:
            training = training.for_table(dataset.rows, gpus)
        return options, training

    def idle_options(self, model: str) -> set[str]:
        """The options that a run of this model stores and does not use."""
        return {"kernel", "embeddings", "refit"}

    def warn_of_combinations(self, given: Mapping[str, Any]) -> None:
        """Warn of each given option that another one turns off."""

    def check_columns(self, options: OwnOptions, columns: list[str]) -> None:
        """Refuse options that do not fit the table's columns."""

    def set_up_run(self, run: Path, options: OwnOptions, dataset: Dataset) -> None:
        """Write the files that the family needs into a new run folder."""

    @abstractmethod
    def load_trainer(self) -> Callable[[TrainingTask], None]:
        """Import and return the function that each worker calls. `TrainingTask` says what it has to do.

        Workers may be forked after this call, so it must start no thread and compute nothing.
        """

    @abstractmethod
    def load(self, run: Path, device: "torch.device") -> TrainedModel:
        """The run's best model, which evaluates, predicts, explains and exports."""

    def load_shipped(self, run: Path, device: "torch.device") -> TrainedModel:
        """The model that predicts new rows: that of the last pass, or else the best one."""
        model = self.load(shipped(run), device)
        model.home = run
        return model

    def load_estimator(self, run: Path) -> Any:
        """The run's model as an object that predicts from data in memory, for `cluster.load`."""
        raise InputError(f"the model of {run} has no form as a Python object. Use cluster.predict.")

    def default_grid(self, model: str) -> dict[str, list[Any]]:
        """What `t2g sweep` tries when it is given neither `--grid` nor `--range`."""
        return {}

    def warm_start(self, options: OwnOptions, grid: Mapping[str, Sequence[Any]]) -> PathPosition | None:
        """A trial's position on a path of warm starts, or None if it cannot start from another trial of the grid."""
        return None

    def kept(self, run: Path) -> dict[str, Any] | None:
        """For a model that selects: its `groups` and `pairs`, and the numbers of its `factors` and `candidates`."""
        return None

    def top_pairs(self, run: Path, most: int) -> list[tuple[str, str]]:
        """The pairs that a finished run relies on most, which a sweep's report compares between trials."""
        kept = self.kept(run)
        return kept["pairs"][:most] if kept else []

    def describe_fit(self, fit: Mapping[str, Any]) -> str:
        """A line for people about `RunRecord.fit`, if the family sets that."""
        return f"finished with {dict(fit)}"

    def describe_explanation(self, explanation: Mapping[str, Any]) -> str:
        """The result of `t2g explain`, as text for people."""
        return f"report in {explanation['report']}"
