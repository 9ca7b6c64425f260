import numpy as np
import pytest
from scipy.special import logit

from tests.runs import untrained_run, without_last_pass
from tests.tables import floats, mixed_table, prepared, read_csv, write_csv


@pytest.fixture(scope="module")
def new_rows(tmp_path_factory):
    return write_csv(tmp_path_factory.mktemp("reasons") / "new.csv", mixed_table(150, seed=5))


def raw_score(path, target):
    if target == "tier":
        logits = np.log([floats(path, f"probability_{label}") for label in ("low", "mid", "top")])
        return logits.max(axis=0) - logits.mean(axis=0)
    return logit(floats(path)) if target == "bought" else floats(path)


@pytest.mark.parametrize("target", ["bought", "spend", "tier"])
def test_all_contributions_add_up_to_the_raw_score_less_the_base_value(t2g, mixed_csv, new_rows, tmp_path, target):
    dataset = prepared(mixed_csv, target=target, ignore=tuple({"bought", "spend", "tier"} - {target}))
    run, out = untrained_run(dataset, tmp_path / "run"), tmp_path / "p.csv"
    assert "gives 4" in t2g("predict", run, new_rows, "--reasons", 9, "--keep", "city", "--out", out).err
    table = read_csv(out)
    assert [*list(table)[:2], *list(table)[-3:]] == ["city", "prediction", "contribution_4", "value_4", "base_value"]
    contributions = np.array([floats(out, f"contribution_{rank}") for rank in range(1, 5)])
    assert contributions.sum(axis=0) == pytest.approx(raw_score(out, target) - floats(out, "base_value"), abs=1e-4)
    assert (np.diff(np.abs(contributions), axis=0) <= 0).all()
    names = zip(*(table[f"reason_{rank}"] for rank in range(1, 5)), strict=True)
    assert all(sorted(own) == ["age", "city", "income", "user"] for own in names)


def test_a_rows_reasons_need_neither_the_dataset_nor_its_neighbours(t2g, mixed_run, new_rows, tmp_path, monkeypatch):
    run = without_last_pass(mixed_run, tmp_path / "run")
    table = read_csv(new_rows)
    backwards = write_csv(tmp_path / "backwards.csv", {name: values[:99:-1] for name, values in table.items()})
    assert t2g("predict", run, new_rows, "--reasons", 1, "--out", tmp_path / "a.csv").status == 0
    monkeypatch.setattr("t2g.explain.shapley.VALUES_AT_ONCE", 3000)
    assert t2g("predict", run, backwards, "--reasons", 1, "--out", tmp_path / "b.csv").status == 0
    first = floats(tmp_path / "a.csv", "contribution_1")
    assert floats(tmp_path / "b.csv", "contribution_1") == pytest.approx(first[:99:-1], abs=1e-5)

    # Income alone matters where the age is ordinary.
    incomes = np.log(np.array([cell or 1000 for cell in table["income"]], dtype=float) / 1000)
    by_income = (np.abs(floats(new_rows, "age") - 40) < 4) & (np.abs(incomes) > 1)
    assert set(np.array(read_csv(tmp_path / "a.csv")["reason_1"])[by_income]) == {"income"}
    assert (np.sign(first[by_income]) == np.sign(incomes[by_income])).all()

    (run / "reference.npz").unlink()
    flags = ["--reasons", 1, "--out", tmp_path / "c.csv"]
    assert "with --dataset" in t2g("predict", run, new_rows, *flags).err
    assert t2g("predict", run, new_rows, *flags, "--dataset", mixed_run / "dataset").status == 0
    assert floats(tmp_path / "c.csv", "contribution_1") == pytest.approx(first, abs=1e-5)


def test_a_kept_column_may_not_have_the_name_of_a_reason(t2g, mixed_run, new_rows, tmp_path):
    outcome = t2g("predict", mixed_run, new_rows, "--reasons", 2, "--keep", "reason_2", "--out", tmp_path / "p.csv")
    assert outcome.status == 2 and "also the name of an output column" in outcome.err
