"""Which of two classes is positive, and rows of weight 0."""

import numpy as np
import pandas as pd
import pytest

from data_pipeline import InputError
from tests.tables import all_rows, prepared, write_csv

USUAL = "Y N|y n|t f|T F|YES no|TRUE FALSE|on off|positive negative|ja nein|oui non|J N|2 1|0 -1|10 9|1.5 0.5|fraud no"


def two_classes(path, common, rare):
    return write_csv(path, {"x": np.random.default_rng(0).normal(size=300), "y": [common, common, rare] * 100})


@pytest.mark.parametrize("pair", USUAL.split("|"))
def test_true_or_the_larger_number_is_positive_whichever_is_rarer(tmp_path, pair):
    true, false = pair.split()
    for labels in ((true, false), (false, true)):
        assert prepared(two_classes(tmp_path / "t.csv", *labels), target="y").schema.target.classes == (false, true)


@pytest.mark.parametrize(("common", "rare"), [("ok", "fraud"), ("G", "F"), ("F", "M"), ("T", "C")])
def test_of_other_names_the_rarer_is_positive_and_both_are_written_out(tmp_path, common, rare):
    target = prepared(two_classes(tmp_path / "t.csv", common, rare), target="y").schema.target
    assert target.classes == target.named_classes == (common, rare)


@pytest.mark.parametrize(("target", "void"), [("amount", -9999), ("amount", "unknown"), ("flag", 7), ("flag", None)])
def test_rows_of_weight_0_leave_the_dataset_that_their_absence_would(tmp_path, target, void):
    random = np.random.default_rng(0)
    x = random.normal(size=1000).round(3)
    labels = {"amount": 10 + x, "flag": (x > 0).astype(int)}[target]
    frame = pd.DataFrame({"x": x, "shop": random.choice(list("abc"), 1000), "w": 1.5, "y": labels.astype(object)})
    is_void = random.random(1000) < 0.1
    frame.loc[is_void] = [1e9, "closed", 0.0, void]
    frame.to_csv(tmp_path / "with.csv", index=False)
    frame[~is_void].to_csv(tmp_path / "without.csv", index=False)
    found, expected = (prepared(tmp_path / name, target="y", weight="w") for name in ("with.csv", "without.csv"))
    assert found.schema == expected.schema and found.rows == expected.rows
    assert np.array_equal(all_rows(found).numbers, all_rows(expected).numbers)
    assert np.array_equal(all_rows(found).row, np.flatnonzero(~is_void))


def test_a_table_whose_weights_are_all_0_is_refused(tmp_path):
    source = write_csv(tmp_path / "t.csv", {"x": [1, 2] * 50, "w": [0] * 100, "y": [0, 1] * 50})
    with pytest.raises(InputError, match="weight above 0"):
        prepared(source, target="y", weight="w")
