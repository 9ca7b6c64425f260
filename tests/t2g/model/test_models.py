from itertools import combinations

import numpy as np
import pytest
import torch

from data_pipeline.dataset.loader import BatchLoader
from t2g import ModelOptions, Table2GraphClassifier
from t2g.kernels.reference import accumulate_gradients
from t2g.learner import TrainingLoss
from t2g.model.layers import pair_products
from t2g.model.zoo import NETWORKS, build_network
from t2g.model_file import load_network, save_network
from t2g.options import MODELS
from t2g.reward import plan_probes


def network_for(dataset, model):
    network = build_network(dataset.schema, ModelOptions(model=model, width=6, hidden=10).for_table(1000, 4))
    network.embedding.table.normal_(std=0.3, generator=torch.Generator().manual_seed(0))
    return network


@pytest.mark.parametrize("model", MODELS)
def test_a_models_gradients_do_not_depend_on_the_workers(mixed_dataset, model):
    def gradients(workers):
        network = network_for(mixed_dataset, model)
        graph = None if network.graph() is None else network.graph().detach().double().requires_grad_()
        for rank in range(workers):
            batch = next(iter(BatchLoader(mixed_dataset, "train", 200, rank=rank, workers=workers)))
            loss = TrainingLoss(network)
            accumulate_gradients(
                network,
                loss,
                batch,
                graph,
                None,
                plan_probes(200, 0),
                torch.float32,
            )
        return [x.grad for name, x in network.named_parameters() if x.requires_grad and "links." not in name]

    for alone, shared in zip(gradients(1), gradients(3), strict=True):
        assert alone.any()
        torch.testing.assert_close(alone, shared, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("model", MODELS)
def test_a_saved_model_scores_each_row_by_itself(mixed_dataset, model, tmp_path):
    network, batch = network_for(mixed_dataset, model).eval(), next(iter(BatchLoader(mixed_dataset, "train", 70)))
    save_network(tmp_path / "model.npz", network)
    loaded = load_network(tmp_path / "model.npz", mixed_dataset.schema)
    torch.testing.assert_close(
        loaded(batch.codes[37:], batch.numbers[37:]), network(*batch[:2])[37:], atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("model", MODELS)
def test_every_model_but_the_linear_one_learns_a_pure_product(model):
    X = np.random.default_rng(0).normal(size=(1800, 3))
    y = X[:, 0] * X[:, 1] > 0
    accuracy = Table2GraphClassifier(model=model, epochs=20).fit(X[:1300], y[:1300]).score(X[1300:], y[1300:])
    assert accuracy < 0.6 if model == "lr" else accuracy > 0.85


def test_every_network_is_among_the_options():
    assert sorted(NETWORKS) == sorted(MODELS)


def test_pair_products_are_the_explicit_sum():
    nodes = torch.randn(2, 5, 3, 4)
    expected = sum(nodes[:, i] * nodes[:, j] for i, j in combinations(range(5), 2)) / 5
    torch.testing.assert_close(pair_products(nodes), expected)
