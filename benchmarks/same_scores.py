"""Train on a file in Criteo's layout, score its rows in every way, and print how far each way is from the text."""

import argparse
import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import header, row, scratch, t2g
from cluster.core.options import PredictOptions
from cluster.inference.prediction import predict
from data_pipeline.core.options import ReadOptions
from data_pipeline.core.progress import no_bars
from data_pipeline.readers.table import CRITEO_COLUMNS
from t2g import load

TOLERANCE = 1e-5
SHORT_FILE_ROWS = 100


def by_command(run: Path, source: Path, out: Path) -> np.ndarray:
    t2g("predict", run, source, "--out", out)
    return pl.read_parquet(out)["prediction"].to_numpy()


def in_short_files(run: Path, lines: list[bytes], folder: Path) -> np.ndarray:
    """Each file is a prediction of its own, though in this process."""
    parts = []
    for start in range(0, len(lines), SHORT_FILE_ROWS):
        source = folder / f"{start}.txt"
        out = folder / f"{start}.parquet"
        source.write_bytes(b"".join(lines[start : start + SHORT_FILE_ROWS]))
        with no_bars():
            predict(run, [str(source)], out, ReadOptions(), PredictOptions())
        parts.append(pl.read_parquet(out)["prediction"].to_numpy())
    return np.concatenate(parts)


def by_export(run: Path, source: Path, folder: Path) -> np.ndarray:
    t2g("export", run, "--out", folder)
    printed = subprocess.run([sys.executable, folder / "score.py", source], capture_output=True, check=True).stdout
    return pl.read_csv(printed)["prediction"].to_numpy()


def differences(run: Path, source: Path, folder: Path) -> dict[str, np.ndarray]:
    content = gzip.decompress(source.read_bytes()) if source.suffix == ".gz" else source.read_bytes()
    types = {name: pl.String if name.startswith("C") else pl.Int64 for name in CRITEO_COLUMNS}
    table = pl.read_csv(content, separator="\t", has_header=False, schema=types)
    table.write_parquet(parquet := folder / "rows.parquet")
    from_text = by_command(run, source, folder / "from-text.parquet")
    others = {
        "Parquet": by_command(run, parquet, folder / "from-parquet.parquet"),
        f"{SHORT_FILE_ROWS} rows at a time": in_short_files(run, content.splitlines(keepends=True), folder),
        "`t2g.load`": load(run).predict_proba(table)[:, 1],
        "The export": by_export(run, source, folder / "export"),
    }
    found = {name: np.abs(scores - from_text) for name, scores in others.items()}
    tested = pl.read_csv(run / "test_predictions.csv")
    return found | {"The run's own test rows": np.abs(tested["prediction"].to_numpy() - from_text[tested["row"]])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="labelled rows in Criteo's layout, plain or .gz")
    parser.add_argument("--run", type=Path, help="a run that was trained on them (default: train one on 2 workers)")
    options = parser.parse_args()
    with scratch() as folder:
        if (run := options.run) is None:
            t2g("train", options.source, "--format", "criteo", "--workers", 2, "--out", run := folder / "run")
        found = differences(run, options.source, folder)
    header("Scored from", "Rows", "Largest difference from the text")
    for name, difference in found.items():
        row(name, f"{len(difference):,}", f"{difference.max():.1e}")
    if max(difference.max() for difference in found.values()) > TOLERANCE:
        sys.exit(f"Some scores differ by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
