import json
import os
import signal
from functools import partial

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks.simulations import simulate
from cluster.cli.entry import main
from cluster.scoring.score import Scorer
from fhim.dataset.fitting import Fitting, streamed_sums
from fhim.options import FhimOptions
from fhim.solvers.search import at_once
from tests.browser import opened_page
from tests.processes import workers_of
from tests.resumption import kill, started
from tests.runs import evaluated
from tests.servers.network import closed_network
from tests.servers.ray_nodes import NORMAL_PRIORITY
from tests.tables import floats, mixed_table, prepared, read_csv, write_csv

pytestmark = pytest.mark.usefixtures("one_worker_in_process")
FHIM = ["--model", "group-fhim"]
NAME = "<img src=x onerror=alert(1)>"
STREAMED = [*FHIM, "--search-rows", "1000", "--lambda-linear", "0.003", "--lambda-factors", "0.02"]
STREAMED += ["--tolerance", "1e-3", "--checkpoint-every", "1", "--json"]


@pytest.fixture(scope="module")
def grouped_run(tmp_path_factory):
    folder, (X, y, groups, truth) = tmp_path_factory.mktemp("groups"), simulate(1500, 40, rank=1, seed=1)
    source = write_csv(folder / "t.csv", {f"x{i}": x for i, x in enumerate(X.T)} | {"y": y})
    pair = [i for i, group in enumerate(groups) if truth[group].any()]
    names = {pair[0]: NAME, pair[1]: "=other()"}
    lines = ("\t".join([names.get(i, f"g{i}"), "", "absent", *(f"x{j}" for j in own)]) for i, own in enumerate(groups))
    (folder / "g.gmt").write_text("\n".join(lines))
    flags = ["--target", "y", "--groups", str(folder / "g.gmt"), "--out", str(folder / "run")]
    assert main(["train", str(source), *FHIM, *flags]) == 0
    (folder / "g.gmt").unlink()
    return folder / "run"


def test_a_run_is_scored_and_predicts_like_any_other(t2g, grouped_run, tmp_path):
    status, source = t2g("status", grouped_run, "--json").json, grouped_run.parent / "t.csv"
    assert status["state"] == "finished" and status["fit"]["rank"] == 1 and status["rows_per_second"] > 0
    assert evaluated(t2g("evaluate", grouped_run, "--json")) == status["test"] and status["test"]["auc"] > 0.98
    assert t2g("predict", grouped_run, source, "--out", tmp_path / "p.csv").status == 0
    assert roc_auc_score(floats(source, "y"), floats(tmp_path / "p.csv")) > 0.99
    assert "1 factor(s)" in t2g("resume", grouped_run).out


def test_the_report_confirms_the_true_pair_and_names_stay_text(t2g, grouped_run):
    result = t2g("explain", grouped_run, "--resamples", 6, "--json").json
    (pair,) = [pair for pair in result["pairs"] if pair["confirmed"]]
    assert (pair["left"], pair["right"], pair["frequency"]) == (NAME, "=other()", 1) and result["lacking"] == ["absent"]
    with opened_page(grouped_run / "report.html") as page:
        assert page.locator("#pairs .confirmed td").all_inner_texts()[1:3] == [NAME, "=other()"]
        assert f"the pairs '{NAME} x =other()' (expected to be false" in page.inner_text("#verdict")
        assert page.locator("#pairs .confirmed td").last.inner_text() == "100%"
        assert NAME in page.locator("#heatmap text").all_text_contents()
        assert page.locator("#column-pairs td").nth(1).inner_text() == result["column_pairs"][0]["left"]
        for name in ("heatmap", "frequencies", "importance", "linear-path", "factor-path", "roc"):
            assert page.locator(f"#{name} > svg").bounding_box()["height"] > 60


def test_curved_effects_of_correlated_columns_enter_the_model_and_are_not_confirmed(t2g, tmp_path):
    random = np.random.default_rng(0)
    a, b, c = random.normal(size=(3, 3000)) + 2 * random.normal(size=3000)
    source = write_csv(tmp_path / "t.csv", {"a": a, "b": b, "c": c, "y": a**2 + np.abs(b) + random.normal(size=3000)})
    assert t2g("train", source, "--target", "y", *FHIM, "--out", tmp_path / "run").status == 0
    pairs = t2g("explain", tmp_path / "run", "--resamples", 6, "--json").json["pairs"]
    assert pairs[0]["frequency"] == 1 and not any(pair["confirmed"] for pair in pairs)


def test_the_export_matches_predict_with_gaps_levels_and_a_calibrated_hinge(t2g, mixed_dataset, mixed_csv, tmp_path):
    flags = ["--loss", "hinge", "--levels", 5, "--lambda-linear", 0.002, "--lambda-factors", 0.01, "--epochs", 3]
    trained = t2g("train", mixed_dataset.folder, *FHIM, *flags, "--out", tmp_path / "run", "--json")
    assert trained.json["test"]["logloss"] < 0.4 and "--epochs has no effect" in trained.err
    assert t2g("export", tmp_path / "run", "--out", tmp_path / "export").status == 0
    t2g("predict", tmp_path / "run", mixed_csv, "--out", tmp_path / "p.csv")
    rows = [
        dict(zip(table, row, strict=True))
        for table in [read_csv(mixed_csv)]
        for row in zip(*table.values(), strict=True)
    ]
    assert Scorer(tmp_path / "export").predict(rows) == pytest.approx(floats(tmp_path / "p.csv"), abs=1e-6)
    first = t2g("explain", tmp_path / "run", "--resamples", 2, "--json").json["pairs"][0]
    assert (first["left"], first["right"], first["confirmed"]) == ("age", "city", True)


def test_a_streamed_fit_is_the_same_on_any_workers_and_across_a_stop_and_a_kill(t2g, tmp_path):
    table = mixed_table(90_000) | {f"noise{i}": np.arange(90_000) * (i + 3) % 17 for i in range(12)}
    dataset = prepared(write_csv(tmp_path / "t.csv", table), target="spend", ignore=("bought", "tier")).folder
    whole, run = t2g("train", dataset, *STREAMED, "--out", tmp_path / "whole").json, tmp_path / "run"
    assert whole["test"]["r2"] > 0.95 and whole["fit"]["converged"]
    with started("train", dataset, *STREAMED, "--workers", 2, "--out", run) as job:
        job.reach(run, 1)
        workers_of(job)[1].send_signal(signal.SIGTERM)
        assert job.finish()[0] == 143 and t2g("status", run, "--json").json["state"] == "stopped"
    with started("resume", run) as job:
        job.reach(run, whole["step"] - 2)
        kill([job, *workers_of(job)])
    assert t2g("resume", run, "--json").json["step"] == whole["step"]
    for name in ("test_predictions.csv", "metrics.csv"):
        assert (run / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_streaming_reaches_the_optimum_that_memory_does(mixed_dataset):
    dataset = mixed_dataset
    options = FhimOptions(lambda_linear=0.003, lambda_factors=0.02, reweights=0, tolerance=1e-5, search_rows=1000)
    fitting = Fitting(dataset, options, {str(i): [i] for i in range(4)}, at_once, 1)
    sums = partial(streamed_sums, dataset, options, rank=0, workers=1, threads=1)
    model = fitting.on_all_rows(fitting.on_sample(), sums, dataset.rows["train"])
    problem, fit = model.problem(dataset.sample("train", 10**6, 0)), model.fit
    gradient = problem.evaluate(fit)[2]
    violations = problem.groups.violations(fit.weights, gradient, model.penalties.thresholds(problem, fit.rank))
    assert fit.rank and model.penalties == (0.003, 0.02) and violations.max() < 1e-6


def test_fifty_rows_of_overlapping_pathways_train(t2g, real_data, tmp_path):
    folder = real_data / "p53_pathways"
    flags = [
        "--target",
        "mutation",
        "--groups",
        folder / "pathways.gmt",
        "--lambda-linear",
        0.05,
        "--lambda-factors",
        0.05,
        "--out",
        tmp_path / "run",
    ]
    trained = t2g("train", folder / "expression.csv.gz", "--ignore", "[A-P]*", *FHIM, *flags, "--json")
    assert trained.json["fit"]["groups"] < 40 and "name(s) are not columns" in trained.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--groups", "bad.gmt"], "line 1"),
        (["--groups", "other.gmt"], "names no column"),
        (["--groups", "absent.gmt"], "absent.gmt"),
        (["--group", "aeg*"], "matches no column"),
    ],
)
def test_bad_groups_are_refused_before_anything_is_written(t2g, mixed_csv, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.gmt").write_text("one,na,age\n")
    (tmp_path / "other.gmt").write_text("one\tna\tTP53\n")
    outcome = t2g("train", mixed_csv, "--target", "bought", *FHIM, *flags, "--out", "run")
    assert outcome.status == 2 and message in outcome.err and not (tmp_path / "run").exists()


def test_the_papers_solver_refuses_many_classes(t2g, mixed_csv, tmp_path):
    outcome = t2g("train", mixed_csv, "--target", "tier", *FHIM, "--solver", "paper", "--out", tmp_path / "run")
    assert outcome.status == 2 and "not 3 classes" in outcome.err


def test_a_sweep_on_halves_selects_the_true_pair_and_shows_what_each_trial_kept(grouped_run, tmp_path):
    groups = [f"--group=g{i}=" + ",".join(f"x{j}" for j in range(4 * i, 4 * i + 4)) for i in range(10)]
    flags = ["--target", "y", *FHIM, *groups, "--lambda-linear", 0.02, "--grid", "lambda_factors=0.03,10"]
    source = grouped_run.parent / "t.csv"
    pytest.importorskip("ray")
    flags += ["--folds", 2, "--repeats", 2, "--out", tmp_path / "sweep", "--json"]
    with closed_network(), started("sweep", source, *flags, env=os.environ | NORMAL_PRIORITY) as process:
        status, out, err = process.finish()
    assert status == 0, err
    result = json.loads(out)
    _, _, members, truth = simulate(1500, 40, rank=1, seed=1)
    pair = [f"g{i}" for i, group in enumerate(members) if truth[group].any()]
    assert result["selection"]["pairs"]["selected"] == [pair] and result["selection"]["fits"] == 4
    assert {trial["kept"]["factors"] for trial in result["trials"]} == {0, 1}
    assert (result["tied"], result["at_edge"]) == ([], ["lambda_factors"])
    with opened_page(tmp_path / "sweep/report.html") as page:
        assert "edge of the grid" in page.locator("#verdict").inner_text()
        assert " x ".join(pair) in page.locator("#selection td").all_inner_texts()
        assert pair[0] in page.locator("#trials tr").nth(1).inner_text()
