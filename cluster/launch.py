"""Start a job's workers on this machine, pass signals on to them, and leave none behind."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cluster.options import TrainOptions
from data_pipeline.errors import InputError

BAD_INPUT = 2
STOPPED = 128 + signal.SIGTERM
MOST_CPU_WORKERS = 16
"""Or one for each core, if that is more. Each holds the whole model."""


class JobFailed(RuntimeError):
    result: dict[str, Any] | None = None


class JobStopped(BaseException):
    """A signal ended the command. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.result: dict[str, Any] | None = None


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_gpus() -> int:
    """Asked of another process, so that the one that waits for the workers never loads torch."""
    probe = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    answer = subprocess.run(probe, capture_output=True, text=True, env=_python_environment(), check=False)
    if answer.returncode:
        raise JobFailed(f"torch does not load:\n{answer.stderr.strip()}")
    return int(answer.stdout.split()[-1])


def choose_device(options: TrainOptions) -> str:
    """'cpu' or 'gpu'."""
    gpus = 0 if options.device == "cpu" else count_gpus()
    if not gpus and options.device != "gpu":
        if options.workers > (most := max(MOST_CPU_WORKERS, cores())):
            raise InputError(f"--workers {options.workers} is past this machine's limit of {most} CPU processes.")
        return "cpu"
    if options.workers > gpus:
        raise InputError(
            f"there are more workers ({options.workers}) than GPUs ({gpus}), and each needs its own. "
            "Lower --workers, or pass --device cpu."
        )
    return "gpu"


def _python_environment() -> dict[str, str]:
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def worker_environment(rank: int, workers: int) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    # With glibc's defaults every large tensor is mapped and unmapped, which costs more than the arithmetic on it.
    defaults = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}
    defaults["OMP_NUM_THREADS"] = str(max(1, cores() // workers))
    fixed = {"LOCAL_RANK": str(rank), "NODE_RANK": "0", "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return defaults | _python_environment() | fixed


def run_workers(run: Path, workers: int) -> None:
    """Returns when all have finished. They are new interpreters, since a fork after Polars has started can deadlock.

    Workers meet through a file, and read their stdin: a byte asks them to stop, and its end says this process is gone.
    """
    processes: list[subprocess.Popen] = []
    signals: list[int] = []

    def ask_to_stop(number: int, frame: object) -> None:
        signals.append(number)
        for process in processes:
            with suppress(OSError):
                os.write(process.stdin.fileno(), b"s")  # type: ignore[union-attr]

    with TemporaryDirectory(prefix="t2g-") as meeting:
        previous = {number: signal.signal(number, ask_to_stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            command = [sys.executable, "-P", "-m", "cluster.worker", str(run.absolute()), meeting]
            for rank in range(workers):
                # A group of its own keeps the terminal's Ctrl-C from a worker that is still starting.
                environment = worker_environment(rank, workers)
                processes.append(
                    subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, env=environment, process_group=0)
                )
            while None in (codes := [process.poll() for process in processes]):
                if len(signals) > 1 or any(code not in (None, 0, STOPPED) for code in codes):
                    break
                time.sleep(0.05)
        finally:
            for process in processes:
                process.kill()
                process.communicate()
            for number, handler in previous.items():
                signal.signal(number, handler)
        if any(code not in (None, 0, STOPPED) for code in codes):
            raise _failure(codes, Path(meeting))
    if any(code != 0 for code in codes):
        raise JobStopped(signals[0] if signals else signal.SIGTERM)


def _failure(codes: list[int | None], meeting: Path) -> Exception:
    """The first cause. Once one worker has gone, the others fail too, on their broken connections."""
    for rank, code in enumerate(codes):
        if code is not None and code < 0:
            hint = " Did the machine run out of memory?" if code == -signal.SIGKILL else ""
            return JobFailed(f"worker {rank} died of {signal.Signals(-code).name}.{hint}")
    if reports := sorted(meeting.glob("error-*")):
        first = reports[0]
        return (InputError if first.suffix == f".{BAD_INPUT}" else JobFailed)(first.read_text(encoding="utf-8"))
    rank = next(rank for rank, code in enumerate(codes) if code not in (None, 0, STOPPED))
    return JobFailed(f"worker {rank} ended with status {codes[rank]}.")
