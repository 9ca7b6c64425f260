"""One worker of the doctor's job. It starts as a training worker does, and records how each step went."""

import os
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil
from pathlib import Path
from threading import Thread

from cluster.core.outcomes import SIGNALLED, JobFailed
from cluster.doctor.findings import Findings
from cluster.doctor.report import Check
from cluster.launchers.plan import SHARING_ADVICE, DoctorPlan, WorkerInfo
from data_pipeline.core.errors import InputError

LEAST_SECONDS = 5
"""A worker gets these even if its clock is ahead of the command's."""


class Recorder:
    """Keeps one worker's findings in the job's folder."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.folder = folder
        self.findings = Findings(rank, socket.gethostname())

    @contextmanager
    def checking(self, name: str) -> Iterator[None]:
        """A fault that names its remedy fails the check. Any other error ends the worker, and leaves it unfinished."""
        self.findings.unfinished = name
        self._save()
        try:
            yield
        except (InputError, JobFailed) as error:
            self.findings.checks.append(Check(name, False, str(error)))
        self.findings.unfinished = None
        self._save()

    def passed(self, message: str) -> None:
        assert self.findings.unfinished
        self.findings.checks.append(Check(self.findings.unfinished, True, message))

    def finish(self) -> None:
        self.findings.done = True
        self._save()

    def _save(self) -> None:
        try:
            self.findings.save(self.folder)
        except OSError as error:
            raise InputError(
                f"node {self.findings.host} cannot write to the folder: {error}. {SHARING_ADVICE}"
            ) from None

    def has_passed(self, *names: str) -> bool:
        return set(names) <= {check.name for check in self.findings.checks if check.ok}


def examine(plan: DoctorPlan, worker: WorkerInfo, scratch: Path, signals: list[int]) -> None:
    """Make the checks in the order in which a job would meet their faults."""
    _end_in_time(plan, signals)
    recorder = Recorder(plan.folder, worker.rank)
    with recorder.checking("folder"):
        recorder.passed(f"{plan.folder.parent} can be read and written")
    with recorder.checking("versions"):
        # Loading torch is a part of this check: it may be slow, or fail.
        import torch.distributed as dist

        from cluster.doctor import checks
        from cluster.worker import rendezvous
        from t2g.devices.opening import open_device

        recorder.findings.versions = checks.package_versions()
        recorder.passed(checks.check_versions(recorder.findings.versions))
    with recorder.checking("lock"):
        recorder.passed(checks.check_lock(plan.folder))
    with recorder.checking("devices"):
        device = open_device(plan.device, worker.local_rank)
        recorder.passed(checks.check_device(device, plan.asked_device))
    with recorder.checking("collective"):
        store = rendezvous.open_store(plan, worker, scratch)
        readiness = "ready" if recorder.has_passed("versions", "devices") else "unfit"
        if "unfit" not in rendezvous.all_gather_text(store, "doctor", readiness, worker.rank, plan.world_size):
            rendezvous.form_process_group(plan, worker, device, store)
            recorder.passed(checks.check_collective(plan, device))
            dist.destroy_process_group()
    if recorder.has_passed("versions", "devices"):
        with recorder.checking("kernel"):
            recorder.passed(checks.check_kernel(device))
    recorder.finish()


def _end_in_time(plan: DoctorPlan, signals: list[int]) -> None:
    # The alarm's default action ends the process, even one that hangs in a driver with the interpreter locked.
    seconds_left = min(plan.deadline - time.time(), plan.wait_seconds)
    signal.alarm(ceil(max(LEAST_SECONDS, seconds_left)))
    Thread(target=_exit_on_signal, args=[signals], daemon=True).start()


def _exit_on_signal(signals: list[int]) -> None:
    """There is nothing to save."""
    while not signals:
        time.sleep(0.1)
    os._exit(SIGNALLED + signals[0])
