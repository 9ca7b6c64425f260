"""Start one node's workers, pass signals on to them, and leave none behind."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from tempfile import TemporaryDirectory

from cluster.core.outcomes import FAILED, SIGNALLED, STOP_SIGNALS, Outcome, first_cause, insisted
from cluster.launchers.plan import JobPlan, WorkerInfo
from cluster.machine.devices import cores, python_environment
from cluster.machine.network import ON_LOOPBACK

MALLOC = {"MALLOC_MMAP_THRESHOLD_": 32 << 20, "MALLOC_TRIM_THRESHOLD_": 256 << 20}
"""With glibc's defaults every large tensor is mapped and unmapped, which costs more than the arithmetic on it."""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def worker_environment(workers: int, worker: WorkerInfo) -> dict[str, str]:
    defaults = {name: str(size) for name, size in MALLOC.items()}
    defaults["OMP_NUM_THREADS"] = str(max(1, cores() // workers))
    fixed = {"RANK": str(worker.rank), "LOCAL_RANK": str(worker.local_rank)}
    if worker.threads:
        fixed["OMP_NUM_THREADS"] = str(worker.threads)
    if worker.host is None:
        fixed |= ON_LOOPBACK  # a local run listens nowhere else
    return defaults | python_environment() | fixed


def run_workers(
    plan: JobPlan,
    first: WorkerInfo,
    count: int,
    signals: list[int],
    abandoned: Callable[[], bool] = bool,
    notes: int = 2,
) -> Outcome:
    """Returns when all have ended, one has failed, or `abandoned` says so.

    Workers are new interpreters, since a fork after Polars has started can deadlock. Each reads its stdin: a byte is
    a signal from `signals`, and its end says that this process is gone. Its stdout carries its ending.
    """
    processes: list[subprocess.Popen] = []
    passed = 0
    with TemporaryDirectory(prefix="t2g-") as scratch:
        try:
            for i in range(count):
                worker = replace(first, rank=first.rank + i, local_rank=first.local_rank + i)
                processes.append(_start(plan, worker, scratch, notes))
            while None in (codes := [process.poll() for process in processes]):
                if any(code and code < SIGNALLED for code in codes) or insisted(signals) or abandoned():
                    break
                for number in signals[passed:]:
                    passed += 1
                    for process in processes:
                        with suppress(OSError):
                            os.write(process.stdin.fileno(), bytes([number]))  # type: ignore[union-attr]
                time.sleep(0.05)
        finally:
            for process in processes:
                process.kill()
            reports = [process.communicate()[0] for process in processes]
    if insisted(signals) and None in codes:
        return Outcome(SIGNALLED + signal.SIGINT)
    return first_cause(_ending(first.rank + i, *each) for i, each in enumerate(zip(codes, reports, strict=True)))


def _start(plan: JobPlan, worker: WorkerInfo, scratch: str, notes: int) -> subprocess.Popen:
    command = [sys.executable, "-P", "-m", "cluster.worker_main", plan.to_json(), json.dumps(asdict(worker)), scratch]
    environment = worker_environment(plan.workers, worker)
    # The worker inherits this mask, so that a signal waits until it has its handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=notes, env=environment, process_group=0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _ending(rank: int, code: int | None, report: bytes) -> Outcome:
    with suppress(ValueError):
        return Outcome(**json.loads(report))
    if code is None:
        return Outcome(FAILED, f"worker {rank} was ended, since another part of the job had gone.", unexplained=True)
    if code - SIGNALLED in STOP_SIGNALS:
        return Outcome(code)
    if code < 0:
        hint = " Did the machine run out of memory?" if code == -signal.SIGKILL else ""
        return Outcome(FAILED, f"worker {rank} died of {signal.Signals(-code).name}.{hint}")
    return Outcome(FAILED, f"worker {rank} ended with status {code}.")
