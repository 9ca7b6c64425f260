"""A run's first job decides its batch by the number of its GPUs."""

import pytest

from cluster.launch.launcher import Launcher
from cluster.launch.plan import LaunchOptions, Layout
from cluster.options import TrainOptions
from cluster.outcomes import Outcome
from cluster.runs import job
from cluster.runs.configuration import Configuration
from data_pipeline.dataset import order


def decided(rows, gpus, **given):
    options = TrainOptions(**given).for_table({"train": rows, "valid": rows // 8}, gpus)
    return options.batch_size, options.epochs


@pytest.mark.parametrize(
    ("rows", "gpus", "expected"),
    [
        (36_000_000, 0, (4096, 1)),
        (36_000_000, 1, (8192, 1)),
        (36_000_000, 2, (16_384, 1)),
        (36_000_000, 8, (32_768, 1)),
        (8_000_000, 64, (8192, 1)),
        (4_000_000_000, 64, (524_288, 1)),
        (2_400_000, 8, (4096, 2)),
        (4000, 8, (256, 40)),
    ],
)
def test_the_batch_grows_with_the_gpus_and_the_epochs_never_do(rows, gpus, expected):
    assert decided(rows, gpus) == expected


def test_what_the_user_gives_is_kept():
    assert decided(36_000_000, 8, batch_size=65_536) == (65_536, 1)
    assert decided(36_000_000, 8, epochs=2) == (32_768, 2)


class IdleGpus(Launcher):
    """Has GPUs, and starts nothing on them."""

    def layout(self, training):
        return Layout(workers=training.workers, world_size=training.workers, device="gpu")

    def run(self, plan):
        self.batch_size = plan.training["batch_size"]
        return Outcome()


@pytest.mark.parametrize("prepared", [True, False])
def test_the_batch_is_stored_and_holds_on_other_gpus(mixed_csv, mixed_dataset, tmp_path, monkeypatch, prepared):
    monkeypatch.setattr(order, "GPU_BATCH", 32)  # so that a small table can outgrow it
    monkeypatch.setattr(order, "STEPS_OF_MANY_GPUS", 10)
    source, values = (mixed_dataset.folder, {}) if prepared else (mixed_csv, {"target": "bought"})
    launcher = IdleGpus(LaunchOptions())
    job.train(tmp_path / "run", Configuration.of([str(source)], values | {"workers": 3}), launcher)
    assert launcher.batch_size == Configuration.load(tmp_path / "run").training.batch_size == 96
    job.resume(tmp_path / "run", {"workers": 1}, launcher)
    assert launcher.batch_size == 96


def test_a_job_that_is_too_small_for_its_gpus_says_so(mixed_dataset, tmp_path, notes):
    for workers in (1, 8):
        config = Configuration.of([str(mixed_dataset.folder)], {"workers": workers})
        job.train(tmp_path / str(workers), config, IdleGpus(LaunchOptions()))
        assert ("1 GPU(s) would finish about as soon as 8" in notes()) == (workers == 8)
