"""The parent of a node's workers."""

import signal

import psutil

from cluster.launch.fork_server import end_idle_server
from tests.processes import alive, endless_job


def fork_servers():
    return [child for child in psutil.Process().children() if "cluster.launch.fork_server" in child.cmdline()]


def test_jobs_share_a_parent_until_it_dies_or_the_environment_changes(t2g, tmp_path, monkeypatch):
    def parent_of_a_job():
        """Without torch, the job ends at once."""
        t2g("doctor", "--device", "cpu", "--out", tmp_path)
        (server,) = fork_servers()
        return server

    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError")
    monkeypatch.syspath_prepend(tmp_path)
    first = parent_of_a_job()
    assert parent_of_a_job() == first
    first.kill()
    while alive(first):
        pass
    second = parent_of_a_job()
    monkeypatch.setenv("ANYTHING", "else")
    assert len({first, second, parent_of_a_job()}) == 3
    end_idle_server()
    assert not fork_servers()


def test_a_signal_to_the_parent_stops_the_job_cleanly(mixed_dataset, tmp_path):
    with endless_job(mixed_dataset, tmp_path / "run") as (launcher, workers):
        parent = workers[0].parent()
        parent.send_signal(signal.SIGTERM)
        out, _ = launcher.communicate(timeout=60)
    assert launcher.returncode == 143 and '"state": "stopped"' in out and not any(map(alive, [parent, *workers]))
