import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import cluster


@pytest.fixture(scope="session")
def clicks_frame():
    """An eighth of the rows are clicks. A user is in a few dozen rows, and the index is not the rows' numbers."""
    random = np.random.default_rng(0)
    rows = 6000
    frame = pd.DataFrame(
        {
            "user": [f"u{n}" for n in random.integers(200, size=rows)],
            "site": pd.Categorical(random.integers(100, 105, size=rows)),
            "x": random.normal(size=rows),
            "w": random.choice([0.5, 1.0, 4.0], rows),
        },
        index=np.arange(rows)[::-1],
    )
    return frame.assign(clicked=(random.random(rows) < expit(1.5 * frame.x + (frame.site == 102) - 2.8)).astype(int))


@pytest.fixture(scope="session")
def train_on_clicks(clicks_frame, tmp_path_factory):
    def train(**options):
        usual = {"target": "clicked", "ignore": ["user"], "weight": "w", "group_by": "user", "fractions": (6, 2, 2)}
        usual |= {"model": "lr", "max_steps": 40, "validate_every": 5, "device": "cpu", "precision": 32}
        return cluster.train(clicks_frame, out=tmp_path_factory.mktemp("clicks") / "run", **usual | options)

    return train
