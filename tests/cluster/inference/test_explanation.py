"""`t2g explain` on rows that repeat a user, and on several runs."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cluster
from data_pipeline.errors import InputError
from tests.tables import read_csv, write_csv

pytestmark = pytest.mark.usefixtures("one_worker_in_process")
QUICK = {"target": "y", "ignore": "user", "device": "cpu", "fractions": (6, 1, 3)}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Only x and z interact. Each of 120 users has an effect of their own."""
    random = np.random.default_rng(0)
    user = random.integers(120, size=2400)
    x, z, noise = random.normal(size=(3, 2400))
    country, device = (np.char.add("v", random.integers(levels, size=120).astype(str))[user] for levels in (20, 10))
    y = x * z + random.normal(size=120)[user] + 0.3 * noise
    columns = {"user": user, "country": country, "device": device, "x": x, "z": z, "y": y}
    return write_csv(tmp_path_factory.mktemp("users") / "t.csv", columns)


@pytest.fixture(scope="module")
def runs(source, one_worker_in_process):
    return [cluster.train(source, out=source.parent / f"run{i}", seed=i, epochs=12, **QUICK).run for i in range(2)]


def named(pairs, key):
    return [(pair["left"], pair["right"]) for pair in pairs if pair[key]]


@pytest.mark.parametrize(("group_by", "cause"), [(None, "'country', 'device' identify"), ("user", "groups of 'user'")])
def test_a_pair_that_recalls_users_is_withheld_with_the_reason(runs, group_by, cause):
    result = cluster.explain(runs[0], group_by=group_by)
    assert named(result.pairs, "confirmed") == [("x", "z")]
    assert named(result.pairs, "withheld") == [("country", "device")]
    assert cause in Path(result.report).read_text().replace("&#39;", "'")
    assert any("--group-by" in warning["message"] for warning in result.warnings)


@pytest.mark.parametrize("options", [{"epochs": 12}, {"model": "group-fhim"}], ids=["network", "group-fhim"])
def test_a_dataset_that_is_split_by_group_is_tested_by_group(source, tmp_path, options):
    run = cluster.train(source, out=tmp_path / "run", group_by="user", **QUICK, **options)
    result = cluster.explain(run, resamples=4)
    assert result["group_by"] == "user" and named(result.pairs, "confirmed") == [("x", "z")]
    assert not named(result.pairs, "withheld")


def test_several_runs_tell_which_pairs_are_stable(t2g, runs, source):
    assert "1 pair(s) are stable: all 2 runs" in t2g("explain", runs[0], "--seed", 1, runs[1]).out
    table = read_csv(source.parent / "run0/interactions.csv")
    assert sorted(table["confirmed_in"]) == [*"00000", "2"] and table["stable"].count("true") == 1
    assert not (source.parent / "run1/report.html").exists()


def test_the_scan_confirms_a_pair_that_the_model_has_not_learned(source, tmp_path):
    linear = cluster.train(source, out=tmp_path / "run", model="lr", max_steps=2, **QUICK)
    assert named(cluster.explain(linear).pairs, "confirmed") == [("x", "z")]


def test_a_pair_that_the_rows_of_one_run_lack_is_unstable(runs, source, tmp_path):
    table = pd.read_csv(source)
    table["z"] = table["z"].sample(frac=1, random_state=0).to_numpy()
    other = cluster.train(table, out=tmp_path / "run", model="lr", max_steps=2, **QUICK)
    (pair,) = [pair for pair in cluster.explain(runs[0], other).pairs if pair.confirmed]
    assert (pair.stable, pair.confirmed_in) == (False, 1)


def test_runs_and_groups_that_do_not_fit_are_refused(runs, source, tmp_path):
    other = cluster.train(source, out=tmp_path / "run", model="lr", max_steps=2, **QUICK | {"ignore": "z"})
    for others, options, cause in [
        ([runs[0]], {}, "named twice"),
        ([other], {}, "other columns"),
        ([], {"group_by": "usr"}, "Did you mean 'user'"),
        ([], {"group_by": "y"}, "both the target and the group"),
    ]:
        with pytest.raises(InputError, match=cause):
            cluster.explain(runs[0], *others, **options)
