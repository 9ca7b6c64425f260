"""A run folder: the names of its files, and the record of how the run stands."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from data_pipeline.errors import InputError
from data_pipeline.storage import read_record, write_record

VERSION = 1
RUN_FILE = "run.json"
CONFIG_FILE = "config.yaml"
MODEL_FILE = "model.npz"
METRICS_FILE = "metrics.csv"
GRAPH_FILE = "graph.csv"
TEST_PREDICTIONS_FILE = "test_predictions.csv"
TENSORBOARD_FOLDER = "tensorboard"
DATASET_FOLDER = "dataset"


@dataclass(kw_only=True)
class RunRecord:
    dataset: str
    """An absolute path, or one within the run folder."""
    fingerprint: str
    state: Literal["running", "stopped", "failed", "finished"] = "running"
    step: int = 0
    checkpoint_step: int | None = None
    """The step of the newest state that the folder holds."""
    best_step: int | None = None
    rows_per_second: float = 0.0
    """Of training steps over all workers, loading included. Start-up and validation are left out."""
    seconds: float = 0.0
    """Since the first step, validation included."""
    workers: int = 1
    device: str = "cpu"
    precision: str | None = None
    valid: dict[str, Any] | None = None
    """The best model's scores."""
    test: dict[str, Any] | None = None
    error: str | None = None

    def save(self, folder: Path) -> None:
        write_record(folder / RUN_FILE, "run", VERSION, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "RunRecord":
        if not folder.exists():
            raise InputError(f"{folder}: no such run folder.")
        try:
            return cls(**read_record(folder / RUN_FILE, "run", VERSION))
        except TypeError as error:
            raise InputError(f"{folder / RUN_FILE} is damaged: {error}") from None
