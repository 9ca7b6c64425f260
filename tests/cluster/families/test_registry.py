"""A family from another package is found through its entry point, and goes through the same commands."""

import subprocess
import sys
from importlib.metadata import EntryPoint

import pytest

from cluster.families import registry
from tests.tables import floats


@pytest.fixture(scope="module")
def toy_run(t2g_with_toy, linear_dataset, tmp_path_factory):
    """Trained for 3 steps, and then resumed."""
    run = tmp_path_factory.mktemp("toy") / "run"
    flags = ["--model", "toy", "--step-size", 0.2, "--batch-size", 400]
    begun = t2g_with_toy("train", linear_dataset, *flags, "--max-steps", 3, "--out", run)
    assert (begun["state"], begun["step"]) == ("finished", 3)
    resumed = t2g_with_toy("resume", run, "--max-steps", 4)
    return run, begun, resumed


def test_a_family_in_one_file_trains_and_resumes(toy_run):
    _, begun, resumed = toy_run
    assert (resumed["state"], resumed["step"]) == ("finished", 4)
    # Each step takes a fifth off the error, so a run that had started again would be worse off.
    assert resumed["test"]["rmse"] == pytest.approx(0.8 * begun["test"]["rmse"], rel=0.05)


def test_a_family_in_one_file_predicts_as_it_was_tested(t2g_with_toy, toy_run, linear_csv, tmp_path):
    run, _, _ = toy_run
    assert t2g_with_toy("predict", run, linear_csv, "--out", tmp_path / "p.csv")["rows"] == 500
    tested = run / "test_predictions.csv"
    test_rows = floats(tested, "row").astype(int)
    assert floats(tmp_path / "p.csv")[test_rows] == pytest.approx(floats(tested))


def test_help_lists_an_installed_family_and_its_options(t2g_with_toy):
    text = t2g_with_toy("train", "--help")
    assert "the toy model:" in text
    assert "--step-size" in text


def test_a_run_cannot_make_the_command_import_its_family(t2g, toy_run, toy_package, linear_csv, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(toy_package)
    run, _, _ = toy_run
    outcome = t2g("predict", run, linear_csv, "--out", tmp_path / "p.csv")
    assert outcome.status == 2
    assert "no model 'toy'" in outcome.err
    assert "toy_family" not in sys.modules


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("absent_package:Family", "No module named"),
        ("builtins:dict", "not a subclass of ModelFamily"),
        ("cluster.families.items.family:ItemFamily", "'fism' is taken"),
    ],
)
def test_a_broken_family_is_named_and_left_out(notes, monkeypatch, target, cause):
    entry = EntryPoint("broken", target, registry.ENTRY_POINT_GROUP)
    monkeypatch.setattr(registry, "entry_points", lambda group: [entry])
    assert len(registry.find_families()) == 3
    warning = notes()
    assert target in warning
    assert cause in warning


def test_the_families_load_no_heavy_library():
    code = "import sys, cluster.families.registry; print(*{'torch', 'polars', 'ray', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
