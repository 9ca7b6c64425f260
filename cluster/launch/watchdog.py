"""The program that ends a frozen worker, under every launcher. It needs only the standard library.

The worker is its parent, and writes heartbeats to its input.
"""

import os
import select
import signal
import socket
import sys
import time

LONGEST_TICK = 1.0
ADVICE = "If it is only slow, raise --heartbeat-timeout."


class Silence:
    """The time since the last heartbeat, as far as this process has been awake to hear one.

    A job that is suspended as a whole, as by SLURM or a laptop's lid, is therefore not taken for frozen.
    """

    def __init__(self, timeout: float, grace: float = 0.0) -> None:
        """Start counting. grace: further seconds for the first heartbeat."""
        self.timeout = timeout
        self.seconds = 0.0
        self._limit = timeout + grace
        self._ticked_at = time.monotonic()

    def end(self) -> None:
        self.seconds = 0.0
        self._limit = self.timeout

    def is_too_long(self) -> bool:
        """Whether the silence has passed its limit. Call this at least once a second."""
        now = time.monotonic()
        self.seconds += min(now - self._ticked_at, LONGEST_TICK)
        self._ticked_at = now
        return self.seconds > self._limit


def watch(rank: str, silence: Silence) -> None:
    """Kill the parent if it falls silent, and print why."""
    parent = os.getppid()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    while not silence.is_too_long():
        readable, _, _ = select.select([0], [], [], LONGEST_TICK)
        if readable and not os.read(0, 1 << 16):
            return
        if readable:
            silence.end()
    cause = f"it has sent no heartbeat for {silence.timeout:.0f} s"
    print(f"worker {rank} on {socket.gethostname()} is frozen: {cause}. {ADVICE}", flush=True)
    os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    watch(sys.argv[1], Silence(*map(float, sys.argv[2:])))
