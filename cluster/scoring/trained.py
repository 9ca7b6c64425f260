"""The interface between the commands and a run's best model. This module imports neither torch nor Polars."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cluster.options import EvaluateOptions, ExplainOptions, PredictOptions
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.schema import Schema
from data_pipeline.errors import InputError
from data_pipeline.options import Options, ReadOptions, flag
from data_pipeline.progress import warn

MODEL_SPECIFIC_OPTIONS = ("error_rate", "neighbours", "resamples", "group_by", "dataset", "names", "of_target")
"""The options of `t2g explain` that only some models use."""


def refuse_log_options(options: Options, *names: str) -> None:
    for name in names:
        if getattr(options, name):
            raise InputError(f"{flag(name)} is for a run of fism or nais, and this run is on a table.")


@dataclass(frozen=True)
class ExplainRequest:
    """What `t2g explain` asks of a model."""

    options: ExplainOptions
    reading: ReadOptions
    staging: Path
    """A folder for any further files. They reach the run folder together with the report."""
    find_dataset: Callable[[], Dataset]
    """A function that returns the run's dataset, or refuses if that is gone."""
    others: Sequence[Mapping[str, Any]] = ()
    """The results for other runs on the same table, by which a pair's stability is judged."""

    def warn_of_all_but(self, *used: str) -> None:
        """Warn of each model-specific option that was given and is not among those `used`."""
        for name in MODEL_SPECIFIC_OPTIONS:
            if name not in used and getattr(self.options, name) != getattr(ExplainOptions, name):
                warn(f"{flag(name)} has no effect on this run's model.")


class ModelExplanation(NamedTuple):
    """What a model answers to `t2g explain`."""

    result: dict[str, Any]
    """What `--json` prints. It has at least `pairs`."""
    page: str
    """The report, as HTML."""


class Resampled(NamedTuple):
    """A model's scores on some rows, and on those rows less each of some random blocks. The rows decide the blocks."""

    scores: dict[str, Any]
    without_block: list[dict[str, Any]]
    rows: int
    digest: str
    """A hash of the rows, which is equal for the same rows."""


class TrainedModel(ABC):
    """A run's best model, loaded on a device. For a model of a table, start from `TableModel`."""

    def __init__(self, run: Path) -> None:
        self.run = run
        """The folder of the model and its encoder."""
        self.home = run
        """The run folder. For the model of a last pass, `run` lies within it."""
        self.schema = Schema.load(run)

    @abstractmethod
    def write_test_predictions(self, dataset: Dataset) -> dict[str, Any]:
        """Write test_predictions.csv into the run folder, and return the test scores."""

    def write_extra_files(self, dataset: Dataset) -> None:  # noqa: B027 (a model may have none)
        """Write any other file that a finished run has beside its model."""

    @abstractmethod
    def evaluate(
        self, source: Dataset | Sequence[str], reading: ReadOptions, options: EvaluateOptions
    ) -> dict[str, Any]:
        """The scores on a dataset's test split, or on labelled files."""

    @abstractmethod
    def predict(self, sources: Sequence[str], out: Path, reading: ReadOptions, options: PredictOptions) -> int:
        """Write the predictions to `out`, and return the number of rows written."""

    def resample(
        self, source: Dataset | Sequence[str], reading: ReadOptions, options: EvaluateOptions, weighted: bool
    ) -> Resampled:
        """What `t2g compare` needs of the rows that `evaluate` scores. weighted: whether any weights count."""
        raise InputError(f"the model of {self.run} cannot be compared.")

    def load_reference(self, find_dataset: Callable[[], Dataset]) -> None:
        """Load the reference rows, before a `predict` that asks for reasons."""
        raise InputError(f"--reasons is for a run on a table, and {self.run} has no columns to give as reasons.")

    def explain(self, request: ExplainRequest) -> ModelExplanation:
        raise InputError(f"the model of {self.run} has no explanation.")

    def export(self, folder: Path) -> None:
        """Write the files of `t2g export` into an empty folder."""
        raise InputError(f"the model of {self.run} cannot be exported.")
