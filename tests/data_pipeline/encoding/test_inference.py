"""Lists, text, vectors, times and amounts: when they are recognised, and that every spelling has one encoding."""

from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cluster.scoring import score
from cluster.scoring.onnx_pipeline import write_encoder
from data_pipeline import InputError
from data_pipeline.dataset.schema import FIRST_VALUE, MISSING, RARE
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.stream import encode_columns
from tests.tables import all_rows, prepared, write_csv

ROWS = 200
random = np.random.default_rng(0)
Y = random.integers(2, size=ROWS)
TAGS = [[f"t{i}" for i in random.permutation(12)[: random.integers(1, 5)]] for _ in range(ROWS)]
SECONDS = 1_704_067_200 + random.integers(300 * 86_400, size=ROWS)
MOMENTS = [datetime.fromtimestamp(int(each), UTC) for each in SECONDS]
SENTENCES = [f"Item {a} came late, and box {b} was wet." for a, b in random.integers(1000, size=(ROWS, 2))]
PRICES = random.uniform(-2000, 9000, ROWS).round(2)
PAIRS = np.random.default_rng(1).integers(1000, size=(ROWS, 2))


def fitted(tmp_path, name, values, **options):
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table({name: values, "y": Y}), path)
    return prepared(path, target="y", **options)


ECHO = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18]>
    echo (int32[rows, entries] codes, float[rows, entries] numbers) => (float[rows, both] prediction) {
        floats = Cast<to = 1>(codes)
        prediction = Concat<axis = 1>(floats, numbers)
    }
""")
"""A model that gives back its inputs."""


def encoded(dataset, cells):
    """Codes and numbers side by side, which the export's script has to give too."""
    encoder = Encoder.load(dataset.folder)
    codes, numbers = encode_columns(encoder, [pa.array(cells)])
    export = dataset.folder.with_name("export")
    export.mkdir(exist_ok=True)
    onnx.save(ECHO, export / "model.onnx")
    write_encoder(encoder, export, {})
    echoed = score.Scorer(export).predict([{encoder.schema.columns[0]: cell} for cell in cells])
    exported_codes, exported_numbers = np.hsplit(echoed, 2)
    assert exported_codes.tolist() == codes.tolist()
    assert exported_numbers[:, encoder.schema.numeric] == pytest.approx(numbers, abs=1e-6)
    return np.hstack([codes, numbers])


def test_the_script_scores_no_rows(tmp_path):
    for name in ("bars", "vectors"):
        encoded(fitted(tmp_path, *COLUMNS[name][:2]), COLUMNS[name][1][:1])
        assert not len(score.Scorer(tmp_path / "export").predict([]))


def written(pattern):
    return [moment.strftime(pattern) for moment in MOMENTS]


COLUMNS = {
    "typed list": ("c", TAGS, "list"),
    "typed list of one": ("c", [each[:1] for each in TAGS], "list"),
    "typed list of ids": ("c", random.integers(50, size=(ROWS, 3)).tolist(), "list"),
    "bars": ("c", list(map("|".join, TAGS)), "list"),
    "commas": ("c", list(map(", ".join, TAGS)), "list"),
    "recent items": ("c", [",".join(map(str, random.integers(10**4, 10**6, len(t)))) for t in TAGS], "list"),
    "printed by Python": ("c", list(map(str, TAGS)), "list"),
    "places": ("c", [f"Town{a}, S{b}" for a, b in random.integers(20, size=(ROWS, 2))], "text"),
    "sentences": ("c", SENTENCES, "words"),
    "sentences, some removed": ("c", [*SENTENCES[:150], *["[deleted]"] * 50], "words"),
    "sentences with many commas": (
        "c",
        [f"Late, {a}, wet, and box {b} too" + ", sadly" * (a % 3) for a, b in PAIRS],
        "words",
    ),
    "long tags": ("c", ["|".join(f"films about {tag}" for tag in tags) for tags in TAGS], "list"),
    "titles that repeat": ("c", SENTENCES[:40] * 5, "text"),
    "vectors": ("c", random.normal(size=(ROWS, 3)).tolist(), "element"),
    "seconds": ("c", SECONDS, "time"),
    "milliseconds": ("c", SECONDS * 1000 + 7, "time"),
    "nanoseconds": ("eventTime", SECONDS * 10**9, "time"),
    "seconds of the nineties": ("timestamp", SECONDS - 9 * 10**8, "time"),
    "seconds, and zeros for never": ("closed_at", SECONDS * Y, "time"),
    "seconds among dates": ("c", [*written("%F %T")[:100], *map(str, SECONDS[100:])], "time"),
    "days": ("c", list(map(int, written("%Y%m%d"))), "time"),
    "hours": ("hour", list(map(int, written("%y%m%d%H"))), "time"),
    "times of day": ("c", written("%T"), "time"),
    "ids that look like seconds": ("account_id", SECONDS, "number"),
    "ids in a row": ("c", 1_500_000_000 + np.arange(ROWS), "number"),
    "phones": ("c", random.integers(2 * 10**9, 10**10, ROWS), "number"),
    "hours of a day": ("hour", SECONDS % 24, "number"),
    "prices": ("c", [f"${price:,.0f}" for price in PRICES], "number"),
    "levels of price": ("c", ["$", "$$"] * 100, "text"),
}


@pytest.mark.parametrize("case", COLUMNS)
def test_a_kind_is_inferred_only_where_it_is_clear(tmp_path, case):
    name, values, form = COLUMNS[case]
    dataset = fitted(tmp_path, name, values)
    assert dataset.schema.features[0].form == form
    rows = all_rows(dataset)
    assert np.array_equal(encoded(dataset, list(values)), np.hstack([rows.codes, rows.numbers]))


@pytest.mark.parametrize(
    ("case", "option", "form"),
    [
        ("places", "list", "list"),
        ("titles that repeat", "text", "words"),
        ("ids that look like seconds", "date", "time"),
        ("typed list of ids", "numeric", "element"),
        ("seconds", "numeric", "number"),
        ("typed list", "categorical", "text"),
    ],
)
def test_a_flag_overrides_the_inference(tmp_path, case, option, form):
    name, values, _ = COLUMNS[case]
    assert fitted(tmp_path, name, values, **{option: (name,)}).schema.features[0].form == form


def test_the_kinds_do_not_depend_on_the_file_splits(tmp_path):
    table = {"tags": list(map("|".join, TAGS)), "note": SENTENCES, "ts": SECONDS, "y": Y}
    path = write_csv(tmp_path / "t.csv", table)
    assert prepared(path, target="y", split_megabytes=0.002).fingerprint == prepared(path, target="y").fingerprint


@pytest.mark.filterwarnings("ignore:column 'c' has rows")
def test_a_list_has_the_code_of_its_length_and_those_of_its_first_values(tmp_path, notes):
    dataset = fitted(tmp_path, "c", TAGS, max_list_length=3)
    assert "only the first 3 values are used" in notes()
    code = {value: FIRST_VALUE + i for i, value in enumerate(dataset.vocabulary()["value"].to_pylist())}
    of_one = FIRST_VALUE + len(code)
    assert encoded(dataset, [["t1"], ["t2", None, "new"], ["t1", "t2", "t3", "t4"], [], None]).tolist() == [
        [of_one, code["t1"], MISSING, MISSING],
        [of_one + 1, code["t2"], RARE, MISSING],
        [of_one + 2, code["t1"], code["t2"], code["t3"]],
        [MISSING] * 4,
        [MISSING] * 4,
    ]
    spellings = ["t1|t2", "t1 | t2|", "['t1', 't2']", "['t1' 't2']", '["t1","\\u00742"]', "[t1, t2, null]", "{t1,t2}"]
    assert (encoded(dataset, spellings) == encoded(dataset, [["t1", "t2"]])).all()


def test_lists_that_repeat_are_also_one_category_whatever_their_order_and_spelling(tmp_path):
    assert len(fitted(tmp_path, "c", TAGS).schema.features) == 1
    dataset = fitted(tmp_path, "c", ["1|2", "2|3|4", "1|4", "3"] * 50)
    assert [feature.name for feature in dataset.schema.features] == ["c", "c:whole"]
    cells = ["1|2", "2|1", "[2.0, 1.0]", "1|4", "3", "1|3", "[]", None]
    first, *same, other, single, unseen, empty, absent = encoded(dataset, cells)[:, 1]
    assert same == [first] * 2 and len({first, other, single}) == 3 and min(first, other, single) >= FIRST_VALUE
    assert (unseen, empty, absent) == (RARE, MISSING, MISSING)


def test_words_past_the_vocabulary_are_hashed_whatever_their_case_and_punctuation(tmp_path):
    dataset = fitted(tmp_path, "c", SENTENCES, max_vocabulary=5, hash_buckets=1000)
    plain, shouted, chinese = encoded(dataset, ["came café 12", "CAME, came — Café (12)!", "退款。"])
    assert (plain == shouted).all() and plain[1] < FIRST_VALUE + 5 <= plain[2] != plain[3]
    assert np.count_nonzero(chinese[1:]) == 2


def test_a_vector_of_another_length_is_refused(tmp_path):
    dataset = fitted(tmp_path, *COLUMNS["vectors"][:2])
    assert (encoded(dataset, ["[0.5 1. -2]", "[0.5, 1, -2.0]"]) == encoded(dataset, [[0.5, 1, -2]])).all()
    assert not encoded(dataset, [None, [None] * 3, []]).any()
    with pytest.raises(InputError, match=r"row 2: .* not a vector of 3 numbers"):
        encoded(dataset, [[1.0, 2.0, 3.0], [1.0]])


@pytest.mark.parametrize("zone", ["+05:30", "America/New_York", "UTC"])
def test_a_moment_has_one_encoding_and_a_time_without_a_zone_is_taken_in_that_of_training(tmp_path, zone):
    info = timezone(timedelta(hours=5.5)) if zone == "+05:30" else ZoneInfo(zone)
    dataset = fitted(tmp_path, "c", pa.array(MOMENTS, pa.timestamp("ms", zone)))
    expected = encoded(dataset, MOMENTS)
    for cells in (
        [moment.astimezone(timezone(timedelta(hours=-9.5))).isoformat() for moment in MOMENTS],
        [moment.astimezone(info).replace(tzinfo=None) for moment in MOMENTS],
        written("%Y%m%dT%H%M%SZ"),
        written("%F %T UTC"),
    ):
        assert np.array_equal(encoded(dataset, cells), expected)
    as_text = [moment.astimezone(info).isoformat() for moment in MOMENTS]
    assert fitted(tmp_path, "c", as_text).schema.features[0].zone == {"UTC": "+00:00", "+05:30": zone}.get(
        zone, "-04:00"
    )


@pytest.mark.parametrize("values", [SECONDS, SECONDS * 1000, SECONDS + 0.0, list(map(int, written("%Y%m%d%H%M%S")))])
def test_times_in_digits_give_the_dataset_of_written_ones(tmp_path, values):
    dataset = fitted(tmp_path, "ts", values)
    assert all(map(np.array_equal, all_rows(dataset), all_rows(fitted(tmp_path, "ts", written("%F %T")))))
    assert np.array_equal(encoded(dataset, written("%F %T")), encoded(dataset, list(values)))


@pytest.mark.parametrize("pattern", ["%d/%b/%Y:%T +0000", "%a, %d %b %Y %T GMT", "%Y%m%d_%H%M%S"])
def test_the_times_of_servers_logs_give_the_dataset_of_iso_ones(tmp_path, pattern):
    found, expected = (all_rows(fitted(tmp_path, "c", written(each))) for each in (pattern, "%F %T"))
    assert all(map(np.array_equal, found, expected))


@pytest.mark.parametrize("pattern", ["%Y%m%d", "%y%m%d%H", "%s"])
def test_a_column_of_times_in_digits_takes_any_written_time(tmp_path, pattern):
    dataset = fitted(tmp_path, "ts", list(map(int, written(pattern))), date=("ts",))
    encoded(dataset, [*written("%F %T"), "1969-12-31 23:00", "9999-12-31", ""])


def test_the_export_takes_a_number_that_is_named_as_missing_as_the_encoder_does(tmp_path):
    encoded(fitted(tmp_path, "c", written("%T"), missing=("60",)), ["00:01:00", "60"])
    assert encoded(fitted(tmp_path, *COLUMNS["vectors"][:2], missing=("60",)), [[60.0] * 3]).any()


@pytest.mark.parametrize("options", [{}, {"max_vocabulary": 4, "hash_buckets": 5}, {"max_list_length": 1}])
def test_the_export_encodes_respelled_lists_as_the_encoder_does(tmp_path, options):
    lists = ["007|008", "a|B", "B", "é|😀|c", "5.0|a"]
    dataset = fitted(tmp_path, "c", random.choice(lists, ROWS), list=("c",), **options)
    assert [feature.form for feature in dataset.schema.features] == ["list", "whole"]
    encoded(dataset, [*lists, "7|8", "b|A", "É|c|😀", "a|5", "B|new", "B|nan", "nan", "?", "", "a|B|c|d|e|f"])


def test_a_forced_time_in_another_unit_gets_a_warning(tmp_path, notes):
    fitted(tmp_path, "c", SECONDS, date=("c",))
    assert "Check its unit" not in notes()
    fitted(tmp_path, "c", SECONDS // 86_400, date=("c",))
    assert "Check its unit" in notes()


def test_a_forced_time_names_the_cell_that_is_none(tmp_path):
    with pytest.raises(InputError, match="row 200: column 'c' holds 'soon', which is not a time"):
        fitted(tmp_path, "c", [*map(str, SECONDS[1:]), "soon"], date=("c",))


AMOUNTS = {
    "dollars": lambda x: f"{'-' * (x < 0)}${abs(x):,.2f}",
    "accounts": lambda x: f"(US$ {-x:,.2f})" if x < 0 else f"US$ {x:,.2f}",
    "brackets alone": lambda x: f"({-x:,.2f})" if x < 0 else f"{x:,.2f}",
    "rupees": lambda x: f"Rs. {x:,.2f}",
    "euros": lambda x: f"{x:_.2f}\u00a0€".replace(".", ",").replace("_", "."),
    "codes": lambda x: f"{x} CHF",
    "percent": lambda x: f"{100 * x:.0f}%",
}


@pytest.mark.parametrize("style", AMOUNTS)
def test_amounts_give_the_dataset_of_bare_numbers(tmp_path, notes, style):
    cells = list(map(AMOUNTS[style], PRICES.tolist()))
    dataset = fitted(tmp_path, "c", cells)
    bare = all_rows(fitted(tmp_path, "c", PRICES))
    assert np.array_equal(encoded(dataset, cells), np.hstack([bare.codes, bare.numbers]))
    assert "warning" not in notes()
    assert np.array_equal(encoded(dataset, ["$ -", "- €"]), encoded(dataset, ["0", "0"]))
    encoded(dataset, ["£5"])
    assert "Currencies are not converted" in notes()
