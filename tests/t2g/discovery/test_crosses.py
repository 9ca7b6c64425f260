"""Crosses: their codes, the search for them, and `--cross`."""

from collections import Counter

import numpy as np
import pytest
import torch

from data_pipeline.dataset.schema import FIRST_VALUE, RARE, Feature, Schema, Target
from data_pipeline.errors import InputError
from t2g.crosses import Cross, View
from t2g.discovery.sample import named_views
from t2g.model.cross_codes import CrossCodes
from tests.t2g.discovery.tables import findings_of, named, storms
from tests.tables import prepared, split_rows, write_csv

ROWS = 20_000


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_csv(tmp_path_factory.mktemp("storms") / "t.csv", storms(ROWS))


@pytest.fixture(scope="module")
def dataset(source):
    return prepared(source, target="late", split="random")


@pytest.mark.parametrize("cell_count", [0, 1, 7, 5000, 200_000])
def test_a_known_cell_has_its_own_code_and_any_other_is_rare(cell_count):
    random = np.random.default_rng(cell_count)
    sizes = (90, 1_000_000, 70)
    features = tuple(Feature(f"c{i}", f"c{i}", "text", values=size - 2) for i, size in enumerate(sizes))
    views = tuple(View(f"c{i}", i, size) for i, size in enumerate(sizes))
    codes = random.integers([90, 400, 70], size=(cell_count + 1000, 3)) * [1, 2048, 1]
    keys = np.ravel_multi_index(codes.T, sizes)
    known = random.permutation(np.unique(keys[:cell_count]))
    crosses = [Cross(views[::2], np.array([70 * 3 + 4])), Cross(views, known)]
    found = CrossCodes(Schema(features, Target("y", "binary")), crosses)(torch.tensor(codes), torch.empty(0))
    places = {key: FIRST_VALUE + place for place, key in enumerate(known.tolist())}
    expected = [places.get(key, RARE) for key in keys.tolist()]
    assert found[:, 1].tolist() == crosses[1].codes_of(keys).tolist() == expected
    assert (found[:, 0] != RARE).tolist() == (codes[:, ::2] == [3, 4]).all(axis=1).tolist()


def test_a_date_is_crossed_by_its_calendar_day_to_the_minute_and_cells_are_counted_exactly(dataset):
    table, rows = storms(ROWS), split_rows(dataset, "train")
    truth = list(zip(table["when"][rows.row].astype("datetime64[D]"), table["airport"][rows.row], strict=True))
    findings = findings_of(dataset, scan=False, crosses=0, cross=("airport:when",))
    codes = CrossCodes(dataset.schema, findings.crosses)(torch.tensor(rows.codes), torch.tensor(rows.numbers))[:, 0]
    assert findings.crosses[0].name == "when:calendar_day x airport"
    assert len(set(zip(truth, codes.tolist(), strict=True))) == len(set(truth)) == len(codes.unique()) == 480
    counts = Counter(truth)
    assert findings.cell_counts[codes].tolist() == [counts[cell] for cell in truth]


def test_the_search_picks_the_airports_days_and_hours_and_no_idle_column(dataset):
    crosses = findings_of(dataset).crosses
    assert crosses[0].name == "when:calendar_day x airport" and crosses[0].gain > 0.1
    assert "when:hour x airport" in [cross.name for cross in crosses]
    assert all(cross.has_node and cross.columns(dataset.schema) == ["when", "airport"] for cross in crosses)
    assert len(findings_of(dataset, crosses=1).crosses) == 1 and not findings_of(dataset, crosses=0).crosses


@pytest.mark.parametrize("how", ["time column", "later file", "day as a name"])
def test_under_a_time_split_only_a_cross_that_recurs_is_picked(tmp_path, how):
    table = storms(ROWS)
    options = {"time_column": "when"}
    if how == "day as a name":
        table["day"] = named("day of ", table["when"].astype("datetime64[D]"))
    if how == "later file":
        is_later = table["when"] > np.datetime64("2024-02-12")
        later = write_csv(tmp_path / "later.csv", {name: values[is_later] for name, values in table.items()})
        table = {name: values[~is_later] for name, values in table.items()}
        options = {"valid": (str(later),)}
    crosses = findings_of(prepared(write_csv(tmp_path / "t.csv", table), target="late", **options)).crosses
    assert [cross.name for cross in crosses] == ["when:hour x airport"]


def test_a_pair_is_crossed_again_into_a_triple(tmp_path):
    random = np.random.default_rng(0)
    codes = random.integers(6, size=(4, 8000))
    y = random.normal(size=(6, 6, 6))[*codes[:3]] + random.normal(size=8000)
    table = {name: named(name, values) for name, values in zip("abcd", codes, strict=True)} | {"y": y}
    crosses = findings_of(prepared(write_csv(tmp_path / "t.csv", table), target="y")).crosses
    assert "a x b x c" in [cross.name for cross in crosses] and not any("d" in cross.name for cross in crosses)


def test_the_names_of_a_cross_may_hold_colons_and_differ_in_case(dataset):
    for text, names in {
        "when:hour:airport": ["when:hour", "airport"],
        "CARRIER: Airport:when:time_of_day": ["when:time_of_day", "airport", "carrier"],
    }.items():
        assert [view.name for view in named_views(dataset.schema, text)] == names


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("airport:late", "does not have"),
        ("airport", "two or three"),
        ("airport:airport", "different"),
        ("airport:carrier:when:hour:when:weekday", "two or three"),
    ],
)
def test_a_cross_that_cannot_be_made_is_refused_with_its_cause(dataset, text, cause):
    with pytest.raises(InputError, match=cause):
        named_views(dataset.schema, text)
