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

from cluster.core.outcomes import FAILED, SIGNALLED, STOP_SIGNALS, Outcome, first_cause, interrupted_twice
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
    """The variables of one of a node's `workers`."""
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
    is_abandoned: Callable[[], bool] = lambda: False,
    stderr: int = 2,
) -> Outcome:
    """Run `count` workers, from the rank of `first` on, until all have ended, one has failed, or the job is abandoned.

    Workers are new interpreters, since a fork after Polars has started can deadlock. Each reads its stdin: a byte is
    a signal from `signals`, and its end says that this process is gone. Its stdout carries its outcome.
    """
    workers = [replace(first, rank=first.rank + i, local_rank=first.local_rank + i) for i in range(count)]
    processes: list[subprocess.Popen] = []
    with TemporaryDirectory(prefix="t2g-") as scratch:
        try:
            for worker in workers:
                processes.append(_start(plan, worker, scratch, stderr))
            exit_codes = _supervise(processes, signals, is_abandoned)
        finally:
            for process in processes:
                process.kill()
            reports = [process.communicate()[0] for process in processes]
    if interrupted_twice(signals) and None in exit_codes:
        return Outcome(SIGNALLED + signal.SIGINT)
    endings = zip(workers, exit_codes, reports, strict=True)
    return first_cause(_outcome(worker.rank, code, report) for worker, code, report in endings)


def _start(plan: JobPlan, worker: WorkerInfo, scratch: str, stderr: int) -> subprocess.Popen:
    command = [sys.executable, "-P", "-m", "cluster.worker_main", plan.to_json(), json.dumps(asdict(worker)), scratch]
    environment = worker_environment(plan.workers, worker)
    # The worker inherits this mask, so that a signal waits until it has its handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr, env=environment, process_group=0
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _supervise(
    processes: list[subprocess.Popen], signals: list[int], is_abandoned: Callable[[], bool]
) -> list[int | None]:
    """Forward signals for as long as the job lasts. Returns the exit codes, with None for a process that still runs."""
    forwarded = 0
    while True:
        exit_codes = [process.poll() for process in processes]
        all_ended = None not in exit_codes
        one_failed = any(code and code < SIGNALLED for code in exit_codes)
        if all_ended or one_failed or interrupted_twice(signals) or is_abandoned():
            return exit_codes
        for number in signals[forwarded:]:
            _forward(number, processes)
            forwarded += 1
        time.sleep(0.05)


def _forward(number: int, processes: list[subprocess.Popen]) -> None:
    for process in processes:
        assert process.stdin
        with suppress(OSError):
            os.write(process.stdin.fileno(), bytes([number]))


def _outcome(rank: int, code: int | None, report: bytes) -> Outcome:
    """The worker's own report, or else what its exit code tells."""
    with suppress(ValueError):
        return Outcome(**json.loads(report))
    if code is None:
        return Outcome(FAILED, f"worker {rank} was ended, since another part of the job had gone.", secondary=True)
    if code - SIGNALLED in STOP_SIGNALS:
        return Outcome(code)
    if code < 0:
        hint = " Did the machine run out of memory?" if code == -signal.SIGKILL else ""
        return Outcome(FAILED, f"worker {rank} died of {signal.Signals(-code).name}.{hint}")
    return Outcome(FAILED, f"worker {rank} ended with status {code}.")
