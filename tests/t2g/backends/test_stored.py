"""A saved network without torch, against the same network in plain PyTorch."""

import numpy as np
import pytest
import torch

from data_pipeline import InputError, TableDataModule
from t2g import ModelOptions, Table2GraphModule
from t2g.backends.fused.stored import load_stored_network
from t2g.tasks import array_predictions, predictions
from t2g.weights import load_network, save_network
from tests.tables import mixed_table, prepared, write_csv


def saved(tmp_path, target, **options):
    random = np.random.default_rng(0)
    table = mixed_table(2600) | {"extra": random.random(2600)}
    table["tags"] = [
        "|".join(random.choice(list("abcdefg"), random.integers(1, 4), replace=False)) for _ in range(2600)
    ]
    dataset = prepared(write_csv(tmp_path / "t.csv", table), target=target, list=("tags",))
    network = Table2GraphModule(TableDataModule(dataset), ModelOptions(**options)).network
    torch.manual_seed(0)
    for weights in network.parameters():
        weights.data += 0.05 * torch.randn(weights.shape)
    if network.additive:
        network.additive.share.fill_(0.3)
    save_network(tmp_path / "model.npz", network)
    return tmp_path / "model.npz", dataset


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("bought", {"cross": ("extra:age",)}),
        ("tier", {"graph": "factorized", "self_loops": False, "hidden": 70}),
        ("spend", {"cross": ("extra:age",), "blend": False, "hidden": 0}),
        ("spend", {"extrapolate": True, "regression_loss": "tweedie", "layers": 1}),
    ],
)
def test_it_predicts_as_plain_pytorch_does(tmp_path, target, options):
    path, dataset = saved(tmp_path, target, **options)
    rows = dataset.map("train", 0)
    numbers = rows.numbers * np.float32(1.5)  # some lie outside the training range
    network = load_network(path, dataset.schema)
    expected = predictions(network(torch.tensor(rows.codes), torch.tensor(numbers)), network.schema.target)
    stored = load_stored_network(path, dataset.schema, threads=2)
    found = array_predictions(stored(rows.codes, numbers), stored.schema.target)
    assert len(found) > 2048 and found == pytest.approx(expected.numpy(), rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("options", [{"model": "fm"}, {"waves": 4}, {"width": 12}])
def test_a_model_that_the_kernels_cannot_take_is_left_to_torch(tmp_path, options):
    path, dataset = saved(tmp_path, "bought", **options)
    assert load_stored_network(path, dataset.schema, threads=1) is None


def test_the_model_of_another_table_is_refused(tmp_path, mixed_dataset):
    path, _ = saved(tmp_path, "bought", crosses=0)
    with pytest.raises(InputError, match="belongs to another run"):
        load_stored_network(path, mixed_dataset.schema, threads=1)
