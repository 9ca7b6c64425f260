"""A user's text never runs as a formula."""

import pyarrow as pa

from data_pipeline.readers.writing import write_tables
from fhim.groups import read_gmt, write_gmt
from tests.tables import read_csv


def test_text_that_a_spreadsheet_would_run_stays_text(tmp_path):
    formulas = ["=1+1", "@SUM(A1)", "@A1", "+A1", "-2+3", "-cmd", "\t=1", "+1\n+2"]
    harmless = ["-1", "+1.5e3", "-", 'a,"b"', "a=b"]
    cells = pa.array(formulas + harmless)
    write_tables(tmp_path / "out.csv", [pa.table({"=name": cells, "-coded": cells.dictionary_encode()})])
    expected = [f"'{text}" for text in formulas] + harmless
    assert read_csv(tmp_path / "out.csv") == {"'=name": expected, "'-coded": expected}


def test_a_gmt_file_holds_no_formula_and_reads_back_as_it_was_given(tmp_path):
    groups = {"+first": ["=a", "-b", "'c"]}
    write_gmt(tmp_path / "groups.gmt", groups, "text")
    assert (tmp_path / "groups.gmt").read_text() == "'+first\ttext\t'=a\t'-b\t'c\n"
    assert read_gmt(tmp_path / "groups.gmt") == groups
