import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cluster.families.registry import ENTRY_POINT_GROUP
from tests.processes import COMMAND
from tests.tables import prepared, write_csv


@pytest.fixture(scope="session")
def toy_package(tmp_path_factory):
    """A folder in which toy_family.py is installed, as pip would leave it."""
    folder = tmp_path_factory.mktemp("site-packages")
    shutil.copy(Path(__file__).with_name("toy_family.py"), folder)
    metadata = folder / "toy_family-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-family\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[{ENTRY_POINT_GROUP}]\ntoy = toy_family:ToyFamily\n")
    return folder


@pytest.fixture(scope="session")
def t2g_with_toy(toy_package):
    """Runs the command in a new process that has the toy package, and returns its JSON."""
    path = os.pathsep.join([str(toy_package), *filter(None, sys.path)])

    def run(*arguments):
        command = [*COMMAND, *map(str, arguments), "--json"]
        done = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stdout if "--help" in arguments else json.loads(done.stdout)

    return run


@pytest.fixture(scope="session")
def linear_csv(tmp_path_factory):
    a, b = np.random.default_rng(0).normal(size=(2, 500))
    return write_csv(tmp_path_factory.mktemp("linear") / "linear.csv", {"a": a, "b": b, "y": 10 + 3 * a - 2 * b})


@pytest.fixture(scope="session")
def linear_dataset(linear_csv):
    return prepared(linear_csv, target="y").folder
