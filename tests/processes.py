"""The command as a process of its own, for tests of signals, deaths and sockets."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

COMMAND = [sys.executable, "-m", "cluster"]


def wait_until(condition, seconds=240):
    """A condition that is costly, as one that asks a server, is tried less often."""
    deadline = time.monotonic() + seconds
    while True:
        started = time.monotonic()
        if condition():
            return
        now = time.monotonic()
        assert now < deadline, "waited in vain"
        time.sleep(min(0.05 + 10 * (now - started), 0.3))


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def workers_of(process):
    by_rank = {}
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            for thread in child.threads():
                with suppress(OSError):
                    name = Path(f"/proc/{child.pid}/task/{thread.id}/comm").read_text()
                    if name.startswith("t2g-rank-"):
                        by_rank[int(name.removeprefix("t2g-rank-"))] = child
    return [by_rank[rank] for rank in sorted(by_rank)]


def record(run):
    return json.loads((run / "run.json").read_text())


@contextmanager
def endless_job(dataset, run):
    """A job on two workers that has saved a model and would never finish. Yields the launcher and the workers."""
    flags = ["--workers", "2", "--epochs", "100000", "--patience", "0", "--device", "cpu", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    workers = []
    with psutil.Popen([*COMMAND, "train", dataset.folder, "--out", run, *flags], **pipes) as launcher:
        try:
            wait_until(lambda: (run / "model.npz").exists() or launcher.poll() is not None)
            assert launcher.poll() is None, launcher.communicate()[1]
            workers = workers_of(launcher)
            assert len(workers) == 2
            yield launcher, workers
        finally:
            for process in (launcher, *workers):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@contextmanager
def running(command, log, patience=10, **options):
    """A server, until the block ends."""
    with log.open("a") as file, subprocess.Popen(command, stdout=file, stderr=file, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(patience)
            process.kill()
