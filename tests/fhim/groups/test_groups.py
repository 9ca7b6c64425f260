import pytest
from sklearn.base import clone

from data_pipeline import InputError
from fhim import read_gmt
from fhim.groups import by_name_or_position, by_options, write_gmt
from fhim.options import FhimOptions

CLEAN = "one\tna\tA\tB\ntwo\t\tB\tÇ\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "# pathways\n\n" + CLEAN.replace("\n", "\t\t\n\t\t\t\n"),
        '"one"\t"a\ttab"\t A \tB\tB\ntwo\t\tB\tÇ',
        'one\t"Wnt" signalling\tA\tB\ntwo\t5" end\tB\tÇ\n',
        CLEAN + CLEAN,
    ],
)
def test_a_file_as_it_is_really_saved_gives_the_same_groups(tmp_path, text):
    (tmp_path / "g.gmt").write_bytes(text.encode())
    assert read_gmt(tmp_path / "g.gmt") == {"one": ["A", "B"], "two": ["B", "Ç"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"one,na,A,B\n", "line 1: there is no column.*tabs"),
        (b"one\tna\tA\n\ntwo\tB\n", "line 3: there is no column"),
        (b"\tna\tA\n", "no name"),
        (b"one\tna\tA\none\tna\tB\n", "line 2.*another group named 'one'"),
        (b"\n", "holds no groups"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b'one\t"open\tA\ntwo\tna\tB\n', "line 1: there is no column"),
    ],
)
def test_a_malformed_file_is_refused_with_its_place(tmp_path, content, message):
    (tmp_path / "g.gmt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_gmt(tmp_path / "g.gmt")


def test_awkward_names_survive_writing(tmp_path):
    write_gmt(tmp_path / "g.gmt", {"g": (columns := ["a\tb", '"q"', "two\nlines", "#c"])}, "about")
    assert by_options(FhimOptions(groups=str(tmp_path / "g.gmt")), columns) == ({"g": [0, 1, 2, 3]}, [])


def test_files_and_patterns_combine_and_no_column_is_lost(tmp_path, notes):
    (tmp_path / "g.gmt").write_text("tp53\tna\tmdm2\tGONE\nempty\tna\tLOST\n")
    options = FhimOptions(groups=str(tmp_path / "g.gmt"), group=("p1_*", "late=P2_?,age"))
    groups, lacking = by_options(options, ["MDM2", "tp53", "p1_a", "p1_b", "p2_a", "age"])
    assert groups == {"tp53": [0], "p1_*": [2, 3], "late": [4, 5], "tp53 (column)": [1]} and lacking == ["GONE", "LOST"]
    assert "2 name(s) are not columns" in (text := notes()) and "1 group(s) empty" in text
    with pytest.raises(InputError, match="matches no column"):
        by_options(FhimOptions(group=("q*",)), ["a"])


def test_a_file_without_descriptions_keeps_each_groups_first_member(tmp_path):
    (tmp_path / "g.gmt").write_text("one\tA\tb\ntwo\tc\tA\nD\tD\tA\tE\n")
    groups, _ = by_options(FhimOptions(groups=str(tmp_path / "g.gmt")), list("ABCDE"))
    assert groups == {"one": [0, 1], "two": [0, 2], "D": [0, 4], "D (column)": [3]}
    assert by_name_or_position(clone(read_gmt(tmp_path / "g.gmt"), safe=False), 5, list("ABCDE")) == groups
