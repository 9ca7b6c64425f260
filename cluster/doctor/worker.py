"""One worker of the doctor's job: it makes the checks and saves its findings, which the command then combines."""

import os
import signal
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from math import ceil
from pathlib import Path
from threading import Thread
from typing import Any

from cluster.launch.plan import SHARING_ADVICE, DoctorPlan, WorkerInfo
from cluster.outcomes import SIGNALLED, JobFailed, wait_until
from data_pipeline.errors import InputError
from data_pipeline.storage.atomic import read_record, write_record
from data_pipeline.storage.locations import names_in

VERSION = 1
MUST_AGREE = ("table2graph", "torch")
MIN_SECONDS = 5
"""A worker gets this much time even if its clock is ahead of the command's."""


@dataclass(frozen=True)
class Check:
    """The result of one check. The message of a failure names its remedy."""

    name: str
    ok: bool
    message: str


@dataclass
class WorkerChecks:
    """One worker's findings. They are saved before every check, so that a crash or a hang loses nothing."""

    rank: int
    host: str
    checks: list[Check] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    unfinished: str | None = None
    """The check that has begun and not ended. It is None once the worker has made them all."""

    def save(self, folder: Path, unfinished: str | None) -> None:
        self.unfinished = unfinished
        try:
            write_record(folder / f"rank-{self.rank}.json", "findings", VERSION, asdict(self))
        except OSError as error:
            raise InputError(f"node {self.host} cannot write to the folder: {error}. {SHARING_ADVICE}") from None


def examine(plan: DoctorPlan, worker: WorkerInfo, scratch: Path, signals: list[int]) -> None:
    """Make the checks in the order in which a job would meet their faults."""
    _end_in_time(plan, signals)
    findings = WorkerChecks(worker.rank, socket.gethostname())

    def make(name: str, check: Callable[..., str | None], *arguments: Any) -> bool:
        """A fault that names its remedy fails the check. Any other error ends the worker, and leaves it unfinished."""
        findings.save(plan.folder, unfinished=name)
        try:
            message = check(*arguments)
        except (InputError, JobFailed) as error:
            findings.checks.append(Check(name, False, str(error)))
            return False
        if message:
            findings.checks.append(Check(name, True, message))
        return True

    make("folder", lambda: f"{plan.folder.parent} can be read and written")
    findings.save(plan.folder, unfinished="versions")
    from cluster.doctor import checks

    findings.versions = checks.package_versions()
    has_libraries = make("versions", checks.check_versions, findings.versions)
    make("lock", checks.check_lock, plan.folder)
    has_device = make("devices", checks.check_device, plan, worker)
    make("collective", checks.check_collective, plan, worker, scratch, has_libraries and has_device)
    if has_libraries and has_device:
        make("kernel", checks.check_kernel, plan, worker)
    findings.save(plan.folder, unfinished=None)


def _end_in_time(plan: DoctorPlan, signals: list[int]) -> None:
    # The alarm's default action ends the process, even one that hangs in a driver with the interpreter locked.
    seconds_left = min(plan.deadline - time.time(), plan.wait_seconds)
    signal.alarm(ceil(max(MIN_SECONDS, seconds_left)))
    Thread(target=_exit_on_signal, args=[signals], daemon=True).start()


def _exit_on_signal(signals: list[int]) -> None:
    """End at once on a stop signal, since there is nothing to save."""
    wait_until(lambda: signals)
    os._exit(SIGNALLED + signals[0])


def read_findings(folder: Path) -> list[WorkerChecks]:
    by_worker = []
    for name in names_in(folder):
        if name.startswith("rank-"):
            record = read_record(folder / name, "findings", VERSION)
            record["checks"] = [Check(**check) for check in record["checks"]]
            by_worker.append(WorkerChecks(**record))
    return sorted(by_worker, key=lambda findings: findings.rank)


def combined_checks(by_worker: Sequence[WorkerChecks]) -> list[Check]:
    """Merge the workers' checks by name. A check passes if it passed on every worker that reached it."""
    by_name = defaultdict[str, list[tuple[WorkerChecks, Check]]](list)
    for findings in by_worker:
        for check in findings.checks:
            by_name[check.name].append((findings, check))
    combined = {name: _combined(name, results, len(by_worker)) for name, results in by_name.items()}
    disagreement = _disagreement(by_worker)
    if disagreement and combined["versions"].ok:
        combined["versions"] = Check("versions", False, disagreement)
    return list(combined.values())


def _combined(name: str, results: Sequence[tuple[WorkerChecks, Check]], world_size: int) -> Check:
    ok = all(check.ok for _, check in results)
    by_message = defaultdict[str, list[WorkerChecks]](list)
    for findings, check in results:
        if check.ok == ok:
            by_message[check.message].append(findings)
    lines = [
        message if len(workers) == world_size else f"{describe_workers(workers)}: {message}"
        for message, workers in by_message.items()
    ]
    return Check(name, ok, "\n".join(lines))


def _disagreement(by_worker: Sequence[WorkerChecks]) -> str | None:
    for package in MUST_AGREE:
        by_version = defaultdict[str, list[WorkerChecks]](list)
        for findings in by_worker:
            if package in findings.versions:
                by_version[findings.versions[package]].append(findings)
        if len(by_version) > 1:
            places = "; ".join(f"{version} for {describe_workers(workers)}" for version, workers in by_version.items())
            return f"{package} differs between nodes: {places}. Install one version on every node."
    return None


def describe_workers(workers: Sequence[WorkerChecks]) -> str:
    ranks_by_host = defaultdict[str, list[str]](list)
    for findings in workers:
        ranks_by_host[findings.host].append(str(findings.rank))
    return ", ".join(f"rank {','.join(ranks)} on {host}" for host, ranks in ranks_by_host.items())
