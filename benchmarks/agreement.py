"""How far the predictions of 2 and 3 workers lie from those of 1, at precision 32 with the reward on."""

import argparse

import pandas as pd

from benchmarks.harness import header, row, scratch, t2g


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, usage="%(prog)s SOURCE [flags of t2g train]")
    arguments = parser.parse_known_args()[1]
    header("Workers", "Steps", "Largest difference in a test prediction", "In the reward average")
    with scratch() as folder:
        for workers in (1, 2, 3):
            run = folder / str(workers)
            result = t2g("train", *arguments, "--precision", 32, "--workers", workers, "--out", run)
            gaps = (
                (pd.read_csv(run / name)[column] - pd.read_csv(folder / "1" / name)[column]).abs().max()
                for name, column in (("test_predictions.csv", "prediction"), ("metrics.csv", "reward_average"))
            )
            row(workers, f"{result['step']:,}", *(f"{gap:.1g}" for gap in gaps))


if __name__ == "__main__":
    main()
