"""What a launcher tells each node, and a node each of its workers. All of it travels as JSON."""

import socket
import time
from dataclasses import dataclass
from typing import Any

from cluster.run_folder import RUN_FILE, RunRecord
from data_pipeline.dataset import is_dataset
from data_pipeline.errors import InputError
from data_pipeline.locations import location, names_in

SECONDS_TO_APPEAR = 15
"""A network filesystem may show a new file late."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    nodes: int = 1
    workers: int
    """On each node."""
    size: int
    """Workers in all."""
    device: str


@dataclass(frozen=True, kw_only=True)
class Plan(Layout):
    run: str
    job: str
    dataset: str
    model: dict[str, Any]
    training: dict[str, Any]
    wait_seconds: float
    scores_test: bool = True
    """A sweep's trials do not look at the test rows."""
    pause_at: int | None = None
    """A step at which to save and stop, as on a signal numbered 0."""

    def check_visible(self) -> None:
        """Refuse to start on a node that does not see this very job's folders."""
        run, dataset, deadline = location(self.run), location(self.dataset), time.monotonic() + SECONDS_TO_APPEAR
        while True:
            for folder in (run.parent, run):
                names_in(folder)  # a listing makes NFS look again
            if not (run / RUN_FILE).exists() or RunRecord.load(run).job != self.job:
                unseen = run
            elif not is_dataset(dataset):
                unseen = dataset
            else:
                return
            if time.monotonic() > deadline or not unseen.parent.exists():
                raise not_shared(unseen)
            time.sleep(0.5)


def not_shared(path: object) -> InputError:
    return InputError(
        f"node {socket.gethostname()} cannot see {path}. Use a filesystem that all nodes share, or an s3:// URL."
    )


@dataclass(frozen=True, kw_only=True)
class Seat:
    rank: int = 0
    local_rank: int = 0
    """Which of the node's GPUs the worker takes."""
    threads: int | None = None
    """By default the node's cores are shared out."""
    host: str | None = None
    """Of the store through which the workers meet. Without one they are on one machine, and meet through a file."""
    port: int = 0
    serves: bool = False
    """Worker 0 has to start that store."""
