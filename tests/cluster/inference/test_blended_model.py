"""A model with crosses, a list and an additive blend gives one score on every path, and its reasons add up to it."""

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import logit

import cluster
from cluster.scoring.score import Scorer
from data_pipeline.dataset.schema import Schema
from t2g.model_file import load_network, save_network

pytestmark = pytest.mark.usefixtures("one_worker_in_process")


def visits(rows, task, seed):
    """With seed 1 there are unseen shops and tags, later days, and prices beyond those of training."""
    random = np.random.default_rng(seed)
    shop, tag = random.integers(5 + seed, size=(2, rows))
    price = random.normal(size=rows) * (1 + 2 * seed)
    signal = price.clip(-2, 2) * (shop % 2 - 0.5) + (tag == 1) + 0.3 * random.normal(size=rows)
    target = signal > 0 if task == "binary" else random.poisson(np.exp(signal))
    columns = {
        "shop": [f"s{number}" for number in shop],
        "tags": [[f"t{number}", "new"][: i % 3] for i, number in enumerate(tag)],
        "price": pa.array(price, mask=np.arange(rows) % 20 == 0),
        "time": 1_700_000_000 + random.integers(86_400 * 10 * (1 + seed), size=rows),
    }
    return pa.table(columns | {"y": target})


@pytest.mark.parametrize("task", ["binary", "count"])
def test_the_export_the_one_file_and_the_reasons_agree_with_predict(tmp_path, task):
    run, new = tmp_path / "run", visits(100, task, seed=1)
    options = {"cross": ["shop:price:fine", "time:tags:whole"], "max_steps": 20, "device": "cpu"}
    kind = {"task": "regression", "regression_loss": "poisson"} if task == "count" else {}
    cluster.train(visits(3200, task, seed=0), target="y", out=run, **options, **kind)
    network = load_network(run / "model.npz", Schema.load(run))
    network.additive.share.fill_(0.4)  # validation may have left either part without a say
    assert len(network.crossed) >= 2 and network.additive.effects.any()
    save_network(run / "model.npz", network)

    pq.write_table(new, tmp_path / "new.parquet")
    scored = cluster.predict(run, tmp_path / "new.parquet", reasons=4).predictions
    expected = scored["prediction"].to_numpy()
    sums = scored.select("^contribution_.*$", "base_value").sum_horizontal().to_numpy()
    assert sums == pytest.approx((logit if task == "binary" else np.log)(expected), abs=1e-4)

    cluster.export(run, out=tmp_path / "export")
    inputs = {
        "shop": np.array(new["shop"].to_pylist(), object),
        "tags": np.array([[*tags, "", ""][:2] for tags in new["tags"].to_pylist()], object),
        "price": new["price"].to_numpy(),
        "time": new["time"].to_numpy().astype(float),
    }
    (from_one_file,) = onnxruntime.InferenceSession(tmp_path / "export/pipeline.onnx").run(None, inputs)
    for served in (from_one_file, Scorer(tmp_path / "export").predict(new.to_pylist())):
        assert served == pytest.approx(expected, abs=1e-5)
