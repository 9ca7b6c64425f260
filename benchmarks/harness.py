"""Run the `t2g` command as a user does, and print results as Markdown."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import mean, stdev
from tempfile import TemporaryDirectory
from typing import Any


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "cluster", *map(str, arguments), "--json"]


def t2g(*arguments: object) -> dict[str, Any]:
    done = subprocess.run(command(*arguments), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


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
