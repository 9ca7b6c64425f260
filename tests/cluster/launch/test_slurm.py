import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import cluster
from data_pipeline.dataset.folder import Dataset
from tests.gpus import needs_cpu_build
from tests.processes import COMMAND, record, wait_until
from tests.resumption import FLAGS, assert_same_run, saved_step, started
from tests.servers.slurm import AWKWARD, ask
from tests.tables import floats, prepared, read_csv


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def logged(job, text, times=1):
    wait_until(lambda: Path(job["log"]).read_text().count(text) >= times, 180)


def wait_for_end(job):
    wait_until(lambda: not ask("squeue", "-h", "-j", job["slurm_job"]), 240)


def test_a_job_on_two_nodes_survives_its_time_limit_and_a_preemption(t2g, slurm, mixed_dataset, unbroken, tmp_path):
    run = tmp_path / AWKWARD
    flags = ["--launcher", "slurm", "--nodes", 2, "--time", 30, "--partition", "spot"]
    job = t2g("train", mixed_dataset.folder, "--out", run, *flags, *FLAGS).json
    assert job["state"] == "running" and "in use" in t2g("resume", run).err
    wait_until(lambda: saved_step(run), 180)
    ask("scancel", "--signal=USR1", job["slurm_job"])
    logged(job, "stopped by SIGUSR1")
    wait_until(lambda: ask("squeue", "-h", "-o", "%T", "-j", job["slurm_job"]) == "PENDING")
    waiting = t2g("status", run, "--json").json
    assert (waiting["state"], waiting["queued"], waiting["checkpoint_step"]) == ("running", True, waiting["step"])

    wait_until(lambda: saved_step(run) > waiting["step"], 180)
    ask("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    logged(job, "stopped by SIGTERM")
    logged(job, "resuming from step", times=2)
    wait_for_end(job)
    assert t2g("status", run, "--json").json["state"] == "finished" and record(run)["nodes"] == 2
    assert_same_run(run, unbroken)
    assert not list(tmp_path.rglob("owned"))


def test_a_cancelled_job_saves_and_stays_stopped_and_srun_resumes_it(t2g, slurm, mixed_dataset, unbroken, tmp_path):
    run = tmp_path / "run"
    job = t2g("train", mixed_dataset.folder, "--out", run, "--launcher", "slurm", "--workers", 2, *FLAGS).json
    wait_until(lambda: saved_step(run), 180)
    ask("scancel", job["slurm_job"])
    wait_for_end(job)
    stopped = t2g("status", run, "--json").json
    assert (stopped["state"], stopped["checkpoint_step"]) == ("stopped", stopped["step"])
    with started("resume", run, "--workers", 1, "--json", command=["srun", "--nodes=2", *COMMAND]) as step:
        status, out, err = step.finish()
    assert status == 0 and json.loads(out)["nodes"] == 2, err
    assert_same_run(run, unbroken)


def test_prepare_under_slurm_gets_every_option(t2g, slurm, mixed_csv, tmp_path):
    flags = ["--target", "bought", "--ignore", "spend", "--missing", '"n,a",$x', "--fractions", "6,2,2", "--json"]
    wait_for_end(t2g("prepare", mixed_csv, *flags, "--out", tmp_path / AWKWARD, "--launcher", "slurm").json)
    local = prepared(mixed_csv, target="bought", ignore=("spend",), missing=("n,a", "$x"), fractions=(6, 2, 2))
    assert Dataset(tmp_path / AWKWARD).fingerprint == local.fingerprint


def test_predict_under_slurm_spreads_over_two_nodes_with_every_option(t2g, slurm, mixed_run, mixed_csv, tmp_path):
    command = ["predict", mixed_run, mixed_csv, "--keep", "user,city", "--missing", "n/a"]
    job = t2g(*command, "--out", "spread.csv", "--launcher", "slurm", "--nodes", 2, "--json").json
    wait_for_end(job)
    assert "with 2 CPU worker(s)" in Path(job["log"]).read_text() and t2g(*command, "--out", "alone.csv").status == 0
    assert floats(tmp_path / "spread.csv") == pytest.approx(floats(tmp_path / "alone.csv"), abs=1e-12)
    assert read_csv(tmp_path / "spread.csv")["user"] == read_csv(mixed_csv)["user"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--nodes 3", "SLURM refuses"),
        ("--workers 3", "SLURM refuses"),
        ("--gpus 3 --workers 1 --device cpu", "SLURM refuses"),
        ("--partition none", "invalid partition"),
        ("--directive memm=1G", "--memm"),
        ("--target bougt", "Did you mean 'bought'?"),
    ],
)
def test_a_job_that_can_never_run_is_refused_at_once(t2g, slurm, mixed_csv, tmp_path, flags, cause):
    target = [] if "--target" in flags else ["--target", "bought"]
    outcome = t2g("train", mixed_csv, *target, "--out", "run", "--launcher", "slurm", *flags.split())
    assert outcome.status == 2 and cause in outcome.err and not list(tmp_path.iterdir())


@needs_cpu_build
@pytest.mark.parametrize("command", ["train", "sweep --grid seed=0,1"])
def test_gpus_are_not_queued_for_with_a_cpu_build_of_torch(t2g, slurm, mixed_dataset, tmp_path, command):
    outcome = t2g(*command.split(), mixed_dataset.folder, "--out", "run", "--launcher", "slurm", "--gpus", 1)
    assert outcome.status == 2 and "is a CPU build" in outcome.err and "cu130" in outcome.err
    assert not list(tmp_path.iterdir())


@needs_cpu_build
def test_an_allocation_with_gpus_never_trains_on_cpus_unasked(slurm, mixed_dataset, tmp_path):
    with started("train", mixed_dataset.folder, "--out", "run", command=["srun", "--gres=gpu:1", *COMMAND]) as step:
        status, _, err = step.finish()
    assert status == 2 and "is a CPU build" in err and not list(tmp_path.iterdir())


def test_every_node_of_a_step_has_its_address(slurm):
    code = "from cluster.launch.slurm import node_addresses; print(*node_addresses())"
    assert ask("srun", "--nodes=2", sys.executable, "-c", code).split() == ["127.0.0.1"] * 4


def test_the_doctor_runs_a_batch_job_on_two_nodes_and_leaves_nothing(t2g, slurm, tmp_path):
    result = t2g("doctor", "--launcher", "slurm", "--nodes", 2, "--time", "4:00:00", "--wait-minutes", 3, "--json").json
    messages = {check["name"]: check["message"] for check in result["checks"]}
    assert result["ok"] and "SLURM ran job" in messages["launcher"] and "2 workers under gloo" in messages["collective"]
    assert not list(tmp_path.iterdir()) and not ask("squeue", "-h")


@pytest.mark.parametrize(
    ("flags", "cause"), [("--nodes 3", "SLURM refuses"), ("--directive begin=now+1hour", "still queued")]
)
def test_the_doctor_tells_of_a_job_that_slurm_does_not_start(t2g, slurm, tmp_path, flags, cause):
    outcome = t2g("doctor", "--launcher", "slurm", "--wait-minutes", 0.01, *flags.split(), "--json")
    (check,) = json.loads(outcome.out)["checks"]
    assert (outcome.status, check["name"], check["ok"]) == (1, "launcher", False) and cause in check["message"]
    assert not list(tmp_path.iterdir()) and not ask("squeue", "-h")


def test_an_optuna_search_under_slurm_starts_ray_on_two_nodes(t2g, slurm, mixed_dataset, tmp_path):
    flags = ["--model", "group-fhim", "--grid", "lambda_factors=0.3,0.03,0.01", "--json"]
    flags += ["--range", "lambda_linear=0.003..0.03", "--trials", 6]
    flags += ["--launcher", "slurm", "--allocation", 2, "--out", "my sweep"]
    job = t2g("sweep", mixed_dataset.folder, *flags).json
    assert job["state"] == "running" and "in use" in t2g("sweep", mixed_dataset.folder, *flags).err
    wait_until(lambda: not ask("squeue", "-h", "-j", job["slurm_job"]), 150)
    result = t2g("status", "my sweep", "--json").json
    log = (tmp_path / job["log"]).read_text()
    assert result["state"] == "finished" and len(result["trials"]) == 6 and result["test"]["auc"] > 0.9, log
    assert "2 node(s)" in log and "ExitCode=0:0" in ask("scontrol", "show", "job", job["slurm_job"])


def interactively(*command, tasks=1):
    """The output of a command that is typed into `srun --pty bash`."""
    shell = f'[ "$SLURM_PROCID" != 0 ] || {shlex.join(map(str, command))}'
    step = ["srun", f"--nodes={tasks}", "--pty", "bash", "-c", shell]
    terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])", *step]
    return subprocess.run(terminal, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stdout


def test_a_job_on_two_nodes_starts_from_an_interactive_step(slurm, mixed_dataset, tmp_path):
    flags = ["--launcher", "slurm", "--nodes", 2, "--model", "lr", "--max-steps", 2, "--no-refit"]
    interactively(*COMMAND, "train", mixed_dataset.folder, "--out", "run", *flags)
    wait_until(lambda: not ask("squeue", "-h"), 240)
    assert (record(tmp_path / "run")["state"], record(tmp_path / "run")["nodes"]) == ("finished", 2)


def test_only_the_tasks_of_a_step_join_it_from_an_interactive_one(slurm, tmp_path):
    code = "from cluster.launch.launcher import membership as m; print('rank', m() and m().rank)"
    rank = [sys.executable, "-c", code]
    assert "rank None" in interactively(*rank, tasks=2)
    assert {"0", "1"} <= set(interactively("srun", "--overlap", "--nodes=2", *rank, tasks=2).split())
    interactively("sbatch", "--nodes=1", "--ntasks=1", "--output=batch.out", f"--wrap={shlex.join(rank)}", tasks=2)
    wait_until(lambda: not ask("squeue", "-h"))
    assert (tmp_path / "batch.out").read_text().split() == ["rank", "None"]


def test_a_job_holds_no_gpu_while_its_source_is_prepared(slurm, mixed_csv, tmp_path, monkeypatch):
    monkeypatch.setattr("cluster.runs.job.require_gpu_build", lambda: None)
    monkeypatch.chdir(tmp_path)
    run = cluster.train(mixed_csv, target="bought", out="run", launcher="slurm", gpus=1, cpus_per_worker=1)
    waiting = subprocess.check_output(["scontrol", "show", "job", run.slurm_job], text=True)
    first = int(run.slurm_job) - 1
    assert f"Dependency=afterany:{first}" in waiting and "gres:gpu" in waiting
    assert "gpu" not in subprocess.check_output(["squeue", "--format=%b", f"--jobs={first}"], text=True)
    subprocess.run(["scancel", run.slurm_job], check=True)
    wait_until((tmp_path / "run/dataset/manifest.json").exists, 120)
