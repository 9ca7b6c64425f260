"""How far pipeline.onnx, under onnxruntime alone, lies from `t2g predict` on the real Criteo samples."""

import argparse
import gzip
import shutil
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.harness import header, row, scratch, t2g

COLUMNS = [*(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
FILES = ("train.txt.gz", "test_unlabelled.txt.gz", "terabyte_day_0_part.txt.gz")


def raw_columns(path: Path) -> dict[str, np.ndarray]:
    with gzip.open(path, "rt") as file:
        rows = [line.rstrip("\r\n").split("\t")[-len(COLUMNS) :] for line in file]
    inputs = {}
    for name, cells in zip(COLUMNS, zip(*rows, strict=True), strict=True):
        is_number = name.startswith("I")
        inputs[name] = np.array([float(cell or "nan") for cell in cells]) if is_number else np.array(cells, object)
    return inputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the tables")
    criteo = parser.parse_args().data / "criteo"
    header("File", "Rows", "Largest difference")
    with scratch() as folder:
        t2g("train", criteo / FILES[0], "--format", "criteo", "--out", folder / "run")
        t2g("export", folder / "run", "--out", folder / "export")
        alone = shutil.move(folder / "export/pipeline.onnx", folder / "alone.onnx")
        shutil.rmtree(folder / "export")
        session = onnxruntime.InferenceSession(alone)
        for name in FILES:
            t2g("predict", folder / "run", criteo / name, "--out", folder / f"{name}.csv")
            expected = np.loadtxt(folder / f"{name}.csv", skiprows=1)
            inputs = raw_columns(criteo / name)
            batches = np.array_split(np.arange(len(expected)), 50)
            served = [session.run(None, {key: values[rows] for key, values in inputs.items()})[0] for rows in batches]
            row(name, f"{len(expected):,}", f"{np.abs(np.concatenate(served) - expected).max():.1e}")


if __name__ == "__main__":
    main()
