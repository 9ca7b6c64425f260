"""Notes and progress bars, all on stderr."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

from tqdm import tqdm

log = logging.getLogger("table2graph")
_bars: WeakSet[tqdm] = WeakSet()
_hidden = ContextVar("hidden", default=False)


@contextmanager
def no_bars() -> Iterator[None]:
    token = _hidden.set(True)
    try:
        yield
    finally:
        _hidden.reset(token)


def progress_bar(description: str, total: int, **style: Any) -> tqdm:
    """A bar that redraws often on a terminal, and seldom in a log file."""
    style["disable"] = style.get("disable") or _hidden.get()
    _bars.add(bar := tqdm(desc=description, total=total, mininterval=0.2 if sys.stderr.isatty() else 15, **style))
    return bar


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            # A reader that was interrupted still has its bar open, which would be drawn below the error.
            for bar in _bars:
                bar.close()
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def show_notes(level: int) -> None:
    """Print notes above any progress bar. For commands: a program that imports the library sets up its own logging."""
    log.handlers, log.propagate = [_Notes()], False
    log.setLevel(level)
