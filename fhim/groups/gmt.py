"""GMT files: a group on each line, as its name, a description and its columns, separated by tabs."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

from data_pipeline.core.errors import InputError
from data_pipeline.storage.atomic import replacing
from data_pipeline.storage.formulas import guarded_text, unguarded_text
from data_pipeline.storage.locations import location

FORM = "Each line takes a name, a description and at least one column, separated by tabs."


class Members(list[str]):
    """A group's column names. In a file without descriptions, the first of them has been read as `description`."""

    description = ""


def read_gmt(path: str | Path) -> dict[str, list[str]]:
    """Each group's column names, by its name. Empty lines, and lines that start with #, are skipped."""
    try:
        text = location(path).read_bytes().decode("utf-8-sig")
        # Line by line, so that a stray quote cannot swallow the groups after it.
        lines = [next(csv.reader([line], delimiter="\t")) for line in text.splitlines()]
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as that, uncompressed.") from None
    except csv.Error as error:
        raise InputError(f"{path} is not a GMT file: {error}. {FORM}") from None
    groups: dict[str, list[str]] = {}
    for number, line in enumerate(lines, 1):
        cells = [unguarded_text(cell.strip()) for cell in line]
        if not any(cells) or (cells[0].startswith("#") and not any(cells[2:])):
            continue
        name = cells[0]
        columns = Members(dict.fromkeys(filter(None, cells[2:])))
        if not name or not columns:
            raise InputError(f"{path}, line {number}: there is no {'column' if name else 'name'}. {FORM}")
        columns.description = "" if cells[1] == name else cells[1]
        if groups.setdefault(name, columns) != columns:
            raise InputError(f"{path}, line {number}: there is already another group named {name!r}.")
    if not groups:
        raise InputError(f"{path} holds no groups. {FORM}")
    return groups


def write_gmt(path: Path, groups: Mapping[str, Sequence[str]], description: str) -> None:
    with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        for name, columns in groups.items():
            cells = [name, description, *(" ".join(column.split()) for column in columns)]
            writer.writerow(map(guarded_text, cells))
