"""Heartbeats, by which a worker or a node that is frozen or cut off is told from one that is busy."""

import sys
import time
from collections.abc import Callable
from threading import Thread, main_thread

SECONDS_BETWEEN_BEATS = 0.5
LONGEST_TICK = 1.0
ADVICE = "If it is only slow, raise --heartbeat-timeout."


class Silence:
    """The time since the last heartbeat, as far as this process has been awake to hear one.

    A job that is suspended as a whole, as by SLURM or a laptop's lid, is therefore not taken for frozen.
    """

    def __init__(self, timeout: float, grace: float = 0.0) -> None:
        """grace: further seconds for the first heartbeat."""
        self.timeout = timeout
        self.seconds = 0.0
        self._limit = timeout + grace
        self._ticked_at = time.monotonic()

    def end(self) -> None:
        self.seconds = 0.0
        self._limit = self.timeout

    def is_too_long(self) -> bool:
        """Call this at least once a second."""
        now = time.monotonic()
        self.seconds += min(now - self._ticked_at, LONGEST_TICK)
        self._ticked_at = now
        return self.seconds > self._limit


def start_heartbeat(beat: Callable[[], object], longest_wait: float) -> None:
    """Call `beat` on a thread, except while the main thread has been blocked for over `longest_wait` seconds."""

    def keep_beating() -> None:
        blocked = Silence(longest_wait)
        used = _main_threads_seconds()
        while True:
            used_before, used = used, _main_threads_seconds()
            if used > used_before:
                blocked.end()
            if not blocked.is_too_long():
                beat()
            time.sleep(SECONDS_BETWEEN_BEATS)

    Thread(target=keep_beating, daemon=True).start()


def _main_threads_seconds() -> float:
    """Its CPU time. Only Linux tells that to another thread, so elsewhere it never seems blocked."""
    if sys.platform != "linux":
        return time.monotonic()
    return time.clock_gettime(time.pthread_getcpuclockid(main_thread().ident or 0))
