import signal
import subprocess
import sys

import pytest

from cluster.launch.watchdog import Silence

BLOCKED = """
import time
from types import SimpleNamespace
from cluster.launch import node

plan = SimpleNamespace(heartbeat_timeout=2, wait_seconds=1)
with node._watchdog(plan, node.WorkerInfo(rank=3), 1) as start_beating:
    start_beating()
    busy_until = time.monotonic() + 4
    while time.monotonic() < busy_until:
        pass
    print("still alive", flush=True)
    time.sleep(60)
"""


def test_time_for_which_the_listener_itself_was_suspended_is_no_silence(monkeypatch):
    clock = [0]
    monkeypatch.setattr("cluster.launch.watchdog.time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    silence = Silence(timeout=3, grace=2)

    def after(*pauses):
        for pause in pauses:
            clock[0] += pause
            verdict = silence.is_too_long()
        return verdict

    assert not after(3600) and not after(1, 1, 1, 1) and after(1)
    silence.end()
    assert not after(1, 1, 1) and after(1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a thread's CPU time")
def test_the_watchdog_spares_a_busy_worker_and_kills_a_blocked_one():
    done = subprocess.run([sys.executable, "-c", BLOCKED], capture_output=True, text=True, timeout=50)
    assert done.returncode == -signal.SIGKILL and done.stdout.startswith("still alive\nworker 3 on "), done
