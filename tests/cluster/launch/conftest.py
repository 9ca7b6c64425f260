import os
from importlib.util import find_spec
from shutil import which
from unittest import mock

import pytest

from data_pipeline.storage.locations import location
from tests.servers.network import closed_network
from tests.servers.ray_nodes import NORMAL_PRIORITY, ray_cluster
from tests.servers.s3 import find_weed, s3_server
from tests.servers.slurm import PROGRAMS, slurm_cluster


@pytest.fixture(scope="module", autouse=True)
def closed():
    with closed_network() as closed, mock.patch.dict(os.environ, NORMAL_PRIORITY):
        yield closed


@pytest.fixture(scope="module")
def slurm(closed):
    if missing := [program for program in PROGRAMS if not which(program)]:
        pytest.skip(f"SLURM is not installed: there is no {missing[0]}")
    if not closed or os.geteuid():
        pytest.skip("SLURM's daemons listen on every interface, so they need root and a network namespace")
    with pytest.MonkeyPatch.context() as monkeypatch, slurm_cluster(monkeypatch):
        yield


@pytest.fixture(scope="module")
def s3(closed):
    if not find_weed() or not find_spec("s3fs"):
        pytest.skip("there is no S3 server to test with: install SeaweedFS's weed, and the [s3] extra")
    with pytest.MonkeyPatch.context() as monkeypatch, s3_server(monkeypatch) as proxy:
        # A client from another module's tests would still point at that module's server.
        location("s3://bucket").fs.clear_instance_cache()
        yield proxy


@pytest.fixture(scope="module")
def ray_nodes(closed):
    if not find_spec("ray"):
        pytest.skip("Ray is not installed")
    with ray_cluster() as cluster:
        yield cluster
