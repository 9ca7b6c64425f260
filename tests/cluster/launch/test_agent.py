"""The parent of a node's workers."""

import os
import signal
from itertools import count

import psutil

from cluster.launch.agent import end_kept_agent
from tests.processes import alive, endless_job, record, wait_until


def agents():
    return [child for child in psutil.Process().children() if "cluster.launch.agent" in child.cmdline()]


def test_jobs_share_a_parent_until_it_dies_or_the_environment_changes(t2g, mixed_dataset, tmp_path, monkeypatch):
    runs = (tmp_path / str(number) for number in count())

    def parent_of_a_job():
        flags = ["--model", "lr", "--workers", 2, "--max-steps", 1, "--device", "cpu"]
        assert t2g("train", mixed_dataset.folder, *flags, "--out", next(runs)).status == 0
        (agent,) = agents()
        return agent

    first = parent_of_a_job()
    assert parent_of_a_job() == first
    first.kill()
    os.waitid(os.P_PID, first.pid, os.WEXITED | os.WNOWAIT)
    second = parent_of_a_job()
    monkeypatch.setenv("ANYTHING", "else")
    assert len({first, second, parent_of_a_job()}) == 3
    end_kept_agent()
    assert not agents()


def test_a_signal_to_the_parent_stops_the_job_cleanly(mixed_dataset, tmp_path):
    with endless_job(mixed_dataset, tmp_path / "run") as (launcher, workers):
        parent = workers[0].parent()
        parent.send_signal(signal.SIGTERM)
        out, _ = launcher.communicate(timeout=60)
    assert launcher.returncode == 143 and '"state": "stopped"' in out and not any(map(alive, [parent, *workers]))


def test_workers_end_when_the_command_and_their_parent_are_killed(mixed_dataset, tmp_path):
    with endless_job(mixed_dataset, tmp_path / "run") as (launcher, workers):
        parent = workers[0].parent()
        family = launcher.children(recursive=True)
        parent.suspend()
        launcher.kill()
        parent.kill()
        wait_until(lambda: not any(map(alive, family)), 20)
    assert record(tmp_path / "run")["state"] == "running"
