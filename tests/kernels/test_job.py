"""`t2g train` in the Triton kernel, from end to end."""

import gzip
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from benchmarks.click_dataset import write_click_dataset
from tests.kernels.problems import HAS_GPU, gpu
from tests.processes import record
from tests.resumption import assert_same_run, kill, started
from tests.tables import floats

STORED = Path(__file__).parents[1] / "stored"


def test_a_few_steps_follow_plain_pytorch(t2g, tmp_path):
    """Under the interpreter there are two workers, and on GPUs one for each, up to two."""
    flags = ["--hidden", 0, "--frequencies", 0, "--batch-size", 64, "--max-steps", 5, "--validate-every", 3, "--json"]
    workers = min(2, torch.cuda.device_count()) if HAS_GPU else 2
    ours, plain = tmp_path / "triton", tmp_path / "torch"
    dataset = STORED / "v1/run/dataset"
    result = t2g("train", dataset, *flags, "--kernel", "triton", "--workers", workers, "--out", ours).json
    assert (result["kernel"], result["step"], result["state"]) == ("triton", 5, "finished")
    assert t2g("train", dataset, *flags, "--kernel", "torch", "--out", plain).json["kernel"] == "torch"
    for name, column in (("metrics.csv", "step"), ("metrics.csv", "loss"), ("test_predictions.csv", "prediction")):
        assert floats(ours / name, column) == pytest.approx(floats(plain / name, column), abs=1e-3)


@gpu
@pytest.mark.parametrize(("kernel", "steps"), [("triton", 6000), ("torch", 300)])
def test_a_killed_run_resumes_to_the_bits_of_an_unbroken_one(t2g, tmp_path, kernel, steps):
    dataset = write_click_dataset(tmp_path / "dataset", 300_000, 20_000, shard_rows=70_000).folder
    flags = ["--kernel", kernel, "--device", "gpu", "--workers", torch.cuda.device_count(), "--batch-size", 4096]
    flags += ["--max-steps", steps, "--patience", 0, "--checkpoint-every", steps // 30 + 1, "--json"]
    unbroken, run = tmp_path / "unbroken", tmp_path / "run"
    with started("train", dataset, *flags, "--out", unbroken) as twin:
        with started("train", dataset, *flags, "--out", run) as job:
            job.reach(run, steps // 5)
            kill([*job.children(recursive=True), job])
        assert record(run)["step"] < steps
        assert t2g("resume", run, "--json").json["kernel"] == kernel
        assert twin.finish()[0] == 0
    assert_same_run(run, unbroken)


@gpu
def test_a_run_of_a_gpu_scores_alike_on_a_cpu(t2g, clicks, tmp_path):
    run = t2g("train", clicks.folder, "--kernel", "triton", "--max-steps", 50, "--out", tmp_path / "run", "--json").json
    for device in ("gpu", "cpu"):
        scores = t2g("evaluate", tmp_path / "run", "--device", device, "--json").json
        assert scores["logloss"] == pytest.approx(run["test"]["logloss"], abs=1e-5)


@gpu
@pytest.mark.parametrize("graph", ["table2graph", "fi-gnn"])
def test_an_item_model_repeats_to_the_bit(t2g, tmp_path, graph):
    flags = ["--model", "nais", "--item-graph", graph, "--max-steps", 30, "--device", "gpu"]
    for name in ("first", "second"):
        assert t2g("train", STORED / "items-v1/run/dataset", *flags, "--out", tmp_path / name).status == 0
    with np.load(tmp_path / "first/model.npz") as first, np.load(tmp_path / "second/model.npz") as second:
        assert all(np.array_equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize(("table", "store"), [("fraud", "replicated"), ("fraud", "sharded"), ("criteo", "sharded")])
def test_the_default_model_follows_plain_pytorch_on_real_rows(t2g, real_data, tmp_path, table, store):
    pytest.importorskip("polars")
    if table == "fraud":
        source = [tmp_path / "rows.parquet", "--target", "isFraud", "--aggregate", "card1"]
        pq.write_table(pq.read_table(real_data / "large/ieee_fraud.parquet")[:400], source[0])
    else:
        source = [tmp_path / "rows.txt", "--format", "criteo"]
        with gzip.open(real_data / "criteo/train.txt.gz") as file:
            source[0].write_bytes(b"".join(islice(file, 400)))
    flags = [*source, "--settle-steps", 1, "--batch-size", 64, "--max-steps", 2, "--no-refit", "--json"]
    workers = min(2, torch.cuda.device_count()) if HAS_GPU else 2
    triton = ["--kernel", "triton", "--workers", workers, "--embeddings", store]
    assert t2g("train", *flags, *triton, "--out", tmp_path / "triton").json["kernel"] == "triton"
    assert t2g("train", *flags, "--kernel", "torch", "--out", tmp_path / "torch").status == 0
    ours, plain = (floats(tmp_path / run / "test_predictions.csv") for run in ("triton", "torch"))
    assert ours == pytest.approx(plain, abs=1e-3)
