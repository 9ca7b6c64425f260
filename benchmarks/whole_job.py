"""From raw rows to a scored model, beside an earlier release and Vowpal Wabbit. Linux only."""

import argparse
import re
import subprocess
from collections import defaultdict
from contextlib import chdir
from pathlib import Path
from statistics import median
from time import perf_counter

import pandas as pd
import polars as pl

from benchmarks.harness import header, row, scratch, t2g
from benchmarks.speed import peer

TRAINING_SHARE = 0.9


def bytes_written() -> int:
    """By this process, and by those that it has seen end."""
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


def command(clone: Path, *arguments: object) -> dict[str, float]:
    """Run the `t2g` of a clone, and measure it."""
    with scratch() as folder, chdir(clone):
        written = bytes_written()
        started = perf_counter()
        result = t2g(*arguments, "--out", folder / "out.parquet")
        measured = {"seconds": perf_counter() - started, "written": bytes_written() - written}
        return measured | {"auc": result.get("test", {}).get("auc", 0)}


def for_vowpal_wabbit(source: Path, rows: int) -> Path:
    """The training rows in its own text format, with each value as a category. This goes untimed."""
    cells = pl.scan_csv(source, separator="\t", has_header=False, infer_schema=False).head(int(TRAINING_SHARE * rows))
    label, *names = cells.collect_schema().names()
    values = pl.concat_str([f"{i}_" + pl.col(name) for i, name in enumerate(names)], separator=" ", ignore_nulls=True)
    lines = cells.select(pl.col(label).replace("0", "-1") + " | " + values)
    lines.sink_csv(source.with_suffix(".vw"), include_header=False)
    return source.with_suffix(".vw")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the tables")
    parser.add_argument("--release", default="cea41f4", help="the commit to compare with")
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    here = Path(__file__).parents[1]
    with scratch() as folder:
        subprocess.run(["git", "clone", "--quiet", here, release := folder / "release"], check=True)
        subprocess.run(["git", "checkout", "--quiet", options.release], cwd=release, check=True)
        t2g("generate", "criteo", "--rows", 200_000, "--out", small := folder / "small.txt")
        t2g("generate", "criteo", "--rows", options.rows, "--out", source := folder / "criteo.txt")
        examples = for_vowpal_wabbit(source, options.rows)
        fraud = options.data.absolute() / "large/ieee_fraud.parquet"
        pd.read_parquet(fraud).to_csv(
            zipped := folder / "fraud.csv.gz", index=False, compression={"method": "gzip", "compresslevel": 1}
        )
        for clone in (release, here):  # which compiles its kernels
            with chdir(clone):
                t2g("train", small, "--format", "criteo", "--max-steps", 5, "--out", folder / f"{clone.name}-run")

        found = defaultdict(list)
        for _ in range(options.rounds):
            found["Polars only parsing"].append({"seconds": peer("parse", source)})
            found["Vowpal Wabbit, one pass"].append({"seconds": peer("vowpal_wabbit", examples)})
            for name, clone in {"the release": release, "now": here}.items():
                jobs = {
                    "`train`": ("train", source, "--format", "criteo"),
                    "`prepare`": ("prepare", source, "--format", "criteo"),
                    "`predict`": ("predict", folder / f"{clone.name}-run", source),
                    "`prepare`, fraud as Parquet": ("prepare", fraud, "--target", "isFraud"),
                    "`prepare`, fraud as gzipped CSV": ("prepare", zipped, "--target", "isFraud"),
                }
                for title, arguments in jobs.items():
                    found[f"{title}, {name}"].append(command(clone, *arguments))

    header("", "Seconds, median", "Range", "MB written", "Test AUC")
    for title, runs in sorted(found.items()):
        seconds = [run["seconds"] for run in runs]
        others = f"{runs[0].get('written', 0) / 1e6:,.0f}", f"{runs[0].get('auc', 0):.4f}"
        row(title, f"{median(seconds):.1f}", f"{min(seconds):.1f} to {max(seconds):.1f}", *others)


if __name__ == "__main__":
    main()
