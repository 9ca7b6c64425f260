import re
import subprocess
import sys

import pytest
import torch
import yaml

from cluster.api.signatures import COMMANDS
from cluster.cli.arguments import parse_arguments
from cluster.migrations import RENAMED_OPTIONS


def test_status_loads_neither_torch_nor_ray(mixed_run):
    code = "import sys; from cluster.cli.entry import main; assert not main(['status', sys.argv[1]]); "
    subprocess.run(
        [sys.executable, "-c", code + "assert not {'torch', 'ray'} & set(sys.modules)", mixed_run], check=True
    )


def test_help_loads_neither_torch_nor_polars():
    script = (
        "import sys, contextlib\nfrom cluster.cli.entry import main\n"
        "with contextlib.suppress(SystemExit): main(['train', '--help'])\n"
        "assert not {'torch', 'polars', 'lightning', 'ray'} & set(sys.modules)"
    )
    assert (
        "--workers" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(t2g, capfd, command):
    with pytest.raises(SystemExit, match="0"):
        t2g(command, "--help")
    assert "--json" in capfd.readouterr().out


def test_prepare_reports_rows_and_columns_as_one_json_object(t2g, mixed_csv, tmp_path):
    facts = t2g(
        "prepare", mixed_csv, "--target", "bought", "--ignore", "sp*,tier", "--out", tmp_path / "d", "--json"
    ).json
    assert sum(facts["rows"][split] for split in ("train", "valid", "test")) == 3001
    kinds = {column["name"]: column["kind"] for column in facts["columns"]}
    assert kinds == {"age": "numeric", "income": "numeric", "city": "categorical", "user": "categorical"}
    assert facts["columns"][1]["missing_share"] == pytest.approx(0.05, abs=0.015)
    assert facts["columns"][2]["vocabulary"] == 4


def test_prepare_prints_a_summary_with_the_positive_class(t2g, mixed_csv, tmp_path):
    lines = t2g("prepare", mixed_csv, "--target", "bought", "--out", tmp_path / "d").out.splitlines()
    assert lines[3].split() == ["city", "categorical", "category", "--list,", "--text", "0.0%", "4"]
    assert "positive class 'yes'" in lines[-3] and "split at random within each class" in lines[-1]


def test_flags_win_over_a_configuration_file_which_serves_every_command(t2g, mixed_csv, tmp_path):
    config = {"source": str(mixed_csv), "target": "tier", "ignore": ["spend"], "epochs": 3, "json": True}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    facts = t2g("prepare", "--config", tmp_path / "c.yaml", "--target", "bought", "--out", tmp_path / "d").json
    assert facts["target"]["name"] == "bought"
    assert [column["name"] for column in facts["columns"]] == ["age", "income", "city", "user", "tier"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train absent.csv --target y --out run", "absent.csv"),
        ("train SOURCE --target bougt --out run", "Did you mean 'bought'?"),
        ("train SOURCE --out run", "--target"),
        ("train SOURCE --target bought", "--out"),
        ("train --target bought --out run", "name a source"),
        ("train SOURCE --target bought --out run --worker 2", "Did you mean '--workers'?"),
        ("train SOURCE --target bought --out run --workers 0", "at least 1"),
        ("train SOURCE --target bought --out run --workers two", "a whole number"),
        ("train SOURCE --target bought --out run --workers 5000", "limit"),
        ("train SOURCE --target bought --out run --learning-rate nan", "finite"),
        ("train SOURCE --target bought --out run --precision 16", "bf16"),
        ("train SOURCE --target bought --out run --config absent.yaml", "absent.yaml"),
        ("train SOURCE --target bought --out run --config SOURCE", "option: value"),
        ("train DATASET --target tier --out run", "already prepared"),
        ("train SOURCE --target bought --out run --model xgboost", "dcn-v2"),
        ("train SOURCE --target bought --out run --weight city", "not a number"),
        ("train SOURCE --target bought --out run --weight income", "a weight is a number"),
        ("train DATASET --out run --class-weight maybe=2", "The labels are 'no', 'yes'"),
        ("explain absent", "no such run folder"),
        ("generate click --out x.csv", "Did you mean 'clicks'?"),
        ("generate clicks --out x.xlsx", "x.xlsx"),
        ("evaluate absent", "no such run folder"),
        ("evaluate DATASET", "run"),
        ("fit", "invalid choice"),
    ],
)
def test_bad_usage_has_status_2_and_a_short_message_and_writes_nothing(
    t2g, mixed_csv, mixed_dataset, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    words = [{"SOURCE": mixed_csv, "DATASET": mixed_dataset.folder}.get(word, word) for word in arguments.split()]
    outcome = t2g(*words, *(["--device", "cpu"] if words[0] == "train" else []))
    assert (outcome.status, outcome.out) == (2, "")
    assert outcome.err.splitlines()[-1].startswith("error: ") and cause in outcome.err.splitlines()[-1]
    assert not list(tmp_path.iterdir())


def test_more_workers_than_gpus_are_refused(t2g, mixed_dataset, tmp_path):
    workers = torch.cuda.device_count() + 1
    outcome = t2g("train", mixed_dataset.folder, "--out", tmp_path / "run", "--device", "gpu", "--workers", workers)
    assert outcome.status == 2 and "pass --device cpu" in outcome.err


def test_a_finished_run_is_never_overwritten(t2g, mixed_run, mixed_dataset):
    before = (mixed_run / "model.npz").read_bytes()
    outcome = t2g("train", mixed_dataset.folder, "--out", mixed_run, "--device", "cpu")
    assert outcome.status == 2 and str(mixed_run) in outcome.err
    assert (mixed_run / "model.npz").read_bytes() == before


def test_an_error_in_the_middle_of_a_file_is_the_last_thing_printed(t2g, tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n1,a\n2,\n3,b\n")
    outcome = t2g("prepare", tmp_path / "t.csv", "--target", "y", "--out", tmp_path / "d")
    assert outcome.status == 2 and "line 3: the label in column 'y' is missing" in outcome.err.splitlines()[-1]


def test_the_help_of_train_opens_with_examples_and_a_dozen_options(t2g, capfd):
    with pytest.raises(SystemExit):
        t2g("train", "--help")
    opening, rest = capfd.readouterr().out.split("\nmain options:\n")
    assert len(opening.splitlines()) < 25
    assert len(re.findall(r"^  --", rest.split("\n\n")[0], re.MULTILINE)) == 12
    for example in re.findall(r"^  t2g (train .*)", opening, re.MULTILINE):
        assert parse_arguments(example.split())[1]["out"] == "run"


@pytest.mark.parametrize(("stored", "name"), RENAMED_OPTIONS.items())
def test_only_a_stored_runs_own_configuration_has_an_options_former_name(t2g, tmp_path, stored, name):
    (tmp_path / "config.yaml").write_text(f"{stored}: 5")
    command = ["train", "--config", str(tmp_path / "config.yaml")]
    assert f"there is no option {stored!r}" in t2g(*command).err and t2g("train", f"--{stored}", 5).status == 2
    (tmp_path / "run.json").touch()
    assert parse_arguments(command)[1] == {name: "5"}


def test_an_option_that_is_given_twice_is_refused_by_name(t2g, mixed_csv, tmp_path):
    command = ["prepare", mixed_csv, "--target", "bought", "--out", tmp_path / "d"]
    for lines, name in (("ignore: [spend]\nignore: [tier]", "'ignore'"), ("min-count: 1\nmin_count: 2", "'min_count'")):
        (tmp_path / "c.yaml").write_text(lines)
        outcome = t2g(*command, "--config", tmp_path / "c.yaml")
        assert outcome.status == 2 and f"{name} is given more than once" in outcome.err
    outcome = t2g(*command, "--out", tmp_path / "other")
    assert outcome.status == 2 and "--out takes one value" in outcome.err
    assert len(t2g(*command, "--ignore", "spend", "--ignore", "tier", "--json").json["columns"]) == 4


@pytest.mark.parametrize(
    "program",
    [
        "import sys, triton, cluster.__main__ as t2g; sys.argv[1:] = ['status', 'nowhere']; sys.exit(t2g.run())",
        "import triton, cluster.families.train_worker as worker; worker._load_trainer(worker.family_of('lr'))",
    ],
)
def test_a_process_that_has_loaded_triton_ends_without_a_list_of_leaks(program):
    pytest.importorskip("triton")
    done = subprocess.run([sys.executable, "-E", "-c", program], capture_output=True, text=True)  # without startup/
    assert done.returncode == (2 if "status" in program else 0)
    assert "leaked" not in done.stderr
