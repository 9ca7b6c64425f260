import json
import os
from itertools import cycle

import pytest
from deltalake import DeltaTable, write_deltalake

from benchmarks.click_dataset import write_click_dataset
from data_pipeline import InputError
from data_pipeline.dataset.folder import Dataset
from data_pipeline.dataset.loader import BatchLoader
from data_pipeline.options import CacheOptions, ReadOptions
from data_pipeline.preparation import splitters as shards
from data_pipeline.readers.layout import Expected
from data_pipeline.readers.table import Table
from data_pipeline.storage import locks
from data_pipeline.storage.atomic import copy_file, copy_folder
from data_pipeline.storage.locations import download, location
from tests.lakes import events, iceberg_table, write_partitioned
from tests.processes import alive, wait_until
from tests.resumption import ENDLESS, FLAGS, assert_same_run, saved_step, started
from tests.servers.network import free_ports
from tests.servers.s3 import KEY, SECRET
from tests.servers.torchrun import two_nodes
from tests.tables import floats, prepared

PREPARING = ["--target", "bought", "--ignore", "spend,tier"]


@pytest.fixture(scope="module")
def source(s3, mixed_csv):
    path = location("s3://bucket/raw logs/mixed.csv")
    copy_file(mixed_csv, path)
    return path


def fetch(folder, local):
    for name in folder.fs.find(folder.path):
        path = local / os.path.relpath(name, folder.path)
        path.parent.mkdir(parents=True, exist_ok=True)
        download(location(f"s3://{name}"), path)
    return local


def test_a_job_on_two_nodes_goes_from_s3_to_s3_through_a_stop(t2g, source, unbroken, tmp_path):
    run = location("s3://bucket/runs/first")
    flags = ["--cache-folder", tmp_path / "cache", *FLAGS]
    with two_nodes("train", "s3://bucket/raw logs/*.csv", *PREPARING, "--out", run, *flags) as (first, second):
        first.reach(run, 1)
        assert t2g("status", run, "--json").json["state"] == "running"
        second.terminate()
        assert json.loads(first.finish()[1])["step"] == saved_step(run)
    assert t2g("status", run, "--json").json["state"] == "stopped"
    with two_nodes("resume", run) as nodes:
        assert [node.finish()[0] for node in nodes] == [0, 0]
    copy = fetch(run, tmp_path / "copy")
    assert_same_run(copy, unbroken)
    assert list(copy.glob("tensorboard/events.*")) and len(list(tmp_path.glob("cache/*/*.t2g-shard"))) == 4
    for path in filter(os.path.isfile, copy.rglob("*")):
        assert KEY.encode() not in path.read_bytes() and SECRET.encode() not in path.read_bytes()

    assert t2g("evaluate", run, "--cache-folder", tmp_path, "--json").json == t2g("evaluate", copy, "--json").json
    out = location("s3://bucket/p.csv")
    assert t2g("predict", run, source, "--out", out).status == 0
    assert t2g("predict", copy, source, "--out", tmp_path / "p.csv").status == 0
    assert list(floats(out)) == list(floats(tmp_path / "p.csv"))
    assert "already exists" in t2g("predict", run, source, "--out", out).err


def test_requests_that_fail_for_a_while_are_tried_again(t2g, s3, source, mixed_dataset):
    s3.faults = cycle([None] * 15 + ["busy"] + [None] * 15 + ["drop"])
    s3.requests.clear()
    try:
        outcome = t2g("prepare", source, *PREPARING, "--split-megabytes", 0.05, "--out", "s3://bucket/faulty")
    finally:
        s3.faults = iter(())
    assert outcome.status == 0 and len(s3.requests) > 64, outcome.err
    assert Dataset("s3://bucket/faulty").fingerprint == mixed_dataset.fingerprint


def test_shards_are_fetched_once_checked_and_kept_under_the_limit(s3, mixed_csv, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    local = prepared(mixed_csv, target="bought")
    for path in local.folder.glob("*.*"):
        copy_file(path, location("s3://bucket/small") / path.name)
    size, count = max(shard.bytes for shard in local.shards["train"]), len(local.shards["train"])
    remote = Dataset("s3://bucket/small", CacheOptions(cache_folder=str(tmp_path), cache_gigabytes=2.5 * size / 1e9))
    s3.requests.clear()
    for index in [*range(count), count - 1, count - 2]:
        assert (remote.map("train", index).codes == local.map("train", index).codes).all()
        assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= 2.5 * size
    assert sum(request.startswith("GET") and "train-" in request for request in s3.requests) == count > 3
    (shard := remote.folder / "train-00000.arrow").write_bytes(shard.read_bytes()[::-1])
    with pytest.raises(InputError, match="has changed"):
        remote.map("train", 0)


@pytest.fixture(scope="module")
def many_shards(s3, tmp_path_factory):
    local = write_click_dataset(tmp_path_factory.mktemp("many") / "dataset", 24 * 510, 100, shard_rows=510)
    copy_folder(local.folder, location("s3://bucket/many"))
    return local


def fetched_shards(s3):
    return [request for request in s3.requests if request.startswith("GET") and "train-" in request]


def test_each_of_four_nodes_fetches_its_share_once_and_ahead_of_time(s3, many_shards, tmp_path):
    for rank in range(4):
        remote = Dataset("s3://bucket/many", CacheOptions(cache_folder=str(tmp_path / str(rank))))
        settings = {"seed": 0, "rank": rank, "workers": 4, "interleave": 4}
        s3.requests.clear()
        batches = iter(BatchLoader(remote, "train", 128, **settings))
        first = next(batches)
        wait_until(lambda: len(fetched_shards(s3)) >= 2, 20)  # the second is needed 15 steps from now
        expected = BatchLoader(many_shards, "train", 128, **settings)
        assert all(ours.codes.equal(theirs.codes) for ours, theirs in zip([first, *batches], expected, strict=True))
        assert len(set(fetched_shards(s3))) == len(fetched_shards(s3)) <= 24 / 4 + 2


@pytest.mark.usefixtures("one_worker_in_process")
def test_a_run_from_s3_interleaves_unless_it_began_without(t2g, s3, many_shards, tmp_path):
    flags = ["--model", "fm", "--max-steps", 6, "--batch-size", 512, "--device", "cpu", "--cache-folder", tmp_path]

    def predictions(name, dataset, *more):
        assert t2g("train", dataset, *flags, *more, "--out", tmp_path / name).status == 0
        return floats(tmp_path / name / "test_predictions.csv").tolist()

    remote = predictions("remote", "s3://bucket/many")
    assert remote == predictions("local", many_shards.folder, "--interleave", 16)
    assert remote != predictions("earlier", many_shards.folder)
    config = tmp_path / "earlier/config.yaml"
    config.write_text(config.read_text().replace("interleave: 1\n", ""))
    assert t2g("resume", tmp_path / "earlier", "--dataset", "s3://bucket/many", "--max-steps", 8).status == 0
    assert "interleave: 1\n" in config.read_text()
    cramped = t2g("resume", tmp_path / "remote", "--max-steps", 8, "--cache-gigabytes", 0.001)
    assert cramped.status == 2 and "--cache-gigabytes must be at least" in cramped.err


@pytest.mark.parametrize("source", ["s3://bucket/parts", "s3://bucket/parts/*.csv"])
def test_many_files_are_asked_about_together_and_keep_their_order(s3, source, monkeypatch):
    for number in range(20):
        location(f"s3://bucket/parts/{number:02}.csv").write_text(f"x,y\n{number},a\n")
    monkeypatch.setattr(s3, "delay", 0.05)
    s3.most_held = 0
    table = Table([source], ReadOptions(), Expected(("y",)))
    assert [file.path.name for file in table.files] == [f"{number:02}.csv" for number in range(20)]
    assert s3.most_held >= 4


@pytest.mark.parametrize("count", [1, 2])
def test_a_job_whose_lease_is_taken_over_ends_with_its_workers_and_writes_no_more(s3, mixed_dataset, count):
    run = location(f"s3://bucket/runs/taken-{count}")
    with started("train", mixed_dataset.folder, "--out", run, "--workers", count, *ENDLESS) as job:
        job.reach(run, 1)
        workers = job.children(recursive=True)
        (run / f"{locks.LOCK}-2").write_bytes(b"of the other job")
        status, _, err = job.finish(60)
        assert bool(workers) == (count > 1) and not any(map(alive, workers))
    assert status == 1 and "taken over" in err and "Traceback" not in err, err
    assert json.loads((run / "run.json").read_bytes())["state"] == "running"
    assert (run / f"{locks.LOCK}-2").exists()


def test_a_lease_keeps_a_second_job_out_until_its_holder_is_dead(s3, monkeypatch):
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.5)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 4)
    folder = location("s3://bucket/leased")
    with locks.holding(folder), pytest.raises(InputError, match="in use"), locks.holding(folder):
        pass
    assert not locks.is_held(folder)
    (folder / f"{locks.LOCK}-1").write_bytes(b"of a killed job")
    with locks.holding(folder):
        assert locks.is_held(folder)
    assert not folder.exists()


@pytest.mark.parametrize(
    ("url", "variables", "cause"),
    [
        ("s3://bucket/x.csv", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no credentials"),
        ("s3://bucket/x.csv", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "refused access"),
        ("s3://bucket/x.csv", {"AWS_ENDPOINT_URL_S3": "http://127.0.0.1:PORT"}, "cannot be reached"),
        ("s3://bucket/x.csv", {}, "s3://bucket/x.csv"),
        ("s3://absent/x.csv", {}, "no such bucket"),
        (f"s3://{KEY}:{SECRET}@bucket/x.csv", {}, "AWS_* variables"),
        ("gs://bucket/x.csv", {}, "not supported"),
    ],
)
def test_bad_access_is_a_short_error(s3, tmp_path, url, variables, cause):
    variables = {name: value.replace("PORT", str(*free_ports(1))) for name, value in variables.items()}
    with started(
        "train", url, "--target", "y", "--device", "cpu", "--out", tmp_path / "run", env=os.environ | variables
    ) as job:
        status, _, err = job.finish(60)
    assert status == 2 and cause in err and "Traceback" not in err and SECRET not in err, err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["delta", "partitions", "iceberg"])
def test_a_lakes_table_trains_from_s3(s3, tmp_path, kind):
    table, source = events(1000), location(f"s3://bucket/{kind}/shop/events")
    source = source.with_name("events [eu]") if kind == "partitions" else source
    if kind == "delta":
        write_deltalake(tmp_path / "events", table, partition_by=["region"])
        DeltaTable(tmp_path / "events").delete("id < 100")
    elif kind == "iceberg":
        iceberg_table(tmp_path, table, f"s3://bucket/{kind}").delete("id < 100")
    else:
        write_partitioned(table[100:], tmp_path / "events")
    if kind != "iceberg":
        source.fs.put(str(tmp_path / "events"), source.path, recursive=True)
    flags = ["--target", "y", "--ignore", "id", "--device", "cpu", "--epochs", 4, "--json"]
    # In this process, an earlier test may have started deltalake's threads outside the closed network.
    with started("train", source, *flags, "--out", tmp_path / "run") as job:
        status, out, err = job.finish()
    assert status == 0, err
    run = json.loads(out)
    assert run["test"]["rows"] == 90 and run["test"]["auc"] > 0.85


def test_a_sweep_in_s3_names_its_winner_and_writes_its_report(s3, mixed_dataset):
    sweep = location("s3://bucket/sweeps/first")
    flags = ["--model", "lr", "--max-steps", 20, "--device", "cpu", "--grid", "learning_rate=0.01,0.1", "--json"]
    with started("sweep", mixed_dataset.folder, *flags, "--out", sweep) as job:
        status, out, err = job.finish()
    assert status == 0, err
    assert json.loads(out)["best"] == str(sweep / "best") and (sweep / "report.html").exists()
