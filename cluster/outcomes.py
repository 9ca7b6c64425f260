"""How a job ends: the signals that stop it, and one form for a success, a stop or a failure on any node."""

import errno
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from math import inf
from tempfile import gettempdir
from threading import Event, Thread, current_thread, main_thread
from typing import Any

from data_pipeline.errors import InputError
from data_pipeline.progress import InputWarning, add_to_collected
from data_pipeline.storage.atomic import DISK_FULL

FAILED = 1
BAD_INPUT = 2
SIGNALLED = 128
"""A stopped command's exit status is this plus the signal's number."""
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
"""The signals that stop a job. SLURM is asked to send the last one before a time limit."""
USER_ERRORS = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EROFS, errno.ELOOP)


class JobFailed(RuntimeError):
    """A failure that is not the input's fault. `result` is what `--json` still prints, if anything."""

    result: dict[str, Any] | None = None


class JobStopped(BaseException):
    """A signal ended the command. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number
        self.result: dict[str, Any] | None = None

    def __str__(self) -> str:
        return f"stopped by signal {self.number}"


@dataclass(frozen=True)
class Outcome:
    """How a process or a job ended. It travels between processes as JSON."""

    status: int = 0
    """The command's exit status."""
    message: str = ""
    secondary: bool = False
    """Whether the failure may only echo one elsewhere, as a broken connection does."""
    permanent: bool = False
    """Whether a restart would end the same way."""
    moment: float = field(default_factory=time.time)
    warnings: list[InputWarning] = field(default_factory=list)
    """The warnings that the process has printed."""

    @property
    def failed(self) -> bool:
        return self.status in (FAILED, BAD_INPUT)

    def raise_for_status(self) -> None:
        """Collect its warnings, and raise its error, unless it is a success."""
        add_to_collected(self.warnings)
        if self.status == BAD_INPUT:
            raise InputError(self.message)
        if self.status == FAILED:
            raise JobFailed(self.message)
        if self.status:
            raise JobStopped(self.status - SIGNALLED)


def outcome_of(error: BaseException, who: str = "the job") -> Outcome:
    if isinstance(error, JobStopped):
        return Outcome(SIGNALLED + error.number)
    if isinstance(error, InputError):
        return Outcome(BAD_INPUT, str(error), permanent=True)
    if isinstance(error, JobFailed):
        return Outcome(FAILED, str(error))
    if isinstance(error, FloatingPointError):
        advice = "Train a new run at a lower learning rate. The checkpoints and the best model so far stay."
        return Outcome(FAILED, f"{error} {advice}", permanent=True)
    if isinstance(error, PermissionError) and _is_from_s3(error.__cause__):
        return Outcome(BAD_INPUT, f"S3 refused access: {error} Check the AWS_* keys.", permanent=True)
    if _is_from_s3(error) or _is_from_s3(error.__cause__):
        return Outcome(FAILED, f"S3 failed, also when tried again: {' '.join(str(error).split())}")
    if not isinstance(error, OSError):
        return Outcome(FAILED, f"{who} failed:\n{''.join(traceback.format_exception(error)).rstrip()}", secondary=True)
    if error.errno in DISK_FULL:
        # All that is written elsewhere than in the temporary folder names its place. A failed copy names it second.
        cause = f"there is no room to write in {error.filename2 or error.filename or gettempdir()}: {error.strerror}."
        return Outcome(FAILED, f"{cause} What was saved before is whole.", permanent=True)
    text = f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
    return Outcome(BAD_INPUT, text, permanent=True) if error.errno in USER_ERRORS else Outcome(FAILED, text)


def _is_from_s3(error: BaseException | None) -> bool:
    return type(error).__module__.startswith("botocore")


def first_cause(outcomes: Iterable[Outcome]) -> Outcome:
    """The outcome that best explains a job's end, with the warnings of all.

    Once one process has gone, the others fail too, on their broken connections.
    """

    def priority(outcome: Outcome) -> tuple[bool, bool, bool, float]:
        succeeded = outcome.status == 0
        return succeeded, outcome.secondary, not outcome.failed, outcome.moment

    outcomes = list(outcomes)
    warnings = [warning for outcome in outcomes for warning in outcome.warnings]
    return replace(min(outcomes, key=priority), warnings=warnings)


@contextmanager
def on_signals(handler: Callable[[int], object] = lambda number: None) -> Iterator[list[int]]:
    """Catch the stop signals within the block, and yield the growing list of their numbers. `handler` gets each too."""
    signals: list[int] = []

    def catch(number: int, frame: object) -> None:
        signals.append(number)
        handler(number)

    numbers = STOP_SIGNALS if current_thread() is main_thread() else ()  # no other thread is sent any
    previous = {number: signal.signal(number, catch) for number in numbers}
    try:
        yield signals
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


@contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Call `action` at this interval, on another thread, until the block ends."""
    ended = Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            action()

    thread = Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def wait_until(condition: Callable[[], object], seconds: float = inf, pause: float = 0.05) -> bool:
    """Try the condition until it holds, and return whether it did so in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True


def ignoring_signals() -> AbstractContextManager[object]:
    """Ignore the stop signals within the block. Unlike SIG_IGN, this is not inherited by child processes."""
    return on_signals()


def interrupted_twice(signals: list[int]) -> bool:
    """Whether Ctrl-C came twice, which gives up the checkpoint. Schedulers repeat signals without meaning that."""
    return signals.count(signal.SIGINT) > 1
