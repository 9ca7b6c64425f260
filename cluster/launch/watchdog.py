"""The program that ends a frozen worker which has no launcher above it. It needs only the standard library.

Its parent writes heartbeats to its input. Its argument is the number of seconds for which those may stay away.
"""

import os
import select
import signal
import sys

SECONDS_PER_TICK = 1


def watch(timeout: float) -> None:
    """End the parent if it falls silent. Ticks count, not clock time, so a suspended job is not taken for frozen."""
    parent = os.getppid()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    silence = 0
    while silence <= timeout:
        readable, _, _ = select.select([0], [], [], SECONDS_PER_TICK)
        if readable and not os.read(0, 1 << 16):
            return
        silence = 0 if readable else silence + SECONDS_PER_TICK
    print(f"error: process {parent} has sent no heartbeat for {silence} s, so it is ended.", file=sys.stderr)
    os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    watch(float(sys.argv[1]))
