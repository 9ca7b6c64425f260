import gzip
import json
import re
import sys
import time
from contextlib import suppress

import psutil

from data_pipeline.dataset.folder import Dataset
from tests.processes import COMMAND, alive, record, wait_until, workers_of
from tests.resumption import FLAGS, assert_same_run, saved_step, started
from tests.servers.network import free_ports
from tests.servers.torchrun import two_nodes


def test_a_job_on_two_nodes_stops_fails_and_finishes_as_one(mixed_csv, unbroken, tmp_path):
    run = tmp_path / "run"
    source = [mixed_csv, "--target", "bought", "--ignore", "spend,tier"]
    with two_nodes("train", *source, "--out", run, *FLAGS) as (first, second):
        first.reach(run, 1)
        second.terminate()
        stopped = json.loads(first.finish()[1])
        second.finish()
    assert (stopped["state"], stopped["nodes"], stopped["step"]) == ("stopped", 2, saved_step(run))

    with two_nodes("resume", run, processes=(1, 2)) as (first, second):
        first.reach(run, saved_step(run) + 1)
        workers = workers_of(first) + workers_of(second)
        assert workers == first.children() + sorted(second.children(), key=lambda each: each.name())
        workers[2].kill()
        errors = [node.finish(60)[2] for node in (first, second)]
    assert all(re.search("error: process 2 on .* has gone", text) for text in errors) and not any(map(alive, workers))
    assert record(run)["state"] == "failed"

    with two_nodes("resume", run, "--workers", 1, "--json") as nodes:
        (status, out, err), (other_status, other_out, _) = (node.finish() for node in nodes)
    assert (status, other_status, other_out) == (0, 0, ""), err
    assert json.loads(out)["state"] == "finished" and "2 CPU worker(s) on 2 nodes" in err
    assert_same_run(run, unbroken, exact=False)


def test_torchruns_own_restart_resumes_though_the_restart_counts_differ(mixed_dataset, unbroken, tmp_path):
    run = tmp_path / "run"
    (port,) = free_ports(1)
    flags = f"--nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1 --master-port {port}"
    # As with agents that restart for each other's sake: rank 0's counts no restart, and rank 1's does.
    miscount = 'TORCHELASTIC_RESTART_COUNT=$((RANK * TORCHELASTIC_RESTART_COUNT)) exec "$@"'
    program = ["--no-python", "bash", "-c", miscount, "bash", *COMMAND]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *flags.split(), *program]
    with started("train", mixed_dataset.folder, "--out", run, *FLAGS, command=torchrun) as job:
        job.reach(run, 200)
        workers_of(job)[1].kill()
        status, _, err = job.finish()
    assert status == 0 and "resuming from step" in err
    assert_same_run(run, unbroken)


def test_predict_waits_for_a_node_that_has_far_more_rows(mixed_run, mixed_csv, tmp_path):
    header, *lines = mixed_csv.read_bytes().splitlines(keepends=True)
    (tmp_path / "a.csv").write_bytes(header + lines[0])
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress(header + b"".join(lines) * 200, compresslevel=1))
    sources = tmp_path / "a.csv", tmp_path / "b.csv.gz"
    with two_nodes("predict", mixed_run, *sources, "--workers", 1, "--out", tmp_path / "p.parquet", "--json") as nodes:
        (status, out, err), (other_status, _, _) = (node.finish() for node in nodes)
    assert (status, other_status) == (0, 0) and "2 part(s) with 2 CPU worker(s)" in err, err
    assert json.loads(out)["rows"] == 1 + 200 * len(lines)


def test_a_folder_that_another_node_cannot_see_is_an_error_on_both(mixed_dataset, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    folders = tmp_path / "first", tmp_path / "second"
    with two_nodes("train", mixed_dataset.folder, "--out", "runs/a", *FLAGS, folders=folders) as nodes:
        wait_until(lambda: all(node.poll() is not None for node in nodes), 90)
        assert all(f"cannot see {tmp_path}/second/runs/a" in node.finish()[2] for node in nodes)


def test_bad_input_on_the_first_node_ends_the_other(mixed_csv, tmp_path):
    with two_nodes("train", mixed_csv, "--target", "bougt", "--out", tmp_path / "run", *FLAGS) as nodes:
        assert all("Did you mean 'bought'?" in node.finish(90)[2] for node in nodes)
    assert not list(tmp_path.iterdir())


def test_all_nodes_that_see_a_large_source_prepare_it(t2g, tmp_path):
    """A node that has other rows under the same name takes no part."""
    folders = [tmp_path / name for name in ("first", "second")]
    for seed, folder in enumerate(folders):
        folder.mkdir()
        assert t2g("generate", "criteo", "--rows", 800_000, "--seed", seed, "--out", folder / "rows.txt").status == 0
    assert t2g("prepare", folders[0] / "rows.txt", "--format", "criteo", "--out", tmp_path / "alone").status == 0

    def shares(name, folders):
        flags = ["rows.txt", "--format", "criteo", "--out", tmp_path / name]
        with two_nodes("prepare", *flags, folders=folders) as nodes:
            written = [0, 0]
            while any(node.poll() is None for node in nodes):
                for rank, node in enumerate(nodes):
                    with suppress(psutil.Error):
                        counts = [each.io_counters().write_chars for each in node.children(recursive=True)]
                        written[rank] = max(written[rank], sum(counts))
                time.sleep(0.1)
            assert [node.finish()[0] for node in nodes] == [0, 0]
        assert Dataset(tmp_path / name).shards == Dataset(tmp_path / "alone").shards
        return written[1] / sum(written)

    assert shares("together", [folders[0]] * 2) > 0.2
    assert shares("apart", folders) < 0.05
