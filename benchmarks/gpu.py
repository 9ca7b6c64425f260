"""On a machine with GPUs: the GPU tests, a kill and a resume among them, then speed and AUC beside a sparse DeepFM.

python -m benchmarks.gpu [--rows N] [--workers N] [--no-tests]

It needs torch, Triton, Lightning, PyArrow, scikit-learn, psutil and pytest-xdist, and neither Polars nor Ray.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from time import perf_counter

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from benchmarks.click_dataset import write_click_dataset
from benchmarks.harness import header, row, scratch, t2g
from benchmarks.sparse_deepfm import rows_per_second, sparse_deepfm
from cluster.runs.configuration import Configuration
from data_pipeline.dataset.folder import Dataset
from t2g.kernels.support import has_fast_bf16

HELD_OUT_ROWS = 1 << 19
LARGE_BATCH = 65_536
DEVICE = torch.device("cuda", 0)


def start_tests() -> subprocess.Popen[bytes]:
    processes = str(max(2, (os.cpu_count() or 1) // 2))
    command = [sys.executable, "-m", "pytest", "-q", "-n", processes, "tests/kernels"]
    return subprocess.Popen(command, cwd=Path(__file__).parents[1], env=os.environ | {"OMP_NUM_THREADS": "1"})


def train_table2graph(dataset: Dataset, run: Path, kernel: str, precision: str, *flags: object) -> int:
    """The whole command, with its loading, validation and checkpoints. Returns the batch size."""
    started = perf_counter()
    flags = ("--device", "gpu", "--kernel", kernel, "--precision", precision, "--epochs", 1, *flags)
    result = t2g("train", dataset.folder, "--out", run, *flags)
    if result["kernel"] != kernel:
        sys.exit(f"The run took the kernel {result['kernel']!r}. `t2g doctor` says why.")
    batch_size = Configuration.load(run).training.batch_size
    assert batch_size
    name = "Table2Graph, Triton" if kernel == "triton" else "Table2Graph, plain PyTorch"
    speed = f"{result['rows_per_second']:,.0f}"
    auc = f"{result['test']['auc']:.4f}"
    stages = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in result["stages"].items())
    row(name, precision, f"{batch_size:,}", speed, auc, f"{perf_counter() - started:.1f} s", stages)
    return batch_size


def on_device(dataset: Dataset, split: str) -> tuple[Tensor, Tensor]:
    shards = [dataset.map(split, shard) for shard in range(len(dataset.shards[split]))]
    codes = torch.cat([torch.tensor(shard.codes).to(DEVICE) for shard in shards])
    labels = torch.cat([torch.tensor(shard.target).to(DEVICE) for shard in shards])
    return codes, labels.float()


def train_deepfm(dataset: Dataset, precision: str, batch_size: int) -> None:
    """A bare loop over rows that are on the device already."""
    torch.manual_seed(0)
    model, optimizers = sparse_deepfm([feature.codes for feature in dataset.schema.features], str(DEVICE))
    model.forward = torch.autocast("cuda", torch.bfloat16, precision == "bf16")(model.forward)
    codes, labels = on_device(dataset, "train")
    speed = rows_per_second(
        model, optimizers, list(zip(codes.split(batch_size), labels.split(batch_size), strict=True))
    )
    codes, labels = on_device(dataset, "test")
    with torch.no_grad():
        scores = torch.cat([model(some) for some in codes.split(batch_size)])
    auc = roc_auc_score(labels.cpu(), scores.float().cpu())
    row("DeepFM, sparse updates, one GPU", precision, f"{batch_size:,}", f"{speed:,.0f}", f"{auc:.4f}", "", "")


def compare(dataset: Dataset, folder: Path, workers: int) -> None:
    fastest = "bf16" if has_fast_bf16(DEVICE) else "32"
    print(f"\n{workers} x {torch.cuda.get_device_name()}, torch {torch.__version__}, {dataset.rows['train']:,} rows\n")
    header("Model", "Precision", "Batch", "Rows/s", "Test AUC", "Whole command", "Its stages, in seconds")
    team = ("--workers", workers)
    batch_size = train_table2graph(dataset, folder / "default", "triton", fastest, *team)
    if fastest != "32":
        train_table2graph(dataset, folder / "float32", "triton", "32", *team)
    train_table2graph(dataset, folder / "plain", "torch", fastest, *team)
    train_deepfm(dataset, fastest, batch_size)
    train_table2graph(dataset, folder / "large", "triton", fastest, *team, "--batch-size", LARGE_BATCH)
    train_deepfm(dataset, fastest, LARGE_BATCH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=20_000_000, help="training rows, of 140 bytes each on the disk")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--no-tests", action="store_true")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    started = perf_counter()
    tests = None if arguments.no_tests else start_tests()
    with scratch() as folder:
        dataset = write_click_dataset(folder / "dataset", arguments.rows, HELD_OUT_ROWS)
        status = tests.wait() if tests else 0
        compare(dataset, folder, arguments.workers)
    print(f"\nDone in {perf_counter() - started:.0f} s.")
    sys.exit("The GPU tests failed." if status else 0)


if __name__ == "__main__":
    main()
