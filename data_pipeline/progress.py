"""Notes and progress bars, all on stderr."""

import logging
import sys
from typing import Any

from tqdm import tqdm

log = logging.getLogger("table2graph")


def progress_bar(description: str, total: int, **style: Any) -> tqdm:
    """A bar that redraws often on a terminal, and seldom in a log file."""
    return tqdm(desc=description, total=total, mininterval=0.2 if sys.stderr.isatty() else 15, **style)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def show_notes(level: int) -> None:
    """Print notes above any progress bar. For commands: a program that imports the library sets up its own logging."""
    log.handlers, log.propagate = [_Notes()], False
    log.setLevel(level)
