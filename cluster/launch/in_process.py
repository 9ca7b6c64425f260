"""A worker within the process that a user, torchrun or srun has started."""

import atexit
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread

from threadpoolctl import threadpool_limits

from cluster.launch import watchdog
from cluster.launch.fork_server import PROGRAM
from cluster.launch.heartbeats import SECONDS_BETWEEN_BEATS
from cluster.launch.node import HEARTBEAT, MALLOC, name_process, worker_environment
from cluster.launch.plan import DoctorPlan, JobPlan, WorkerInfo
from cluster.outcomes import FAILED, SIGNALLED, JobStopped, Outcome, interrupted_twice, on_signals, outcome_of
from data_pipeline.storage.fence import fence_off

MALLOPT = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}
"""glibc's number for each of the settings in `MALLOC`."""
SECONDS_FOR_PEERS = 5
"""The watchdog waits this much longer than the other processes do, so that they can first name this one."""


def can_run_here(plan: JobPlan) -> bool:
    """The doctor's workers end their own process, and a process can be in only one default process group."""
    distributed = sys.modules.get("torch.distributed")
    return not isinstance(plan, DoctorPlan) and not (distributed and distributed.is_initialized())


def _work(plan: JobPlan, worker: WorkerInfo, signals: list[int]) -> Outcome:
    with suppress(AttributeError):  # only glibc has it
        for name, number in MALLOPT.items():
            ctypes.CDLL(None).mallopt(number, int(os.environ.get(name, MALLOC[name])))
    with TemporaryDirectory(prefix="t2g-") as scratch:
        return import_module(PROGRAM).work(plan, worker, Path(scratch), signals)


def run_alone(plan: JobPlan) -> Outcome:
    """Be a job's only worker, on the caller's own thread."""
    signals: list[int] = []

    def hear(number: int) -> None:
        signals.append(number)
        if interrupted_twice(signals):
            raise JobStopped(signal.SIGINT)

    with on_signals(hear):
        return _work(plan, WorkerInfo(), signals)


def run_among_peers(plan: JobPlan, worker: WorkerInfo, signals: list[int], is_abandoned: Callable[[], bool]) -> Outcome:
    """Be one of a job's workers. That takes a thread, since no collective can be called off when a peer is lost."""
    import torch
    import torch.distributed as dist

    name_process(worker.rank)
    threads = os.environ["OMP_NUM_THREADS"] = worker_environment(plan.workers, worker)["OMP_NUM_THREADS"]
    result: Future[Outcome] = Future()

    def work() -> None:
        try:
            torch.set_num_threads(int(threads))
            with threadpool_limits(int(threads), "blas"):
                outcome = _work(plan, worker, signals)
            if not outcome.failed and dist.is_initialized():
                dist.destroy_process_group()
        except BaseException as error:
            outcome = outcome_of(error)
        result.set_result(outcome)

    thread = Thread(target=work, daemon=True)
    with _watched(plan.heartbeat_timeout + SECONDS_FOR_PEERS) as beat:
        thread.start()
        while not (wait([result], SECONDS_BETWEEN_BEATS).done or interrupted_twice(signals) or is_abandoned()):
            beat()
    if not result.done() or result.result().failed:
        fence_off(thread)
        atexit.register(os._exit, FAILED)  # an orderly exit could wait for ever on the connections to the others
    if result.done():
        return result.result()
    if interrupted_twice(signals):
        return Outcome(SIGNALLED + signal.SIGINT)
    return Outcome(FAILED, f"worker {worker.rank} was ended, since another part of the job had gone.", secondary=True)


@contextmanager
def _watched(timeout: float) -> Iterator[Callable[[], object]]:
    """Yields the function that sends the watchdog a heartbeat."""
    command = [sys.executable, "-I", "-S", watchdog.__file__, str(timeout)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0) as process:
        assert process.stdin
        yield partial(process.stdin.write, HEARTBEAT)
