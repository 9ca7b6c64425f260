"""Tables with one known kind of interaction each."""

import numpy as np

from t2g.discovery.discover import discover
from t2g.loss_options import with_regression_loss
from t2g.options import ModelOptions


def findings_of(dataset, **options):
    decided = ModelOptions(**options).for_table(dataset.rows["train"], len(dataset.schema.features))
    return discover(dataset, with_regression_loss(decided, dataset.schema)).followed(dataset)


def named(prefix, values):
    return np.char.add(prefix, values.astype(str))


def storms(rows, seed=0):
    """Each airport has a delay of its own on each day, which never comes again, and one at each hour, which does."""
    random = np.random.default_rng(seed)
    day, hour, airport = (random.integers(count, size=rows) for count in (40, 24, 12))
    odds = 1.5 * random.normal(size=(40, 12))[day, airport] + random.normal(size=(24, 12))[hour, airport]
    return {
        "when": np.datetime64("2024-01-10T00:00") + (day * 24 + hour) * 60 + random.integers(2, size=rows) * 59,
        "airport": named("a", airport),
        "carrier": named("c", random.integers(5, size=rows)),
        "late": (odds + random.logistic(size=rows) > 0).astype(int),
    }
