"""A table gives the same dataset however it was saved, or a message that names the place."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.csv as pcsv
import pyarrow.parquet as pq
import pytest

from data_pipeline import InputError
from data_pipeline.readers import text
from tests.tables import all_rows, kinds, mixed_table, prepared, write_csv

OPTIONS = {"target": "bought"}


@pytest.fixture(params=["small", "large"])
def clean(tmp_path, request, monkeypatch):
    """The second time it is read as a large file would be."""
    if request.param == "large":
        monkeypatch.setattr(text, "MIN_SCANNED_BYTES", 0)
    return write_csv(tmp_path / "clean.csv", mixed_table(300))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The dataset of the clean file."""
    return prepared(write_csv(tmp_path_factory.mktemp("reference") / "clean.csv", mixed_table(300)), **OPTIONS)


def assert_same(dataset, reference):
    assert list(kinds(dataset).values()) == list(kinds(reference).values())
    for found, expected in zip(all_rows(dataset), all_rows(reference), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_the_parser_for_large_blocks_gives_the_same_dataset(clean, reference):
    assert_same(prepared(clean, **OPTIONS), reference)


def by_line(change):
    return lambda content: "".join(change(line) + "\n" for line in content.splitlines())


SPELLINGS = {
    "semicolons": lambda content: content.replace(",", ";"),
    "tabs": lambda content: content.replace(",", "\t"),
    "pipes": lambda content: content.replace(",", "|"),
    "decimal commas": lambda content: content.replace(",", ";").replace(".", ","),
    "spaces after commas": lambda content: content.replace(",", ", "),
    "windows line ends": lambda content: content.replace("\n", "\r\n"),
    "old mac line ends": lambda content: content.replace("\n", "\r"),
    "byte order mark": lambda content: "\ufeff" + content,
    "title": lambda content: "Customers, 2024\n\n" + content,
    "padded title": lambda content: "Customers,,,,,,\n,,,,,,\n" + content,
    "blank lines": lambda content: content.replace("\n", "\n\n"),
    "empty rows at the end": lambda content: content + ",,,,,,\n,,,,,,\n",
    "no last line end": str.rstrip,
    "all quoted": by_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "separator after each row": by_line(lambda line: line + ","),
    "upper-case header": lambda content: content.split("\n", 1)[0].upper() + "\n" + content.split("\n", 1)[1],
    "labels in two cases": lambda content: content.replace("yes", "Yes", 20),
    "NA for gaps": lambda content: content.replace(",,", ",NA,"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_text_file_as_people_save_it_gives_the_clean_files_dataset(clean, reference, spelling):
    other = clean.with_name("other.csv")
    other.write_bytes(SPELLINGS[spelling](clean.read_text()).encode())
    assert_same(prepared(other, **OPTIONS), reference)


def save_as(clean, suffix):
    path, table = clean.with_name("other" + suffix), pcsv.read_csv(clean)
    if suffix == ".parquet":
        pq.write_table(table, path, row_group_size=70)
    elif suffix in (".arrow", ".arrows"):
        with (pa.ipc.new_file if suffix == ".arrow" else pa.ipc.new_stream)(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=70)
    else:
        with pa.output_stream(path) as stream:
            stream.write(clean.read_bytes())
    return path


FORMATS = [".csv.gz", ".csv.zst", ".csv.bz2", ".parquet", ".arrow", ".arrows"]


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_gives_the_same_dataset(clean, reference, suffix):
    assert_same(prepared(save_as(clean, suffix), **OPTIONS), reference)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_cut_off_file_is_refused(clean, suffix):
    path = save_as(clean, suffix)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=f"other{suffix} is cut off"):
        prepared(path, **OPTIONS)


@pytest.mark.parametrize("pattern", ["parts", "parts/*.csv*"])
def test_files_in_a_folder_are_one_table_whatever_their_column_order(clean, reference, pattern):
    table, folder = mixed_table(300), clean.parent / "parts"
    folder.mkdir()
    write_csv(folder / "a.csv", {name: values[:100] for name, values in table.items()})
    rest = write_csv(clean.parent / "rest", {name.title(): table[name][100:] for name in reversed(table)})
    (folder / "b.csv.gz").write_bytes(gzip.compress(rest.read_bytes()))
    (folder / "_SUCCESS").touch()
    (folder / "README.txt").write_text("Two parts of one table.\n")
    assert_same(prepared(clean.parent / pattern, **OPTIONS), reference)


def test_a_dataset_may_be_written_inside_the_source_folder(clean):
    folder = clean.parent / "tables"
    folder.mkdir()
    (folder / "a.csv").write_bytes(clean.read_bytes())
    assert prepared(folder / ".." / "tables" / "a.csv", **OPTIONS).rows == prepared(folder, **OPTIONS).rows


@pytest.mark.parametrize("block", [97, 1000])
def test_the_dataset_does_not_depend_on_where_blocks_end(tmp_path, monkeypatch, block):
    table = mixed_table(60)
    table["city"] = [f'{city},\n"old town"' for city in table["city"]]
    path = write_csv(tmp_path / "quoted.csv", table)
    whole = prepared(path, **OPTIONS)
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", block * 4)
    assert_same(prepared(path, **OPTIONS), whole)
    assert whole.schema.features[2].values == 4


def test_another_encoding_is_named_by_option_and_never_guessed(tmp_path):
    table = mixed_table(100) | {"city": ["Köln", "Lyon"] * 50}
    utf8, other = write_csv(tmp_path / "a.csv", table), tmp_path / "b.csv"
    other.write_bytes(utf8.read_text("utf-8").encode("cp1252"))
    with pytest.raises(InputError, match=r"b\.csv, line 2: .*--encoding"):
        prepared(other, **OPTIONS)
    assert_same(prepared(other, encoding="cp1252", **OPTIONS), prepared(utf8, **OPTIONS))


def test_a_file_without_a_header_loses_no_row(clean, reference):
    other = clean.with_name("bare.csv")
    header, rows = clean.read_text().split("\n", 1)
    other.write_text(rows)
    assert_same(prepared(other, target="column_5"), reference)
    assert_same(prepared(other, columns=tuple(header.split(",")), **OPTIONS), reference)


def with_line(number, change):
    def edit(content):
        lines = content.split("\n")
        lines[number - 1] = change(lines[number - 1])
        return "\n".join(lines)

    return edit


def with_cell(number, column, value):
    return with_line(number, lambda line: ",".join(value if i == column else x for i, x in enumerate(line.split(","))))


FAULTS = {
    "empty": (lambda content: "", "is empty"),
    "blank": (lambda content: "\n\n", "is empty"),
    "header only": (lambda content: content.split("\n")[0] + "\n", "has no rows"),
    "long row": (with_line(250, lambda line: line + ",1"), "line 250: this row has 8 fields where 7"),
    "short row": (with_line(7, lambda line: line.rsplit(",", 1)[0]), "line 7: this row has 6 fields"),
    "long first row": (with_line(2, lambda line: line + ",1"), "line 2: this row has 8 fields"),
    "cut off": (lambda content: content[:-20], "line 301: .*cut off"),
    "open quote": (with_cell(290, 2, '"north'), "line 290: a quote"),
    "missing label": (with_cell(33, 4, ""), "line 33: the label in column 'bought' is missing"),
    "duplicate names": (with_cell(1, 1, "age"), "line 1: duplicate column name 'age'"),
    "unknown target": (with_cell(1, 4, "bougt"), "no column 'bought'. Did you mean 'bougt'"),
    "constant target": (lambda content: content.replace("yes", "no"), "'bought' is constant"),
    "repeated header": (lambda content: content + content, "line 302: the header is repeated"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_bad_input_is_named_with_its_file_and_line_and_leaves_nothing(clean, fault):
    change, message = FAULTS[fault]
    bad = clean.with_name("bad.csv")
    bad.write_text(change(clean.read_text()))
    with pytest.raises(InputError, match=rf"bad\.csv.*{message}"):
        prepared(bad, **OPTIONS)
    assert sorted(path.name for path in clean.parent.iterdir()) == ["bad.csv", "clean.csv"]


def test_lines_are_counted_across_blocks_blank_lines_and_values_that_span_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 200)
    path = tmp_path / "bad.csv"
    path.write_text("a,y\n" + '"two\nlines",0\n\nb,1\n' * 50 + "c,1,1\n")
    with pytest.raises(InputError, match="line 202: this row has 3 fields"):
        prepared(path, target="y")


def test_unlabelled_rows_are_dropped_only_when_asked_and_are_counted(clean, notes):
    clean.write_text(with_cell(33, 4, "")(clean.read_text()))
    assert sum(prepared(clean, drop_unlabelled=True, **OPTIONS).rows.values()) == 299
    assert "left out 1 row(s) with no label" in notes()
