"""Make this process a worker: alone, or as one of several that any launcher has started, under a watchdog."""

import atexit
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread, get_ident

from threadpoolctl import threadpool_limits

from cluster.launch import watchdog
from cluster.launch.machine import ON_LOOPBACK, threads
from cluster.launch.plan import DoctorPlan, JobPlan, WorkerInfo
from cluster.launch.watchdog import Silence
from cluster.outcomes import FAILED, SIGNALLED, JobStopped, Outcome, interrupted_twice, on_signals, outcome_of
from data_pipeline.storage.locations import fence_off

PROGRAM = "cluster.worker_main"
"""The module whose `work` each worker calls."""
SECONDS_BETWEEN_BEATS = 0.5
MALLOC = {"MALLOC_MMAP_THRESHOLD_": 32 << 20, "MALLOC_TRIM_THRESHOLD_": 256 << 20}
"""Settings for glibc, whose defaults map and unmap every large tensor. That costs more than the arithmetic on it."""
MALLOPT = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}
"""glibc's number for each of the settings in `MALLOC`."""
SECONDS_FOR_PEERS = 5
"""Where other nodes watch a worker too, its watchdog waits this much longer, so that they can first name it."""


def can_run_here(plan: JobPlan) -> bool:
    """Whether the job can run in this process. A doctor's worker would end it, and it can have one default group."""
    distributed = sys.modules.get("torch.distributed")
    return not isinstance(plan, DoctorPlan) and not (distributed and distributed.is_initialized())


def tune_malloc() -> None:
    with suppress(AttributeError):  # only glibc has it
        for name, number in MALLOPT.items():
            ctypes.CDLL(None).mallopt(number, int(os.environ.get(name, MALLOC[name])))


def worker_variables(workers: int, worker: WorkerInfo) -> dict[str, str]:
    """The variables of each of a node's `workers`. A job on one machine listens on loopback only."""
    interfaces = ON_LOOPBACK if worker.host is None else {}
    return {"OMP_NUM_THREADS": str(worker.threads or threads(workers))} | interfaces


def run_alone(plan: JobPlan) -> Outcome:
    """Be a job's only worker, on the caller's own thread."""

    def hear(number: int) -> None:
        if interrupted_twice(signals):
            raise JobStopped(signal.SIGINT)

    tune_malloc()
    with on_signals(hear) as signals, TemporaryDirectory(prefix="t2g-") as scratch:
        return import_module(PROGRAM).work(plan, WorkerInfo(), Path(scratch), signals)


def run_watched(plan: JobPlan, worker: WorkerInfo, scratch: str, signals: list[int], verdict: int = 2) -> Outcome:
    """Be one of a job's workers. verdict: the file descriptor to which the watchdog says that this one froze."""
    import torch
    import torch.distributed as dist

    with suppress(OSError):  # Linux alone lets a process choose the name that `top` shows
        for named in ("self", "thread-self"):  # Ray names its processes anew, but not their threads
            Path("/proc", named, "comm").write_text(f"t2g-rank-{worker.rank}")
    os.environ.update(worker_variables(plan.workers, worker), RANK=str(worker.rank), LOCAL_RANK=str(worker.local_rank))
    tune_malloc()
    torch.set_num_threads(threads())
    with _watchdog(plan, worker, verdict) as start_beating, threadpool_limits(threads(), "blas"):
        outcome = import_module(PROGRAM).work(plan, worker, Path(scratch), signals, start_beating)
        if not outcome.failed and dist.is_initialized():
            dist.destroy_process_group()
    return outcome


def run_among_peers(plan: JobPlan, worker: WorkerInfo, signals: list[int], is_abandoned: Callable[[], bool]) -> Outcome:
    """Be a worker on a thread, since no collective can be called off when a peer is lost."""
    result: Future[Outcome] = Future()

    def work(scratch: str) -> None:
        try:
            result.set_result(run_watched(plan, worker, scratch, signals))
        except BaseException as error:
            result.set_result(outcome_of(error))

    with TemporaryDirectory(prefix="t2g-", ignore_cleanup_errors=True) as scratch:
        thread = Thread(target=work, args=[scratch], daemon=True)
        thread.start()
        while not (result.done() or interrupted_twice(signals) or is_abandoned()):
            wait([result], SECONDS_BETWEEN_BEATS)
        outcome = result.result() if result.done() else None
        if not outcome or outcome.failed:
            fence_off(thread)
            atexit.register(os._exit, FAILED)  # an orderly exit could wait for ever on the connections to the others
    return outcome or given_up(signals)


def given_up(signals: list[int]) -> Outcome:
    """The outcome of workers that were not waited for: after a second Ctrl-C, or once the job was abandoned."""
    if interrupted_twice(signals):
        return Outcome(SIGNALLED + signal.SIGINT)
    return Outcome(FAILED, "the workers were ended, since another part of the job had gone.", secondary=True)


@contextmanager
def _watchdog(plan: JobPlan, worker: WorkerInfo, verdict: int) -> Iterator[Callable[[], None]]:
    """Start the watchdog, and yield the function that starts the heartbeats.

    They pause once the calling thread has been blocked for longer than --wait-minutes.
    """
    timeout = plan.heartbeat_timeout + (SECONDS_FOR_PEERS if worker.host else 0)
    command = [sys.executable, "-I", "-S", watchdog.__file__, *map(str, (worker.rank, timeout, plan.wait_seconds))]
    # Only Linux tells a thread's CPU time to another thread, so elsewhere it never seems blocked.
    clock = time.pthread_getcpuclockid(get_ident()) if sys.platform == "linux" else time.CLOCK_MONOTONIC
    ended = Event()

    def keep_beating() -> None:
        assert process.stdin
        blocked = Silence(plan.wait_seconds)
        used = 0.0
        with suppress(OSError, ValueError):  # the watchdog's input has just been closed
            while not ended.wait(SECONDS_BETWEEN_BEATS):
                used_before, used = used, time.clock_gettime(clock)
                if used > used_before:
                    blocked.end()
                if not blocked.is_too_long():
                    process.stdin.write(b"\n")

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=verdict, bufsize=0) as process:
        try:
            yield Thread(target=keep_beating, daemon=True).start
        finally:
            ended.set()
            process.kill()
