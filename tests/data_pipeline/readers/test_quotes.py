"""No row is lost or changed by quotes, whichever program wrote them."""

import csv
import io

import numpy as np
import pytest

from data_pipeline import InputError
from data_pipeline.options import ReadOptions
from data_pipeline.progress import collected_warnings
from data_pipeline.readers import text
from data_pipeline.readers.layout import Expected
from data_pipeline.readers.table import Table
from tests.tables import prepared


def read(path):
    """The titles, and the warnings."""
    with collected_warnings() as warnings:
        batches = list(Table([path], ReadOptions(), Expected(("title",))).record_batches(["title"], ""))
    return [title for batch in batches for title in batch.row_text("title")], warnings


def write(path, titles, separator=",", last=False):
    """Each title stands in the file as it is given."""
    rows = [("x", "title", "y"), *((str(i), title, str(i % 2)) for i, title in enumerate(titles))]
    path.write_text("".join(separator.join((x, y, title) if last else (x, title, y)) + "\n" for x, title, y in rows))
    return path


@pytest.mark.parametrize("seed", range(12))
def test_tab_separated_text_with_stray_quotes_keeps_every_row_and_is_named(tmp_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", int(random.choice([20, 300, 10_000])))
    titles = random.choice(["lamp"] * 12 + ['"Nova desk', 'monitor 27"', '"Nova" desk', '"a" or "b"'], 60).tolist()
    titles[-1] = '"Nova desk' if seed % 3 else titles[-1]
    found, (warning,) = read(write(tmp_path / "t.tsv", titles, "\t", last=seed % 2))
    strays = [i for i, title in enumerate(titles) if title.startswith('"')]
    assert found == titles and warning["column"] == "title"
    assert f"line {strays[0] + 2}:" in warning["message"] and f"{len(strays)} row(s)" in warning["message"]


def test_stray_quotes_lose_no_row_of_a_source_that_is_prepared_in_file_splits(tmp_path, notes):
    titles = (['"Nova desk'] + ["lamp"] * 30 + ['monitor 27"'] + ["desk"] * 30) * 5
    dataset = prepared(write(tmp_path / "t.tsv", titles, "\t"), target="y", split_megabytes=0.001)
    assert sum(dataset.rows.values()) == len(titles) and "That is so in 5 row(s)" in notes()


@pytest.mark.parametrize(("between", "rows"), [(20, 24), (0, 3)])
def test_two_stray_quotes_in_a_csv_file_are_named(tmp_path, between, rows):
    found, (warning,) = read(write(tmp_path / "t.csv", ["a", '"Nova desk', *["lamp"] * between, 'monitor 27"', "b"]))
    assert len(found) == rows and "line 3: column 'title'" in warning["message"]


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("last", [False, True])
def test_values_that_the_csv_module_quoted_are_read_back_without_a_warning(tmp_path, monkeypatch, separator, last):
    random = np.random.default_rng(0)
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 100)
    titles = ["a" + "".join(random.choice([*'ab "', "\n", "\\ "], 5)) + "z" for _ in range(300)] + ["a,b\tc", "C:\\"]

    def quoted(title):
        csv.writer(cell := io.StringIO(), quoting=csv.QUOTE_ALL, lineterminator="").writerow([title])
        return cell.getvalue()

    assert read(write(tmp_path / "t.txt", map(quoted, titles), separator, last)) == (titles, [])


@pytest.mark.parametrize("titles", [['say "hi"'], ['15"', '17"'], ['screen 15", matt', 'the "best", a\\b', "plain"]])
def test_sparks_backslash_quotes_are_read(tmp_path, titles):
    escaped = ['"' + title.replace("\\", "\\\\").replace('"', '\\"') + '"' for title in titles]
    assert read(write(tmp_path / "t.csv", escaped * 3)) == (titles * 3, [])


def test_backslash_quotes_in_a_value_of_several_lines_are_named_as_the_cause(tmp_path):
    with pytest.raises(InputError, match=r"line 3: .*backslash"):
        read(write(tmp_path / "t.csv", ["a", '"say \\"hi\\"\nagain"', "b"]))


def test_a_long_cell_is_read_whatever_its_neighbours(tmp_path):
    long = "word " * 40_000 + "end"
    assert read(write(tmp_path / "t.csv", [f'"{long}"', '"two\nlines"', "b"]))[0] == [long, "two\nlines", "b"]


@pytest.mark.parametrize(
    ("titles", "cause"),
    [(["x" * 5000], "this line is longer than the limit"), (['"open', *["b"] * 500], "a quote is not closed within")],
)
def test_a_row_past_the_limit_is_named_as_such(tmp_path, monkeypatch, titles, cause):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 100)
    monkeypatch.setattr(text, "LONGEST_ROW", 1000)
    with pytest.raises(InputError, match=f"line 42: {cause}"):
        read(write(tmp_path / "t.csv", ["a"] * 40 + titles))


@pytest.mark.parametrize("other", ["b", '"two\nlines"'])
def test_in_a_file_of_one_column_a_blank_line_is_a_row(tmp_path, other):
    (tmp_path / "t.csv").write_text(f"title\na\n\n{other}\n")
    assert read(tmp_path / "t.csv")[0] == ["a", None, other.strip('"')]
