"""Past aggregates as plain columns for trees: our keys and our recipe, in pandas, and not rounded to codes."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import t2g
from data_pipeline.dataset.schema import Schema
from data_pipeline.randomness import uniform
from t2g.crosses import DECAYS
from t2g.discovery.aggregates import BLOCKS, MAX_STALENESS, PRIOR_ROWS, keys_of
from t2g.discovery.findings import DISCOVERY_FILE, Findings


def chosen_keys(source: Path, target: str, run: Path) -> list[list[str]]:
    """The columns of each key that a default run picks. A part of a date goes by its own name, such as `hour`."""
    t2g("train", source, "--target", target, "--max-steps", 1, "--no-refit", "--out", run)
    features = Schema.load(run).features
    keys = keys_of(Findings.load(run / DISCOVERY_FILE).crosses)
    return [[features[view.feature].name.rpartition(":")[2] for view in key.views] for key in keys]


def with_aggregates(
    past: pd.DataFrame, later: pd.DataFrame, times: pd.Series, labels: pd.Series, keys: list[list[str]]
) -> list[pd.DataFrame]:
    """Both frames, with a count and a mean of the centred label for each key and decay."""
    rows = pd.concat([past, later], ignore_index=True)
    blocks = ((times.rank(method="min") - 1) * BLOCKS // len(past)).to_numpy(int)
    # A stream of its own, since NumPy's for seed 0 follows the labels of the tennis table.
    stale = blocks - (MAX_STALENESS * uniform(np.arange(len(past)), "staleness")).astype(int)
    seen = np.r_[stale.clip(0), np.full(len(later), BLOCKS)]
    added = {}
    for number, key in enumerate(keys):
        cells = rows.groupby([name for name in key if name in rows], dropna=False, observed=True).ngroup().to_numpy()
        by_block = np.zeros((BLOCKS + 1, cells.max() + 1, 2), np.float32)
        values = np.column_stack([np.ones(len(past)), labels - labels.mean()])
        np.add.at(by_block, (blocks + 1, cells[: len(past)]), values)
        for memory, decay in DECAYS.items():
            sums = by_block.copy()
            for block in range(BLOCKS):
                sums[block + 1] += decay * sums[block]
            counts, totals = sums[seen, cells].T
            added |= {f"{memory}_count_{number}": counts, f"{memory}_rate_{number}": totals / (counts + PRIOR_ROWS)}
    rows = pd.concat([rows, pd.DataFrame(added)], axis=1)
    return [rows[: len(past)], rows[len(past) :]]
