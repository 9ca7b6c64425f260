"""How Ray is started or reached. No cluster runs here."""

import os
import subprocess
import sys
from unittest import mock

import pytest

from cluster.launch.ray.connection import connected, private_environment
from data_pipeline import InputError
from tests.servers.network import free_ports


def test_a_private_cluster_is_told_to_contact_nothing(tmp_path):
    variables = private_environment(tmp_path)
    assert variables["HOME"] == str(tmp_path) and (tmp_path / "ray_bootstrap_config.yaml").exists()
    assert variables["RAY_USAGE_STATS_ENABLED"] == variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert variables["RAY_USAGE_STATS_REPORT_URL"].startswith("http://127.0.0.1:")


def test_the_private_clusters_of_one_program_share_the_token_that_ray_keeps(tmp_path):
    first, second = (private_environment(tmp_path)["RAY_AUTH_TOKEN"] for _ in range(2))
    assert first == second and len(first) == 64


@pytest.mark.parametrize(("is_initialized", "cause"), [(True, "connected to Ray already"), (False, "to the network")])
def test_a_programs_own_ray_is_neither_shut_down_nor_opened_to_the_network(monkeypatch, is_initialized, cause):
    monkeypatch.setitem(sys.modules, "ray", mock.Mock(["is_initialized"], is_initialized=lambda: is_initialized))
    monkeypatch.setattr("cluster.launch.ray.connection.stays_on_loopback", lambda: False)
    with pytest.raises(InputError, match=cause), connected(None, 1):
        pass


def test_a_private_home_does_not_hide_the_users_own_packages(tmp_path):
    command = [sys.executable, "-m", "site", "--user-base"]
    outside = subprocess.run(command, capture_output=True, text=True)
    inside = subprocess.run(command, capture_output=True, text=True, env=os.environ | private_environment(tmp_path))
    assert inside.stdout == outside.stdout != ""


@pytest.mark.parametrize(
    ("address", "cause"), [("127.0.0.1:PORT", "no Ray cluster can be reached"), ("ray://127.0.0.1:1", "HOST:PORT")]
)
def test_an_unreachable_cluster_is_an_error(t2g, mixed_dataset, tmp_path, address, cause):
    address = address.replace("PORT", str(*free_ports(1)))
    outcome = t2g("train", mixed_dataset.folder, "--out", tmp_path / "run", "--launcher", "ray", "--address", address)
    assert outcome.status == 2 and cause in outcome.err and not list(tmp_path.iterdir())


def test_workers_get_the_commands_collective_settings_and_no_other_variable():
    launcher = pytest.importorskip("cluster.launch.ray.ray_launcher")
    settings = {"NCCL_DEBUG": "INFO", "TORCH_NCCL_BLOCKING_WAIT": "1", "GLOO_SOCKET_IFNAME": "eth1"}
    with mock.patch.dict(os.environ, settings | {"HOME": "/home/me", "EDITOR": "vi"}, clear=True):
        assert launcher.forwarded_environment(private=False) == settings
        assert launcher.forwarded_environment(private=True) == settings | {"HOME": "/home/me"}
