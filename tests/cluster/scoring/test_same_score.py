"""A row's score depends on the row alone: not on its file, its neighbours, its spelling, or what scores it."""

import csv
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import get_scorer

from cluster.inference.scoring_runs import export, predict
from cluster.options import PredictOptions
from cluster.scoring.score import Scorer, read_number, read_time
from data_pipeline.encoding.values.notations import DATES, NUMBERS, Reading
from data_pipeline.options import ReadOptions
from data_pipeline.progress import collected_warnings
from data_pipeline.readers import text
from data_pipeline.readers.formats import columnar
from t2g import load
from tests.runs import untrained_run
from tests.tables import floats, mixed_table, prepared, write_csv

ROWS = 4500
LONG_IDS = [2**63 + 4096 * i for i in range(6)] + [2**63 + 1]
"""The first and the last are one float."""
pytestmark = pytest.mark.filterwarnings("ignore:column '")


def every_kind(rows, seed):
    """A table with gaps in every column but the target."""
    random = np.random.default_rng(seed)
    moments = [datetime(2024, 1, 1) + timedelta(seconds=int(x)) for x in random.integers(10**7, size=rows)]
    columns = {
        "number": random.normal(size=rows).round(2),
        "ratio": np.where(random.random(rows) < 0.02, np.inf, random.lognormal(0, 3, rows).round(4)),
        "count": random.poisson(2, rows),
        "bit": random.integers(2, size=rows),
        "flag": random.random(rows) < 0.4,
        "word": random.choice(["north", "south", "NA", "?", "Köln", 'a "b", c'], rows),
        "user": [f"u{n}" for n in random.zipf(1.3, rows)],
        "store": random.integers(100, 130, rows),
        "zip": random.choice(["0870", "870", "0123", "45"], rows),
        "long": pa.array([LONG_IDS[i] for i in random.integers(len(LONG_IDS), size=rows)], pa.uint64()),
        "moment": [datetime(9999, 12, 31) if random.random() < 0.1 else moment for moment in moments],
        "day": [moment.date() for moment in moments],
        "fee": np.zeros(rows),
    }
    gapped = {
        name: pa.compute.if_else(random.random(rows) < random.uniform(0.05, 0.4), None, pa.array(values))
        for name, values in columns.items()
    }
    return pl.DataFrame(pa.table(gapped | {"y": random.integers(2, size=rows)}))


class Scoring:
    """One run, and the ways to score rows with it."""

    def __init__(self, run, folder):
        self.run, self.folder, self.names = run, folder, count()
        export(run, folder / "export")
        self.script, self.estimator = Scorer(folder / "export"), load(run)

    def file(self, suffix):
        return self.folder / f"{next(self.names)}{suffix}"

    def of_file(self, source):
        predict(self.run, [str(source)], out := self.file(".parquet"), ReadOptions(), PredictOptions())
        return pl.read_parquet(out)["prediction"].to_numpy()

    def of_csv(self, table, **style):
        table.write_csv(source := self.file(".csv"), **style)
        return self.of_file(source)

    def in_every_way(self, table):
        table.write_csv(as_text := self.file(".csv"))
        table.write_parquet(as_parquet := self.file(".parquet"))
        with as_text.open(encoding="utf-8") as file:
            text_rows = list(csv.DictReader(file))
        return {
            "CSV": self.of_file(as_text),
            "Parquet": self.of_file(as_parquet),
            "estimator": self.estimator.predict_proba(table)[:, 1],
            "export of values": self.script.predict(table.to_dicts()),
            "export of text": self.script.predict(text_rows),
        }

    def assert_scores(self, table, expected):
        for way, found in self.in_every_way(table).items():
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5, err_msg=way)


@pytest.fixture(scope="module")
def scoring(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scoring")
    every_kind(ROWS, 0).write_csv(folder / "train.csv")
    dataset = prepared(folder / "train.csv", target="y", categorical=("store",), max_vocabulary=25, hash_buckets=16)
    return Scoring(untrained_run(dataset, folder / "run", frequencies=0), folder)


@pytest.mark.parametrize("seed", [1, 2])
def test_a_score_depends_on_neither_the_file_nor_the_neighbours_nor_the_scorer(scoring, seed, monkeypatch):
    table, random = every_kind(ROWS, seed), np.random.default_rng(seed)
    expected = scoring.of_csv(table)
    assert len(np.unique(expected.round(4))) > 500
    for size in (1, 3, 100, 2000):
        rows = random.choice(ROWS, size, replace=False)
        scoring.assert_scores(table[rows], expected[rows])
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 220_000)
    monkeypatch.setattr(columnar, "BATCH_CELLS", 2000 * table.width)
    table.write_ipc(arrow := scoring.file(".arrow"))
    pq.write_table(
        table.to_arrow(), spark := scoring.file(".parquet"), use_deprecated_int96_timestamps=True, store_schema=False
    )
    in_batches = [scoring.of_csv(table, separator="\t", quote_style="always"), *map(scoring.of_file, (arrow, spark))]
    for found in in_batches:
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6)


def as_decimal(column, scale):
    return column.cast(pl.Decimal(20, scale))


RESPELLINGS = {
    "ids as floats": pl.col("store").cast(pl.Float64),
    "ids as decimals": as_decimal(pl.col("store"), 3),
    "a flag as digits": pl.col("flag").cast(pl.Int8),
    "a flag as floats": pl.col("flag").cast(pl.Float64),
    "a flag as letters": pl.col("flag").cast(pl.String).str.slice(0, 1),
    "a flag in capitals": pl.col("flag").cast(pl.String).str.to_uppercase(),
    "digits as a flag": pl.col("bit").cast(pl.Boolean),
    "a lost leading zero": pl.col("zip").replace("0123", "123"),
    "a gained leading zero": pl.col("zip").replace("45", "0045"),
    "categories in capitals": pl.col("word").str.to_uppercase(),
    "categories in lower case": pl.col("word").str.to_lowercase(),
    "gaps as pandas prints them": pl.col("word").fill_null("nan"),
    "gaps as Python prints them": pl.col("user").fill_null("None"),
    "gaps as Hive writes them": pl.col("word", "number").cast(pl.String).fill_null(r"\N"),
    "times as SAS writes them": pl.col("moment").dt.strftime("%d%b%Y:%H:%M:%S").str.to_uppercase(),
    "days as SAS writes them": pl.col("day").dt.strftime("%d%b%y").str.to_uppercase(),
    "times as mail has them": pl.col("moment").dt.strftime("%a, %d %b %Y %I:%M:%S %p GMT"),
    "numbers in float32": pl.col("number", "ratio").cast(pl.Float32),
    "a constant that varies": pl.col("fee") + 5000,
    "infinity as a huge number": pl.col("ratio").replace(np.inf, 1e300),
}


@pytest.mark.parametrize("respelling", RESPELLINGS)
def test_a_value_that_another_program_respelled_keeps_its_score(scoring, respelling):
    table = every_kind(200, 3)
    scoring.assert_scores(table.with_columns(RESPELLINGS[respelling]), scoring.of_csv(table))


def test_a_pandas_frame_scores_as_its_file_does(scoring):
    table = every_kind(200, 3)
    frame = table.to_pandas().assign(long=pd.array(table["long"].to_list(), "UInt64"))
    expected = pytest.approx(scoring.of_csv(table), abs=1e-5)
    assert scoring.estimator.predict_proba(frame)[:, 1] == expected
    assert scoring.script.predict(frame.to_dict("records")) == expected


def varied(column, values):
    """One row, with each of the values in turn."""
    return every_kind(1, 4)[[0] * len(values)].with_columns(pl.Series(column, values))


def test_a_spelling_that_can_mean_two_values_matches_neither_and_is_named(scoring):
    table = varied("zip", ["0870", "870", "00870", "unseen"])
    with collected_warnings() as warnings:
        padded, plain, either, unseen = expected = scoring.of_csv(table)
    assert len({padded, plain, unseen}) == 3 and either == unseen
    assert any(x["column"] == "zip" and "'00870', which could be another spelling" in x["message"] for x in warnings)
    scoring.assert_scores(table, expected)


def test_a_rounded_id_is_named_and_matches_only_where_one_id_rounds_to_it(scoring):
    ids = [LONG_IDS[3], LONG_IDS[0], LONG_IDS[3] + 1]
    own, shared, neighbour = scoring.of_csv(varied("long", pl.Series(ids, dtype=pl.UInt64)))
    assert len({own, shared, neighbour}) == 3  # the neighbour is an unseen id
    with collected_warnings() as warnings:
        scoring.assert_scores(varied("long", list(map(float, ids[:2]))), [own, neighbour])
    about = [x["message"] for x in warnings if x["column"] == "long" and "lost digits" in x["message"]]
    assert len(about) == 3 and all("2 row(s)" in message for message in about)


def test_a_decimal_column_is_not_read_with_the_training_files_decimal_comma(tmp_path):
    source = write_csv(tmp_path / "t.csv", {"x": [f"{i},5" for i in range(100)], "y": [0, 1] * 50}, delimiter=";")
    model = load(untrained_run(prepared(source, target="y"), tmp_path / "run"))
    as_decimals = model.predict_proba(pl.DataFrame({"x": [Decimal("1.234")]}))
    assert np.array_equal(as_decimals, model.predict_proba(pl.DataFrame({"x": [1.234]})))


def test_a_run_whose_vocabulary_holds_the_empty_text_scores_as_it_was_trained(tmp_path):
    stored = Path(__file__).parents[2] / "stored/empty-v1"
    scoring, tested = Scoring(stored / "run", tmp_path), stored / "run/test_predictions.csv"
    assert "" in scoring.estimator.encoder_.vocabulary["value"]
    table = pl.read_csv(stored / "table.csv")[floats(tested, "row").astype(int)]
    assert table["device"].null_count() > 30 and "?" in table["device"]
    scoring.assert_scores(table, floats(tested))
    scoring.assert_scores(table.with_columns(fee=pl.lit(5000), plan=pl.lit("other")), floats(tested))


@pytest.mark.parametrize("positive", ["yes", "no"])
def test_a_loaded_runs_classes_are_sorted_so_that_scikit_learn_scores_it_rightly(tmp_path, positive):
    source = write_csv(tmp_path / "t.csv", mixed_table(300))
    run = untrained_run(prepared(source, target="bought", positive=positive), tmp_path / "run")
    predict(run, [str(source)], tmp_path / "p.csv", ReadOptions(), PredictOptions())
    model, table, chances = load(run), pd.read_csv(source), floats(tmp_path / "p.csv")
    assert model.classes_.tolist() == ["no", "yes"]
    assert model.predict_proba(table)[:, ["no", "yes"].index(positive)] == pytest.approx(chances, abs=1e-6)
    ranked_rightly = np.where(chances > np.median(chances), positive, {"yes": "no", "no": "yes"}[positive])
    assert get_scorer("roc_auc")(model, table, ranked_rightly) == pytest.approx(1)


def test_the_script_reads_every_date_and_number_that_training_reads(scoring):
    random = np.random.default_rng(0)
    days = "%Y-%m-%d|%Y/%-m/%-d|%d.%m.%Y|%-m/%-d/%y|%d-%m-%y|%d %B %Y|%d-%b-%y|%b %-d, %Y|%A, %d %b %Y|%d%b%Y|%d/%b/%Y"
    clocks = "| %H:%M|T%H:%M:%S.%f| %-I:%M %p|, %I:%M:%S %p| %H:%M:%S +0530|T%H:%MZ| %H:%M-03|:%H:%M:%S| %H:%M UTC|T%H"
    spellings = [day + clock for day in days.split("|") for clock in clocks.split("|")] + ["%Y%m%d_%H%M%S"]
    moments = [datetime(1960, 1, 1) + timedelta(seconds=x) for x in random.uniform(0, 3.5e9, 20 * len(spellings))]
    dates = [moment.strftime(spelling) for moment, spelling in zip(moments, spellings * 20, strict=True)]
    pieces = [
        "",
        "",
        "-",
        "$",
        "1",
        "12",
        "345",
        ",",
        ".",
        " ",
        "'",
        "\u2019",
        "00",
        "e3",
        "%",
        " €",
        "(",
        ")",
        ",23,456",
    ]
    numbers = ["".join(random.choice(pieces, 4)).strip() for _ in range(20_000)]
    for notation, texts, read in (
        (DATES, dates, lambda text, spelling: seconds_of(text, spelling, scoring.script.encoder)),
        (NUMBERS, numbers, read_number),
    ):
        for spelling in notation.conventions:
            values = Reading(pl.Series(texts), notation, ()).under(spelling)
            known = {text: value for text, value in zip(texts, values, strict=True) if value is not None}
            assert len(known) > 500
            assert {text: read(text, spelling) for text in known} == pytest.approx(known, rel=1e-14)


def seconds_of(text, spelling, encoder):
    return read_time(text, {"spelling": spelling}, encoder).timestamp()
