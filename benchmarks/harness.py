"""Run the `t2g` command as a user does, and print results as Markdown."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import mean, stdev
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import psutil


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "cluster", *map(str, arguments), "--json"]


def t2g(*arguments: object) -> dict[str, Any]:
    done = subprocess.run(command(*arguments), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def cpu_seconds() -> float:
    """So far, of this process and of those that it has started and seen end."""
    return sum(os.times()[:4])


def _is_agent(process: psutil.Process) -> bool:
    return "cluster.launch.agent" in process.cmdline() and not process.name().startswith("t2g-rank-")


def measure(*arguments: object, until: Callable[[], object] = bool) -> str:
    """The most that the command's processes held together: the sum of the live ones' resident high-water marks.

    until: when this holds, the command is killed.
    """
    start = time.perf_counter()
    peak = 0
    killed = False
    with TemporaryFile("w+") as log, psutil.Popen(command(*arguments), stdout=subprocess.DEVNULL, stderr=log) as job:
        while job.poll() is None:
            with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                # The workers' marks include the pages that they share with the agent that forked them.
                counted = [each for each in (job, *job.children(recursive=True)) if not _is_agent(each)]
                states = (Path(f"/proc/{each.pid}/status").read_text() for each in counted)
                peak = max(peak, sum(map(int, re.findall(r"VmHWM:\s*(\d+) kB", "".join(states)))))
            if killed := until():
                for each in (*job.children(recursive=True), job):
                    each.kill()
                job.wait()
            time.sleep(0.1)
        if job.returncode and not killed:
            log.seek(0)
            sys.exit(log.read())
    return f"{peak * 1024 / 1e9:.2f} GB, {time.perf_counter() - start:.0f} s"


@contextmanager
def scratch() -> Iterator[Path]:
    with TemporaryDirectory(prefix="t2g-benchmark-") as folder:
        yield Path(folder)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def spread(values: Sequence[float], digits: int = 4) -> str:
    return f"{mean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(values) > 1 else "")


def header(*names: str) -> None:
    row(*names)
    print("|---" * len(names) + "|")
