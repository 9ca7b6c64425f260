import json
import os
import sys
import tomllib
from pathlib import Path

import pytest

from cluster.doctor.examination import Check, WorkerChecks, combined_checks
from cluster.doctor.worker import MIN_VERSIONS, check_lock, check_versions
from cluster.outcomes import JobFailed
from data_pipeline.storage.locks import holding
from tests.gpus import needs_cpu_build, put_on_path
from tests.processes import wait_until, workers_of
from tests.resumption import started

BARE_IMAGE = """
import sys
from importlib import metadata

sys.modules.update(polars=None, ray=None, tensorboard=None, tensorboardX=None)
installed = metadata.Distribution.from_name

def from_name(name):
    if name == "table2graph":
        raise metadata.PackageNotFoundError(name)
    return installed(name)

metadata.Distribution.from_name = from_name
"""


def failures(out):
    return {check["name"]: check["message"] for check in json.loads(out)["checks"] if not check["ok"]}


@pytest.fixture
def bare_image(tmp_path):
    """The environment of a GPU image that has a clone, and has installed neither it nor all of its dependencies."""
    (tmp_path / "sitecustomize.py").write_text(BARE_IMAGE)
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(Path(__file__).parents[3])])}


def test_a_dataset_trains_in_a_bare_image(bare_image, mixed_dataset, tmp_path):
    with started(
        "train", mixed_dataset.folder, "--max-steps", 3, "--out", tmp_path / "run", "--json", env=bare_image
    ) as job:
        status, out, err = job.finish()
    assert status == 0 and json.loads(out)["state"] == "finished", err


def test_two_workers_pass_every_check_in_a_bare_image(bare_image, tmp_path):
    (tmp_path / "runs").mkdir()
    flags = ["--workers", 2, "--device", "cpu", "--out", tmp_path / "runs/new", "--wait-minutes", 3, "--json"]
    with started("doctor", *flags, env=bare_image) as job:
        status, out, err = job.finish()
    assert status == 0, out + err
    result = json.loads(out)
    messages = {check["name"]: check["message"] for check in result["checks"] if check["ok"]}
    assert result["ok"] and not list((tmp_path / "runs").iterdir())
    assert list(messages) == ["resources", "folder", "versions", "lock", "devices", "collective", "kernel"]
    assert "table2graph" not in messages["versions"] and f"Python 3.{sys.version_info.minor}" in messages["versions"]
    assert "2 workers under gloo, with sockets on lo" in messages["collective"] and "GB/s" in messages["collective"]


def test_a_worker_that_dies_fails_the_check_that_it_was_making(tmp_path):
    def checking_versions():
        return any('"unfinished": "versions"' in path.read_text() for path in tmp_path.glob("*/rank-0.json"))

    with started("doctor", "--device", "cpu", "--out", tmp_path, "--json") as job:
        wait_until(checking_versions)
        workers_of(job)[0].kill()
        status, out, _ = job.finish()
    assert status == 1 and "worker 0 died of SIGKILL" in failures(out)["versions"] and not list(tmp_path.iterdir())


@needs_cpu_build
def test_gpus_that_torch_cannot_use_fail_with_the_wheels_name(t2g, monkeypatch, tmp_path):
    put_on_path(monkeypatch, tmp_path / "bin", "nvidia-smi", "echo 'NVIDIA H100, 9.0, 580.65.06'")
    outcome = t2g("doctor", "--gpus", 1, "--out", tmp_path)
    assert outcome.status == 1 and "FAILED  resources" in outcome.out and "cu130" in outcome.out


def test_a_torch_that_hangs_as_it_loads_ends_at_the_deadline(t2g, monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("import time; time.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    outcome = t2g("doctor", "--device", "cpu", "--out", tmp_path, "--wait-minutes", 0.01, "--json")
    assert outcome.status == 1 and "libraries did not load" in failures(outcome.out)["launcher"]


def test_a_check_that_hangs_ends_at_the_deadline(t2g, monkeypatch, tmp_path):
    (tmp_path / "lightning.py").write_text("import time; time.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    outcome = t2g("doctor", "--device", "cpu", "--out", tmp_path, "--wait-minutes", 0.4, "--json")
    assert outcome.status == 1 and "ran out of time" in failures(outcome.out)["versions"]


def test_a_folder_that_cannot_be_made_fails(t2g, tmp_path):
    (tmp_path / "file").touch()
    outcome = t2g("doctor", "--device", "cpu", "--out", tmp_path / "file/runs", "--json")
    assert outcome.status == 1 and "with --out" in failures(outcome.out)["folder"]


def test_a_lock_that_does_not_show_fails(tmp_path):
    with holding(tmp_path):
        assert "shows" in check_lock(tmp_path)
    with pytest.raises(JobFailed, match="flock across nodes"):
        check_lock(tmp_path)


def test_nodes_must_agree_on_torch_and_a_failure_names_its_workers():
    def findings(rank, host, torch, locked):
        checks = [Check("versions", True, f"torch {torch}"), Check("lock", locked, "seen" if locked else "unseen")]
        return WorkerChecks(rank, host, checks, {"torch": torch})

    everyone = [findings(0, "a", "2.11", True), findings(1, "b", "2.13", False), findings(2, "b", "2.13", False)]
    versions, lock = combined_checks(everyone)
    assert not versions.ok and "rank 0 on a: torch 2.11\nrank 1,2 on b: torch 2.13\ntorch differs" in versions.message
    assert lock == Check("lock", False, "rank 1,2 on b: unseen")


def test_an_old_numpy_fails_at_the_bound_that_pip_would_keep():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    for name, least in MIN_VERSIONS.items():
        assert f"{name}>={least[0]}.{least[1]}" in project["dependencies"]
    with pytest.raises(JobFailed, match=r"pip install 'numpy>=2\.2'"):
        check_versions({"torch": "2.11.0+cu130", "numpy": "2.1.3"})
