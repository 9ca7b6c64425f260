"""A run folder: the names of its files, and the record of how the run stands."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any, Literal

from data_pipeline.dataset.schema import Split
from data_pipeline.errors import InputError
from data_pipeline.storage.atomic import read_record, write_record

VERSION = 4
"""The format of run.json. Version 2 adds `kernel` and `embeddings`, 3 `split` and `refit_rows`, and 4 `stages`."""
GROUPS_VERSION = 1
RUN_FILE = "run.json"
CONFIG_FILE = "config.yaml"
METRICS_FILE = "metrics.csv"
GRAPH_FILE = "graph.csv"
GROUPS_FILE = "groups.json"
COMMUNITIES_FILE = "communities.gmt"
INTERACTIONS_FILE = "interactions.csv"
NEIGHBOURS_FILE = "neighbours.csv"
REPORT_FILE = "report.html"
TEST_PREDICTIONS_FILE = "test_predictions.csv"
TENSORBOARD_FOLDER = "tensorboard"
DATASET_FOLDER = "dataset"
CHECKPOINT_FOLDER = "checkpoints"
NO_DATASET = ""
"""The `dataset` of a run whose model was fitted in memory."""
SCRIPT_FILE = "job.sbatch"
SUBMISSION_FILE = "submission.json"


@dataclass(kw_only=True)
class RunRecord:
    """What run.json holds: how the run stands. `t2g status --json` prints it."""

    dataset: str
    """An absolute path, or one within the run folder."""
    dataset_nearby: str | None = None
    """The dataset's path relative to the run folder, for when both have been moved together."""
    fingerprint: str | None = None
    """The dataset's fingerprint, or None until it is prepared."""
    split: Split | None = None
    job: str | None = None
    """An id that each job draws afresh, so that its nodes can tell this folder from another of the same name."""
    state: Literal["running", "stopped", "failed", "finished"] = "running"
    step: int = 0
    steps: int | None = None
    """The planned steps. Early stopping may end the run sooner. Group FHIM has no plan."""
    checkpoint_step: int | None = None
    checkpoint_seconds: float = 0.0
    """The total time spent on saving."""
    best_step: int | None = None
    rows_per_second: float = 0.0
    """The rate of training steps over all workers, loading included. Start-up and validation are left out."""
    seconds: float = 0.0
    """The time since the first step, validation included."""
    stages: dict[str, float] = field(default_factory=dict)
    """The seconds that the latest job has spent in each stage."""
    workers: int = 1
    """The workers on each node."""
    nodes: int = 1
    device: str = "cpu"
    precision: str | None = None
    kernel: str | None = None
    """What took the latest job's steps: torch, compiled, fused or triton."""
    embeddings: str | None = None
    """How the latest job held the embedding table: replicated or sharded."""
    traffic: dict[str, float] | None = None
    """Rank 0's `EmbeddingStore.traffic` in a mean step of the latest job on several workers."""
    loss: float | None = None
    """The mean training loss of the latest steps."""
    valid: dict[str, Any] | None = None
    """The best model's scores."""
    test: dict[str, Any] | None = None
    refit_rows: int | None = None
    """The held-out rows that the shipped model has trained on since it was scored."""
    error: str | None = None
    fit: dict[str, Any] | None = None
    """Group FHIM's penalties, its numbers of factors and groups, and whether it converged."""

    def add_time(self, stage: str, seconds: float) -> None:
        self.stages[stage] = round(self.stages.get(stage, 0) + seconds, 3)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        started = perf_counter()
        yield
        self.add_time(stage, perf_counter() - started)

    def save(self, folder: Path) -> None:
        write_record(folder / RUN_FILE, "run", VERSION, asdict(self))

    def result(self, folder: Path) -> dict[str, Any]:
        return {"run": str(folder), **asdict(self)}

    @classmethod
    def load(cls, folder: Path) -> "RunRecord":
        if not folder.exists():
            raise InputError(f"{folder}: no such run folder.")
        if (folder / "sweep.json").is_file():
            raise InputError(f"{folder} is a sweep, which its own command resumes. Its winner is {folder / 'best'}.")
        try:
            return cls(**read_record(folder / RUN_FILE, "run", VERSION))
        except TypeError as error:
            raise InputError(f"{folder / RUN_FILE} is damaged: {error}") from None


def read_metrics(run: Path) -> list[dict[str, str]]:
    """The complete rows of metrics.csv. A running job may be in the middle of the last."""
    whole_lines, _, _ = (run / METRICS_FILE).read_text().rpartition("\n")
    return list(csv.DictReader(whole_lines.splitlines()))


def write_groups(run: Path, groups: dict[str, list[int]], lacking: list[str]) -> None:
    """Store a run's groups, as positions among the schema's columns. lacking: the user's names that are not columns."""
    write_record(run / GROUPS_FILE, "groups", GROUPS_VERSION, {"groups": groups, "lacking": lacking})


def read_groups(run: Path) -> dict[str, Any]:
    return read_record(run / GROUPS_FILE, "groups", GROUPS_VERSION)
