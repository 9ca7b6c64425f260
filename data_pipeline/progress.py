"""What a command tells its user while it works: notes, progress bars and warnings."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypedDict
from weakref import WeakSet

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 30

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


class _LogFile:
    """Stands in for a terminal: of a bar's frames it passes on one now and then, as a line of its own."""

    def __init__(self) -> None:
        self.due = time.monotonic() + SECONDS_BETWEEN_LINES

    def write(self, frame: str) -> None:
        if frame.strip() and time.monotonic() >= self.due:
            self.due = time.monotonic() + SECONDS_BETWEEN_LINES
            print(frame.strip(), file=sys.stderr, flush=True)


def progress_bar(description: str, total: int, **style: Any) -> tqdm:
    """A bar on a terminal. A log file gets a plain line every half minute instead."""
    style["disable"] = style.get("disable") or _hidden.get()
    if not sys.stderr.isatty():
        without_bar = style.get("bar_format", "{l_bar}{bar}{r_bar}").replace("|{bar}|", "").replace("{bar}", "")
        style |= {"file": _LogFile(), "bar_format": without_bar.replace("{l_bar}", "{desc}: {percentage:.0f}% ")}
        style["position"] = 0  # a bar below another would move the cursor
    bar = tqdm(desc=description, total=total, mininterval=0.2, **style)
    _bars.add(bar)
    return bar


class _Notes(logging.Handler):
    """Prints each record above the progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            # A reader that was interrupted still has its bar open, which would be drawn below the error.
            for bar in _bars:
                bar.close()
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


@contextmanager
def notes_unless_logged() -> Iterator[None]:
    """Print notes within the block as a command does, unless the program has set up its own logging."""
    if log.hasHandlers():
        yield
        return
    notes = _Notes()
    level = log.level
    log.addHandler(notes)
    log.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(notes)
        log.setLevel(level)


def show_notes(level: int) -> None:
    """Print notes above any progress bar. For commands: a program that imports the library sets up its own logging."""
    log.handlers = [_Notes()]
    log.propagate = False
    log.setLevel(level)


class InputWarning(TypedDict):
    """A warning as plain JSON values. `column` is None for one that is about no single column."""

    column: str | None
    message: str


def warn(message: str, column: str | None = None) -> None:
    log.warning(message, extra={"column": column})


@contextmanager
def no_warnings_of(*columns: str) -> Iterator[None]:
    def is_about_another(record: logging.LogRecord) -> bool:
        return getattr(record, "column", None) not in columns

    log.addFilter(is_about_another)
    try:
        yield
    finally:
        log.removeFilter(is_about_another)


class _Collector(logging.Handler):
    """Keeps each different warning once."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.warnings: list[InputWarning] = []

    def emit(self, record: logging.LogRecord) -> None:
        warning = InputWarning(column=getattr(record, "column", None), message=record.getMessage())
        if record.levelno == logging.WARNING and warning not in self.warnings:
            self.warnings.append(warning)


@contextmanager
def collected_warnings() -> Iterator[list[InputWarning]]:
    """A list that receives the warnings of every thread while the block runs."""
    collector = _Collector()
    log.addHandler(collector)
    try:
        yield collector.warnings
    finally:
        log.removeHandler(collector)


def add_to_collected(warnings: Iterable[InputWarning]) -> None:
    """Collect warnings that another process has already printed."""
    collectors = [handler for handler in log.handlers if isinstance(handler, _Collector)]
    for warning in warnings:
        for collector in collectors:
            if warning not in collector.warnings:
                collector.warnings.append(warning)
