from collections import Counter

import numpy as np
import pytest

from data_pipeline import synthetic
from data_pipeline.synthetic import clicks, generate
from tests.tables import read_csv


def test_equation_8_is_the_papers(tmp_path):
    generate("equation8", 500, tmp_path / "t.csv")
    *x, y = np.array(list(read_csv(tmp_path / "t.csv").values()), dtype=float)
    expected = 1 / (1 + x[0] ** 2 + x[1] ** 2 + x[2] ** 2) + np.sqrt(np.exp(x[3] + x[4])) + abs(x[5] + x[6])
    np.testing.assert_allclose(y, expected + x[7] * x[8] * x[9])
    assert -1 <= np.min(x) < -0.99 and 0.99 < np.max(x) <= 1


def test_a_click_log_has_criteos_layout_and_a_longer_one_begins_with_it(tmp_path, monkeypatch):
    generate("clicks", 100, tmp_path / "short.txt")
    monkeypatch.setattr(synthetic, "CHUNK_ROWS", 37)
    generate("clicks", 200, tmp_path / "long.txt")
    short, long = ((tmp_path / name).read_text().splitlines() for name in ("short.txt", "long.txt"))
    assert long[:100] == short and len(long) == 200
    assert {line.count("\t") for line in long} == {39} and {line[0] for line in long} == {"0", "1"}


def test_click_vocabularies_have_a_long_tail():
    counts = sorted(Counter(clicks(np.arange(20_000), 0)["C4"].to_pylist()).values())
    assert counts[-1] > 500 and counts.count(1) > 5000


def test_criteos_kind_has_ids_that_come_once_in_the_share_that_gives_its_vocabulary():
    early, late = (
        clicks(np.arange(start, start + 20_000), 0, long_tail=True)["C4"].to_pylist() for start in (0, 10**7)
    )
    ranks = (
        (np.array([int(x, 16) for x in early + late]) - int(max(early, key=Counter(early).get), 16))
        * pow(0x9E3779B1, -1, 2**32)
        % 2**32
    )
    fresh = ranks[ranks >= synthetic.REPEATING]
    assert len(set(fresh)) == len(fresh) == pytest.approx(40_000 * 2_200_000 / synthetic.CRITEO_ROWS, rel=0.1)


def test_a_planted_pair_interacts_and_another_pair_does_not():
    table = clicks(np.arange(60_000), 0)
    label = table["label"].to_numpy()

    def second_difference(left, right):
        a, b = (np.unique(table[name].to_pylist(), return_inverse=True)[1] for name in (left, right))
        (a1, a2), (b1, b2) = (np.argsort(-np.bincount(codes))[:2] for codes in (a, b))
        rate = lambda i, j: label[(a == i) & (b == j)].mean()  # noqa: E731
        return abs(rate(a1, b1) - rate(a1, b2) - rate(a2, b1) + rate(a2, b2))

    assert second_difference("C9", "C17") > 0.2 > 0.06 > second_difference("C9", "C6")
