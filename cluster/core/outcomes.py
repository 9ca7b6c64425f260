"""How a job ends: the signals that stop it, and one form for a success, a stop or a failure on any node."""

import errno
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from data_pipeline.core.errors import InputError
from data_pipeline.core.warning import InputWarning, add_to_collected

FAILED, BAD_INPUT, SIGNALLED = 1, 2, 128
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
"""The last is the one that SLURM is asked to send before a time limit."""
USER_ERRORS = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EROFS, errno.ELOOP)
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class JobFailed(RuntimeError):
    result: dict[str, Any] | None = None


class JobStopped(BaseException):
    """A signal ended the command. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number
        self.result: dict[str, Any] | None = None


@dataclass(frozen=True)
class Outcome:
    status: int = 0
    """The command's exit status."""
    message: str = ""
    unexplained: bool = False
    """It may be no more than the echo of a failure elsewhere, such as a broken connection."""
    lasting: bool = False
    """A restart would end the same way."""
    moment: float = field(default_factory=time.time)
    warnings: list[InputWarning] = field(default_factory=list)
    """Those that the process has printed."""

    @property
    def failed(self) -> bool:
        return self.status in (FAILED, BAD_INPUT)

    def raise_for_status(self) -> None:
        """Take over its warnings, and raise what it stands for, unless that is success."""
        add_to_collected(self.warnings)
        if self.failed:
            raise (InputError if self.status == BAD_INPUT else JobFailed)(self.message)
        if self.status:
            raise JobStopped(self.status - SIGNALLED)


def outcome_of(error: BaseException, who: str = "the job") -> Outcome:
    if isinstance(error, JobStopped):
        return Outcome(SIGNALLED + error.number)
    if isinstance(error, InputError):
        return Outcome(BAD_INPUT, str(error), lasting=True)
    if isinstance(error, JobFailed):
        return Outcome(FAILED, str(error))
    if isinstance(error, FloatingPointError):
        advice = "Train a new run at a lower learning rate. The checkpoints and the best model so far stay."
        return Outcome(FAILED, f"{error} {advice}", lasting=True)
    remote = [type(each).__module__.startswith("botocore") for each in (error, error.__cause__)]
    if isinstance(error, PermissionError) and remote[1]:
        return Outcome(BAD_INPUT, f"S3 refused access: {error} Check the AWS_* keys.", lasting=True)
    if any(remote):
        return Outcome(FAILED, f"S3 failed, also when tried again: {' '.join(str(error).split())}")
    if isinstance(error, OSError):
        text = f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
        if error.errno in NO_ROOM:
            return Outcome(FAILED, f"there is no room to write: {text} What was saved before is whole.", lasting=True)
        return Outcome(BAD_INPUT, text, lasting=True) if error.errno in USER_ERRORS else Outcome(FAILED, text)
    return Outcome(FAILED, f"{who} failed:\n{''.join(traceback.format_exception(error)).rstrip()}", unexplained=True)


def first_cause(endings: Iterable[Outcome]) -> Outcome:
    """Once one process has gone, the others fail too, on their broken connections."""
    endings = list(endings)
    first = min(endings, key=lambda each: (not each.status, each.unexplained, not each.failed, each.moment))
    return replace(first, warnings=[warning for each in endings for warning in each.warnings])


@contextmanager
def on_signals(handler: Callable[[int], object]) -> Iterator[None]:
    previous = {number: signal.signal(number, lambda number, _: handler(number)) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def insisted(signals: list[int]) -> bool:
    """A second Ctrl-C gives up the checkpoint. Schedulers repeat their signals, and do not mean that."""
    return signals.count(signal.SIGINT) > 1
