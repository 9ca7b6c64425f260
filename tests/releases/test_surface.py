"""A program that was written against a release keeps working. Each list here is of one release, and never changes."""

from pathlib import Path

from cluster.cli.arguments import build_parser
from cluster.cli.commands import COMMANDS
from cluster.cli.flags import flag_sections
from tests.releases.surface import json_keys, python_names

PROMISED = {line for path in Path(__file__).parent.glob("*.txt") for line in path.read_text().splitlines()}
FLAGS = {line for line in PROMISED if line.startswith("t2g ")}
KEYS = {line for line in PROMISED if line.startswith("json ")}


def test_every_public_name_keeps_its_arguments_and_their_defaults():
    assert sorted(PROMISED - FLAGS - KEYS - set(python_names())) == []


def test_every_json_key_is_still_printed(tmp_path):
    assert sorted(KEYS - set(json_keys(tmp_path))) == []


def test_every_flag_is_still_taken_with_each_of_its_choices():
    parser = build_parser()
    for line in FLAGS:
        _, name, given, *value = line.split()
        command = COMMANDS[name]
        flags = vars(parser.parse_args([name, *["x"] * len(command.positionals), given, *value]))
        (field,) = {key for key in flags if flags[key] is not None} - {"command", *command.positionals}
        if value not in ([], ["1"]):
            listed = [each for section in flag_sections(command.groups).values() for each in section]
            assert any(each.spec.name == field and value[0] in each.placeholder.split("|") for each in listed), line
