"""The sbatch script. None of this needs SLURM."""

import subprocess

import pytest

from cluster.launch.slurm import limit_seconds, queue_state
from tests.gpus import put_on_path
from tests.servers.slurm import AWKWARD


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_dry_run_prints_a_script_in_which_names_stay_text(t2g, mixed_dataset, tmp_path):
    flags = ["--launcher", "slurm", "--dry-run", "--nodes", 4, "--gpus", "a100:8", "--time", "1-12", "--account", "lab"]
    flags += ["--directive", "mem=64G", "--directive=--comment=a $b #c", "--directive", "exclusive"]
    script = t2g("train", mixed_dataset.folder, "--out", AWKWARD, *flags).out
    assert not list(tmp_path.iterdir())
    wanted = "nodes=4 gres=gpu:a100:8 cpus-per-task=32 time=1-12 account=lab mem=64G exclusive requeue signal=USR1@120"
    assert {f"#SBATCH --{each}" for each in [*wanted.split(), 'comment="a $b #c"']} <= set(script.splitlines())
    shell = 'srun() { printf "%s\\0" "$@"; }; scontrol() { :; }\n' + script
    words = subprocess.run(["bash"], input=shell, capture_output=True, text=True, check=True).stdout.split("\0")
    assert words[words.index("resume") + 1] == str(tmp_path / AWKWARD) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "flags", [["--partition", "a\nreboot"], ["--directive", "export=ALL,KEY=1"], ["--time", "soon"], ["--gpus", "a b"]]
)
def test_a_value_that_cannot_stand_in_a_script_is_refused(t2g, mixed_dataset, flags):
    outcome = t2g("train", mixed_dataset.folder, "--out", "run", "--launcher", "slurm", "--dry-run", *flags)
    assert (outcome.status, outcome.out) == (2, "")


def test_time_limits_are_read_as_sbatch_reads_them():
    texts = ["90", "2:30", "1:02:03", "2-3", "2-3:04", "2-3:04:05"]
    assert list(map(limit_seconds, texts)) == [5400, 150, 3723, 183_600, 183_840, 183_845]


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("--gpus 2", ["cpus-per-task=8", "mem=16G"]),
        ("--gpus 2 --cpus-per-worker 1 --directive mem-per-gpu=2G", ["cpus-per-task=2", "mem-per-gpu=2G"]),
        ("--workers 2", ["cpus-per-task=2"]),
    ],
)
def test_a_gpu_gets_cores_and_memory_unless_they_are_given(t2g, mixed_dataset, flags, wanted):
    script = t2g("train", mixed_dataset.folder, "--out", "run", "--launcher", "slurm", "--dry-run", *flags.split()).out
    assert [line[10:] for line in script.splitlines() if line.startswith(("#SBATCH --cpus", "#SBATCH --mem"))] == wanted


def test_the_users_own_filters_for_squeue_hide_no_job(monkeypatch, tmp_path):
    put_on_path(monkeypatch, tmp_path / "bin", "squeue", '[ -n "$SQUEUE_PARTITION" ] || echo PENDING')
    monkeypatch.setenv("SQUEUE_PARTITION", "another")
    assert queue_state("7") == "PENDING"
