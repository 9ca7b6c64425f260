"""Warnings about a user's input. Each is logged, and a command also lists them in its JSON result."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypedDict

from data_pipeline.core.progress import log


class InputWarning(TypedDict):
    """A warning as plain JSON values. `column` is None for one that is about no single column."""

    column: str | None
    message: str


def warn(message: str, column: str | None = None) -> None:
    log.warning(message, extra={"column": column})


@contextmanager
def no_warnings_of(column: str) -> Iterator[None]:
    def is_about_another(record: logging.LogRecord) -> bool:
        return getattr(record, "column", None) != column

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
    """For warnings that another process has already printed."""
    collectors = [handler for handler in log.handlers if isinstance(handler, _Collector)]
    for warning in warnings:
        record = logging.makeLogRecord({"levelno": logging.WARNING, "msg": warning["message"]})
        record.column = warning["column"]
        for collector in collectors:
            collector.handle(record)
