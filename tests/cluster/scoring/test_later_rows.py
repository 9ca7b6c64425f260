"""Rows after the training period, and times in a zone, on every path."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import cluster
from cluster.scoring.score import Scorer
from data_pipeline.encoding.encoder import Encoder
from data_pipeline.encoding.kinds.date import from_local, to_local
from data_pipeline.encoding.stream import encode_columns
from tests.events import events, labelled, saved
from tests.tables import prepared

ZONE = "America/New_York"


def zoned(frame):
    return frame.assign(time=frame["time"].dt.tz_localize("UTC").dt.tz_convert(ZONE))


@pytest.fixture(scope="module", params=["table2graph", "group-fhim"])
def run(request, tmp_path_factory):
    """The label drifts upward, and follows the local hour."""
    frame = zoned(events(4000, days=200))
    frame = labelled(frame, np.linspace(-3, 3, 4000) + 2 * (frame["time"].dt.hour < 12) - 1)
    flags = {"cross": "time:time_of_day:shop", "epochs": 10} if request.param == "table2graph" else {}
    return cluster.train(frame, target="y", model=request.param, out=tmp_path_factory.mktemp("later") / "run", **flags)


def predicted(run, frame):
    result = cluster.predict(run, frame)
    assert result.warnings == []
    return result.predictions["prediction"].to_numpy()


def test_a_row_after_the_training_period_is_treated_as_the_latest_rows_were(run):
    soon = events(1000, first_day=210, days=7, seed=1)
    later = soon.assign(time=soon["time"] + pd.Timedelta(weeks=52 * 30))
    soon, later = (each.assign(time=each["time"].dt.tz_localize(ZONE)) for each in (soon, later))
    assert predicted(run, later) == pytest.approx(predicted(run, soon), abs=1e-5)
    assert predicted(run, soon).mean() > 0.8 > 0.2 > predicted(run, zoned(events(1000, days=14, seed=1))).mean()


def test_the_export_scores_later_rows_as_predict_does_in_summer_and_winter_and_after_2038(run, tmp_path):
    frame = zoned(events(500, first_day=100, days=365 * 40, seed=2))
    cluster.export(run, out=tmp_path / "export")
    seconds = (frame["time"] - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()
    inputs = {"time": seconds, "score": frame["score"].to_numpy(), "shop": frame["shop"].to_numpy(object)}
    (of_pipeline,) = onnxruntime.InferenceSession(tmp_path / "export/pipeline.onnx").run(None, inputs)
    naive = frame.assign(time=frame["time"].dt.tz_localize(None).astype(str))
    expected = predicted(run, frame)
    assert of_pipeline == pytest.approx(expected, abs=1e-5)
    assert Scorer(tmp_path / "export").predict(naive.to_dict("records")) == pytest.approx(expected, abs=1e-5)
    assert cluster.predict(run, naive).predictions["prediction"].to_numpy() == pytest.approx(expected, abs=1e-5)


def test_hours_and_weekdays_are_those_of_the_columns_own_zone(tmp_path):
    frame = zoned(events(days=365))
    encoder = Encoder.load(prepared(saved(frame, tmp_path / "log.parquet"), target="y").folder)
    codes, _ = encode_columns(encoder, [pa.array(frame[name]) for name in encoder.schema.columns])
    for i, (feature, vocabulary) in enumerate(zip(encoder.schema.features, encoder.vocabularies(), strict=True)):
        if feature.form in ("hour", "weekday"):
            local = frame["time"].dt.hour if feature.form == "hour" else frame["time"].dt.day_of_week + 1
            assert vocabulary["value"].cast(int).to_numpy()[codes[:, i] - 2].tolist() == local.tolist()


@pytest.mark.parametrize("zone", [ZONE, "Australia/Lord_Howe", "Africa/Casablanca", "Asia/Kolkata"])
def test_local_times_are_those_of_the_standard_library(zone):
    moments = np.random.default_rng(0).integers(0, 130 * 365 * 86_400, 3000).astype(float)
    as_local = [datetime.fromtimestamp(x, ZoneInfo(zone)).replace(tzinfo=UTC).timestamp() for x in moments]
    as_utc = [datetime.fromtimestamp(x, UTC).replace(tzinfo=ZoneInfo(zone)).timestamp() for x in moments]
    assert to_local(pl.Series(moments), zone).to_list() == as_local
    assert from_local(pl.Series(moments), zone).to_list() == as_utc
