"""What a launcher tells each node, and a node each of its workers. All of it travels as JSON."""

import json
import socket
import time
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

from cluster.core.run_folder import RUN_FILE, RunRecord
from cluster.launchers.options import LaunchOptions
from data_pipeline.core.errors import InputError
from data_pipeline.dataset.folder import is_dataset
from data_pipeline.storage.locations import location, names_in

SECONDS_TO_APPEAR = 15
"""A network filesystem may show a new file late."""
SHARING_ADVICE = "Use a filesystem that all nodes share, or an s3:// URL."


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How many workers a job has, and where."""

    nodes: int = 1
    workers: int
    """The workers on each node."""
    world_size: int
    """The workers on all nodes."""
    device: str

    @property
    def gpus(self) -> int:
        return self.world_size if self.device == "gpu" else 0


@dataclass(frozen=True, kw_only=True)
class JobPlan(Layout, ABC):
    """All that a launcher needs to know of a job, whatever its workers then do."""

    run: str
    """The folder that the job holds."""
    job: str
    wait_seconds: float
    heartbeat_timeout: float = LaunchOptions.heartbeat_timeout
    ends_with_rank_0: ClassVar[bool] = True
    """Whether all of the work is done once rank 0 has done its own."""

    @abstractmethod
    def unseen(self) -> Path | None:
        """A folder of this very job that this node does not see."""

    def check_visible(self) -> None:
        """Refuse to start on a node that does not see the job's folders."""
        run = location(self.run)
        deadline = time.monotonic() + SECONDS_TO_APPEAR
        while True:
            for folder in (run.parent, run):
                names_in(folder)  # a listing makes NFS look again
            unseen = self.unseen()
            if unseen is None:
                return
            if time.monotonic() > deadline or not unseen.parent.exists():
                raise not_shared(unseen)
            time.sleep(0.5)

    def to_json(self) -> str:
        return json.dumps({"kind": type(self).__name__, **asdict(self)})


@dataclass(frozen=True, kw_only=True)
class Plan(JobPlan):
    """A job that trains."""

    dataset: str
    model: dict[str, Any]
    training: dict[str, Any]
    scores_test: bool = True
    """A sweep's trials do not look at the test rows."""
    shared_folder: str | None = None
    """Where a sweep's trials keep what need be worked out only once for all of them."""
    pause_at: int | None = None
    """A step at which to save and stop, as on a signal numbered 0."""

    def unseen(self) -> Path | None:
        run = location(self.run)
        if not (run / RUN_FILE).exists() or RunRecord.load(run).job != self.job:
            return run
        dataset = location(self.dataset)
        return None if is_dataset(dataset) else dataset


@dataclass(frozen=True, kw_only=True)
class DoctorPlan(JobPlan):
    """A job of `t2g doctor`, whose workers check their nodes. Its own folder lies in `run`."""

    asked_device: str
    deadline: float
    """By the clock of the command's machine."""

    @property
    def folder(self) -> Path:
        return doctor_folder(location(self.run), self.job)

    def unseen(self) -> Path | None:
        return None if names_in(self.folder) else self.folder


def doctor_folder(parent: Path, job: str) -> Path:
    return parent / f".t2g-doctor-{job}"


@dataclass(frozen=True, kw_only=True)
class ScoringPlan(JobPlan):
    """A job of `predict` or `evaluate`. Its own folder lies in `run`, and holds the work to be done."""

    checksum: str
    """Of the file that describes the work."""
    ends_with_rank_0 = False

    @property
    def folder(self) -> Path:
        return scoring_folder(location(self.run), self.job)

    def unseen(self) -> Path | None:
        return None if names_in(self.folder) else self.folder


def scoring_folder(parent: Path, job: str) -> Path:
    return parent / f".t2g-scoring-{job}"


def read_plan(text: str | bytes) -> JobPlan:
    values = json.loads(text)
    kinds = {kind.__name__: kind for kind in (Plan, DoctorPlan, ScoringPlan)}
    return kinds[values.pop("kind")](**values)


def not_shared(path: object) -> InputError:
    return InputError(f"node {socket.gethostname()} cannot see {path}. {SHARING_ADVICE}")


@dataclass(frozen=True, kw_only=True)
class WorkerInfo:
    """One worker's rank, and the address of the rendezvous."""

    rank: int = 0
    local_rank: int = 0
    """Which of the node's GPUs the worker takes."""
    threads: int | None = None
    """By default the node's cores are shared out."""
    host: str | None = None
    """The host of the rendezvous's store. Without one the workers are on one machine, and the store is a file."""
    port: int = 0
    serves: bool = False
    """Rank 0 has to start that store."""
