"""Past aggregates: which keys are found, and what a training row may see."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from data_pipeline import TableDataModule
from data_pipeline.dataset.lineage import lineages
from data_pipeline.dataset.schema import FIRST_VALUE, RARE
from data_pipeline.errors import InputError
from t2g import ModelOptions, Table2GraphClassifier, Table2GraphModule
from t2g.crosses import DECAYS
from t2g.discovery import sample
from t2g.discovery.aggregates import MAX_STALENESS, PastCodes, keys_of, state_values
from t2g.training.carry_over import WarmStart
from tests.events import events, payments, saved
from tests.t2g.discovery.tables import findings_of
from tests.tables import prepared, split_rows

ONLY_GIVEN = {"aggregates": 0, "aggregate": ("card:shop",), "scan": False, "crosses": 0, "blend": False}


def dataset_of(frame, path, **options):
    return prepared(saved(frame, path / "log.parquet"), target="y", **options)


def training_codes(dataset, findings, staleness=0):
    """Each training row's codes in the aggregates, by its number in the source."""
    rows = split_rows(dataset, "train")
    past_codes = PastCodes(dataset, keys_of(findings.crosses), findings.past)
    codes = past_codes(*map(torch.tensor, (rows.codes, rows.numbers, rows.row, staleness - rows.row)))
    return pd.DataFrame(codes.numpy(), index=rows.row).sort_index()


def test_the_search_finds_the_pair_whose_past_tells_the_label(tmp_path):
    findings = findings_of(dataset_of(payments(), tmp_path))
    assert "shop x card" in [key.name for key in keys_of(findings.crosses)]


def test_ids_that_tell_nothing_get_no_aggregate(tmp_path):
    users = np.char.add("u", np.random.default_rng(1).integers(300, size=12_000).astype(str))
    assert findings_of(dataset_of(events(12_000, user=users), tmp_path)).past is None


@pytest.mark.parametrize("resolution", ["s", "7D"])
def test_no_training_row_sees_a_label_of_its_own_time_or_a_later_one(tmp_path, resolution):
    frame = payments(4000).sample(frac=1, random_state=0, ignore_index=True)
    frame["time"] = frame["time"].dt.floor(resolution)
    dataset = dataset_of(frame, tmp_path, time_column="time")
    before = training_codes(dataset, findings_of(dataset, **ONLY_GIVEN))
    for share in (0.1, 0.33, 0.6):
        moment = frame["time"].quantile(share, interpolation="lower")
        changed = frame.assign(y=frame["y"].where(frame["time"] < moment, 1 - frame["y"]))
        dataset = dataset_of(changed, tmp_path / str(share), time_column="time")
        differs = (training_codes(dataset, findings_of(dataset, **ONLY_GIVEN)) != before).any(axis=1)
        assert differs.any() and (frame["time"][differs[differs].index] > moment).all()


def test_a_stale_code_is_the_fresh_one_of_an_earlier_block(tmp_path):
    frame = payments(4000).assign(card="c", shop="s")
    dataset = dataset_of(frame.assign(card=np.where(frame.index % 9, "c", "d")), tmp_path)
    findings = findings_of(dataset, **ONLY_GIVEN | {"aggregate": ("card",)})
    first_seen = [
        (training_codes(dataset, findings, staleness)[0] != RARE).idxmax() for staleness in range(MAX_STALENESS)
    ]
    assert first_seen == pytest.approx(findings.past.block_rows * np.arange(1, MAX_STALENESS + 1), abs=10)


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_the_last_sums_are_those_of_a_weighted_and_decayed_group_by(tmp_path, task):
    frame = payments(4000).assign(w=np.random.default_rng(0).integers(1, 4, 4000))
    dataset = dataset_of(frame, tmp_path, weight="w", task=task)
    findings = findings_of(dataset, **ONLY_GIVEN)
    rows = frame.iloc[: dataset.rows["train"]]
    labels = rows["y"] if task == "binary" else dataset.schema.target.standardise(rows["y"])
    for index, (decay, aggregate) in enumerate(zip(DECAYS.values(), findings.crosses, strict=True)):
        weights = rows["w"] / rows["w"].mean() * decay ** ((len(rows) - 1 - rows.index) // (len(rows) / 48))
        expected = pd.DataFrame({"count": weights, "sum": weights * labels}).groupby([rows["card"], rows["shop"]]).sum()
        counts, sums = findings.past.sums[:, FIRST_VALUE:, index]
        assert np.sort(counts) == pytest.approx(np.sort(expected["count"]), rel=0.1, abs=0.1)
        assert np.sort(sums) == pytest.approx(np.sort(expected["sum"]), rel=0.1, abs=0.2)
        is_known = aggregate.states != RARE
        rate_levels = state_values()[aggregate.states[is_known] - FIRST_VALUE, 0]
        assert np.corrcoef(rate_levels, (sums / counts)[is_known])[0, 1] > 0.8


def test_the_cells_of_all_keys_together_stay_under_the_cap(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "MAX_AGGREGATED_CELLS", 150)
    findings = findings_of(dataset_of(payments(4000), tmp_path), **ONLY_GIVEN | {"aggregate": ("card:shop", "card")})
    pairs, cards = (len(key.cells) for key in keys_of(findings.crosses))
    assert cards == 80 and 30 < pairs <= 70


def test_the_last_pass_continues_the_sums_and_sees_none_of_its_own_labels(tmp_path):
    frame = payments(4000)
    found = []
    for name, labels in {"same": frame["y"], "other": frame["y"].where(frame.index < 3600, 1 - frame["y"])}.items():
        dataset = dataset_of(frame.assign(y=labels), tmp_path / name)
        module = Table2GraphModule(TableDataModule(dataset), ModelOptions(**ONLY_GIVEN))
        held_out = dataset.held_out()
        start = WarmStart(module.network, lineages(held_out, dataset.schema), module.findings, None)
        findings = start.findings(held_out, module.options).followed(held_out)
        found.append(training_codes(held_out, findings))
    differs = (found[0] != found[1]).any(axis=1)
    assert differs.any() and differs.idxmax() > 3600
    assert (found[0][0] != RARE).all()
    assert findings.past.sums[0, :, 0].sum() == pytest.approx(4000 / 60 * (1 - 0.97**60) / 0.03, rel=0.02)


def test_a_warm_start_on_the_same_period_does_not_see_its_labels(tmp_path):
    dataset = dataset_of(payments(4000), tmp_path)
    module = Table2GraphModule(TableDataModule(dataset), ModelOptions(**ONLY_GIVEN))
    start = WarmStart(module.network, lineages(dataset, dataset.schema), module.findings, None)
    again = start.findings(dataset, replace(module.options, knots=0)).followed(dataset)
    assert training_codes(dataset, again).equals(training_codes(dataset, module.findings))


@pytest.mark.parametrize(
    ("options", "key", "message"),
    [
        ({}, "cart", "--aggregate cart names a column that the model does not have"),
        ({}, "card:card", "one to three different columns"),
    ],
)
def test_a_key_that_cannot_be_aggregated_is_refused(tmp_path, options, key, message):
    with pytest.raises(InputError, match=message):
        findings_of(dataset_of(payments(1000), tmp_path, **options), aggregate=(key,))


def untimed(rows=4000):
    random = np.random.default_rng(0)
    ids = {name: np.char.add(name, random.integers(50, size=rows).astype(str)) for name in ("card", "shop")}
    return pd.DataFrame(ids | {"x": random.normal(size=rows), "y": random.integers(2, size=rows)})


@pytest.mark.parametrize("copies", [1, 3])
def test_without_a_time_no_training_row_sees_its_own_label_or_that_of_its_copy(tmp_path, copies):
    frame = pd.concat([untimed()] * copies, ignore_index=True)
    dataset = dataset_of(frame, tmp_path)
    assert dataset.split["keeps_copies"] == (copies > 1)
    findings = findings_of(dataset, **ONLY_GIVEN)
    assert [cross.name for cross in findings.crosses] == ["card x shop (past)"]
    codes = training_codes(dataset, findings)[0]
    rows = frame.loc[codes.index]
    is_alone = rows.groupby(["card", "shop"])["y"].transform("size") == copies
    assert is_alone.sum() > 20 and (codes[is_alone] == RARE).all() and (codes[~is_alone] != RARE).mean() > 0.9

    pairs = rows[(rows.groupby(["card", "shop"])["y"].transform("size") == 2 * copies) & (codes != RARE)]
    other_label = (pairs.groupby(["card", "shop"])["y"].transform("sum") - copies * pairs["y"]) > 0
    assert codes[pairs.index][other_label].min() > codes[pairs.index][~other_label].max()


def test_without_a_time_the_last_pass_adds_its_rows_and_the_same_table_starts_anew(tmp_path):
    dataset = dataset_of(untimed(), tmp_path)
    module = Table2GraphModule(TableDataModule(dataset), ModelOptions(**ONLY_GIVEN))
    for rows, counted in ((dataset.held_out(), 4000), (dataset, 3200)):
        start = WarmStart(module.network, lineages(rows, dataset.schema), module.findings, None)
        findings = start.findings(rows, replace(module.options, knots=0)).followed(rows)
        assert findings.past.sums[0].sum() == pytest.approx(counted, abs=2)


def test_an_id_that_training_holds_once_tells_the_label_of_its_other_rows(tmp_path):
    random = np.random.default_rng(0)
    ids = random.integers(3000, size=6000)
    frame = pd.DataFrame({"id": np.char.add("p", ids.astype(str)), "x": random.normal(size=6000), "y": ids % 2})
    model = Table2GraphClassifier(epochs=5).fit(frame[["id", "x"]][:4500], frame["y"][:4500])
    later = frame[4500:][frame["id"][4500:].map(frame["id"][:4500].value_counts()) == 1]
    assert model.score(later[["id", "x"]], later["y"]) > 0.9
