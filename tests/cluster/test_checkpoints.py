import json
import shutil
from zipfile import ZipFile

import numpy as np
import pytest

from cluster.checkpoints import checkpoint_path, checkpoint_steps, newest_intact, opened, write_checkpoint
from tests.processes import record

pytestmark = pytest.mark.usefixtures("one_worker_in_process")
ARRAYS = {"a/weights": np.arange(12.0).reshape(3, 4), "b": np.array(7)}


def test_no_changed_byte_or_cut_goes_unnoticed_unless_it_changes_nothing(tmp_path):
    (tmp_path / "best").write_bytes(b"the best model")
    for step in (1, 2):
        write_checkpoint(tmp_path, {"step": step}, ARRAYS, tmp_path / "best", keep=2)
    path, random, noticed = checkpoint_path(tmp_path, 2), np.random.default_rng(0), 0
    whole = path.read_bytes()
    for place in range(len(whole)):
        changed = whole[:place] + bytes([whole[place] ^ random.integers(1, 256)]) + whole[place + 1 :]
        path.write_bytes(whole[:place] if place % 10 == 0 else changed)
        noticed += (step := newest_intact(tmp_path)) == 1
        with opened(tmp_path, step) as checkpoint:
            arrays = checkpoint.arrays()
            assert checkpoint.state["step"] == step and arrays.keys() == ARRAYS.keys()
            assert all(np.array_equal(arrays[name], ARRAYS[name]) for name in ARRAYS)
            assert ZipFile(checkpoint.file).read("model.npz") == b"the best model"
    assert noticed > 0.7 * len(whole)


def test_the_newest_few_are_kept(tmp_path):
    for step in (5, 40, 999_999_999, 1_000_000_000):
        write_checkpoint(tmp_path, {"step": step}, ARRAYS, None, keep=3)
    assert checkpoint_steps(tmp_path) == [1_000_000_000, 999_999_999, 40]


def test_a_checkpoint_of_a_newer_format_is_refused_and_the_run_left_alone(t2g, mixed_run, tmp_path):
    run = shutil.copytree(mixed_run, tmp_path / "run")
    with ZipFile(checkpoint_path(run, 10**6), "w") as archive:
        archive.writestr("state.json", json.dumps({"version": 99}))
    outcome = t2g("resume", run, "--epochs", 100)
    assert outcome.status == 2 and "format version 99" in outcome.err and record(run) == record(mixed_run)


@pytest.mark.parametrize(("flags", "steps"), [([], [12]), (["--checkpoint-minutes", 0], [12, 8, 4])])
def test_checkpoints_follow_the_clock(t2g, mixed_dataset, tmp_path, flags, steps):
    """The clock is read between calls from Lightning, and a validation ends a call."""
    t2g(
        "train",
        mixed_dataset.folder,
        "--max-steps",
        12,
        "--validate-every",
        4,
        "--device",
        "cpu",
        *flags,
        "--out",
        tmp_path / "run",
    )
    assert checkpoint_steps(tmp_path / "run") == steps
