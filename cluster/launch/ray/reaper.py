"""End what a Ray cluster of our own leaves running, however the command ends.

Ray's agents are children of the raylet. When that is killed, they try for a minute to report it to a head that has
gone too. This file is also the reaper's program, and imports only the standard library so that it starts at once.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

MARK = "T2G_RAY_HOME"
"""Ray's daemons start with this variable, and everything that they start inherits it."""
SECONDS_TO_DIE = 10


@contextmanager
def reaped_home() -> Iterator[Path]:
    """A temporary home for Ray's daemons. It goes, with every process marked by it, when the block or we end."""
    home = mkdtemp(prefix="t2g-")
    command = [sys.executable, "-I", "-S", __file__, home]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True):
        yield Path(home)


def marked_processes(home: str) -> list[int]:
    mark = os.fsencode(f"{MARK}={home}")
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_ours = process.stat().st_uid == os.geteuid()
            if is_ours and mark in (process / "environ").read_bytes().split(b"\0"):
                found.append(int(process.name))
    return found


def _reap(home: str) -> None:
    # SLURM signals every process of a job, and this one must be the last to go.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.read()
    deadline = time.monotonic() + SECONDS_TO_DIE
    while time.monotonic() < deadline:
        survivors = marked_processes(home)
        if not survivors:
            break
        for pid in survivors:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)
    shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    _reap(sys.argv[1])
