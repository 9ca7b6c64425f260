import gc
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
from filelock import FileLock

from cluster.cli.entry import main
from cluster.launch.machine import python_environment
from tests.processes import record
from tests.resumption import FLAGS
from tests.tables import mixed_table, prepared, write_csv
from tests.tiers import TIERS

TESTS = Path(__file__).parent


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(items):
    for marker, paths in TIERS.items():
        for path in paths:
            if not (TESTS / path).exists():
                raise pytest.UsageError(f"tests/tiers.py lists {path}, which does not exist.")
            for item in items:
                if item.path.is_relative_to(TESTS / path):
                    item.add_marker(marker)


def pytest_collection_finish():
    """The libraries' objects stay, so collecting garbage among them would only cost time."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def shared_agent():
    """Jobs share an agent only while the environment stays the same, and pytest names each test there."""

    def environment():
        return {name: value for name, value in python_environment().items() if name != "PYTEST_CURRENT_TEST"}

    with mock.patch("cluster.launch.agent.python_environment", environment):
        yield


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def t2g(capfd):
    """Runs the command in this process. Its workers are real ones."""

    def run(*arguments):
        capfd.readouterr()
        status = main(list(map(str, arguments)))
        return Outcome(status, *capfd.readouterr())

    return run


@pytest.fixture
def notes(capfd):
    """What the library has logged since the last call."""
    from data_pipeline.progress import show_notes

    show_notes(1)
    return lambda: capfd.readouterr().err


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("T2G_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not (folder / "criteo").is_dir():
        pytest.skip("the real tables are absent: set T2G_DATA to their folder")
    return folder


@pytest.fixture(scope="session")
def mixed_csv(tmp_path_factory):
    return write_csv(tmp_path_factory.mktemp("mixed") / "mixed.csv", mixed_table(3001))


@pytest.fixture(scope="session")
def mixed_dataset(mixed_csv):
    return prepared(mixed_csv, target="bought", ignore=("spend", "tier"))


@pytest.fixture(scope="session")
def trained_once(tmp_path_factory):
    """Trains a run in the first of pytest's processes that asks for it. Each process gets a copy of its own."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent

    def train(name, source, *flags):
        run = folder / name
        with FileLock(folder / f"{name}.lock"):
            if not run.exists():
                assert main(["train", str(source), "--out", str(run), *flags]) == 0
        assert record(run)["state"] == "finished"
        return shutil.copytree(run, tmp_path_factory.mktemp(name) / "run")

    return train


@pytest.fixture(scope="session")
def mixed_run(trained_once, mixed_csv):
    """A finished run on two workers, straight from the source. Tests must not change it."""
    options = ["--target", "bought", "--ignore", "spend,tier", "--workers", "2", "--epochs", "8", "--device", "cpu"]
    return trained_once("mixed-run", mixed_csv, *options)


@pytest.fixture(scope="session")
def unbroken(trained_once, mixed_dataset):
    """The run of tests/resumption.py on two workers, never interrupted. Tests must not change it."""
    return trained_once("unbroken", mixed_dataset.folder, "--workers", "2", *FLAGS)


@pytest.fixture(scope="session")
def clicks(tmp_path_factory):
    """A dataset of Criteo's shape in three shards. Making it needs no Polars, which a GPU's machine may lack."""
    from benchmarks.click_dataset import write_click_dataset

    return write_click_dataset(tmp_path_factory.mktemp("clicks") / "dataset", 2500, 100, shard_rows=1000)


def pytest_configure():
    gc.set_threshold(50_000)  # loading the libraries makes a million objects
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS / "startup"), os.environ.get("PYTHONPATH")]))
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported
