"""The examples in the README and the docs run: `console` blocks as commands, `python` blocks as code.

`sh` blocks need a cluster, GPUs or your own files, so they run only as far as `t2g` checks its options.
"""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from cluster.api.signatures import COMMANDS
from cluster.cli.arguments import parse_arguments
from cluster.config import build
from cluster.families.registry import OPTION_GROUPS, model_options
from tests.option_reference import option_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```(console|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda x: x.name)
def test_a_pages_examples_run_in_order(t2g, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("t2g.explain.probe.WORK", 1e9)
    for language, code in EXAMPLE.findall(page.read_text()):
        if language == "python":
            exec(code, {})
        for line in re.findall(r"^\$ t2g (.*)", code, re.MULTILINE):
            outcome = t2g(*shlex.split(line))
            assert outcome.status == 0, outcome.err


STAND_INS = r"""
t2g() { printf '%s\t' "$@"; echo; }
srun() { while [ "$1" != t2g ]; do shift; done; "$@"; }
torchrun() { while [ "$1" != cluster ]; do shift; done; shift; t2g "$@"; }
make() { :; }; pip() { :; }; python() { :; }
"""


def test_the_examples_that_need_a_cluster_give_options_that_t2g_takes(tmp_path):
    manual = "".join(page.read_text() for page in PAGES)
    script = "".join(re.findall(r"^```sh\n(.*?)^```", manual, re.DOTALL | re.MULTILINE))
    shell = [shutil.which("bash"), "-ec", STAND_INS + script]
    calls = subprocess.check_output(shell, cwd=tmp_path, env={"PATH": ""}, text=True).splitlines()
    assert len(calls) >= 20
    for call in calls:
        name, values = parse_arguments(call.rstrip("\t").split("\t"))
        command = COMMANDS[name]
        if "model" in command.groups:
            model_options(values)
        for title in command.groups.keys() - OPTION_GROUPS.keys():
            build(command.groups[title], values)


def test_the_option_reference_is_up_to_date():
    assert (ROOT / "docs/options.md").read_text() == option_reference()


def test_every_link_between_pages_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles], page.name


def test_every_flag_that_the_manual_names_exists(t2g, capfd):
    known = {"--help", "--version"}
    for command in COMMANDS:
        with pytest.raises(SystemExit):
            t2g(command, "--help")
        known |= set(re.findall(r"--[\w-]+", capfd.readouterr().out))
    manual = "".join(page.read_text() for page in PAGES if page.name != "benchmarks.md")
    manual = re.sub(r"^(torchrun|srun) .*?(t2g|cluster) ", "", manual, flags=re.MULTILINE)
    manual = re.sub(r"`(uv|srun) [^`]*`", "", manual)
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", manual)) <= known


def test_the_example_for_rays_cluster_launcher_matches_rays_schema():
    ray = pytest.importorskip("ray")
    schema = json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text())
    example = yaml.safe_load((ROOT / "docs/examples/ray-cluster.yaml").read_text())
    assert not list(pytest.importorskip("jsonschema").Draft7Validator(schema).iter_errors(example))


def test_the_example_for_rays_cluster_launcher_leaves_neither_image_nor_role_to_rays_defaults():
    example = yaml.safe_load((ROOT / "docs/examples/ray-cluster.yaml").read_text())
    for node_type in example["available_node_types"].values():
        assert {"ImageId", "IamInstanceProfile"} <= node_type["node_config"].keys()
