"""The option reference, made from the option dataclasses: `python -m tests.option_reference > docs/options.md`."""

from cluster.api.signatures import COMMANDS
from cluster.cli.arguments import Flag, flag_sections

INTRODUCTION = """# Options

`python -m tests.option_reference > docs/options.md` writes this page from the option dataclasses.

Every command takes `--json` and `--config FILE.yaml`. A flag's name is also its key in that file, and flags win
over it. A switch has an opposite, such as `--no-self-loops`.
"""


def _table(flags: list[Flag]) -> list[str]:
    rows = ["| Flag | Meaning |", "|---|---|"]
    for each in flags:
        usage = f"{each.name} {each.placeholder}".strip()
        cells = (f"`{usage}`", each.help % ())
        rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return [*rows, ""]


def option_reference() -> str:
    """The reference as Markdown. A section that an earlier command has in full is only named."""
    lines = [INTRODUCTION]
    first_commands: dict[tuple[str, ...], str] = {}
    for name, command in COMMANDS.items():
        lines += [f"## t2g {name}", "", f"`{command.usage(name)}`: {command.help}.", ""]
        for title, flags in flag_sections(command.groups).items():
            heading = f"**{title[0].upper()}{title[1:]}**"
            first = first_commands.setdefault(tuple(each.name + each.help for each in flags), name)
            if first == name:
                lines += [heading, "", *_table(flags)]
            else:
                lines += [f"{heading}: as for [`t2g {first}`](#t2g-{first}).", ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(option_reference(), end="")
