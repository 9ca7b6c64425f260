"""The CPU time of `prepare` on the same Criteo-shaped rows in several forms, beside Polars only parsing them."""

import argparse
import gzip
from collections.abc import Callable
from functools import partial
from pathlib import Path
from shutil import copyfileobj, rmtree
from statistics import median
from time import perf_counter

import polars as pl

from benchmarks.harness import cpu_seconds, header, row, scratch, t2g
from data_pipeline.readers.table import CRITEO_COLUMNS

TINY_FILES = 2000


def timed(name: str, work: Callable[[], object], rounds: int) -> None:
    seconds = []
    for _ in range(rounds):
        cpu_before, started = cpu_seconds(), perf_counter()
        work()
        seconds.append((cpu_seconds() - cpu_before, perf_counter() - started))
    row(name, *(f"{median(each):.1f}" for each in zip(*seconds, strict=True)))


def preparing(source: Path, *flags: str) -> Callable[[], None]:
    def work() -> None:
        t2g("prepare", source, *flags, "--out", source.with_name("dataset"))
        rmtree(source.with_name("dataset"))

    return work


def large(source: Path, rounds: int) -> None:
    compressed = source.with_suffix(".txt.gz")
    with source.open("rb") as text, gzip.open(compressed, "wb", compresslevel=1) as stream:
        copyfileobj(text, stream)
    parse = partial(pl.read_csv, source, separator="\t", has_header=False, infer_schema_length=10_000)
    timed("Polars only parsing, once loaded", parse, rounds)
    timed("One text file", preparing(source, "--format", "criteo"), rounds)
    timed("With gzip", preparing(compressed, "--format", "criteo"), rounds)


def tiny(source: Path, rounds: int) -> None:
    table = pl.read_csv(source, has_header=False, separator="\t", new_columns=CRITEO_COLUMNS, infer_schema_length=None)
    for suffix, write in ((".csv", pl.DataFrame.write_csv), (".parquet", pl.DataFrame.write_parquet)):
        write(table, whole := source.with_suffix(suffix))
        (folder := source.with_name(suffix[1:])).mkdir()
        for number, part in enumerate(table.iter_slices(-(-len(table) // TINY_FILES))):
            write(part, folder / f"part-{number:05}{suffix}")
        timed(f"One `{suffix}` file", preparing(whole, "--target", "label"), rounds)
        timed(f"{TINY_FILES:,} `{suffix}` files", preparing(folder, "--target", "label"), rounds)


def main() -> None:
    parts = {"large": (large, 3_000_000), "tiny": (tiny, 100_000)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rows", type=int, help="by default 3,000,000 for large, and 100,000 for tiny")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    measure, rows = parts[arguments.part]
    header("Source", "Seconds of CPU", "Seconds")
    with scratch() as folder:
        t2g("generate", "clicks", "--rows", arguments.rows or rows, "--out", folder / "clicks.txt")
        measure(folder / "clicks.txt", arguments.rounds)


if __name__ == "__main__":
    main()
