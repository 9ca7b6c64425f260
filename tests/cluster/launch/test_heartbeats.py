import subprocess
import sys

import pytest

from cluster.launch.node import Silence

BLOCKED = """
import os, time
from cluster.launch import heartbeats

heartbeats.SECONDS_BETWEEN_BEATS = 0.02
beats = []
heartbeats.start_heartbeat(lambda: beats.append(time.monotonic()), longest_wait=0.2)
time.sleep(1.5)
woke = time.monotonic()
while not beats or beats[-1] < woke:
    pass
print(woke - max([beat for beat in beats if beat < woke], default=0))
os._exit(0)
"""


def test_time_for_which_the_listener_itself_was_suspended_is_no_silence(monkeypatch):
    clock = [0]
    monkeypatch.setattr("cluster.launch.node.time", type("Clock", (), {"monotonic": lambda: clock[0]}))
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
def test_heartbeats_stop_while_the_main_thread_is_blocked():
    assert float(subprocess.check_output([sys.executable, "-u", "-c", BLOCKED], timeout=60)) > 0.5
